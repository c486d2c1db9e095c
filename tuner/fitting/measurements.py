"""The times of all candidates, which tuning keeps for the fit. They are a table with many rows for each key."""

import contextlib
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from aiter_gemm.backends.triton.cost.model import family_of
from aiter_gemm.backends.triton.cost.work import TORCH, is_modelled
from aiter_gemm.backends.triton.registry import KERNELS
from aiter_gemm.core.device import Device
from aiter_gemm.core.errors import InputError
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.tables import sources
from aiter_gemm.tables.files import locked
from aiter_gemm.tables.read import read_whole_table
from aiter_gemm.tables.rows import Evidence, Row, Table
from aiter_gemm.tables.write import table_text

from ..tuning.destination import file_stem

FOLDER, BANDWIDTH = "measurements", "peak_bw"

Times = dict[Problem, dict[Solution, float]]


class Measured(NamedTuple):
    """Of one card."""

    times: Times
    bandwidth: float


def is_of_use(problem: Problem, solution: Solution) -> bool:
    if family_of(problem) is None or problem.k % 16:
        return False
    if solution == TORCH:  # For any other call that back end does more than torch's one product.
        return problem.dtype == problem.outdtype and problem.n % 8 == 0 and not problem.blocks
    return is_modelled(solution) and all(
        value in KERNELS[solution.kernel].parameters.get(name, ()) for name, value in solution.params
    )


def append(path: Path, like: Row, times: Iterable[tuple[Solution, float]], bandwidth: float) -> None:
    """The times that a fit can use, for the card and the shape of a row."""
    like = Row(like.device, like.problem, TORCH, like.libver, extras=((BANDWIDTH, f"{bandwidth:g}"),))
    useful = [(solution, us) for solution, us in times if is_of_use(like.problem, solution)]
    if any(solution != TORCH for solution, _ in useful):
        rows = [like._replace(solution=solution, evidence=Evidence(round(us, 2))) for solution, us in useful]
        text = table_text(Table("", rows, extra_columns=[BANDWIDTH]))
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path), path.open("a", encoding="utf-8") as file:
            file.write(text.partition("\n")[2] if file.tell() else text)


def keep(row: Row, times: Iterable[tuple[Solution, float]], bandwidth: float) -> None:
    """In the user's folder, if that can be written. A run that names its table must not depend on it."""
    with contextlib.suppress(InputError, OSError):
        append(sources.user_folder(FOLDER) / f"{file_stem(row.device)}.csv", row, times, bandwidth)


def read(paths: Sequence[Path]) -> dict[Device, Measured]:
    """Of two times for one candidate, the later counts."""
    times: dict[Device, Times] = {}
    bandwidths: dict[Device, list[float]] = {}
    for row in (row for path in paths for row in read_whole_table(path).rows):
        if (us := row.evidence.plausible_us) and row.device.is_gpu and is_of_use(row.problem, row.solution):
            if not row.device.cu_num:
                raise InputError(f"{row.where}: column cu_num is 0; a fit needs the number of compute units")
            times.setdefault(row.device, {}).setdefault(row.problem, {})[row.solution] = us
            bandwidths.setdefault(row.device, []).append(_bandwidth(row))
    return {device: Measured(each, statistics.median(bandwidths[device])) for device, each in times.items()}


def _bandwidth(row: Row) -> float:
    cell = dict(row.extras).get(BANDWIDTH, "0")
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(cell.replace(",", "."))) <= 1e9:
            return value
    raise InputError(f"{row.where}: column {BANDWIDTH} is {cell[:80]!r}; expected a number of GB/s, or nothing")

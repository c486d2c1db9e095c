"""The times of all candidates, which tuning keeps for the fit. They are a table with many rows for each key."""

import contextlib
import itertools
import os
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
from aiter_gemm.tables import cells, sources
from aiter_gemm.tables.files import locked
from aiter_gemm.tables.read import read_whole_table
from aiter_gemm.tables.rows import Evidence, Row, Table
from aiter_gemm.tables.text import column_key
from aiter_gemm.tables.write import table_text

from ..output import say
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
        header, lines = table_text(Table("", rows, extra_columns=[BANDWIDTH])).encode().split(b"\n", 1)
        path.parent.mkdir(parents=True, exist_ok=True)
        names = itertools.chain([path], (path.with_stem(f"{path.stem}_{count:03}") for count in itertools.count(2)))
        with locked(path), next(each for each in names if _takes_lines(each, header)).open("ab") as file:
            file.write(lines if file.tell() else header + b"\n" + lines)


def _takes_lines(path: Path, header: bytes) -> bool:
    """One with other columns, or that ends within a line, would be spoilt."""
    if not path.exists():
        return True
    with path.open("rb") as file:
        return file.readline() == header + b"\n" and bool(file.seek(-1, os.SEEK_END)) and file.read() == b"\n"


def keep(row: Row, times: Iterable[tuple[Solution, float]], bandwidth: float) -> None:
    """In the user's folder, if that can be written. A run that names its table must not depend on it."""
    with contextlib.suppress(InputError, OSError):
        append(sources.user_folder(FOLDER) / f"{file_stem(row.device)}.csv", row, times, bandwidth)


def read(paths: Sequence[Path]) -> dict[Device, Measured]:
    """Of two times for one candidate, the later counts."""
    times: dict[Device, Times] = {}
    bandwidths: dict[Device, list[float]] = {}
    left_out = []
    for row in (row for path in paths for row in read_whole_table(path).rows):
        if (us := row.evidence.plausible_us) and row.device.is_gpu and is_of_use(row.problem, row.solution):
            if not row.device.cu_num:
                raise InputError(f"{row.where}: column cu_num is 0; a fit needs the number of compute units")
            times.setdefault(row.device, {}).setdefault(row.problem, {})[row.solution] = us
            bandwidths.setdefault(row.device, []).append(_bandwidth(row))
        else:
            left_out.append(row)
    if left_out:
        row = left_out[0]
        why = f"{row.solution} for {row.problem} is not modelled" if row.evidence.plausible_us else "it has no time"
        say(f"Rows left out of the fit: {len(left_out)}. The first is {row.where}: {why}.")
    return {device: Measured(each, statistics.median(bandwidths[device])) for device, each in times.items()}


def _bandwidth(row: Row) -> float:
    cell = next((cell for title, cell in row.extras if column_key(title) == column_key(BANDWIDTH)), "0")
    try:
        return float(cells.integer(cell, ";", 0, 10**9))  # It is whole, so a point or a comma marks thousands.
    except ValueError as error:
        raise InputError(f"{row.where}: column {BANDWIDTH} is {cell[:80]!r}; {error}") from None

"""What `aiter-gemm tune` says about each shape as it finishes, and about them all at the end."""

import csv
import statistics
from collections.abc import Sequence
from pathlib import Path

from aiter_gemm.core.device import Device
from aiter_gemm.core.wording import counted
from aiter_gemm.tables.cells import as_text
from aiter_gemm.tables.rows import Row, Shape

from ..output import as_ratio, say, show, show_table
from ..shapes import layer_cell
from .schedule import Finished

PROFILE_COLUMNS = ("device", "problem", "solution", "verdict", "us", "err", "detail")
_REJECTIONS_SHOWN = 5


def report_trials(finished: Finished, verbose: bool, said: set[str]) -> None:
    problem = finished.shape.problem
    rejected = [trial for trial in finished.trials if trial.verdict in ("wrong", "failed", "crashed", "hung")]
    for trial in finished.trials:
        if trial.verdict == "unavailable" and trial.detail not in said:
            said.add(trial.detail)
            say(f"Not trying {trial.solution.backend}: {trial.detail}")
        elif verbose and trial.verdict == "ok":
            say(f"  {problem}: {trial.us:.2f} us for {trial.solution}")
    shown = rejected if verbose else rejected[:_REJECTIONS_SHOWN]
    for trial in shown:
        say(f"  {problem}: rejected {trial.solution} ({trial.verdict}: {trial.detail})")
    if len(rejected) > len(shown):
        say(f"  {problem}: rejected {len(rejected) - len(shown)} more, which --verbose lists")


def report_outcome(position: str, finished: Finished) -> None:
    outcome, layers = finished.outcome, layer_cell(finished.shape)
    problem = f"{finished.shape.problem}{f' ({layers})' if layers else ''}"
    if isinstance(outcome, Row):
        gain = outcome.evidence.gain
        limit = f", not for M below {outcome.min_m}" if outcome.min_m else ""
        say(
            f"{position} {problem}: {outcome.solution.brief}, {outcome.evidence.us} us"
            f"{f', {gain:.2f}x torch' if gain else ''}{limit} ({counted(len(finished.trials), 'candidate')})"
        )
    else:
        say(f"{position} Skipped {problem}: {outcome.reason}")


def append_profile(path: Path, device: Device, finished: Finished) -> None:
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.seekable() or file.tell() == 0:
            writer.writerow(PROFILE_COLUMNS)
        for trial in finished.trials:
            us = f"{trial.us:.2f}" if trial.verdict in ("ok", "screened") else ""
            err = "" if trial.err is None else f"{trial.err:.2f}"
            cells = device.name, finished.shape.problem, trial.solution, trial.verdict, us, err, trial.detail
            writer.writerow(as_text(str(cell)) for cell in cells)


def show_gains(device: Device, tuned: Sequence[tuple[Shape, Row]]) -> None:
    lines = []
    for shape, row in tuned:
        times = row.evidence
        figures = shape.calls, times.torch_us, times.us, as_ratio(times.gain)
        lines.append((shape.problem, layer_cell(shape), *figures, row.solution.brief))
    columns = "shape (MxNxK)", "layer", ">calls", ">torch us", ">tuned us", ">gain", "back end"
    show_table(f"Gains on {device}", columns, lines)
    timed = [(shape.calls * (row.evidence.us or 0.0), gain) for shape, row in tuned if (gain := row.evidence.gain)]
    if total := sum(us for us, _ in timed):
        show(
            f"Geometric mean {statistics.geometric_mean([gain for _, gain in timed]):.2f}x; "
            f"{sum(us * gain for us, gain in timed) / total:.2f}x in total time, weighted by calls."
        )

"""`aiter-gemm tune`: what to tune, saving as it goes, and the report."""

import contextlib
import csv
import re
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from aiter_gemm.core.backend import Backend
from aiter_gemm.core.device import Device, identify
from aiter_gemm.core.errors import Declined
from aiter_gemm.dispatch.select import staleness
from aiter_gemm.tables import sources
from aiter_gemm.tables.cells import as_text
from aiter_gemm.tables.rows import Row, Shape, Table
from aiter_gemm.tables.write import read_existing, update_table
from aiter_gemm.testing import products

from . import output
from .output import say, show
from .schedule import Compiled, Finished, tune_shapes
from .shapes import for_device

PROFILE_COLUMNS = ("device", "problem", "solution", "verdict", "us", "err", "detail")
_REJECTIONS_SHOWN = 5


def default_table(device: Device) -> Path:
    name = re.sub(r"[^a-z0-9]+", "_", f"{device.arch} {device.cu_num} {device.name}".lower()).strip("_")
    return sources.user_folder() / f"{name}.csv"


def tune(
    shapes: Sequence[Shape],
    places: Sequence[torch.device],
    backends: Sequence[Backend],
    table: Path,
    *,
    again: bool = False,
    timeout: float = 120,
    profile: Path | None = None,
    verbose: bool = False,
) -> bool:
    """Returns whether every shape now has a row."""
    started = time.monotonic()
    device = identify(places[0])
    shapes = for_device(shapes, device.arch)
    existing = read_existing(table).rows
    output.require_writable(table, "the table")
    # Of two rows with one key, serving takes the first.
    saved = {row.problem: row for row in reversed(existing) if row.device == device and _is_current(row, places[0])}
    rows = {} if again else {shape.problem: saved[shape.problem] for shape in shapes if shape.problem in saved}
    if rows:
        say(f"{len(rows)} of {len(shapes)} shapes are already in {table}; pass --all to tune them again.")
    wanted = _tunable([shape for shape in shapes if shape.problem not in rows], places[0], backends)
    if wanted:
        say(f"Tuning {len(wanted)} shapes on {len(places)} x {device}")

    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    progress = Progress(*columns, console=output.errors, transient=True, disable=not output.errors.is_terminal)
    bar, done = progress.add_task("Tuning", total=len(wanted)), 0
    said: set[str] = set()
    try:
        with progress, contextlib.closing(tune_shapes(wanted, places, backends, timeout)) as events:
            for event in events:
                if isinstance(event, Compiled):
                    progress.update(bar, description=f"Tuning ({event.done} of {event.known} kernels compiled)")
                    continue
                if isinstance(event.outcome, Row):
                    update_table(table, Table("", [event.outcome], [], [], []))
                    rows[event.shape.problem] = event.outcome
                if profile is not None:
                    _append_profile(profile, device, event)
                done += 1
                _report_trials(event, verbose, said)
                _report(f"[{done}/{len(wanted)}]", event)
                progress.advance(bar)
    except KeyboardInterrupt:
        say(f"Interrupted. Finished shapes are saved in {table}; tune again without --all to do the rest.")
        raise
    if rows:
        _show_gains(device, [(shape, rows[shape.problem]) for shape in shapes if shape.problem in rows])
        show(f"{len(rows)} of {len(shapes)} shapes are in {table} ({time.monotonic() - started:.0f} s).")
    return len(rows) == len(shapes)


def _is_current(row: Row, place: torch.device) -> bool:
    try:
        return staleness(row, place) is None
    except Declined:
        return False


def _tunable(shapes: Sequence[Shape], place: torch.device, backends: Sequence[Backend]) -> list[Shape]:
    """Says why the other shapes are skipped, and which back ends take none."""
    tunable = []
    skipped: dict[str, list[Shape]] = {}
    refusals: dict[str, list[str | None]] = {backend.name: [] for backend in backends}
    for shape in shapes:
        reason = products.unsupported(shape, place)
        if reason is None:
            call = products.call_for(shape, place)
            reasons = {backend.name: backend.declines(call) for backend in backends}
            # A row for torch would claim that it had won, and keep the shape from being tuned later.
            reason = "; ".join(map(str, reasons.values())) if all(reasons.values()) else None
        if reason:
            skipped.setdefault(reason, []).append(shape)
            continue
        tunable.append(shape)
        for name, refusal in reasons.items():
            refusals[name].append(refusal)
    for reason, (first, *others) in skipped.items():
        say(f"Skipped {first.problem}{f' and {len(others)} more' if others else ''}: {reason}")
    for name, each in refusals.items():
        if each and all(each) and place.type == "cuda" and "does not run on" not in str(each[0]):
            say(f"Not trying {name}: {each[0]}")
    return tunable


def _gain(row: Row) -> float | None:
    us, torch_us = row.evidence.us, row.evidence.torch_us
    return torch_us / us if us and torch_us and 0 < us < float("inf") and 0 < torch_us < float("inf") else None


def _report_trials(finished: Finished, verbose: bool, said: set[str]) -> None:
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


def _report(position: str, finished: Finished) -> None:
    problem, outcome = finished.shape.problem, finished.outcome
    if isinstance(outcome, Row):
        gain = _gain(outcome)
        say(
            f"{position} {problem}: {outcome.solution.brief}, {outcome.evidence.us} us"
            f"{f', {gain:.2f}x torch' if gain else ''} ({len(finished.trials)} candidates)"
        )
    else:
        say(f"{position} Skipped {problem}: {outcome.reason}")


def _append_profile(path: Path, device: Device, finished: Finished) -> None:
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.seekable() or file.tell() == 0:
            writer.writerow(PROFILE_COLUMNS)
        for trial in finished.trials:
            us = f"{trial.us:.2f}" if trial.verdict in ("ok", "screened") else ""
            err = "" if trial.err is None else f"{trial.err:.2f}"
            cells = (
                device.name,
                finished.shape.problem,
                trial.solution,
                trial.verdict,
                us,
                err,
                trial.detail,
            )
            writer.writerow(as_text(str(cell)) for cell in cells)


def _show_gains(device: Device, tuned: Sequence[tuple[Shape, Row]]) -> None:
    output.show_table(
        f"Gains on {device}",
        ("shape (MxNxK)", ">calls", ">torch us", ">tuned us", ">gain", "back end"),
        (
            (
                str(shape.problem), str(shape.calls),
                *("" if us is None else f"{us:.2f}" for us in (row.evidence.torch_us, row.evidence.us)),
                f"{gain:.2f}x" if (gain := _gain(row)) else "", row.solution.brief,
            )
            for shape, row in tuned
        ),
    )  # fmt: skip
    timed = [(shape.calls * (row.evidence.us or 0.0), gain) for shape, row in tuned if (gain := _gain(row))]
    if total := sum(us for us, _ in timed):
        show(
            f"Geometric mean {statistics.geometric_mean([gain for _, gain in timed]):.2f}x; "
            f"{sum(us * gain for us, gain in timed) / total:.2f}x in total time, weighted by calls."
        )

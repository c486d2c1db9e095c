"""`aiter-gemm tune`: what to tune and in which order, saving as it goes."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from aiter_gemm.backends import running_versions
from aiter_gemm.backends.triton.cost.model import peak_bandwidth
from aiter_gemm.core import wording
from aiter_gemm.core.backend import Backend
from aiter_gemm.core.device import Device, identify
from aiter_gemm.core.errors import InputError
from aiter_gemm.core.problem import Problem
from aiter_gemm.dispatch import state
from aiter_gemm.dispatch.select import staleness
from aiter_gemm.tables.index import Index
from aiter_gemm.tables.rows import Row, Shape, Table
from aiter_gemm.tables.versions import conflict
from aiter_gemm.tables.write import read_existing, update_table
from aiter_gemm.testing import products

from .. import coverage, output
from ..fitting import measurements
from ..output import say, show
from ..shapes import for_device
from . import importance, progress
from .pool import Pool
from .schedule import Compiled, Event, Finished

# The column and the cell that mark a row which had only a few rivals. A whole search replaces it.
BY_WARMUP = "tuned_by", "warmup"


def tune(
    listed: Sequence[Shape],
    pool: Pool,
    backends: Sequence[Backend],
    table: Path,
    *,
    counted: Sequence[Shape] = (),
    again: bool = False,
    timeout: float = 120,
    budget: float | None = None,
    profile: Path | None = None,
    verbose: bool = False,
    name: str = "",
) -> bool:
    """Gives a row to each shape in `listed`, and to enough of `counted` to serve the rest.

    Returns whether none was skipped, other than for the budget, which is in seconds. Messages call the table `name`.
    """
    started, device = time.monotonic(), pool.device
    name = name or str(table)
    existing = [row for row in read_existing(table).rows if row.device == device]
    output.require_writable(table, "the table")
    # Of two rows with one key, serving takes the first.
    searched = [] if again else [row for row in existing if BY_WARMUP not in row.extras]
    saved = {row.problem: row for row in reversed(pool.ask(_current, searched) if searched else [])}
    planned = _plan(listed, counted, existing, device, is_ordered=bool(counted) or budget is not None)
    costs = importance.totals(planned, device)
    rows = {shape.problem: saved[shape.problem] for shape in costs if shape.problem in saved}
    if rows:
        say(f"{_some_are(len(rows), len(costs))} already in {name}; pass --all to tune such shapes again.")
    wanted, remarks = pool.ask(_tunable, [shape for shape in costs if shape.problem not in rows], backends)
    for remark in remarks:
        say(remark)
    if wanted:
        say(f"Tuning {wording.counted(len(wanted), 'shape')} on {pool.size} x {device}")

    deadline, done = started + (float("inf") if budget is None else budget), 0
    said: set[str] = set()
    bandwidth = pool.ask(peak_bandwidth) if wanted and device.is_gpu else 0
    try:
        with contextlib.closing(pool.tune(wanted, backends, timeout)) as steps, _bar() as bar:
            for event in _finished(steps, deadline, bar, len(wanted)):
                if isinstance(event.outcome, Row):
                    # A row inherits the cells that it lacks from the one that it replaces.
                    update_table(table, Table("", [event.outcome._replace(extras=((BY_WARMUP[0], ""),))]))
                    rows[event.shape.problem] = event.outcome
                    times = ((trial.solution, trial.us) for trial in event.trials if trial.verdict == "ok")
                    measurements.keep(event.outcome, times, bandwidth)
                if profile is not None:
                    progress.append_profile(profile, device, event)
                done += 1
                progress.report_trials(event, verbose, said)
                progress.report_outcome(f"[{done}/{len(wanted)}]", event)
    except KeyboardInterrupt:
        say(f"Interrupted. Finished shapes are saved in {name}; tune again without --all to do the rest.")
        raise
    served = importance.totals(_within_limits(planned, rows), device)
    if rows:
        progress.show_gains(device, [(shape, rows[shape.problem]) for shape in served])
        show(f"{_some_are(len(rows), len(costs))} in {name} ({time.monotonic() - started:.0f} s).")
        show(_coverage([*listed, *counted], table, device))
    put_off = len(wanted) - done if time.monotonic() >= deadline else 0
    if put_off and not done:
        say("The budget was spent before any shape was finished; give a larger one.")
        return False
    if put_off:
        rest = "the rest keep any rows that they had" if again else "tune again to do the rest"
        show(f"The budget is spent, with {wording.counted(put_off, 'shape')} to go; {rest}.")
    return len(rows) + put_off == len(costs)


def _some_are(some: int, total: int) -> str:
    return f"{some:,} of {wording.counted(total, 'shape')} {'is' if some == 1 else 'are'}"


def _coverage(shapes: Sequence[Shape], table: Path, device: Device) -> str:
    """With this table beside those in force, as `report --table` has it."""
    tables = [read_existing(table)]
    with contextlib.suppress(InputError):  # A variable that names a missing table must not spoil a finished run.
        tables += state.index().tables
    index = Index(tables)
    sources = [(shape, coverage.served_by(index, device, shape)[0]) for shape in for_device(shapes, device.arch)]
    return coverage.sentence(sources, device)


def _plan(
    listed: Sequence[Shape], counted: Sequence[Shape], existing: Sequence[Row], device: Device, is_ordered: bool
) -> importance.Served:
    """The pairs of `rows_for`, in the order in which to tune their rows."""
    listed, counted = for_device(listed, device.arch), for_device(counted, device.arch)
    # Rows that are stale or to be tuned again count too, as they would stay and go on taking their calls.
    planned = importance.rows_for(counted, listed, (Shape(row.problem, row.lda, row.ldb) for row in existing), device)
    costs = {row.problem: cost for row, cost in importance.totals(planned, device).items()}
    if len(costs) < (given := len({shape.problem for shape in (*listed, *counted)})):
        rows = wording.counted(len(costs), "row")
        say(f"{rows} will serve the {given:,} shapes, at nearby values of M; --every-m tunes them all.")
    return sorted(planned, key=lambda pair: -costs[pair[0].problem]) if is_ordered else planned


def _within_limits(planned: importance.Served, rows: dict[Problem, Row]) -> importance.Served:
    """What the finished rows serve. Says how many shapes they turn away."""
    finished = [(row, shape) for row, shape in planned if row.problem in rows]
    served = [(row, shape) for row, shape in finished if not rows[row.problem].turns_away(shape.problem)]
    if left := len(finished) - len(served):
        shapes = wording.counted(left, "shape lies below its row's min_M", "shapes lie below the min_M of their rows")
        say(f"{shapes}. The default rule serves such shapes, unless --every-m tunes them.")
    return served


def _bar() -> Progress:
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=output.errors, transient=True, disable=not output.errors.is_terminal)


def _finished(steps: Iterator[list[Event]], deadline: float, bar: Progress, total: int) -> Iterator[Finished]:
    task = bar.add_task("Tuning", total=total)
    for events in steps:
        for event in events:
            if isinstance(event, Compiled):
                known = wording.counted(event.known, "kernel")
                bar.update(task, description=f"Tuning ({event.done} of {known} compiled)")
            else:
                yield event
                bar.advance(task)
        if time.monotonic() >= deadline:
            return


def _current(place: torch.device, rows: Sequence[Row]) -> list[Row]:
    """Rows that were measured with other versions still serve, but tuning gives them company."""
    running = running_versions(place)
    return [row for row in rows if staleness(row, place) is None and not conflict(row.libver, running)]


def _tunable(
    place: torch.device, shapes: Sequence[Shape], backends: Sequence[Backend]
) -> tuple[list[Shape], list[str]]:
    """Also says why the other shapes are skipped, and which back ends take none."""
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
    remarks = [
        f"Skipped {first.problem}{f' and {len(others)} more' if others else ''}: {reason}"
        for reason, (first, *others) in skipped.items()
    ]
    for backend in backends:
        if (each := refusals[backend.name]) and all(each) and place.type == "cuda" and backend.runs_on(identify(place)):
            remarks.append(f"Not trying {backend.name}: {each[0]}")
    return tunable, remarks

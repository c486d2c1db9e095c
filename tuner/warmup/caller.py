"""The part that runs in the serving process. It touches none of the caller's tensors, and times nothing."""

import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import torch

from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.backend import Backend
from aiter_gemm.core.device import Device, identify
from aiter_gemm.core.errors import InputError
from aiter_gemm.core.problem import Problem
from aiter_gemm.core.warning import logger, printable, warn_once
from aiter_gemm.core.wording import counted
from aiter_gemm.dispatch import layers, recording, state, tally
from aiter_gemm.ops.warmup import Start, Weight
from aiter_gemm.tables.rows import Row, Shape
from aiter_gemm.tables.write import read_existing, require_updatable
from aiter_gemm.testing import products

from ..output import require_writable
from ..tuning.destination import default_table
from . import attempts, child
from .shortlist import Shortlisted, wins_near
from .sizes import missing

_WIND_DOWN_SECONDS = 2  # of the budget, in which the child ends its workers and so frees the device's memory
_HUNG_AFTER = 20, 120  # seconds, at least and at most; between them, a third of the budget
# Under `aiter-gemm run`, the tuner would time our hook as torch's function.
_NOT_INHERITED = tally.FOLDER_VARIABLE, *recording.VARIABLES
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; from {child.__name__} import main; main()"

# The budget that each shape has had. A model's layers would otherwise each spend one on what the first left undone.
_tried: dict[tuple[Device, Problem], float] = {}


def tune(
    weights: Sequence[Weight], sizes: Sequence[int] | None, budget: float, started: float, start: Start | None = None
) -> None:
    """Tunes as many shapes as fit in `budget` seconds from `started`, and puts their rows in force."""
    for device in dict.fromkeys(weight.sample.device for weight in weights):
        own = [weight for weight in weights if weight.sample.device == device]
        before, known = time.monotonic(), _catch_up(device)
        shapes = _wanted(own, sizes, budget, start)
        started += time.monotonic() - before  # That readied and tried the rows there are, as any warm-up would.
        if not shapes:
            continue
        place, (table, _) = own[0].sample.place, default_table(device)
        require_writable(table, "the table")
        require_updatable(table)
        undone = _tune_on_one_card(shapes, place, table, known, budget, started, start) if budget > 0 else shapes
        if start:
            attempts.note(undone, table, place, start.budget)


def _catch_up(device: Device) -> list[Row]:
    """The rows of the table, now in force: another process may have tuned since this one read it."""
    try:
        table = default_table(device)[0].resolve()
        known = read_existing(table).rows
    except InputError:  # That matters only if there is something to tune.
        return []
    in_force = (row for each in state.index().tables if Path(each.file).resolve() == table for row in each.rows)
    if not set(map(child.identity, known)) <= set(map(child.identity, in_force)):
        _reread_tables()
    return known


def _wanted(weights: Sequence[Weight], sizes: Sequence[int] | None, budget: float, start: Start | None) -> list[Shape]:
    device, place = weights[0].sample.device, weights[0].sample.place
    shapes = []
    for shape in missing(weights, sizes, bool(start and start.own_first)):
        if reason := products.unsupported(shape, place):
            warn_once(("tune", reason), f"warm-up cannot tune {shape.problem}: {reason}")
        elif _tried.get((device, shape.problem), -math.inf) < budget:
            shapes.append(shape)
    return attempts.untried(shapes, default_table(device)[0], place, start.budget) if start and shapes else shapes


def _tune_on_one_card(
    shapes: list[Shape], place: torch.device, table: Path, known: list[Row], budget: float, started: float,
    start: Start | None,
) -> list[Shape]:  # fmt: skip
    """Returns the shapes that have had their chance, and have no row."""
    device = identify(place)
    rows = [row for each in state.index().tables for row in each.rows]
    wins = {shape.problem: wins_near(shape.problem, device, rows) for shape in shapes}
    backends = [cast(Backend, Shortlisted(backend, wins)) for backend in BACKENDS.values()]
    _say(f"tuning {counted(len(shapes), 'shape')} for up to {round(budget, 1):g} s, into {table}")
    if place.type == "cuda":
        torch.cuda.current_stream(place).synchronize()  # The caller's own work would be timed too.
    with tempfile.TemporaryDirectory(prefix="aiter_gemm_") as folder:
        request = child.Request(
            shapes, place, device, backends, table, known, started + budget - min(_WIND_DOWN_SECONDS, budget / 10),
            min(max(budget / 3, _HUNG_AFTER[0]), _HUNG_AFTER[1]), Path(folder, "skipped"), _unit(place),
        )  # fmt: skip
        request.skipped.touch()
        try:
            failure = _run_child(request, Path(folder), started + budget)
        finally:
            _reread_tables()
        skipped = request.skipped.read_text(encoding="utf-8").splitlines()
    _tried.update({(device, shape.problem): budget for shape in shapes})
    new = child.new_problems(request)
    undone = [shape for shape in shapes if shape.problem not in new]
    how = "a larger --budget" if start else "the next start or a larger budget"
    rest = f"; {how} goes on" if len(skipped) < len(undone) and not failure else ""
    done = len(shapes) - len(undone)
    _say(f"new rows for {done} of {counted(len(shapes), 'shape')} after {time.monotonic() - started:.0f} s{rest}")
    if skipped:
        more = f", and {len(skipped) - 1} more" if len(skipped) > 1 else ""
        warn_once(skipped[0], f"warm-up did not tune {skipped[0]}{more}")
    if failure:
        warn_once(failure, f"warm-up tuning stopped early ({failure}). Shapes with no row follow the default rule.")
    return [] if failure else undone


def _unit(place: torch.device) -> str:
    """A name for the card that all processes agree on, whichever cards each can see."""
    return str(torch.cuda.get_device_properties(place).uuid) if place.type == "cuda" else place.type


def _run_child(request: child.Request, folder: Path, deadline: float) -> str | None:
    """Returns why it failed, if it did. To run out of time is no failure."""
    (folder / "request").write_bytes(pickle.dumps(request))
    command = [sys.executable, "-c", _BOOTSTRAP, str(folder / "request"), *map(str, sys.path)]
    environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    if request.place.type == "cpu":  # The winner depends on the number of threads.
        environment["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    with (folder / "log").open("wb") as log:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
            )
        except OSError as error:
            return f"cannot start {sys.executable}: {error.strerror}"
    with process:
        try:
            status = process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            status = 0
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
    lines = (folder / "log").read_text(errors="replace").strip().splitlines()
    for line in lines:
        logger().debug("%s", line)
    if status < 0:
        return f"its process died: {signal.strsignal(-status)}"
    return (lines[-1] if lines else f"exit status {status}") if status else None


def _reread_tables() -> None:
    layers.note_change_on_disk()
    state.drop_plans()


def _say(message: str) -> None:
    """A start that takes a minute longer should say why."""
    print(f"aiter_gemm: {printable(message)}", file=sys.stderr, flush=True)

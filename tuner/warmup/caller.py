"""The part that runs in the serving process. It touches none of the caller's tensors, and times nothing."""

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
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import Problem
from aiter_gemm.core.warning import logger, printable, warn_once
from aiter_gemm.dispatch import layers, state
from aiter_gemm.ops.warmup import Weight
from aiter_gemm.tables.rows import Shape
from aiter_gemm.tables.write import read_existing, require_updatable
from aiter_gemm.testing import products

from ..output import require_writable
from ..tuning.destination import default_table
from . import child
from .shortlist import Shortlisted, wins_near
from .sizes import missing

_WIND_DOWN_SECONDS = 2  # of the budget, in which the child ends its workers and so frees the device's memory
_HUNG_AFTER = 20, 120  # seconds, at least and at most; between them, a third of the budget
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; from {child.__name__} import main; main()"

# The budget that each shape has had. A model's layers would otherwise each spend one on what the first left undone.
_tried: dict[tuple[Device, Problem], float] = {}


def tune(weights: Sequence[Weight], sizes: Sequence[int] | None, budget: float, started: float) -> None:
    """Tunes as many shapes as fit in `budget` seconds from `started`, and puts their rows in force."""
    for device in dict.fromkeys(weight.sample.device for weight in weights):
        own = [weight for weight in weights if weight.sample.device == device]
        before = time.monotonic()
        is_wanted = bool(_wanted(own, sizes, budget))
        started += time.monotonic() - before  # That readied and tried the rows there are, as any warm-up would.
        if is_wanted:
            _tune_on_one_card(own, sizes, budget, started)


def _wanted(weights: Sequence[Weight], sizes: Sequence[int] | None, budget: float) -> list[Shape]:
    device, place = weights[0].sample.device, weights[0].sample.place
    shapes = []
    for shape in missing(weights, sizes):
        if reason := products.unsupported(shape, place):
            warn_once(("tune", reason), f"warm-up cannot tune {shape.problem}: {reason}")
        elif _tried.get((device, shape.problem), 0) < budget:
            shapes.append(shape)
    return shapes


def _tune_on_one_card(weights: Sequence[Weight], sizes: Sequence[int] | None, budget: float, started: float) -> None:
    device, place = weights[0].sample.device, weights[0].sample.place
    table, _ = default_table(device)
    require_writable(table, "the table")
    require_updatable(table)
    known = read_existing(table).rows
    _reread_tables()  # Another process may have tuned since this one read them.
    if not (shapes := _wanted(weights, sizes, budget)):
        return
    rows = [row for each in state.index().tables for row in each.rows]
    wins = {shape.problem: wins_near(shape.problem, device, rows) for shape in shapes}
    backends = [cast(Backend, Shortlisted(backend, wins)) for backend in BACKENDS.values()]
    _say(f"tuning {len(shapes)} shapes for up to {budget:g} s, into {table}")
    if place.type == "cuda":
        torch.cuda.current_stream(place).synchronize()  # The caller's own work would be timed too.
    with tempfile.TemporaryDirectory(prefix="aiter_gemm_") as folder:
        request = child.Request(
            shapes, place, device, backends, table, known, started + budget - min(_WIND_DOWN_SECONDS, budget / 10),
            min(max(budget / 3, _HUNG_AFTER[0]), _HUNG_AFTER[1]), Path(folder, "skipped"),
        )  # fmt: skip
        request.skipped.touch()
        try:
            failure = _run_child(request, Path(folder), started + budget)
        finally:
            _reread_tables()
        skipped = request.skipped.read_text(encoding="utf-8").splitlines()
    _tried.update({(device, shape.problem): budget for shape in shapes})
    done = len(child.new_problems(request).intersection(shape.problem for shape in shapes))
    rest = "; the next start or a larger budget goes on" if done + len(skipped) < len(shapes) and not failure else ""
    _say(f"{done} of {len(shapes)} shapes have new rows after {time.monotonic() - started:.0f} s{rest}")
    if skipped:
        more = f", and {len(skipped) - 1} more" if len(skipped) > 1 else ""
        warn_once(skipped[0], f"warm-up did not tune {skipped[0]}{more}")
    if failure:
        warn_once(failure, f"warm-up tuning stopped early ({failure}). Shapes with no row follow the default rule.")


def _run_child(request: child.Request, folder: Path, deadline: float) -> str | None:
    """Returns why it failed, if it did. To run out of time is no failure."""
    (folder / "request").write_bytes(pickle.dumps(request))
    command = [sys.executable, "-c", _BOOTSTRAP, str(folder / "request"), *map(str, sys.path)]
    environment = dict(os.environ)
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

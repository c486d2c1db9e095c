"""Runs the tuner's workers from a new interpreter.

The caller cannot start them itself: a daemonic process may have no children, and each worker would import the
caller's script again. It also keeps the tuner's changes to torch's settings, and its crashes, away from the caller.
"""

import os
import pickle
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from aiter_gemm.core.backend import Backend
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import Problem
from aiter_gemm.tables.files import locked
from aiter_gemm.tables.rows import Row, Shape, Table
from aiter_gemm.tables.write import read_existing, update_table

from ..machine import usable_cores
from ..tuning import progress
from ..tuning.schedule import Finished
from ..tuning.tune import BY_WARMUP
from .claims import Claims
from .verdict import WarmupScheduler

_MAX_CORES = 16
_SHAPES_AHEAD = 6  # enough to keep the compilers busy, and few enough to leave some for other ranks
_POLL_SECONDS = 0.2


class Request(NamedTuple):
    shapes: Sequence[Shape]
    place: torch.device
    device: Device
    backends: Sequence[Backend]
    table: Path
    known: Sequence[Row]  # what the table held when the shapes were chosen
    deadline: float  # by `time.monotonic`, which all of a machine's processes share
    timeout: float
    skipped: Path  # gets a line for each shape that is given up
    unit: str  # names the card


def identity(row: Row) -> tuple[object, ...]:
    return row.key, row.solution, row.libver, row.evidence


def new_problems(request: Request) -> set[Problem]:
    """Those that have been given a row since the request was made, by any process."""
    known = set(map(identity, request.known))
    rows = read_existing(request.table).rows
    return {row.problem for row in rows if row.device == request.device and identity(row) not in known}


def main() -> None:
    """The request is in the file that the first argument names."""
    threading.Thread(target=_exit_with_caller, daemon=True).start()
    request: Request = pickle.loads(Path(sys.argv[1]).read_bytes())
    table = request.table.resolve()
    # Ranks on one card take turns, so that none disturbs another's timing. Ranks on several divide the shapes.
    with locked(table.with_name(f"{table.name}.warmup-{request.unit}")):
        _tune(request, Claims(table))
    os._exit(0)  # The caller is waiting, and torch is slow to unload.


def _exit_with_caller() -> None:
    os.read(0, 1)  # Nothing is ever sent, so this waits for the pipe to close.
    os._exit(1)


def _tune(request: Request, claims: Claims) -> None:
    scheduler = WarmupScheduler(request.place, request.backends, request.timeout, min(usable_cores(), _MAX_CORES))
    waiting, under_way = list(request.shapes), 0
    said: set[str] = set()
    try:
        while (waiting or under_way) and time.monotonic() < request.deadline:
            if waiting and under_way < _SHAPES_AHEAD:
                taken, waiting = claims.take(waiting, _SHAPES_AHEAD - under_way, lambda: new_problems(request))
                scheduler.upcoming += taken
                under_way += len(taken)
            if not under_way:  # Other ranks have the rest. Their rows are worth the wait, and they may die.
                time.sleep(_POLL_SECONDS * bool(waiting))
                continue
            for event in scheduler.advance():
                if isinstance(event, Finished):
                    _keep(event, request)
                    claims.release(event.shape)
                    under_way -= 1
                    progress.report_trials(event, True, said)
                    progress.report_outcome("Warm-up:", event)
    finally:
        scheduler.stop()


def _keep(finished: Finished, request: Request) -> None:
    if isinstance(outcome := finished.outcome, Row):
        update_table(request.table, Table("", [outcome._replace(extras=(BY_WARMUP,))], extra_columns=BY_WARMUP[:1]))
    else:
        with request.skipped.open("a", encoding="utf-8") as file:
            print(f"{finished.shape.problem}: {' '.join(outcome.reason.split())}", file=file)

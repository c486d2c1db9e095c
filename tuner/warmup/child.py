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
from ..tuning.schedule import Finished, Scheduler
from ..tuning.tune import BY_WARMUP

_MAX_CORES = 16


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


def new_problems(request: Request) -> set[Problem]:
    """Those that have been given a row since the request was made, by any process."""

    def identity(row: Row) -> tuple[object, ...]:
        return row.key, row.solution, row.libver, row.evidence

    known = set(map(identity, request.known))
    rows = read_existing(request.table).rows
    return {row.problem for row in rows if row.device == request.device and identity(row) not in known}


def main() -> None:
    """The request is in the file that the first argument names."""
    threading.Thread(target=_exit_with_caller, daemon=True).start()
    request: Request = pickle.loads(Path(sys.argv[1]).read_bytes())
    # Ranks take turns. They then share their rows, and none disturbs another's timing.
    with locked(request.table.resolve().with_name(f"{request.table.name}.warmup")):
        done = new_problems(request)
        _tune([shape for shape in request.shapes if shape.problem not in done], request)
    os._exit(0)  # The caller is waiting, and torch is slow to unload.


def _exit_with_caller() -> None:
    os.read(0, 1)  # Nothing is ever sent, so this waits for the pipe to close.
    os._exit(1)


def _tune(shapes: Sequence[Shape], request: Request) -> None:
    scheduler = Scheduler([request.place], request.backends, request.timeout, min(usable_cores(), _MAX_CORES))
    scheduler.upcoming += shapes
    said: set[str] = set()
    try:
        while scheduler.is_busy and time.monotonic() < request.deadline:
            for event in scheduler.advance():
                if isinstance(event, Finished):
                    _keep(event, request)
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

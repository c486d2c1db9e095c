"""Counts calls by shape, and keeps the counts in a folder that `aiter-gemm tune` reads.

Each process has a file of its own. A new shape is appended before its first call runs, and a thread replaces the
file with fresh counts every second. So a process that is killed loses no shape, and at most a second's counts.
"""

import atexit
import contextlib
import errno
import multiprocessing.util
import os
import socket
import threading
import uuid
from collections.abc import Callable
from pathlib import Path

import torch

from ..core import environment
from ..core.call import Call, Plan
from ..core.errors import InputError
from ..core.operands import Operands
from ..core.warning import warn_once
from ..tables import sources
from ..tables.rows import Shape
from ..tables.write import recording_text, replace_file

SAVE_SECONDS = 1.0


class Recorder:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        """Raises `InputError` if the folder cannot be used."""
        if not os.fspath(folder):
            raise InputError("the folder for the recording has an empty name")
        self.folder = Path(os.path.expanduser(folder)).resolve()
        if sources.is_inside_package(self.folder):
            raise InputError(f"{folder}: this is inside the package, where an upgrade would lose it; record elsewhere")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{folder}: cannot create a folder for the recording ({error.strerror})") from None
        if not os.access(self.folder, os.W_OK | os.X_OK):
            raise InputError(f"{folder}: no permission to write the recording here")
        self.start_afresh()

    def start_afresh(self) -> None:
        host = "".join(filter(str.isalnum, socket.gethostname()))
        self._path = self.folder / f"{host}_{os.getpid()}_{uuid.uuid4().hex[:8]}.csv"
        self._calls: dict[Shape, int] = {}
        self._is_saved = True
        self._counting, self._writing = threading.Lock(), threading.Lock()
        self._closed = threading.Event()

    def count(self, shape: Shape) -> None:
        with self._counting:
            self._is_saved = False
            if shape in self._calls:
                self._calls[shape] += 1
                return
            self._calls[shape] = 1
            is_first = len(self._calls) == 1
        if is_first:
            self._keep_saving()
        self._write(lambda: self._append(shape))

    def save(self) -> None:
        self._write(self._replace)

    def close(self) -> None:
        self._closed.set()
        atexit.unregister(self.save)
        self.save()

    def _keep_saving(self) -> None:
        def every_second() -> None:
            while not self._closed.wait(SAVE_SECONDS):
                self.save()

        atexit.register(self.save)
        # A worker that multiprocessing has forked runs these as it ends, and no `atexit` function.
        multiprocessing.util.Finalize(self, self.save, exitpriority=0)
        with contextlib.suppress(RuntimeError):  # No thread starts while Python is shutting down.
            threading.Thread(target=every_second, name="aiter_gemm recording", daemon=True).start()

    def _write(self, write: Callable[[], None]) -> None:
        """A full disk must not stop a server. The counts stay in memory, and the next save tries again."""
        try:
            with self._writing:
                write()
        except OSError as error:
            self._is_saved = False
            warn_once(self._path, f"{self._path}: cannot write the recording ({error.strerror}); will keep trying")

    def _append(self, shape: Shape) -> None:
        if not self._path.exists():
            self._replace()
        elif not self._is_saved:  # Otherwise a save has just included it.
            row = recording_text([shape]).partition("\n")[2].encode()
            with self._path.open("ab", buffering=0) as file:
                end = file.tell()
                if file.write(row) < len(row):  # Half a row would make the file unreadable.
                    file.truncate(end)
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _replace(self) -> None:
        with self._counting:
            if self._is_saved:
                return
            self._is_saved = True
            calls = list(self._calls.items())
        self.folder.mkdir(parents=True, exist_ok=True)
        replace_file(self._path, recording_text(shape._replace(calls=count) for shape, count in calls))


active: list[Recorder] = []


def asking_variable() -> str | None:
    """The environment variable that asks for a recording, if any does."""
    return next(filter(environment.is_on, ("AITER_GEMM_RECORD", "AITER_TUNE_GEMM")), None)


def counting(plan: Plan, call: Call) -> Plan:
    """`plan`, counted by the recordings that are on. Plans are made anew when one starts or ends."""
    if not all(call.problem[:3]):
        return plan
    problem = call.problem
    strides = (
        matrix.strides[major == "mn"] if matrix.strides[major != "mn"] == 1 else 0
        for matrix, major in ((call.x, problem.a_major), (call.w, problem.b_major))
    )
    lda, ldb = strides
    # The strides of 4-bit values count the integers that hold them.
    shape = Shape.laid_out(problem, lda * (problem.dtype != "fp4"), ldb * (problem.wdtype not in ("fp4", "int4")))

    def counted(operands: Operands) -> torch.Tensor:
        for recorder in tuple(active):
            recorder.count(shape)
        return plan(operands)

    return counted


def _after_fork() -> None:
    for recorder in active:
        recorder.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

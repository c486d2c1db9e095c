"""Counts calls by shape, and keeps the counts in a folder that `aiter-gemm tune` reads.

Each process has a file of its own. A new shape is appended before its first call runs, and every second a thread
writes the counts that have changed into their cells. So a process that is killed loses no shape, and at most a
second's counts.
"""

import atexit
import contextlib
import itertools
import multiprocessing.util
import os
import socket
import threading
import time
import uuid
from pathlib import Path

import torch

from ..core import environment
from ..core.call import Call, Plan
from ..core.errors import InputError
from ..core.operands import Operands
from ..core.threads import after_fork
from ..core.warning import warn_once
from ..tables import sources
from ..tables.files import replace_file
from ..tables.rows import Shape
from ..tables.write import recording_text

VARIABLES = "AITER_GEMM_RECORD", "AITER_TUNE_GEMM"
SAVE_SECONDS = 1.0
_STARTED = time.time()
_COUNT_WIDTH = 15  # Counts are padded, so that one can grow without moving the rows below it.


class Recorder:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        """Raises `InputError` if the folder cannot be used."""
        if not os.fspath(folder):
            raise InputError("the folder for the recording has an empty name")
        self.folder = sources.with_home(folder).resolve()
        if sources.is_inside_package(self.folder):
            raise InputError(f"{folder}: this is inside the package, where an upgrade would lose it; record elsewhere")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{folder}: cannot create a folder for the recording ({error.strerror})") from None
        if not os.access(self.folder, os.W_OK | os.X_OK):
            raise InputError(f"{folder}: no permission to write the recording here")
        self.users = 0
        self.start_afresh()

    def start_afresh(self) -> None:
        host = "".join(filter(str.isalnum, socket.gethostname()))
        self._path = self.folder / f"{host}_{os.getpid()}_{uuid.uuid4().hex[:8]}.csv"
        self._calls: dict[Shape, int] = {}
        self._unsaved: dict[Shape, None] = {}  # in order of arrival
        self._cells: dict[Shape, int] = {}  # where each count is in the file
        self._size: int | None = None  # of the file, if it is as this process left it
        self._counting, self._writing = threading.Lock(), threading.Lock()
        self._closed = threading.Event()

    def count(self, shape: Shape) -> None:
        with self._counting:
            self._unsaved[shape] = None
            if shape in self._calls:
                self._calls[shape] += 1
                return
            self._calls[shape] = 1
            is_first = len(self._calls) == 1
        if is_first:
            self._keep_saving()
        self.save()

    def save(self) -> None:
        """A full disk must not stop a server. The counts stay in memory, and the next save tries again."""
        with self._writing:
            with self._counting:
                changed, self._unsaved = {shape: self._calls[shape] for shape in self._unsaved}, {}
            try:
                if changed and not self._update(changed):
                    self._write_anew()
                return
            except OSError as error:
                cause = error.strerror
                with self._counting:
                    self._unsaved = dict.fromkeys(changed) | self._unsaved
        warn_once(self._path, f"{self._path}: cannot write the recording ({cause}); will keep trying")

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

    def _update(self, changed: dict[Shape, int]) -> bool:
        """Fails if the file is gone or edited, or if its file system only takes whole files."""
        size, self._size = self._size, None
        if size is None:
            return False
        with contextlib.suppress(OSError), self._path.open("r+b", buffering=0) as file:
            if file.seek(0, os.SEEK_END) != size:
                return False
            for shape, count in changed.items():
                if shape in self._cells:
                    file.seek(self._cells[shape])
                    file.write(_count_cell(count))
                    continue
                (row,) = _lines({shape: count})[1:]
                file.seek(size)
                if file.write(row) < len(row):  # Half a row would make the file unreadable.
                    file.truncate(size)
                    return False
                size += len(row)
                self._cells[shape] = size - len(_count_cell(count))
            file.close()  # A network file system reports its errors here.
            self._size = size
        return self._size is not None

    def _write_anew(self) -> None:
        with self._counting:
            calls = dict(self._calls)
        lines = _lines(calls)
        self.folder.mkdir(parents=True, exist_ok=True)
        replace_file(self._path, b"".join(lines).decode())
        ends = list(itertools.accumulate(map(len, lines)))
        self._cells = {shape: end - len(_count_cell(0)) for shape, end in zip(calls, ends[1:], strict=True)}
        self._size = ends[-1]


def _count_cell(count: int) -> bytes:
    return b"%*d\n" % (_COUNT_WIDTH, count)


def _lines(calls: dict[Shape, int]) -> list[bytes]:
    """The header, and a row for each shape."""
    header, *rows = recording_text(calls).encode().splitlines(keepends=True)
    starts = (row[: row.rindex(b",") + 1] for row in rows)
    return [header, *(start + _count_cell(count) for start, count in zip(starts, calls.values(), strict=True))]


active: list[Recorder] = []
_lock = threading.Lock()


def join(folder: str | os.PathLike[str]) -> Recorder:
    """The folder's recorder, which goes on until all who joined it have left. Two would count each call twice."""
    new = Recorder(folder)
    with _lock:
        recorder = next((each for each in active if each.folder == new.folder), new)
        recorder.users += 1
        if recorder is new:
            active.append(new)
    return recorder


def leave(recorder: Recorder) -> None:
    with _lock:
        recorder.users -= 1
        is_last = not recorder.users
        if is_last and recorder in active:
            active.remove(recorder)
    if is_last:
        recorder.close()
    else:
        recorder.save()


def asking_variable() -> str | None:
    """The environment variable that asks for a recording, if any does."""
    return next(filter(environment.is_on, VARIABLES), None)


def has_grown(folder: Path, since: float) -> bool:
    """Whether any process has recorded there since that time."""
    with contextlib.suppress(InputError, OSError):
        return any(path.stat().st_mtime >= since for path in sources.files_in(folder))
    return False


def remark_if_empty() -> str | None:
    """For a process that ends with no product behind it. Its workers may have had them all."""
    if not (asked := asking_variable()) or multiprocessing.parent_process():
        return None
    with contextlib.suppress(InputError):
        if has_grown(sources.recording_folder(), _STARTED):
            return None
    return (
        f"{asked} is set, but no product was routed, so nothing was recorded. "
        "Start the program with `aiter-gemm run --record DIR --`, or patch its model."
    )


def shape_of(call: Call) -> Shape:
    problem = call.problem
    sides = (call.x, problem.a_major, problem.dtype), (call.w, problem.b_major, problem.wdtype)
    lda, ldb = (
        # The strides of 4-bit values count the integers that hold them.
        matrix.strides[major == "mn"] if matrix.strides[major != "mn"] == 1 and dtype not in ("fp4", "int4") else 0
        for matrix, major, dtype in sides
    )
    return Shape.laid_out(problem, lda, ldb)


def counting(plan: Plan, call: Call) -> Plan:
    """`plan`, counted by the recordings that are on. Plans are made anew when one starts or ends."""
    if not all(call.problem[:3]):
        return plan
    shape = shape_of(call)

    def counted(operands: Operands) -> torch.Tensor:
        for recorder in tuple(active):
            recorder.count(shape)
        return plan(operands)

    return counted


@after_fork
def _start_afresh() -> None:
    global _lock
    _lock = threading.Lock()
    for recorder in active:
        recorder.start_afresh()

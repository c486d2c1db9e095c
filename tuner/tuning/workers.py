"""A child process that runs one job at a time, and may crash or hang without harm to its parent."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from .search import summary

# A new worker may first have to import torch, which is not the job's fault.
_START_SECONDS = 120


class Ended(NamedTuple):
    verdict: str  # "ok", "crashed" or "hung"
    detail: str = ""


def _serve(connection: Any, background: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if background:
        os.nice(10)
    try:
        while True:
            job, arguments = connection.recv()
            connection.send(None)  # A sign of life, from which the timeout counts.
            try:
                for event in job(*arguments) or ():
                    connection.send(event)
            except Exception as error:
                connection.send(Ended("crashed", summary(error)))
                break
            connection.send(Ended("ok"))
    finally:
        os._exit(1)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)


def _context() -> Any:
    if torch.version.hip:  # HIP can fail to allocate in a child of a process that has merely loaded it.
        return multiprocessing.get_context("spawn")
    # A fork server imports torch once, so that workers start and restart quickly, with no GPU state.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "triton"])
    return context


class Worker:
    """A job is a generator function. What it yields comes back from `events`, followed by one `Ended`."""

    def __init__(self, timeout: float, background: bool = False) -> None:
        self.task: Any = None  # the caller's note of what is running; None when idle
        self._timeout = timeout
        self._background = background
        self._process: Any = None
        self._connection: Any = None
        self._deadline = 0.0

    def submit(self, task: Any, job: Callable[..., Any], *arguments: Any) -> None:
        if self._process is None or not self._process.is_alive():
            self.stop()
            context = _context()
            self._connection, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self._background), daemon=True)
            process.start()
            self._process = process
            theirs.close()
        self.task = task
        self._deadline = time.monotonic() + self._timeout + _START_SECONDS
        with contextlib.suppress(OSError):  # `events` reports a worker that has just died.
            self._connection.send((job, arguments))

    def events(self) -> Iterator[Any]:
        """Whatever has arrived, without waiting."""
        while self.task is not None:
            if self._connection.poll():
                try:
                    event = self._connection.recv()
                except (EOFError, OSError):
                    event = Ended("crashed", self._cause_of_death())
            elif time.monotonic() > self._deadline:
                event = Ended("hung", f"no answer within {self._timeout:g} s")
            else:
                return
            self._deadline = time.monotonic() + self._timeout
            if isinstance(event, Ended):
                self.task = None
                if event.verdict != "ok":
                    self.stop()
                yield event
                return
            if event is not None:
                yield event

    def _cause_of_death(self) -> str:
        self._process.join(5)
        code = self._process.exitcode or 0
        return f"the worker died ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})"

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join(30)
            self._connection.close()
            self._process = None


def wait_for_any(workers: Iterable[Worker]) -> None:
    """Returns when a busy worker has something to say, or it is time to look at deadlines."""
    busy = [worker._connection for worker in workers if worker.task is not None]
    if busy:
        multiprocessing.connection.wait(busy, timeout=0.2)

"""Spreads tuning over processes: many that compile, and one for each device that checks and times."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from aiter_gemm.core.backend import Backend
from aiter_gemm.core.call import Call
from aiter_gemm.core.problem import Solution
from aiter_gemm.tables.rows import Row, Shape
from aiter_gemm.testing import products

from .search import Running, Skipped, Trial, search
from .workers import Ended, Worker, wait_for_any

_MAX_COMPILERS = 32
_SHAPES_AHEAD = 16  # for each device
_MAX_UNEXPLAINED_FAULTS = 2


class Finished(NamedTuple):
    shape: Shape
    outcome: Row | Skipped
    trials: list[Trial]


class Compiled(NamedTuple):
    done: int
    known: int


Event = Finished | Compiled


@dataclass
class _Task:
    shape: Shape
    builds: dict[Solution, Hashable]
    trials: dict[Solution, Trial] = field(default_factory=dict)
    running: Solution | None = None
    outcome: Row | Skipped | None = None
    unexplained_faults: int = 0


class Compilers:
    """Compiles each distinct binary once, however many shapes use it."""

    def __init__(self, count: int, timeout: float) -> None:
        self.workers = [Worker(timeout, background=True) for _ in range(count)]
        self.results: dict[Hashable, Ended] = {}
        self.wanted: set[Hashable] = set()
        self._queue: deque[tuple[Hashable, Backend, Call, Solution]] = deque()

    def request(self, backends: Sequence[Backend], call: Call) -> dict[Solution, Hashable]:
        builds: dict[Solution, Hashable] = {}
        for backend in backends:
            own = backend.builds(call) if backend.declines(call) is None else {}
            self.enqueue(backend, call, own)
            builds |= own
        return builds

    def enqueue(self, backend: Backend, call: Call, builds: dict[Solution, Hashable]) -> None:
        for solution, key in builds.items():
            if key not in self.wanted:
                self.wanted.add(key)
                self._queue.append((key, backend, call, solution))

    def advance(self) -> None:
        for worker in self.workers:
            key = worker.task
            for ended in worker.events():
                self.results[key] = ended
            if worker.task is None and self._queue:
                key, backend, call, solution = self._queue.popleft()
                worker.submit(key, backend.build, call, solution)


class Scheduler:
    """Tunes the shapes in `upcoming`, in order, for as long as `advance` is called."""

    def __init__(self, places: Sequence[torch.device], backends: Sequence[Backend], timeout: float, cores: int) -> None:
        self.upcoming = deque[Shape]()
        self._waiting = deque[_Task]()
        self._places, self._backends = places, backends
        self._compilers = Compilers(min(_MAX_COMPILERS, max(1, cores - len(places) - 1)), timeout)
        self._workers = [Worker(timeout) for _ in places]

    @property
    def is_busy(self) -> bool:
        return bool(self.upcoming or self._waiting or any(worker.task for worker in self._workers))

    def advance(self) -> list[Event]:
        """Waits a moment for news, and gives idle workers their next jobs."""
        waiting, compilers = self._waiting, self._compilers
        wait_for_any([*self._workers, *compilers.workers])
        while self.upcoming and len(waiting) < _SHAPES_AHEAD * len(self._places):
            shape = self.upcoming.popleft()
            waiting.append(_Task(shape, compilers.request(self._backends, products.call_for(shape, self._places[0]))))
        events: list[Event] = []
        compiled = len(compilers.results)
        compilers.advance()
        if len(compilers.results) > compiled:
            events.append(Compiled(len(compilers.results), len(compilers.wanted)))
        for worker, place in zip(self._workers, self._places, strict=True):
            task = worker.task
            for event in worker.events():
                if _note(task, event):
                    waiting.appendleft(task)
                elif isinstance(event, Ended):
                    events.append(Finished(task.shape, task.outcome, list(task.trials.values())))
            if worker.task is None and waiting and _is_compiled(waiting[0], compilers.results):
                task = waiting.popleft()
                worker.submit(task, search, task.shape, place, self._backends, task.trials)
        return events

    def stop(self) -> None:
        for worker in [*self._workers, *self._compilers.workers]:
            worker.stop()


def _is_compiled(task: _Task, results: dict[Hashable, Ended]) -> bool:
    if not all(key in results for key in task.builds.values()):
        return False
    for solution, key in task.builds.items():
        if results[key].verdict != "ok":
            task.trials[solution] = Trial(solution, results[key].verdict, f"compiling: {results[key].detail}")
    return True


def _note(task: _Task, event: Running | Trial | Row | Skipped | Ended) -> bool:
    """Records a worker's event, and says whether the task must start again in a new worker."""
    if isinstance(event, Running):
        task.running = event.solution
    elif isinstance(event, Trial):
        task.trials[event.solution], task.running = event, None
    elif not isinstance(event, Ended):
        task.outcome = event
    elif task.outcome is None:
        if task.running is not None:
            task.trials[task.running], task.running = Trial(task.running, event.verdict, event.detail), None
            return True
        task.unexplained_faults += 1
        if task.unexplained_faults < _MAX_UNEXPLAINED_FAULTS:
            return True
        task.outcome = Skipped(f"tuning it {event.verdict} twice: {event.detail}")
    return False

"""The four steps from a call to a plan: exact row, nearby M, another card's row, the default rule."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..backends import BACKENDS
from ..core.backend import Backend
from ..core.call import Call, Plan
from ..core.device import Device
from ..core.errors import Declined, NotDuringCapture
from ..core.problem import Solution
from ..tables.index import Index
from ..tables.rows import Row

_DEFAULT_RULE = ("scaled_mm", "torch")


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Explanation:
    """How a call is served."""

    backend: str
    solution: Solution
    row: Location | None
    source: str  # "exact", "neighbour", "sibling", "default" or "forced"
    declined: tuple[str, ...]  # what was preferred but passed over, and why

    def __str__(self) -> str:
        origin = f"{self.source}, {self.row}" if self.row else self.source
        return "\n".join([f"{self.solution} ({origin})", *(f"declined: {each}" for each in self.declined)])


class Miss(NamedTuple):
    row: Row | None  # None for a forced back end
    kind: str  # "stale" or "declined"
    reason: str
    lasting: bool = True

    def __str__(self) -> str:
        return f"{self.row.where}: {self.reason}" if self.row else self.reason


class Choice(NamedTuple):
    plan: Plan
    solution: Solution
    source: str
    row: Row | None
    misses: list[Miss]

    def explanation(self) -> Explanation:
        row = self.row and Location(self.row.file, self.row.line)
        return Explanation(self.solution.backend, self.solution, row, self.source, tuple(map(str, self.misses)))


def staleness(row: Row, device: Device | None) -> str | None:
    """Why this installation cannot use the row. Library versions are compared only if `device` is given."""
    backend = BACKENDS.get(row.solution.backend)
    if backend is None:
        return f"there is no back end {row.solution.backend!r}"
    if reason := backend.invalid(row.solution):
        return reason
    if device is not None and (version := backend.version(device)) and version != row.libver.lower():
        return f"tuned with {row.libver or 'an unnamed library version'}, but this machine has {version}"
    return None


def prepare(backend: Backend, call: Call, solution: Solution | None = None) -> tuple[Plan, Solution]:
    """The plan for a solution, or for the back end's default. Raises `Declined`."""
    if reason := backend.declines(call):
        raise Declined(reason)
    solution = solution or backend.default(call)
    return backend.prepare(call, solution), solution


def default_backend(call: Call) -> Backend:
    """torch's own product for the call. The last of the rule declines nothing."""
    return next(BACKENDS[name] for name in _DEFAULT_RULE if BACKENDS[name].declines(call) is None)


def choose(call: Call, index: Index, forced: Backend | Solution | None = None) -> Choice:
    """Compiles what it must, but launches nothing and reports nothing."""
    if not all(call.problem[:3]):
        plan, solution = prepare(BACKENDS["torch"], call)
        return Choice(plan, solution, "default", None, [])
    misses: list[Miss] = []
    for source, row, backend, wanted in _preferred(call, index, forced):
        if row is not None and (reason := staleness(row, call.device)):
            misses.append(Miss(row, "stale", reason))
            continue
        try:
            return Choice(*prepare(BACKENDS[backend], call, wanted), source, row, misses)
        except Declined as error:
            misses.append(Miss(row, "declined", str(error), lasting=not isinstance(error, NotDuringCapture)))
    return Choice(*prepare(default_backend(call), call), "default", None, misses)


def _preferred(
    call: Call, index: Index, forced: Backend | Solution | None
) -> Iterator[tuple[str, Row | None, str, Solution | None]]:
    rows = functools.partial(index.lookup, call.device, call.problem)
    if forced is None:
        yield from ((source, row, row.solution.backend, row.solution) for source, row in rows())
    elif isinstance(forced, Solution):
        yield "forced", None, forced.backend, forced
    else:
        yield from (
            ("forced", row, forced.name, row.solution) for _, row in rows() if row.solution.backend == forced.name
        )
        yield "forced", None, forced.name, None

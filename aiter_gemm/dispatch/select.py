"""The four steps from a call to a plan: exact row, nearby M, another card's row, the default rule."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from ..backends import BACKENDS, running_version
from ..backends.vendor.proofs.admission import admit
from ..backends.vendor.proofs.trial import steps_of
from ..backends.vendor.rocm import RocmBackend
from ..core.backend import Backend
from ..core.call import Call, Plan
from ..core.errors import BelowMinM, CannotFuse, Declined, InputError, NotDuringCapture, Stale, Unavailable
from ..core.problem import K_GROUPED, Solution
from ..tables import sources
from ..tables.aiter import is_aiter_only
from ..tables.index import Index, reach
from ..tables.rows import Row
from . import invariant, rule

AITER_ONLY = "only aiter has this row's kernel; give the file to `aiter-gemm tune -i` to replace such rows"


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
    row: Row | None  # None for a back end that is forced, or that the default rule prefers
    error: Declined

    def __str__(self) -> str:
        return f"{self.row.where}: {self.error}" if self.row else str(self.error)

    @property
    def lasting(self) -> bool:
        return not isinstance(self.error, NotDuringCapture)


class Choice(NamedTuple):
    plan: Plan
    solution: Solution
    source: str
    row: Row | None
    misses: list[Miss]

    def explanation(self) -> Explanation:
        row = self.row and Location(self.row.file, self.row.line)
        return Explanation(self.solution.backend, self.solution, row, self.source, tuple(map(str, self.misses)))


def staleness(row: Row, place: torch.device | None) -> str | None:
    """Why the row cannot mean what it meant: in this installation, and if `place` is given, on that device."""
    if is_aiter_only(row.solution):
        return AITER_ONLY
    backend = BACKENDS.get(row.solution.backend)
    if backend is None:
        return f"there is no back end {row.solution.backend!r}"
    if reason := backend.invalid(row.solution):
        return reason
    return None if place is None else backend.stale_on(row.device, place)


def prepare(backend: Backend, call: Call, solution: Solution | None = None) -> tuple[Plan, Solution]:
    """The plan for a solution, or for the back end's default. Raises `Declined`."""
    if reason := backend.declines(call):
        raise Declined(reason)
    solution = solution or backend.default(call)
    return backend.prepare(call, solution), solution


def prepare_row(row: Row, call: Call) -> Plan:
    """Raises `Declined`, or its subclass `Stale`."""
    if reason := staleness(row, call.place):
        raise Stale(reason)
    backend = BACKENDS[row.solution.backend]
    if isinstance(backend, RocmBackend) and not backend.declines(call):
        admit(backend, call, row.solution, _sizes_served(row, call), _folder_of_verdicts())
    plan, _ = prepare(backend, call, row.solution)
    backend.confirm(call, row.solution, row.libver)
    return plan


def prove_here(row: Row, call: Call) -> None:
    """For a process that may crash. It holds the row's trial itself, which spares a server that. Raises `Declined`."""
    if isinstance(backend := BACKENDS.get(row.solution.backend), RocmBackend):
        admit(backend, call, row.solution, _sizes_served(row, call), _folder_of_verdicts(), steps_of)


def _sizes_served(row: Row, call: Call) -> Iterator[int]:
    """The other values of M that may take this row, nearest first."""
    size = row.problem.m
    for distance in range(1, max(size, call.problem.m)):
        for m in (call.problem.m - distance, call.problem.m + distance):
            low, high = reach(problem := call.problem._replace(m=m))
            if m > 0 and low <= size <= high and not row.turns_away(problem):
                yield m


def _folder_of_verdicts() -> Path | None:
    try:
        return sources.user_folder("trials")
    except InputError:
        return None


def _detached(error: Declined) -> Declined:
    """A traceback would hold the callers' frames in a cycle, and so their tensors and graphs until a collection."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def by_default(call: Call) -> Choice:
    misses: list[Miss] = []
    for name in rule.backends_for(call):
        try:
            return Choice(*prepare(BACKENDS[name], call), "default", None, misses)
        except Declined as error:
            if name == "triton" or isinstance(error, Unavailable | NotDuringCapture):
                misses.append(Miss(None, _detached(error)))
    return Choice(*prepare(BACKENDS["torch"], call), "default", None, misses)


def choose(call: Call, index: Index, forced: Backend | Solution | None = None) -> Choice:
    """Compiles and tries what it must, but does not launch the call."""
    if 0 in call.shape or not call.problem.k:
        plan, solution = prepare(BACKENDS["torch"], call)
        return Choice(plan, solution, "default", None, [])
    if call.launches.is_invariant and call.problem.op != K_GROUPED:  # Its batch is what it sums over.
        return _invariantly(call, index, forced)
    misses: list[Miss] = []
    for source, row, backend, wanted in _preferred(call, index, forced):
        if row is not None and forced is None and row.turns_away(call.problem):
            misses.append(Miss(row, BelowMinM(f"M is below the row's min_M of {row.min_m}")))
            break
        if row is not None and forced is None and not _fuses(backend, call):
            misses.append(Miss(row, CannotFuse(f"{backend} does not fuse this activation or residual")))
            break
        try:
            if row is not None:
                return Choice(prepare_row(row, call), row.solution, source, row, misses)
            return Choice(*prepare(BACKENDS[backend], call, wanted), source, row, misses)
        except Declined as error:
            misses.append(Miss(row, _detached(error)))
    choice = by_default(call)
    return choice._replace(misses=misses + choice.misses)


def _fuses(backend: str, call: Call) -> bool:
    return not call.epilogue.has_tail or backend not in BACKENDS or BACKENDS[backend].fuses(call)


def _invariantly(call: Call, index: Index, forced: Backend | Solution | None) -> Choice:
    """All the options give the same bits, so any may stand in for another. Nothing else may."""
    misses: list[Miss] = []
    for source, row, solution in invariant.options(call, index, forced):
        try:
            plan = prepare_row(row, call) if row else prepare(BACKENDS[solution.backend], call, solution)[0]
            return Choice(plan, solution, source, row, [miss for miss in misses if miss.row])
        except Declined as error:
            misses.append(Miss(row, _detached(error)))
    raise invariant.refusal(call, str(misses[-1].error))


def _preferred(
    call: Call, index: Index, forced: Backend | Solution | None
) -> Iterator[tuple[str, Row | None, str, Solution | None]]:
    rows = functools.partial(index.lookup, call.device, call.problem, lambda name: running_version(name, call.place))
    if forced is None:
        yield from ((source, row, row.solution.backend, row.solution) for source, row in rows())
    elif isinstance(forced, Solution):
        yield "forced", None, forced.backend, forced
    else:
        yield from (
            ("forced", row, forced.name, row.solution) for _, row in rows() if row.solution.backend == forced.name
        )
        yield "forced", None, forced.name, None

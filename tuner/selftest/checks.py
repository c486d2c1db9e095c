"""The list of all that a self-test does."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.backend import Backend
from aiter_gemm.core.call import Call
from aiter_gemm.core.device import identify
from aiter_gemm.core.errors import Declined, NotBuilt, Unavailable
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing.products import call_for

from ..doctor import checkup
from ..doctor.checkup import Finding
from ..tuning.search import survivable
from . import passes, products, timing
from .products import Only
from .timing import Timing

VERSIONS, TRIALS, PRODUCTS, PASSES, SPEED = "Versions", "Trials", "Products", "Casts and transposes", "Speed"
PUBLIC = "public call"


class Build(NamedTuple):
    backend: Backend
    call: Call
    solutions: Sequence[Solution]


class Check(NamedTuple):
    section: str
    subject: str  # a row of the section
    way: str  # a column: a back end, or a contender
    job: Callable[..., Iterator[Any]]  # takes the arguments and the device, and ends with a `Finding`
    arguments: tuple[Any, ...] = ()
    build: Build | None = None  # what may be compiled ahead
    kernel: str = ""


class Outcome(NamedTuple):
    check: Check
    finding: Finding
    timing: Timing | None = None

    @property
    def is_fault(self) -> bool:
        """What a back end declines goes to another. aiter's troubles are reported, but are not this package's."""
        return self.finding.verdict not in ("right", "declined") and self.check.way != timing.AITER


def in_worker(job: Callable[..., Iterator[Any]], arguments: tuple[Any, ...], place: torch.device) -> Iterator[Any]:
    state.ignore_recording_variables()
    if place.type == "cuda":
        torch.cuda.set_device(place)
    try:
        yield from job(*arguments, place)
        if place.type == "cuda":
            torch.cuda.synchronize()  # A fault that came later would be laid to the next check.
    except Declined as error:
        yield Finding("unavailable" if isinstance(error, Unavailable | NotBuilt) else "declined", str(error))
    except Exception as error:
        yield Finding("failed", survivable(error, place))


def all_checks(place: torch.device) -> list[Check]:
    """Those that wait for no compiler come first, and aiter's last, as importing it may change the process."""
    device = identify(place)
    backends = [backend for backend in BACKENDS.values() if backend.runs_on(device)]
    calls = {problem: call_for(Shape(problem), place) for problem in products.problems(device.arch)}
    checks = [Check(VERSIONS, each.name, each.name, checkup.library_version, (each,)) for each in backends]
    checks.append(Check(TRIALS, "private interfaces", "", checkup.try_features))
    checks += [Check(PASSES, name, "", passes.check_pass, (name,)) for name in passes.PASSES]
    for backend in backends:
        for problem, call in calls.items():
            checks += _of_backend(backend, problem, call._replace(has_out=True))
    for problem, call in calls.items():
        checks.append(Check(PRODUCTS, str(problem), PUBLIC, products.check_public_call, (problem,), _as_served(call)))
    suite = timing.suite(place, device.arch)
    for problem in suite:
        build = _as_served(call_for(Shape(problem), place))
        for way in (timing.SERVED, timing.KERNEL) if place.type == "cuda" else (timing.SERVED,):
            checks.append(Check(SPEED, str(problem), way, timing.race, (way, problem), build))
    if timing.has_aiter():
        checks += [Check(SPEED, str(each), timing.AITER, timing.race, (timing.AITER, each)) for each in suite]
    return checks


def _of_backend(backend: Backend, problem: Problem, call: Call) -> list[Check]:
    """Of one that compiles its kernels, the first candidate of each; of any other, what `doctor` tries."""
    check = Check(PRODUCTS, str(problem), backend.name, checkup.check_backend, (backend, problem))
    firsts: dict[str, Solution] = {}
    for solution in backend.builds(call) if backend.declines(call) is None else ():
        firsts.setdefault(solution.kernel, solution)
    return [
        check._replace(arguments=(Only(backend, each), problem), build=Build(backend, call, [each]), kernel=kernel)
        for kernel, each in firsts.items()
    ] or [check]


def _as_served(call: Call) -> Build | None:
    """Our default, and the kernel of the row that would serve."""
    if (backend := BACKENDS.get("triton")) is None or backend.declines(call):
        return None
    rows = [row.solution for _, row in state.index().lookup(call.device, call.problem)][:1]
    solutions = [each for each in rows if each.backend == backend.name and not backend.invalid(each)]
    return Build(backend, call, [*backend.builds(call, solutions)])

"""Our Triton kernels for products."""

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from ...core.backend import Backend, Parameters
from ...core.call import Call, Plan
from ...core.elements import FP8
from ...core.errors import Declined, cause_of
from ...core.problem import BY_IDS, Solution
from ...core.scratch import Pool
from ..finishing import finished, sums_of
from ..plans import launching_plan
from .modules import MAX_SIZE, bound, cannot_run, is_interpreted, kernels, not_built, unavailable
from .registry import KERNELS, defaults, operation_of, search_space, serving
from .steps import STEPS
from .trials import why_off

if TYPE_CHECKING:
    from ...kernels.launching.launch import Launch

_MAX_GROUPS = 4096  # A block holds all their sizes in registers.
_MAX_INT8_K = 2**17 - 1  # so that no sum can outgrow int32


def describe(call: Call, solution: Solution) -> "Launch":
    return _in_one_step_or_two(call, solution)[1]


def _in_one_step_or_two(call: Call, solution: Solution) -> tuple[Call, "Launch"]:
    """What the kernel computes, which is only the sums if it cannot pair gate and up, and its launch."""
    if call.epilogue.is_gated:
        with contextlib.suppress(Declined):
            return call, _launch(call, solution)
        call = sums_of(call)
    return call, _launch(call, solution)


def _launch(call: Call, solution: Solution) -> "Launch":
    kernel, params = KERNELS[solution.kernel], dict(solution.params)
    for name, step in STEPS.items():
        if params.pop(name, 0):
            if (changed := step.changed(call)) is None:
                raise Declined(f"{name} needs {step.needs}")
            call = changed
    if (operation := operation_of(call.problem)) not in kernel.operations:
        raise Declined(f"the kernel {kernel.name} is not for {operation}")
    if kernel.trial and (call.device.generation != 90 or is_interpreted()):
        raise Declined(f"the kernel {kernel.name} needs an NVIDIA GPU of sm90")
    try:
        launch = kernel.describe(call, **params)
    except Declined:
        raise
    except Exception as error:  # Describing a Gluon kernel already uses Gluon, ahead of its trial.
        raise not_built(f"the kernel {kernel.name} does not work with this Triton ({cause_of(error)})") from error
    return launch.rounding_as(call)


def _require_trial(call: Call, solution: Solution) -> None:
    kernel = KERNELS[solution.kernel]
    if kernel.trial and call.place.type == "cuda" and (reason := why_off(kernel, call.device, call.place)):
        raise not_built(f"the kernel {kernel.name} is turned off ({reason})")


def _launches(call: Call, solutions: Iterable[Solution]) -> Iterator[tuple[Solution, "Launch"]]:
    for solution in solutions:
        with contextlib.suppress(Declined):
            yield solution, describe(call, solution)


class TritonGemm(Backend):
    name = "triton"

    def version(self, place: torch.device) -> str:
        return "" if unavailable() else f"triton-{kernels('launching.launch').VERSION}"

    def parameters(self, kernel: str) -> Parameters | None:
        return {**KERNELS[kernel].parameters, **dict.fromkeys(STEPS, (0, 1))} if kernel in KERNELS else None

    def invalid(self, solution: Solution) -> str | None:
        return unavailable() or super().invalid(solution)

    def declines(self, call: Call) -> str | None:
        problem, device = call.problem, call.device
        if not serving(call):
            return f"triton has no kernel for {problem.op}"
        if reason := cannot_run(device, call.place, call.y.dtype):
            return reason
        if problem.is_packed and (reason := cannot_run(device, call.place, call.x.dtype)):  # The weights are rounded.
            return reason
        if max(call.sizes) > MAX_SIZE or (problem.dtype == "int8" and problem.k > _MAX_INT8_K):
            return "triton needs M, N and K of at most 2**30, and for int8 K below 2**17"
        if call.grouping and problem.op != BY_IDS and problem.batch > _MAX_GROUPS:
            return f"triton takes at most {_MAX_GROUPS} groups"
        if problem.blocks:  # Any format is decoded if need be.
            is_cut = problem.blocks.a_depth % 32 or problem.blocks.b_depth % 32
            return "triton needs scale blocks of a multiple of 32 along K" if is_cut else None
        if is_interpreted():
            return "Triton's interpreter cannot read fnuz" if problem.dtype == "e4m3fnuz" else None
        for name in (problem.dtype, problem.outdtype):
            if name in FP8 and not device.multiplies_fp8(name):
                return f"{device.arch} has no instructions for {name}"
        return None

    def fuses(self, call: Call) -> bool:
        return True

    def candidates(self, call: Call) -> list[Solution]:
        return list(self._searched(call))

    def default(self, call: Call) -> Solution:
        if not (solutions := list(defaults(call))):
            raise Declined(f"triton has no default for {call.problem}")
        *preferred, last = solutions
        for solution, _ in _launches(call, preferred):
            with contextlib.suppress(Declined):
                _require_trial(call, solution)
                return solution
        describe(call, last)  # If even this one is declined, its reason is the one to give.
        return last

    def prepare(self, call: Call, solution: Solution) -> Plan:
        computed, launch = _in_one_step_or_two(call, solution)
        _require_trial(call, solution)
        run = bound(launch, call.device, call.place)
        plan = launching_plan(Pool(self.name), computed, run, launch.workspace_bytes, counters=launch.grid[0])
        step = next((STEPS[name] for name, value in solution.params if value and name in STEPS), None)
        plan = step.before(plan, computed, self.prepare) if step else plan
        return plan if computed is call else finished(plan, call)

    def builds(self, call: Call, solutions: Sequence[Solution] | None = None) -> dict[Solution, Hashable]:
        binary_of = kernels("launching.compiler").binary_of
        return {
            solution: binary_of(launch, call.device) for solution, launch in self._searched(call, solutions).items()
        }

    def build(self, call: Call, solution: Solution) -> None:
        compiler = kernels("launching.compiler")
        with contextlib.suppress(Exception):  # `prepare` meets the same fault, or has another way, and reports it.
            compiler.compiled(compiler.binary_of(describe(call, solution), call.device))

    def _searched(self, call: Call, solutions: Sequence[Solution] | None = None) -> dict[Solution, "Launch"]:
        # The interpreter is for tests; timing it would mean nothing.
        if call.place.type != "cuda":
            return {}
        default = itertools.islice(_launches(call, defaults(call)), 1)
        return dict([*default, *_launches(call, search_space(call) if solutions is None else solutions)])

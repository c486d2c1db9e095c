"""Our Triton kernels for products."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from ..core.backend import Backend, Parameters
from ..core.call import NO_COPY_UP_TO_M, Call, Plan
from ..core.elements import FP8
from ..core.errors import Declined
from ..core.problem import BY_IDS, GROUPED, Solution
from ..core.scratch import Pool
from . import triton_space
from .plans import launching_plan
from .transposing import TRANSPOSED, after_copies, k_major
from .triton_modules import MAX_SIZE, bound, cannot_run, kernels, unavailable

if TYPE_CHECKING:
    from ..kernels.launch import Launch

_OPERATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("gemv", "split_k", "tiled", "hopper"), ("gemm",)),
    **dict.fromkeys(("awq", "awq_pairs"), ("awq",)),
    **dict.fromkeys(("grouped", "hopper_grouped"), GROUPED),
}
_IN_GLUON = triton_space.gluon.PARAMETERS  # Its interface changes with each release of Triton.
_MAX_GROUPS = 4096  # A block holds all their sizes in registers.
_MAX_INT8_K = 2**17 - 1  # so that no sum can outgrow int32


def describe(call: Call, solution: Solution) -> "Launch":
    kernel = solution.kernel
    if call.problem.op not in _OPERATIONS[kernel]:
        raise Declined(f"the kernel {kernel} is not for {call.problem.op}")
    if kernel in _IN_GLUON and not kernels("triton_internals").is_tested(call.device):
        raise Declined(f"the kernel {kernel} needs an NVIDIA GPU, and a release of Triton on which it has run")
    params = dict(solution.params)
    if params.pop(TRANSPOSED, 0):
        if (copied := k_major(call)) is None:
            raise Declined(
                f"transposed needs a dense product with an MN-major 8-bit operand, and M above {NO_COPY_UP_TO_M}"
            )
        call = copied
    return kernels(kernel).describe(call, **params)  # type: ignore[no-any-return]


def _launches(call: Call, solutions: Iterable[Solution]) -> Iterator[tuple[Solution, "Launch"]]:
    for solution in solutions:
        with contextlib.suppress(Declined):
            yield solution, describe(call, solution)


class TritonGemm(Backend):
    name = "triton"

    def version(self, place: torch.device) -> str:
        return "no triton" if unavailable() else f"triton-{kernels('triton_internals').VERSION}"

    def parameters(self, kernel: str) -> Parameters | None:
        if kernel not in _OPERATIONS:
            return None
        return {**(_IN_GLUON.get(kernel) or kernels(kernel).PARAMETERS), TRANSPOSED: (0, 1)}

    def invalid(self, solution: Solution) -> str | None:
        return unavailable() or super().invalid(solution)

    def declines(self, call: Call) -> str | None:
        problem, device = call.problem, call.device
        if reason := cannot_run(device, call.place, call.y.dtype):
            return reason
        if max(call.sizes) > MAX_SIZE or (problem.dtype == "int8" and problem.k > _MAX_INT8_K):
            return "triton needs M, N and K of at most 2**30, and for int8 K below 2**17"
        if call.grouping and problem.op != BY_IDS and problem.batch > _MAX_GROUPS:
            return f"triton takes at most {_MAX_GROUPS} groups"
        if problem.blocks:  # Any format is decoded if need be.
            is_cut = problem.blocks.a_depth % 32 or problem.blocks.b_depth % 32
            return "triton needs scale blocks of a multiple of 32 along K" if is_cut else None
        if kernels("launch").INTERPRETED:
            return "Triton's interpreter cannot read fnuz" if problem.dtype == "e4m3fnuz" else None
        for name in (problem.dtype, problem.outdtype):
            if name in FP8 and not device.multiplies_fp8(name):
                return f"{device.arch} has no instructions for {name}"
        return None

    def candidates(self, call: Call) -> list[Solution]:
        return list(self._searched(call))

    def default(self, call: Call) -> Solution:
        *preferred, last = triton_space.defaults(call)
        for solution, _ in _launches(call, preferred):
            return solution
        describe(call, last)  # If even this one is declined, its reason is the one to give.
        return last

    def prepare(self, call: Call, solution: Solution) -> Plan:
        launch = describe(call, solution)
        run = bound(launch, call.device, call.place)
        plan = launching_plan(Pool(self.name), call, run, launch.workspace_bytes, counters=launch.grid[0])
        return after_copies(plan, call) if dict(solution.params).get(TRANSPOSED) else plan

    def builds(self, call: Call) -> dict[Solution, Hashable]:
        binary_of = kernels("triton_internals").binary_of
        return {solution: binary_of(launch) for solution, launch in self._searched(call).items()}

    def build(self, call: Call, solution: Solution) -> None:
        kernels("triton_internals").compile_ahead(describe(call, solution), call.device, call.place)

    def _searched(self, call: Call) -> dict[Solution, "Launch"]:
        # The interpreter is for tests; timing it would mean nothing.
        if call.place.type != "cuda":
            return {}
        return dict(_launches(call, [self.default(call), *triton_space.search_space(call)]))

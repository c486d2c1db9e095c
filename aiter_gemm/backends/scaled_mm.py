"""`torch._scaled_mm`, torch's fp8 product."""

from typing import Any

import torch

from ..core.backend import Backend, bad_parameters
from ..core.call import ALIGNMENT, Call, Plan
from ..core.elements import HALVES
from ..core.problem import Solution
from ..core.torch_internals import scaled_mm
from .plans import finish, matrix_plan


class ScaledMm(Backend):
    name = "scaled_mm"

    def invalid(self, solution: Solution) -> str | None:
        if solution.kernel != "default":
            return f"scaled_mm has no kernel {solution.kernel!r}"
        return bad_parameters(solution, {})

    def declines(self, call: Call) -> str | None:
        problem, arch = call.problem, call.device.arch
        if not call.device.multiplies_fp8(problem.dtype):
            return f"scaled_mm does not multiply {problem.dtype} on {arch}"
        if problem.preshuffled:
            return "scaled_mm does not read shuffled weights"
        if problem.n % 16 or problem.k % 16:
            return "scaled_mm needs N and K to be multiples of 16"
        if not call.has_aligned_operands:
            return "scaled_mm needs row-major operands whose rows start on 16 bytes"
        if not call.fits_blas:
            return "scaled_mm needs sizes below 2**31 and strides of at most 2**24"
        return None

    def candidates(self, call: Call) -> list[Solution]:
        return [self.default(call)]

    def default(self, call: Call) -> Solution:
        return Solution(self.name)

    def prepare(self, call: Call, solution: Solution) -> Plan:
        dtype, bias = call.y.dtype, call.bias
        # torch divides by its `scale_result`, or ignores it, so `scale_c` is never handed over.
        fused = call.scale_c is None and (
            call.problem.outdtype in (*HALVES, "fp32")
            if bias is None
            else call.problem.outdtype in HALVES and bias == (dtype, (1,), True)
        )

        def product(x: torch.Tensor, w: torch.Tensor, bias: Any, a: Any, b: Any, c: Any) -> torch.Tensor:
            a, b = _as_scale(a, x), _as_scale(b, x)
            if fused:
                return scaled_mm(x, w.t(), a, b, bias, None, dtype)
            return finish(scaled_mm(x, w.t(), a, b, None, None, torch.float32), bias, None, None, c, dtype)

        return matrix_plan(call, product)


def _as_scale(scale: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    if scale is None:
        return x.new_ones((), dtype=torch.float32)
    if scale.dim() > 1:
        scale = scale.view(())
    return scale.clone() if scale.data_ptr() % ALIGNMENT else scale

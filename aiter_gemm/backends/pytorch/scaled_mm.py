"""`torch._scaled_mm`, torch's fp8 product."""

import torch

from ...core.backend import Backend
from ...core.call import ROW_SCALES, Call, Plan
from ...core.elements import HALVES
from ...core.operands import ALIGNMENT, Operand, Operands
from ...core.problem import Solution
from ...core.torch_internals import scaled_mm
from ..finishing import finished, sums_of
from ..plans import matrix_plan
from .captured import safe_to_capture
from .fp8_on_rocm import why_lacking

_WITH_ROW_SCALES = ("sm90", "gfx942", "gfx950")


class ScaledMm(Backend):
    name = "scaled_mm"

    def declines(self, call: Call) -> str | None:
        if call.epilogue.has_tail:
            return self.declines(sums_of(call))
        problem, arch = call.problem, call.device.arch
        if scaled_mm is None:
            return "this torch has no _scaled_mm"
        if not call.device.multiplies_fp8(problem.dtype):
            return f"scaled_mm does not multiply {problem.dtype} on {arch}"
        if reason := call.beyond(self.name, ROW_SCALES):
            return reason
        if problem.scale == "row" and not (problem.outdtype == "bf16" and _is_fused(call) and arch in _WITH_ROW_SCALES):
            return f"scaled_mm takes row scales only on {', '.join(_WITH_ROW_SCALES)}, for a result and bias in bf16"
        if problem.n % 16 or problem.k % 16:
            return "scaled_mm needs N and K to be multiples of 16"
        if not call.has_aligned_operands:
            return "scaled_mm needs row-major operands whose rows start on 16 bytes"
        if not call.fits_blas:
            return "scaled_mm needs sizes below 2**31 and strides of at most 2**24"
        return why_lacking(call, _is_fused(call))

    def candidates(self, call: Call) -> list[Solution]:
        return [self.default(call)]

    def default(self, call: Call) -> Solution:
        return Solution(self.name)

    def prepare(self, call: Call, solution: Solution) -> Plan:
        if call.epilogue.has_tail:
            return finished(self.prepare(sums_of(call), solution), call)
        dtype, fused, (m, n) = call.y.dtype, _is_fused(call), call.problem[:2]
        by_rows = call.problem.scale == "row"

        def product(x: torch.Tensor, operands: Operands) -> torch.Tensor:
            a, b = operands.scale_a, operands.scale_b
            a, b = (
                (_as_vector(a, x, m).view(m, 1), _as_vector(b, x, n)) if by_rows else (_as_scale(a, x), _as_scale(b, x))
            )
            if fused:
                return scaled_mm(x, operands.w.t(), a, b, operands.bias, None, dtype)
            sums = scaled_mm(x, operands.w.t(), a, b, None, None, torch.float32)
            return call.epilogue.apply(sums, operands._replace(scale_a=None, scale_b=None), dtype)

        return safe_to_capture(matrix_plan(call, product), call)


def _is_fused(call: Call) -> bool:
    """Whether torch applies all there is. It divides by its `scale_result`, or ignores it, so never gets `scale_c`."""
    if call.epilogue.bias is None:
        return call.epilogue.scale_c is None and call.problem.outdtype in (*HALVES, "fp32")
    return (
        call.epilogue.scale_c is None
        and call.problem.outdtype in HALVES
        and call.device.blas_rounds_once
        and call.epilogue.bias == Operand(call.y.dtype, (1,))
    )


def _as_vector(scale: torch.Tensor | None, x: torch.Tensor, size: int) -> torch.Tensor:
    """`[1, size]`, dense and aligned."""
    vector = x.new_ones(size, dtype=torch.float32) if scale is None else scale.reshape(-1).expand(size).contiguous()
    return (vector.clone() if vector.data_ptr() % ALIGNMENT else vector).as_strided((1, size), (size, 1))


def _as_scale(scale: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    if scale is None:
        return x.new_ones((), dtype=torch.float32)
    if scale.dim() > 1:
        scale = scale.view(())
    return scale.clone() if scale.data_ptr() % ALIGNMENT else scale

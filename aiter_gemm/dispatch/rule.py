"""The rule for shapes with no row: which back ends are tried, each with its default, before torch."""

from ..backends.pytorch.ops import is_native, may_round_twice
from ..backends.triton.configs import few_rows
from ..backends.triton.steps import repacking
from ..core.call import NO_COPY_UP_TO_M, Call


def backends_for(call: Call) -> tuple[str, ...]:
    """Where torch has the product, only a back end that has been measured to beat it."""
    problem, device = call.problem, call.device
    if not device.is_gpu or _repays_a_copy(call):
        return ()
    if problem.is_packed:
        return ("triton",)
    if call.grouping:
        return ("triton", "grouped_mm") if device.is_nvidia else ("triton",)
    if problem.blocks and device.is_nvidia:
        return "triton", "cublaslt"
    if problem.is_encoded:
        return "hipblaslt" if device.is_amd else "scaled_mm", "triton"
    if device.multiplies_fp8(problem.dtype):
        return "scaled_mm", "triton"
    is_general = bool(call.features) or call.torch_sums_in_fp16 or (may_round_twice(call) and not problem.bias)
    torch_falls_short = device.is_nvidia and is_general and problem.scale == "none" and not is_native(call)
    if not (device.blas_rounds_once or is_native(call)) and problem.bias and problem.m <= NO_COPY_UP_TO_M:
        return ("triton",)  # torch would take three launches to round once.
    if few_rows.applies(call):
        return ("triton", "cublaslt") if torch_falls_short else ("triton",)
    return ("cublaslt", "triton") if torch_falls_short else ()


def _repays_a_copy(call: Call) -> bool:
    """Whether packed weights are better dequantized first. Hopper's kernels for low-bit weights keep up at any M."""
    problem = call.problem
    if not problem.is_packed or problem.m <= NO_COPY_UP_TO_M or call.grouping:
        return False
    is_low_bit = problem.op == "lowbit" or repacking.as_low_bit(call)
    is_usual = is_low_bit and call.x.has_aligned_rows(problem.k) and problem.k % 8 == 0 and problem.group_size >= 16
    return not (is_usual and call.device.generation == 90)

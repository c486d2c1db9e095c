"""The rule for shapes with no row: which back ends are tried, each with its default, before torch."""

import contextlib

from ..backends import BACKENDS
from ..backends.pytorch.ops import is_native, may_round_twice
from ..backends.triton.cost import choice
from ..backends.triton.registry import defaults
from ..core.call import NO_COPY_UP_TO_M, Call
from ..core.errors import Declined
from ..core.problem import Solution

_KEEPS_UP = "lowbit_wide"


def backends_for(call: Call) -> tuple[str, ...]:
    """Where torch has the product, only a back end that is predicted to beat it."""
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
    needs_a_pass = call.epilogue.has_tail and not (device.is_nvidia and BACKENDS["cublaslt"].fuses(call))
    if needs_a_pass and (is_ahead := choice.beats_two_steps(call, defaults(call))) is not None:
        return ("triton",) if is_ahead else ()
    if _beats_torch(call):
        return ("triton", "cublaslt") if torch_falls_short else ("triton",)
    return ("cublaslt", "triton") if torch_falls_short else ()


def predicted_us(call: Call) -> float | None:
    """The time of our kernel, where the rule takes it because it beats torch's own product."""
    return next((each.us for each in choice.ahead_of_torch(call)), None)


def _beats_torch(call: Call) -> bool:
    """The fastest config may decline the call. If the whole back end does, it is still asked, to say why."""
    ahead = [each.solution for each in choice.ahead_of_torch(call)]
    return bool(ahead) and _our_default(call) in (None, *ahead)


def _repays_a_copy(call: Call) -> bool:
    """Whether packed weights are better dequantized first. Hopper's kernels for low-bit weights keep up at any M."""
    if not call.problem.is_packed or call.problem.m <= NO_COPY_UP_TO_M or call.grouping:
        return False
    return call.device.generation != 90 or not (default := _our_default(call)) or default.kernel != _KEEPS_UP


def _our_default(call: Call) -> Solution | None:
    triton = BACKENDS["triton"]
    with contextlib.suppress(Declined):
        return None if triton.declines(call) else triton.default(call)
    return None

"""AWQ's 4-bit weights, as checkpoints hold them."""

from typing import Any

from torch import Tensor

from ..core import checks
from ..core.operands import Operands
from ..formats.awq import Awq
from .operation import operation
from .passes import awq_weights
from .path import run


def awq_dequantize(qweight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """The weights `[K, N]`: `(qweight - zeros) * scales`, rounded once to the type of `scales`.

    Args:
        qweight: int32 `[K, N / 8]`. A word's nibbles, from the lowest, hold columns 0, 2, 4, 6, 1, 3, 5 and 7.
        scales: fp16 or bf16 `[K / G, N]`, for groups of G rows.
        zeros: int32 `[K / G, N / 8]`, packed as `qweight` is.
    """
    checks.require_tensors({"qweight": qweight, "scales": scales, "zeros": zeros})
    Awq().check("qweight", Operands(qweight, qweight, scale_b=scales, zeros=zeros))
    return awq_weights(qweight, scales, zeros)


@operation
def awq_gemm(x: Tensor, qweight: Tensor, scales: Tensor, zeros: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ awq_dequantize(qweight, scales, zeros) + bias`, for `x` of `[..., K]` in the type of `scales`."""
    return run(_check, (x, qweight, bias, None, None, scales, None, None, None, zeros))


def _check(given: Any) -> Operands:
    x, qweight, scales = given.x, given.w, given.scale_b
    checks.require_tensors({"x": x, "qweight": qweight, "scales": scales, "zeros": given.zeros}, {"bias": given.bias})
    Awq().check("qweight", given)
    if checks.autocast_type(x):
        x = x.to(scales.dtype)
    checks.require_dtype("x", x, (scales.dtype,), ", as scales has")
    k = qweight.shape[0]
    if x.dim() == 0 or x.shape[-1] != k:
        raise ValueError(f"x has shape {list(x.shape)}; expected [..., {k}] for qweight of shape {list(qweight.shape)}")
    checks.require_bias(given.bias, scales.shape[1])
    return given._replace(x=x, otype=x.dtype, format=Awq.name)

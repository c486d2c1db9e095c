"""AWQ's 4-bit weights, as checkpoints hold them."""

import torch
from torch import Tensor

from ..core.operands import AWQ, Operands
from . import checks
from .direct import autocast_type
from .product import dequantize_awq, operation


def awq_dequantize(qweight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """The weights `[K, N]`: `(qweight - zeros) * scales`, rounded once to the type of `scales`.

    Args:
        qweight: int32 `[K, N / 8]`. A word's nibbles, from the lowest, hold columns 0, 2, 4, 6, 1, 3, 5 and 7.
        scales: fp16 or bf16 `[K / G, N]`, for groups of G rows.
        zeros: int32 `[K / G, N / 8]`, packed as `qweight` is.
    """
    checks.require_tensors({"qweight": qweight, "scales": scales, "zeros": zeros})
    _check(qweight, scales, zeros)
    return dequantize_awq(qweight, scales, zeros)


@operation
def awq_gemm(x: Tensor, qweight: Tensor, scales: Tensor, zeros: Tensor, bias: Tensor | None = None) -> Operands:
    """`x @ awq_dequantize(qweight, scales, zeros) + bias`, for `x` of `[..., K]` in the type of `scales`."""
    checks.require_tensors({"x": x, "qweight": qweight, "scales": scales, "zeros": zeros}, {"bias": bias})
    _check(qweight, scales, zeros)
    if autocast_type(x):
        x = x.to(scales.dtype)
    checks.require_dtype("x", x, (scales.dtype,), ", as scales has")
    k = qweight.shape[0]
    if x.dim() == 0 or x.shape[-1] != k:
        raise ValueError(f"x has shape {list(x.shape)}; expected [..., {k}] for qweight of {k} rows")
    checks.require_bias(bias, scales.shape[1])
    return Operands(x, qweight, bias, x.dtype, None, scales, zeros=zeros, recipe=AWQ)


def _check(qweight: Tensor, scales: Tensor, zeros: Tensor) -> None:
    checks.require_dtype("qweight", qweight, (torch.int32,))
    checks.require_dtype("scales", scales, (torch.float16, torch.bfloat16))
    checks.require_dtype("zeros", zeros, (torch.int32,))
    checks.require_rank("qweight", qweight, (2,), "[K, N / 8]")
    k, words = qweight.shape
    groups = scales.shape[0] if scales.dim() == 2 else -1
    if groups < 0 or scales.shape[1] != 8 * words or (k % groups if groups else k):
        raise ValueError(
            f"scales has shape {list(scales.shape)}; expected [K / G, {8 * words}], for a group size G that divides "
            f"K = {k}, because qweight has shape [{k}, {words}]"
        )
    checks.require_shape("zeros", zeros, (groups, words), ", a word for each eight scales")

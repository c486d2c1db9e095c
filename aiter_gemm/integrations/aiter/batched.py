"""aiter's batched products: `XQ` is `[B, M, K]`, `WQ` is `[B, N, K]`, and a bias is `[B, 1, N]`."""

from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.operands import Operands
from ...formats import exponents, shuffled
from ...formats.blocks import BATCHED_BLOCKS
from ...ops.operation import operation
from ...ops.path import run


@operation
def batched_gemm_bf16(XQ: Tensor, WQ: Tensor, out: Tensor, bias: Tensor | None = None, splitK: int = 0) -> Tensor:
    """Writes `XQ @ WQ.mT + bias` into `out`, and returns that. The operands are bf16 or fp16. `splitK` is ignored."""
    return run(of_halves, (XQ, WQ, bias, None, None, None, None, out))


@operation
def batched_gemm_bf16_CK(
    XQ: Tensor, WQ: Tensor, bias: Tensor | None = None, dtype: torch.dtype = torch.bfloat16, splitK: int | None = None
) -> Tensor:
    """`batched_gemm_bf16` with a new result."""
    return run(of_halves, (XQ, WQ, bias, dtype))


@operation
def batched_gemm_a8w8(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, out: Tensor, bias: Tensor | None = None, splitK: int = 0
) -> Tensor:
    """Writes `x_scale * w_scale * XQ @ WQ.mT + bias` into `out`, and returns that.

    Args:
        XQ, WQ: Both int8, or both in one fp8 format.
        x_scale, w_scale: fp32, `[B, M, 1]` and `[B, 1, N]`.
        splitK: Ignored; the tables choose how K is split.
    """
    return run(by_rows, (XQ, WQ, bias, None, x_scale, w_scale, None, out))


@operation
def batched_gemm_a8w8_CK(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16, splitK: int | None = None,
) -> Tensor:  # fmt: skip
    """`batched_gemm_a8w8` with a new result."""
    return run(by_rows, (XQ, WQ, bias, dtype, x_scale, w_scale))


@operation
def batched_gemm_a8w8_mxscale(
    x: Tensor, wo_a: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """A new `[M, G, N]`, whose group `g` is `x[:, g] @ wo_a[g].T`. Unlike in the others, the tokens come first.

    Args:
        x, wo_a: fp8, `[M, G, K]` and `[G, N, K]`.
        x_scale, w_scale: E8M0 bytes, `[M, G, ceil(K / depth)]` and `[G, ceil(N / rows), ceil(K / depth)]`. The shape of
            `w_scale` tells its blocks: 128x128, 32x32, 1x32 or 1x128.
    """
    y = _token_major(x, wo_a, dtype)
    run(_by_blocks, (x, wo_a, None, None, x_scale, w_scale, None, y), (False,))
    return y


@operation
def batched_gemm_a8w8_mxscale_bpreshuffle(
    x: Tensor, wo_a: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """`batched_gemm_a8w8_mxscale` for weights from `shuffle_weight`, marked or not. The scales are not shuffled."""
    y = _token_major(x, wo_a, dtype)
    run(_by_blocks, (x, wo_a, None, None, x_scale, w_scale, None, y), (True,))
    return y


def _token_major(x: Tensor, w: Tensor, dtype: torch.dtype) -> Tensor:
    """The result, which plans write through its transpose."""
    if not (isinstance(x, Tensor) and isinstance(w, Tensor) and x.dim() == w.dim() == 3):
        checks.require_tensors({"x": x, "wo_a": w})
        checks.require_rank("x", x, (3,), "[M, G, K]")
        checks.require_rank("wo_a", w, (3,), "[G, N, K]")
    return x.new_empty((*x.shape[:2], w.shape[1]), dtype=checks.result_type("dtype", dtype, "", None, torch.bfloat16))


def of_halves(given: Any, out_name: str = "out") -> Operands:
    checks.require_tensors({"XQ": given.x, "WQ": given.w}, {"bias": given.bias, out_name: given.out})
    checks.require_dtype("XQ", given.x, (torch.bfloat16, torch.float16))
    return _batch(given, out_name)


def by_rows(given: Any, out_name: str = "out") -> Operands:
    x, w, bias, _, x_scale, w_scale, _, out = given[:8]
    checks.require_tensors({"XQ": x, "WQ": w, "x_scale": x_scale, "w_scale": w_scale}, {"bias": bias, out_name: out})
    checks.require_dtype("XQ", x, (torch.int8, *checks.FP8_TYPES))
    operands = _batch(given, out_name)
    checks.require_dtype("x_scale", x_scale, checks.SCALE_TYPES)
    checks.require_dtype("w_scale", w_scale, checks.SCALE_TYPES)
    return operands._replace(
        scale_a=_vectors("x_scale", x_scale, x.shape[:2], 1), scale_b=_vectors("w_scale", w_scale, w.shape[:2], 2)
    )


def _batch(given: Any, out_name: str) -> Operands:
    x, w, bias, out = given.x, given.w, given.bias, given.out
    checks.require_rank("XQ", x, (3,), "[B, M, K]")
    _require_weights("XQ", x, "WQ", w, x.shape[0])
    shuffled.refuse_marks({"WQ": w}, "plain matrices")
    if bias is not None:
        checks.require_dtype("bias", bias, checks.FLOATS)
        bias = _vectors("bias", bias, w.shape[:2], 2)
    if out is not None:
        checks.require_shape(out_name, out, (*x.shape[:2], w.shape[1]))
    return given._replace(bias=bias, otype=checks.result_type("dtype", given.otype, out_name, out, torch.bfloat16))


def _by_blocks(given: Any, is_shuffled: bool) -> Operands:
    x, w, _, _, x_scale, w_scale, _, y = given[:8]
    checks.require_tensors({"x": x, "wo_a": w, "x_scale": x_scale, "w_scale": w_scale})
    checks.require_dtype("x", x, checks.FP8_TYPES)
    checks.require_dtype("x_scale", x_scale, exponents.BYTE_TYPES)
    checks.require_dtype("w_scale", w_scale, exponents.BYTE_TYPES)
    m, groups, _ = x.shape
    _require_weights("x", x, "wo_a", w, groups)
    rows, depth = _block_of(w_scale, *w.shape)
    checks.require_shape("x_scale", x_scale, (m, groups, w_scale.shape[2]), f", for blocks of 1x{depth}")
    return shuffled.checked("wo_a", given._replace(
        x=x.transpose(0, 1), otype=y.dtype, out=y.transpose(0, 1), recipe=f"1x{depth}/{rows}x{depth}",
        scale_a=x_scale.view(torch.uint8).transpose(0, 1), scale_b=w_scale.view(torch.uint8),
    ), is_shuffled)  # fmt: skip


def _block_of(scales: Tensor, groups: int, n: int, k: int) -> tuple[int, int]:
    for rows, depth in BATCHED_BLOCKS:
        if tuple(scales.shape) == (groups, (n + rows - 1) // rows, (k + depth - 1) // depth):
            return rows, depth
    raise ValueError(
        f"w_scale has shape {list(scales.shape)}; expected a scale for each block of [{groups}, {n}, {k}], "
        f"with blocks of {' or '.join(f'{rows}x{depth}' for rows, depth in BATCHED_BLOCKS)}"
    )


def _require_weights(x_name: str, x: Tensor, w_name: str, w: Tensor, count: int) -> None:
    checks.require_dtype(w_name, w, (x.dtype,), f", as {x_name} has")
    if w.dim() != 3 or w.shape[0] != count or w.shape[2] != x.shape[2]:
        raise ValueError(
            f"{w_name} has shape {list(w.shape)}; expected [{count}, N, {x.shape[2]}] "
            f"for {x_name} of shape {list(x.shape)}"
        )
    shuffled.refuse_marks({x_name: x}, "a plain input")


def _vectors(name: str, tensor: Tensor, sizes: torch.Size, axis: int) -> Tensor:
    """A vector for each matrix, along that axis of three. Its axis of one element may be the other, or missing."""
    count, length = sizes
    shape = (count, length, 1) if axis == 1 else (count, 1, length)
    if not any(tuple(tensor.shape) == each for each in ((count, length, 1), (count, 1, length), (count, length))):
        checks.require_shape(name, tensor, shape)
    return tensor if tuple(tensor.shape) == shape else tensor.view(shape)

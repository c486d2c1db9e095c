"""aiter's 8-bit products, with its names and arguments."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core import checks
from ...core.operands import Operands
from ...formats import blocks, shuffled
from ...ops.operation import operation
from ...ops.path import run

Names = tuple[str, str, str]  # of the input, the weights and the output, for errors


@operation
def gemm_a8w8(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16, splitK: int | None = None,
) -> Tensor:  # fmt: skip
    """`dtype(x_scale * w_scale * XQ @ WQ.T + bias)`, with a scale for each row of either operand.

    Args:
        XQ, WQ: `[..., K]` and `[N, K]`, both int8 or both in one fp8 format.
        x_scale, w_scale: fp32, with M and N elements, or one.
        splitK: Ignored; the tables choose how K is split.
    """
    return run(by_rows, (XQ, WQ, bias, dtype, x_scale, w_scale), (False,))


@operation
def gemm_a8w8_CK(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16, splitK: int | None = None,
) -> Tensor:  # fmt: skip
    """`gemm_a8w8`. In aiter the name chooses a library, which here the tables do."""
    return run(by_rows, (XQ, WQ, bias, dtype, x_scale, w_scale), (False,))


@operation
def gemm_a8w8_ck(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, Out: Tensor, bias: Tensor | None = None, splitK: int = 0
) -> Tensor:
    """`gemm_a8w8`, written into `Out`, which it returns."""
    return run(by_rows, (XQ, WQ, bias, None, x_scale, w_scale, None, Out), (False,))


@operation
def gemm_a8w8_bpreshuffle(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16, check: bool = False,
) -> Tensor:  # fmt: skip
    """`gemm_a8w8` for weights from `shuffle_weight`, marked or not. The scales are not shuffled.

    The weights' K may have been padded beyond the input's. `check` is ignored: the arguments always are.
    """
    return run(by_rows, (XQ, WQ, bias, dtype, x_scale, w_scale), (True,))


@operation
def gemm_a8w8_blockscale(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype = torch.bfloat16,
    isBpreshuffled: bool = False,
) -> Tensor:  # fmt: skip
    """`XQ @ WQ.T` for fp8 operands with a scale for each 1 x 128 block of `XQ` and each 128 x 128 block of `WQ`.

    Args:
        x_scale, w_scale: fp32, `[M, ceil(K / 128)]` and `[ceil(N / 128), ceil(K / 128)]`, with any strides.
        isBpreshuffled: Makes this `gemm_a8w8_blockscale_bpreshuffle`, with its convention for `x_scale`.
    """
    return run(by_blocks, (XQ, WQ, None, dtype, x_scale, w_scale), (bool(isBpreshuffled),))


@operation
def gemm_a8w8_blockscale_bpreshuffle(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`gemm_a8w8_blockscale` for weights from `shuffle_weight`, marked or not.

    As in aiter, the memory of `x_scale` is column-major, even if the tensor says that it is contiguous.
    `per_token_cast_to_fp8` gives it so. From row-major scales `s`, pass `s.T.contiguous().T`.
    """
    return run(by_blocks, (XQ, WQ, None, dtype, x_scale, w_scale, None, out), (True,))


def by_rows(given: Any, is_shuffled: bool, names: Names = ("XQ", "WQ", "Out")) -> Operands:
    (x, w, bias, dtype, x_scale, w_scale, _, out), (x_name, w_name, out_name) = given[:8], names
    checks.require_tensors(
        {x_name: x, w_name: w, "x_scale": x_scale, "w_scale": w_scale}, {"bias": bias, out_name: out}
    )
    if is_shuffled and x.dim() and w.dim() == 2 and x.element_size() == 1 and x.shape[-1] < w.shape[1]:
        x = pad(x.view(torch.uint8), (0, w.shape[1] - x.shape[-1])).view(x.dtype)
    checks.require_dtype(x_name, x, (torch.int8, *checks.FP8_TYPES))
    checks.require_linear(x_name, x, w_name, w)
    checks.require_row_scales("x_scale", x_scale, x, is_weights=False)
    checks.require_row_scales("w_scale", w_scale, w, is_weights=True)
    checks.require_bias(bias, w.shape[0])
    if out is not None:
        checks.require_shape(out_name, out, (*x.shape[:-1], w.shape[0]))
    otype = checks.result_type("dtype", dtype, out_name, out, torch.bfloat16)
    return shuffled.checked(w_name, given._replace(x=x, otype=otype), is_shuffled)


def by_blocks(given: Any, is_shuffled: bool, names: Names = ("XQ", "WQ", "out"), by_columns: bool = True) -> Operands:
    """`by_columns` is whether shuffled weights come with an `x_scale` whose memory is column-major."""
    (x, w, _, dtype, x_scale, w_scale, _, out), (x_name, w_name, out_name) = given[:8], names
    checks.require_tensors({x_name: x, w_name: w, "x_scale": x_scale, "w_scale": w_scale}, {out_name: out})
    checks.require_dtype(x_name, x, checks.FP8_TYPES)
    checks.require_rank(x_name, x, (2,), "[M, K]")
    checks.require_linear(x_name, x, w_name, w)
    m, (n, k) = x.shape[0], w.shape
    blocks.require_scales("x_scale", x_scale, m, k, (1, 128))
    blocks.require_scales("w_scale", w_scale, n, k, (128, 128))
    if out is not None:
        checks.require_shape(out_name, out, (m, n))
    otype = checks.result_type("dtype", dtype, out_name, out, torch.bfloat16)
    by_columns = by_columns and is_shuffled and x_scale.is_floating_point()  # aiter has no packed scales here.
    if by_columns and x_scale.is_contiguous():
        x_scale = x_scale.view(x_scale.shape[1], m).t()
    elif by_columns and x_scale.stride(0) > x_scale.stride(1) and m > 1:
        raise ValueError(f"x_scale has strides {x_scale.stride()}; expected column-major memory")
    return shuffled.checked(w_name, given._replace(otype=otype, scale_a=x_scale, recipe="1x128/128x128"), is_shuffled)

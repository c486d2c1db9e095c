"""aiter's products of two MXFP4 operands: two values to a byte along K, and an E8M0 scale for each 32."""

from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.operands import Operands
from ...formats import exponents, shuffled
from ...formats.exponents import TILE_COLUMNS, TILE_ROWS
from ...ops.operation import operation
from ...ops.path import run

_DEPTH = 32
_TYPES = torch.uint8, torch.int8, torch.float4_e2m1fn_x2


@operation
def gemm_a4w4(
    A: Tensor, B: Tensor, A_scale: Tensor, B_scale: Tensor, bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16, alpha: float | None = 1.0, beta: float | None = 0.0,
    bpreshuffle: bool | None = True, apreshuffle: bool | None = False,
    global_A_scale: Tensor | None = None, global_B_scale: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`dtype(alpha * A @ B.T + bias)`.

    Args:
        A, B: `[..., K / 2]` and `[N, K / 2]`. With `bpreshuffle`, `B` is from `shuffle_weight`, marked or not.
        A_scale, B_scale: From `shuffle_scale`, whatever `bpreshuffle` is.
        bias: `[N]` or `[1, N]`. It needs a `beta` of 1.
        apreshuffle, global_A_scale, global_B_scale: Refused. aiter has them only on gfx1250.
    """
    if apreshuffle or global_A_scale is not None or global_B_scale is not None:
        raise ValueError("apreshuffle or a global scale is given; expected MXFP4, with A in its plain order")
    if bias is not None and beta != 1:
        raise ValueError(f"beta is {beta!r}, with which aiter may scale or drop the bias; expected 1, or no bias")
    alpha = 1.0 if alpha is None else float(alpha) if isinstance(alpha, int) else alpha
    given = (A, B, bias, dtype, A_scale, B_scale, None, None, None, None, None, alpha)
    return run(_with_shuffled_scales, given, (bpreshuffle is None or bool(bpreshuffle),))


@operation
def gemm_afp4wfp4(
    x: Tensor, w: Tensor, x_scales: Tensor, w_scales: Tensor, dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None, config: Any = None, skip_reduce: bool | None = False,
) -> Tensor:  # fmt: skip
    """`x @ w.T`, with nothing shuffled.

    Args:
        x, w: `[M, K / 2]` and `[N, K / 2]`.
        x_scales, w_scales: `[M, K / 32]` and `[N, K / 32]`, with any strides.
        y: A tensor to write into and return. `dtype` is then not read.
        config, skip_reduce: Ignored. The result is always whole, as aiter's is where it does not split K.
    """
    return run(_plain, (x, w, None, dtype if y is None else None, x_scales, w_scales, None, y))


@operation
def gemm_afp4wfp4_preshuffle(
    x_fp4: Tensor, w_preshuf: Tensor, x_scales: Tensor, w_scales: Tensor, dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None, config: Any = None, skip_reduce: bool | None = False,
) -> Tensor:  # fmt: skip
    """`gemm_afp4wfp4` for shuffled weights viewed as `[N / 16, 16 * K / 2]`, and shuffled scales with 32 rows as one.

    As in aiter, `x_scales` is plain `[M, K / 32]` if M is below 32.
    """
    return run(_folded, (x_fp4, w_preshuf, None, dtype if y is None else None, x_scales, w_scales, None, y))


def _with_shuffled_scales(given: Any, is_shuffled: bool) -> Operands:
    x, w, bias, _, x_scales, w_scales = given[:6]
    checks.require_tensors({"A": x, "B": w, "A_scale": x_scales, "B_scale": w_scales}, {"bias": bias})
    if not isinstance(given.alpha, (float, torch.SymFloat)):
        raise TypeError(f"alpha is of type {type(given.alpha).__name__}; expected a number")
    operands, m, n, k = _values(given, "A", "B", w, is_shuffled)
    checks.require_bias(bias, n)
    return operands._replace(scale_a=_tiles("A_scale", x_scales, m, k), scale_b=_tiles("B_scale", w_scales, n, k))


def _plain(given: Any) -> Operands:
    x, w, _, _, x_scales, w_scales, _, y = given[:8]
    checks.require_tensors({"x": x, "w": w, "x_scales": x_scales, "w_scales": w_scales}, {"y": y})
    checks.require_rank("x", x, (2,), "[M, K / 2]")
    operands, m, n, k = _values(given, "x", "w", w, False)
    return operands._replace(scale_a=_rows("x_scales", x_scales, m, k), scale_b=_rows("w_scales", w_scales, n, k))


def _folded(given: Any) -> Operands:
    x, w, _, _, x_scales, w_scales, _, y = given[:8]
    checks.require_tensors({"x_fp4": x, "w_preshuf": w, "x_scales": x_scales, "w_scales": w_scales}, {"y": y})
    checks.require_rank("x_fp4", x, (2,), "[M, K / 2]")
    operands, m, n, k = _values(given, "x_fp4", "w_preshuf", shuffled.unfolded("w_preshuf", w, x.shape[1]), True)
    of_x = _rows("x_scales", x_scales, m, k) if m < TILE_ROWS else _tiles("x_scales", x_scales, m, k, TILE_ROWS)
    return operands._replace(scale_a=of_x, scale_b=_tiles("w_scales", w_scales, n, k, TILE_ROWS))


def _values(given: Any, x_name: str, w_name: str, w: Tensor, is_shuffled: bool) -> tuple[Operands, int, int, int]:
    """The operands but for their scales, with M, N and K."""
    x, out = given.x, given.out
    checks.require_dtype(x_name, x, _TYPES)
    checks.require_dtype(w_name, w, _TYPES)
    shuffled.refuse_marks({x_name: x}, "that only of the weights")
    x, w = x.view(torch.int8), shuffled.with_mark_of(w, w.view(torch.int8))
    checks.require_linear(x_name, x, w_name, w)
    m, n, k = 1, w.shape[0], 2 * w.shape[1]
    if x.dim() < 2 or k % _DEPTH:
        raise ValueError(f"{x_name} has shape {list(x.shape)}; expected [M, K / 2], with K a multiple of {_DEPTH}")
    for size in x.shape[:-1]:
        m *= size
    if out is not None:
        checks.require_shape("y", out, (m, n))
    otype = checks.result_type("dtype", given.otype, "y", out, torch.bfloat16)
    operands = given._replace(x=x, w=w, otype=otype, recipe="1x32/1x32", x_pairs=1, w_pairs=1)
    return shuffled.checked(w_name, operands, is_shuffled), m, n, k


def _rows(name: str, scales: Tensor, rows: int, k: int) -> Tensor:
    checks.require_dtype(name, scales, exponents.BYTE_TYPES)
    checks.require_shape(name, scales, (rows, k // _DEPTH), ", neither shuffled nor padded")
    return exponents.as_words(scales.view(torch.uint8))


def _tiles(name: str, scales: Tensor, rows: int, k: int, fold: int = 1) -> Tensor:
    """`fold` rows of the shuffled scales come as one."""
    checks.require_dtype(name, scales, exponents.BYTE_TYPES)
    columns = (k // _DEPTH + TILE_COLUMNS - 1) // TILE_COLUMNS * TILE_COLUMNS
    height = scales.shape[0] * fold if scales.dim() == 2 else 0
    if scales.dim() != 2 or scales.shape[1] != columns * fold or height < rows or height % TILE_ROWS:
        least = (rows + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS // fold
        raise ValueError(
            f"{name} has shape {list(scales.shape)}; expected [{least}, {columns * fold}] or more whole tiles of "
            f"{TILE_ROWS} rows, from shuffle_scale"
        )
    if not scales.is_contiguous():
        raise ValueError(f"{name} is shuffled and has strides {scales.stride()}; expected it contiguous")
    return exponents.tiles(scales.view(torch.uint8), columns)

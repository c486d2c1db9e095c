"""Transposes: of elements of any width, and of fp4 values in pairs."""

import math

import triton
import triton.language as tl

from ...core.operands import ALIGNMENT, Operand
from ..launching.launch import Launch, Varying, pass_launch

_TILES = {1: (128, 128, 8), 2: (128, 128, 8), 4: (64, 64, 8)}  # rows, columns and warps, by element size
_UNALIGNED_TILE = 128, 64, 4  # for two-byte elements that are stored one at a time


@triton.jit
def _transpose(
    x: tl.tensor, y: tl.tensor, sizes: tl.tuple, x_strides: tl.tuple, y_strides: tl.tuple,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr, X_RUN: tl.constexpr, Y_RUN: tl.constexpr,
) -> None:  # fmt: skip
    """Sizes and outer strides come in runs, which tells Triton how wide its accesses may be."""
    rows, columns = sizes[0] * tl.cast(Y_RUN, tl.int64), sizes[1] * tl.cast(X_RUN, tl.int64)
    down, across = tl.cdiv(rows, BLOCK_R).to(tl.int32), tl.cdiv(columns, BLOCK_C).to(tl.int32)
    tile = tl.program_id(0)
    batch = (tile // (down * across)).to(tl.int64)
    r = (tile % down).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    c = (tile // down % across).to(tl.int64) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    inside = (r < rows) & (c < columns)
    values = tl.load(x + (batch * x_strides[0] + r * x_strides[1]) * X_RUN + c * x_strides[2], inside)
    tl.store(y + (batch * y_strides[0] + c * y_strides[1]) * Y_RUN + r, values, inside)


@triton.jit
def _transpose_pairs(
    x: tl.tensor, y: tl.tensor, row_pairs: tl.tensor, columns: tl.tensor, strides: tl.tuple,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    down = tl.cdiv(row_pairs, BLOCK_R)
    r = (tl.program_id(0) % down * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]).to(tl.int64)
    c = (tl.program_id(0) // down * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]).to(tl.int64)
    inside = (r < row_pairs) & (c < columns)
    x += 2 * r * strides[0] + c * strides[1]
    even, odd = tl.load(x, inside), tl.load(x + strides[0], inside)
    y += 2 * c * row_pairs + r
    tl.store(y, even & 15 | odd << 4, inside)
    tl.store(y + row_pairs, even >> 4 | odd & 240, inside)


def transpose(x: Operand, y: Operand, batch: int, rows: int, columns: int) -> Launch:
    """`x` is `[batch, rows, columns]` with any strides, and `y` is `[batch, columns, rows]` with dense rows."""
    widest = ALIGNMENT // x.dtype.itemsize
    x_run = math.gcd(widest, columns, *x.strides[:2]) if x.strides[2] == 1 else 1
    y_run = math.gcd(widest, rows, *y.strides[:2])
    block_r, block_c, warps = _UNALIGNED_TILE if (x.dtype.itemsize, y_run) == (2, 1) else _TILES[x.dtype.itemsize]
    blocks = batch * triton.cdiv(rows, block_r) * triton.cdiv(columns, block_c)
    sizes = {
        "sizes": (rows // y_run, columns // x_run),
        "x_strides": (x.strides[0] // x_run, x.strides[1] // x_run, x.strides[2]),
        "y_strides": (y.strides[0] // y_run, y.strides[1] // y_run),
    }
    return pass_launch(
        _transpose, blocks, warps, {"x": x, "y": y}, sizes, BLOCK_R=block_r, BLOCK_C=block_c, X_RUN=x_run, Y_RUN=y_run
    )


def transpose_scales(x: Operand, y: Operand, batch: int, rows: int, columns: int) -> Launch:
    """As `transpose`, for small tensors whose rows come and go with M: one binary serves them all."""
    block_r, block_c, warps = 64, 32, 4
    blocks = batch * triton.cdiv(rows, block_r) * triton.cdiv(columns, block_c)
    given = {"sizes": (rows, columns), "x_strides": x.strides, "y_strides": y.strides[:2]}
    sizes = {name: tuple(map(Varying, values)) for name, values in given.items()}
    return pass_launch(
        _transpose, blocks, warps, {"x": x, "y": y}, sizes, BLOCK_R=block_r, BLOCK_C=block_c, X_RUN=1, Y_RUN=1
    )


def transpose_pairs(x: Operand, y: Operand, rows: int, columns: int) -> Launch:
    """`x` is `[rows, columns]` in bytes, and `y` is dense."""
    block_r, block_c, warps = 64, 128, 8
    blocks = triton.cdiv(rows // 2, block_r) * triton.cdiv(columns, block_c)
    sizes = {"row_pairs": rows // 2, "columns": columns, "strides": x.strides}
    return pass_launch(_transpose_pairs, blocks, warps, {"x": x, "y": y}, sizes, BLOCK_R=block_r, BLOCK_C=block_c)

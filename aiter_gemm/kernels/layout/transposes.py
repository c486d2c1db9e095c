"""Transposes: of elements of any width, and of fp4 values in pairs."""

import math

import triton
import triton.language as tl

from ...core.operands import ALIGNMENT, Operand
from ..launching.launch import Launch, Varying, pass_launch

_TILES = {1: (128, 128, 8), 2: (128, 128, 8), 4: (64, 64, 8)}  # rows, columns and warps, by element size
_UNALIGNED_TILE = 128, 64, 4  # for two-byte elements that are stored one at a time
_PACKED_TILES = {2: (64, 128, 8), 4: (16, 64, 4), 8: (32, 32, 8)}  # in words, by the values in one


@triton.jit
def _transpose(
    x: tl.tensor, y: tl.tensor, sizes: tl.tuple, x_strides: tl.tuple, y_strides: tl.tuple,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr, X_RUN: tl.constexpr, Y_RUN: tl.constexpr, PACK: tl.constexpr,
) -> None:  # fmt: skip
    """Everything counts words of `PACK` values. So many rows of `x` make a word of `y`, which a thread puts together.

    Sizes and outer strides come in runs, which tells Triton how wide its accesses may be.
    """
    if PACK >= 4:
        x, y = x.to(tl.pointer_type(tl.uint32)), y.to(tl.pointer_type(tl.uint32))
    rows, columns = sizes[0] * tl.cast(Y_RUN, tl.int64), sizes[1] * tl.cast(X_RUN, tl.int64)
    down, across = tl.cdiv(rows, BLOCK_R).to(tl.int32), tl.cdiv(columns, BLOCK_C).to(tl.int32)
    tile = tl.program_id(0)
    batch = (tile // (down * across)).to(tl.int64)
    r = (tile % down).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    c = (tile // down % across).to(tl.int64) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    inside, words = (r < rows) & (c < columns), ()
    for row in tl.static_range(PACK):
        source = x + (batch * x_strides[0] + (r * PACK + row) * x_strides[1]) * X_RUN + c * x_strides[2]
        words += (tl.load(source, inside),)  # type: ignore[assignment]
    for level in tl.static_range(3):
        if PACK >> level > 1:
            words = _exchanged(words, 1 << level)
    for column in tl.static_range(PACK):
        target = y + (batch * y_strides[0] + (c * PACK + column) * y_strides[1]) * Y_RUN + r
        tl.store(target, words[column], inside)  # type: ignore[misc]


@triton.jit
def _exchanged(words: tl.tuple, SIDE: tl.constexpr) -> tl.tuple:
    """The words are the rows of a square. In each two by two of its blocks of this side, the off-diagonal ones swap."""
    WIDTH: tl.constexpr = words[0].dtype.primitive_bitwidth
    SHIFT: tl.constexpr = WIDTH // len(words) * SIDE
    LEFT: tl.constexpr = ((1 << WIDTH) - 1) // ((1 << SHIFT) + 1)  # the bits of every other block
    exchanged = ()
    for row in tl.static_range(len(words)):
        if row & SIDE:
            of_left, of_right = words[row - SIDE] >> SHIFT, words[row]
        else:
            of_left, of_right = words[row], words[row + SIDE] << SHIFT
        exchanged += (of_right ^ (of_left ^ of_right) & LEFT,)  # type: ignore[assignment]
    return exchanged


def transpose(x: Operand, y: Operand, batch: int, rows: int, columns: int) -> Launch:
    """`x` is `[batch, rows, columns]` with any strides, and `y` is `[batch, columns, rows]` with dense rows."""
    if _suits_words(x, y, runs := _runs(x, y, rows, columns)):
        return _launch(x, y, batch, rows, columns, runs, _PACKED_TILES[4], 4, 4)
    tile = _UNALIGNED_TILE if (x.dtype.itemsize, runs[1]) == (2, 1) else _TILES[x.dtype.itemsize]
    return _launch(x, y, batch, rows, columns, runs, tile)


def transpose_pairs(x: Operand, y: Operand, rows: int, columns: int) -> Launch:
    """`x` is `[rows, columns]` in bytes, and `y` is dense."""
    x, y = (each._replace(strides=(0, *each.strides)) for each in (x, y))
    word = 4 if _suits_words(x, y, runs := _runs(x, y, rows // 2, columns)) else 1
    return _launch(x, y, 1, rows // 2, columns, runs, _PACKED_TILES[2 * word], 2 * word, word)


def transpose_scales(x: Operand, y: Operand, batch: int, rows: int, columns: int) -> Launch:
    """As `transpose`, for small tensors whose rows come and go with M: one binary serves them all."""
    launch = _launch(x, y, batch, rows, columns, (1, 1), (64, 32, 4))
    for name in ("sizes", "x_strides", "y_strides"):
        launch.arguments[name] = tuple(map(Varying, launch.arguments[name]))
    return launch


def _runs(x: Operand, y: Operand, rows: int, columns: int) -> tuple[int, int]:
    widest = ALIGNMENT // x.dtype.itemsize
    return math.gcd(widest, columns, *x.strides[:2]) if x.strides[2] == 1 else 1, math.gcd(widest, rows, *y.strides[:2])


def _suits_words(x: Operand, y: Operand, runs: tuple[int, int]) -> bool:
    """Bytes go through shared memory faster in fours."""
    return runs == (ALIGNMENT, ALIGNMENT) and x.aligned and y.aligned


def _launch(
    x: Operand, y: Operand, batch: int, rows: int, columns: int, runs: tuple[int, int], tile: tuple[int, int, int],
    pack: int = 1, word: int = 1,
) -> Launch:  # fmt: skip
    """`word` counts the elements that the kernel takes as one."""
    (x_run, y_run), (block_r, block_c, warps) = runs, tile
    blocks = batch * triton.cdiv(rows, block_r * word) * triton.cdiv(columns, block_c * word)
    sizes = {
        "sizes": (rows // y_run, columns // x_run),
        "x_strides": (x.strides[0] // x_run, x.strides[1] // x_run, x.strides[2]),
        "y_strides": (y.strides[0] // y_run, y.strides[1] // y_run),
    }
    constants = {"BLOCK_R": block_r, "BLOCK_C": block_c, "X_RUN": x_run // word, "Y_RUN": y_run // word, "PACK": pack}
    return pass_launch(_transpose, blocks, warps, {"x": x, "y": y}, sizes, **constants)

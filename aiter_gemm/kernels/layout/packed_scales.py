"""Packs the exponents of four fp32 scales into a word, for the layouts in which words lie along M or N."""

import triton
import triton.language as tl

from ...core.operands import Operand
from ..launching.launch import Launch, Varying, pass_launch
from ..shared.schedule import Form, read_spans


@triton.jit
def _packed(scales: tl.tensor) -> tl.tensor:
    """From `[..., 4]`, by the rule of `formats.blocks.packed_ue8m0`."""
    bits = scales.to(tl.int32, bitcast=True)
    return tl.sum(tl.where((bits >= 0) & (bits << 9 == 0), bits >> 23, 255) << 8 * tl.arange(0, 4), -1)


@triton.jit(do_not_specialize=["rows", "count"])
def _pack(
    x: tl.tensor, y: tl.tensor, rows: tl.tensor, count: tl.tensor, strides: tl.tuple,
    BLOCK_R: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    down, across = tl.cdiv(rows, BLOCK_R), tl.cdiv(count, 4 * WORDS)
    tile = tl.program_id(0)
    group, first_word = (tile // (down * across)).to(tl.int64), tile // down % across * WORDS
    r = (tile % down * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]).to(tl.int64)
    s = (4 * first_word + tl.arange(0, 4 * WORDS)[None, :]).to(tl.int64)
    scales = tl.load(x + group * strides[0] + r * strides[1] + s * strides[2], (r < rows) & (s < count), 0.0)
    word = (first_word + tl.arange(0, WORDS)[None, :]).to(tl.int64)
    y += group * strides[3] + word * strides[4] + r
    tl.store(y, _packed(scales.reshape(BLOCK_R, WORDS, 4)), (r < rows) & (4 * word < count))


@triton.jit(do_not_specialize=["count", "groups", "alignment"])
def _pack_groups(
    x: tl.tensor, layout: tl.tensor, y: tl.tensor, count: tl.tensor, columns: tl.tensor, groups: tl.tensor,
    alignment: tl.tensor, strides: tl.tuple, BLOCK_C: tl.constexpr, F: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(columns, BLOCK_C)
    word = tl.program_id(0) // across
    sizes = 0, 0, 0, groups, alignment, 0, strides[2]
    counts = tl.cdiv(read_spans(layout, tl.arange(0, F.lanes), 2**30, sizes, F)[1], F.scale_span)
    words = tl.cdiv(counts, 4)
    words_through = tl.cumsum(words, 0)
    first = tl.sum(tl.where(words_through <= word, counts - 4 * words, 0)) + 4 * word
    end = tl.sum(tl.where(words_through - words <= word, counts, 0))
    s = (first + tl.arange(0, 4)[None, :]).to(tl.int64)
    c = (tl.program_id(0) % across * BLOCK_C + tl.arange(0, BLOCK_C)).to(tl.int64)
    # The lengths are the device's copy, which nothing has checked.
    inside = (s >= 0) & (s < tl.minimum(end, count)) & (c[:, None] < columns)
    scales = tl.load(x + s * strides[0] + c[:, None] * strides[1], inside, 0.0)
    tl.store(y + word.to(tl.int64) * columns + c, _packed(scales), c < columns)


def pack(x: Operand, y: Operand, groups: int, rows: int, count: int) -> Launch:
    """`x` is `[groups, rows, count]`, and so is `y` with a quarter as many."""
    block_r, words, warps = 64, 8, 4
    blocks = groups * triton.cdiv(rows, block_r) * triton.cdiv(count, 4 * words)
    sizes = {"rows": rows, "count": count, "strides": tuple(map(Varying, (*x.strides, y.strides[0], y.strides[2])))}
    return pass_launch(_pack, blocks, warps, {"x": x, "y": y}, sizes, BLOCK_R=block_r, WORDS=words)


def pack_groups(
    x: Operand, layout: Operand, y: Operand, count: int, columns: int, groups: int, words: int, depth: int,
    alignment: int,
) -> Launch:  # fmt: skip
    """`x` is `[count, columns]`, and `y` is dense `[words, columns]`."""
    block_c, warps = 512, 4
    form = Form(max(128, triton.next_power_of_2(groups)), by_ends=alignment > 0, along_k=True, scale_span=depth)
    blocks, strides = words * triton.cdiv(columns, block_c), (*x.strides, *layout.strides)
    sizes = {"count": count, "columns": columns, "groups": groups, "alignment": alignment, "strides": strides}
    return pass_launch(_pack_groups, blocks, warps, {"x": x, "layout": layout, "y": y}, sizes, BLOCK_C=block_c, F=form)

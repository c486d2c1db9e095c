"""The steps around the products of a layer of experts. The rules are `backends.passes.experts`'s.

The ids are int64, seen as pairs of int32, of which the first is read.
"""

import triton
import triton.language as tl

from ...core.errors import Declined
from ...core.operands import Operand
from ..launching.launch import Launch, pass_launch

# Each block reads every choice, so the work grows with their square. Beyond this a real sort is the quicker.
_MOST_CHOICES = 4096


@triton.jit(do_not_specialize=["choices", "top_k", "groups"])
def _sort(
    x: tl.tensor, ids: tl.tensor, places: tl.tensor, owners: tl.tensor, ends: tl.tensor, y: tl.tensor,
    choices: tl.tensor, top_k: tl.tensor, groups: tl.tensor, width: tl.tensor, strides: tl.tuple,
    BLOCK_I: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """Block i counts the choices that come before the i-th, which is its row's place, and those up to group i."""
    i = tl.program_id(0)
    own = tl.load(ids + 2 * i, i < choices, 0)
    own = tl.where((own >= 0) & (own < groups), own, groups)
    before, within = tl.zeros((BLOCK_I,), tl.int32), tl.zeros((BLOCK_I,), tl.int32)
    for start in range(0, choices, BLOCK_I):
        j = start + tl.arange(0, BLOCK_I)
        other = tl.load(ids + 2 * j, j < choices, -1)
        other = tl.where((other >= 0) & (other < groups), other, groups)
        before += ((other < own) | ((other == own) & (j < i))).to(tl.int32)
        within += (other <= i).to(tl.int32)
    place, end = tl.sum(before), tl.sum(within)
    if i < groups:
        tl.store(ends + i, end)
    if i < choices:
        tl.store(places + i, place)
        tl.store(owners + place, tl.minimum(own, groups - 1))
        source, target = x + (i // top_k).to(tl.int64) * strides[0], y + place.to(tl.int64) * width
        for start in range(0, width, BLOCK_C):
            c = start + tl.arange(0, BLOCK_C)
            tl.store(target + c, tl.load(source + c.to(tl.int64) * strides[1], c < width), c < width)


@triton.jit
def _clamped_gate(
    x: tl.tensor, bias: tl.tensor, owners: tl.tensor, y: tl.tensor, width: tl.tensor,
    ALPHA: tl.constexpr, LIMIT: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(width, BLOCK_C)
    row, start = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * BLOCK_C
    both = 2 * start + tl.arange(0, 2 * BLOCK_C)
    values = tl.load(x + row * 2 * width + both, both < 2 * width, 0.0).to(tl.float32)
    values += tl.load(bias + tl.load(owners + row).to(tl.int64) * 2 * width + both, both < 2 * width, 0.0)
    gate, up = tl.split(values.reshape(BLOCK_C, 2))
    gate = tl.where(gate > LIMIT, LIMIT, gate)
    up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    c = start + tl.arange(0, BLOCK_C)
    tl.store(y + row * width + c, (up + 1) * gate * tl.sigmoid(gate * ALPHA), c < width)


@triton.jit(do_not_specialize=["top_k", "groups"])
def _mix(
    x: tl.tensor, places: tl.tensor, ids: tl.tensor, shares: tl.tensor, bias: tl.tensor, y: tl.tensor,
    top_k: tl.tensor, groups: tl.tensor, width: tl.tensor,
    HAS_BIAS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(width, BLOCK_C)
    token, c = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * BLOCK_C + tl.arange(0, BLOCK_C)
    total = tl.zeros((BLOCK_K, BLOCK_C), tl.float32)
    for start in range(0, top_k, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        expert = tl.load(ids + 2 * (token * top_k + k), k < top_k, -1).to(tl.int64)
        place = tl.load(places + token * top_k + k, k < top_k, 0).to(tl.int64)
        share = tl.load(shares + token * top_k + k, k < top_k, 0.0).to(tl.float32)
        is_here = (expert >= 0) & (expert < groups)
        inside = is_here[:, None] & (c < width)[None, :]
        values = tl.load(x + place[:, None] * width + c[None, :], inside, 0.0).to(tl.float32)
        if HAS_BIAS:
            values += tl.load(bias + expert[:, None] * width + c[None, :], inside, 0.0)
        total += values * tl.where(is_here, share, 0.0)[:, None]
    tl.store(y + token * width + c, tl.sum(total, 0), c < width)


def sort(
    x: Operand, ids: Operand, places: Operand, owners: Operand, ends: Operand, y: Operand,
    choices: int, top_k: int, groups: int, width: int,
) -> Launch:  # fmt: skip
    """All but `x` are dense."""
    if choices > _MOST_CHOICES:
        raise Declined(f"counting suits at most {_MOST_CHOICES} choices")
    tensors = {"x": x, "ids": ids, "places": places, "owners": owners, "ends": ends, "y": y}
    sizes = {"choices": choices, "top_k": top_k, "groups": groups, "width": width, "strides": x.strides}
    return pass_launch(_sort, max(choices, groups), 4, tensors, sizes, BLOCK_I=512, BLOCK_C=2048)


def clamped_gate(
    x: Operand, bias: Operand, owners: Operand, y: Operand, rows: int, width: int, alpha: float, limit: float
) -> Launch:
    """All are dense. `width` is that of `y`."""
    tensors, blocks = {"x": x, "bias": bias, "owners": owners, "y": y}, rows * triton.cdiv(width, 512)
    return pass_launch(_clamped_gate, blocks, 4, tensors, {"width": width}, ALPHA=alpha, LIMIT=limit, BLOCK_C=512)


def mix(
    x: Operand, places: Operand, ids: Operand, shares: Operand, bias: Operand, y: Operand,
    tokens: int, top_k: int, groups: int, width: int, has_bias: bool,
) -> Launch:  # fmt: skip
    """All are dense."""
    tensors = {"x": x, "places": places, "ids": ids, "shares": shares, "bias": bias, "y": y}
    sizes, blocks = {"top_k": top_k, "groups": groups, "width": width}, tokens * triton.cdiv(width, 512)
    return pass_launch(_mix, blocks, 2, tensors, sizes, HAS_BIAS=has_bias, BLOCK_K=8, BLOCK_C=512)

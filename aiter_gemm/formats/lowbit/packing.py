"""The one layout of all 4- and 8-bit weights, which is the order in which the matrix units want them.

A matrix is bytes, `[strips, width]`, with a strip for each 16 rows. A strip is a record for each 128 elements of K, and
then any row scales in fp32. So a warp reads its weights, their scales and their zero points as one run of memory.

| Part of a record | Order, from the slowest index |
|---|---|
| Codes | chunk of 64 bytes a row; row; lane of a quad; word; half of the word; field of the half |
| Scales, then zero points | row % 8; group; row // 8 |

Lane t holds elements 2t and 2t + 1 of each run of eight, in the same field of a word's two halves, so one
instruction decodes the two. Runs fill the fields, then the words, then the chunks. Padding is finite.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core.elements import TORCH_TYPES, bits_of, cdiv

STRIP, STEP = 16, 128
SCALE_TYPES = {**TORCH_TYPES, "e8m0": torch.float8_e8m0fnu}


class Packing(NamedTuple):
    """A weight is `row scale * rounded((code - zero point) * scale)`, rounded to the type that it is multiplied in."""

    codes: str  # "int4", "int8", "fp4", "e4m3fn" or "e4m3fnuz". Integers are unsigned.
    depth: int  # elements of K that share a stored scale. It divides `STEP`; the scale of a longer group is repeated.
    scales: str  # one of `SCALE_TYPES`, or "none"
    has_zeros: bool = False  # Without them, an integer's zero point is the middle of its range.
    has_row_scales: bool = False

    @property
    def bits(self) -> int:
        return bits_of(self.codes)

    @property
    def groups(self) -> int:
        """In a record's row."""
        return STEP // self.depth

    @property
    def scale_size(self) -> int:
        return 0 if self.scales == "none" else SCALE_TYPES[self.scales].itemsize

    @property
    def scales_at(self) -> int:
        return STRIP * STEP * self.bits // 8

    @property
    def zeros_at(self) -> int:
        return self.scales_at + STRIP * self.groups * self.scale_size

    @property
    def record_bytes(self) -> int:
        return cdiv(self.zeros_at + STRIP * self.groups * self.has_zeros, 64) * 64

    def width(self, k: int) -> int:
        return cdiv(k, STEP) * self.record_bytes + 4 * STRIP * self.has_row_scales


class Parts(NamedTuple):
    """In the order of the matrix, with any leading dimensions."""

    codes: Tensor  # uint8 [N, K]
    scales: Tensor | None  # [N, K / depth], rounded up
    zeros: Tensor | None = None  # uint8, in the same shape
    row_scales: Tensor | None = None  # fp32 [N]


def packed(parts: Parts, packing: Packing) -> Tensor:
    *leading, n, k = parts.codes.shape
    count, strips, steps = parts.codes.shape[:-2].numel(), cdiv(n, STRIP), cdiv(k, STEP)
    stored = parts.codes.new_zeros(count * strips, packing.width(k))
    records = _records(stored, packing, k)

    def padded(values: Tensor, columns: int) -> Tensor:
        return pad(values, (0, columns - values.shape[-1], 0, strips * STRIP - n))

    codes = padded(parts.codes, steps * STEP)
    if k % STEP:  # A code of 0 might overflow with the last group's scale, and infinity times 0 is NaN.
        codes[..., :n, k:] = parts.codes[..., -1:]
    codes = codes.reshape(len(stored), STRIP, steps, *_code_axes(packing))
    codes = codes[..., 0, :, :] | codes[..., 1, :, :] << 4 if packing.bits == 4 else codes[..., 0, :, :]
    _code_bytes(records, packing).copy_(codes)
    for values, start, size in (
        (parts.scales, packing.scales_at, packing.scale_size),
        (parts.zeros, packing.zeros_at, 1),
    ):
        if values is not None:
            target = _factor_bytes(records, packing, start, size)
            as_bytes = values.contiguous().view(-1).view(torch.uint8).view(*values.shape[:-1], values.shape[-1] * size)
            target.copy_(padded(as_bytes, steps * packing.groups * size).reshape(target.shape))
    if parts.row_scales is not None:
        stored[:, -4 * STRIP :] = padded(parts.row_scales[..., None], 1).reshape(-1, STRIP).view(torch.uint8)
    return stored.view(*leading, strips, packing.width(k))


def unpacked(stored: Tensor, packing: Packing, n: int, k: int) -> Parts:
    rows, steps = (*stored.shape[:-2], stored.shape[-2] * STRIP), cdiv(k, STEP)
    records = _records(stored.flatten(0, -2), packing, k)
    codes = _code_bytes(records, packing)
    codes = torch.stack((codes & 15, codes >> 4), -3) if packing.bits == 4 else codes

    def factors(start: int, dtype: torch.dtype) -> Tensor:
        values = _factor_bytes(records, packing, start, dtype.itemsize).reshape(-1).view(dtype)
        return values.view(*rows, steps * packing.groups)[..., :n, : cdiv(k, packing.depth)]

    return Parts(
        codes.reshape(*rows, steps * STEP)[..., :n, :k],
        factors(packing.scales_at, SCALE_TYPES[packing.scales]) if packing.scale_size else None,
        factors(packing.zeros_at, torch.uint8) if packing.has_zeros else None,
        row_scales(stored, n) if packing.has_row_scales else None,
    )


def row_scales(stored: Tensor, n: int) -> Tensor:
    return stored[..., -4 * STRIP :].contiguous().view(torch.float32).flatten(-2)[..., :n]


def rounded(stored: Tensor, packing: Packing, n: int, k: int, dtype: torch.dtype) -> Tensor:
    """The weights but for their row scales, as a new dense matrix."""
    codes, scales, zeros, _ = unpacked(stored, packing, n, k)

    def by_element(factors: Tensor) -> Tensor:
        return factors.float().repeat_interleave(packing.depth, -1)[..., :k]

    if packing.codes == "fp4":  # In these places the bits read as the value over 64.
        values = (codes >> 3 << 7 | (codes & 7) << 2).view(torch.float8_e4m3fn).float() * 64
    elif packing.codes in TORCH_TYPES:
        values = codes.view(TORCH_TYPES[packing.codes]).float()
    else:
        values = codes.float() - (1 << packing.bits - 1 if zeros is None else by_element(zeros))
    return (values if scales is None else values * by_element(scales)).to(dtype).contiguous()


def _records(strips: Tensor, packing: Packing, k: int) -> Tensor:
    steps = cdiv(k, STEP)
    return strips[:, : steps * packing.record_bytes].view(len(strips), steps, packing.record_bytes)


def _code_axes(packing: Packing) -> tuple[int, ...]:
    """A step of K as chunk, word, byte of a half, field of that byte, lane and half."""
    return packing.bits // 4, 4, 2, 8 // packing.bits, 4, 2


def _code_bytes(records: Tensor, packing: Packing) -> Tensor:
    """A view by strip, row, step, and then as `_code_axes` but for the field."""
    in_memory = records[..., : packing.scales_at].unflatten(-1, (packing.bits // 4, STRIP, 4, 4, 2, 2))
    return in_memory.permute(0, 3, 1, 2, 5, 7, 4, 6)


def _factor_bytes(records: Tensor, packing: Packing, start: int, size: int) -> Tensor:
    """A view by strip, row // 8, row % 8, step, group and byte."""
    in_memory = records[..., start : start + STRIP * packing.groups * size].unflatten(-1, (8, packing.groups, 2, size))
    return in_memory.permute(0, 4, 2, 1, 3, 5)

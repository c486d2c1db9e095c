"""AWQ's tensors in the layout of `formats.lowbit.packing`. A block makes one step of 128 rows."""

import triton
import triton.language as tl

from ...core.operands import Operand
from ...formats.lowbit.packing import STEP, Packing
from ..launching.launch import Launch, pass_launch
from ..shared.lowbit import Decoding


@triton.jit
def _exchanged(words: tl.tuple, APART: tl.constexpr, MASK: tl.constexpr) -> tl.tuple:
    """One of the three rounds that transpose the nibbles of eight words."""
    result = ()
    for each in tl.static_range(8):
        if each & APART:
            word = words[each - APART] >> 4 * APART & MASK | words[each] & MASK << 4 * APART
        else:
            word = words[each] & MASK | (words[each + APART] & MASK) << 4 * APART
        result += (word,)  # type: ignore[assignment]
    return result


@triton.jit
def _repack(
    w: tl.tensor, scales: tl.tensor, zeros: tl.tensor, y: tl.tensor, N: tl.tensor, strides: tl.tuple,
    GROUP: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    GROUPS: tl.constexpr = D.groups
    n_tiles = tl.cdiv(N, 128)
    step, n_start = (tl.program_id(0) // n_tiles).to(tl.int64), tl.program_id(0) % n_tiles * 128
    slot, column = tl.arange(0, 16)[:, None], n_start // 8 + tl.arange(0, 16)[None, :]
    w = w.to(tl.pointer_type(tl.uint32)) + (step * 128 + slot % 4 * 32 + slot // 4 * 2) * strides[0] + column
    words = ()
    for nibble in tl.static_range(8):
        words += (tl.load(w + (nibble % 4 * 8 + nibble // 4) * tl.cast(strides[0], tl.int64), column < strides[4], 0),)  # type: ignore[assignment]
    words = _exchanged(_exchanged(_exchanged(words, 4, 0x0000FFFF), 2, 0x00FF00FF), 1, 0x0F0F0F0F)
    # Word i is now that of the column which AWQ keeps in nibble i.
    even = tl.join(tl.join(words[0], words[2]), tl.join(words[1], words[3]))  # type: ignore[misc]
    odd = tl.join(tl.join(words[4], words[6]), tl.join(words[5], words[7]))  # type: ignore[misc]
    rows = tl.join(even, odd).reshape(16, 128).T
    n = n_start + tl.arange(0, 128)[:, None]
    records = y + (n >> 4).to(tl.int64) * strides[3] + step * D.record_bytes
    tl.store(records.to(tl.pointer_type(tl.uint32)) + ((n & 15) * 16 + tl.arange(0, 16)[None, :]), rows, n < N)

    within = tl.arange(0, GROUPS)[None, :]
    group, index = (step * 128 + within * D.depth) // GROUP, ((n & 7) * GROUPS + within) * 2 + (n >> 3 & 1)
    scale = tl.load(scales + group * strides[1] + n, n < N)
    tl.store((records + D.scales_at).to(scales.dtype) + index, scale, n < N)
    zero = tl.load(zeros + group * strides[2] + n // 8, n < N) >> n % 8 // 2 * 4 + n % 2 * 16 & 15
    tl.store(records + D.zeros_at + index, zero.to(tl.uint8), n < N)


def repack(
    w: Operand, scales: Operand, zeros: Operand, y: Operand, n: int, k: int, group: int, packing: Packing
) -> Launch:
    """For row-major tensors, with N a multiple of 16 and K of 128."""
    tensors = {"w": w, "scales": scales, "zeros": zeros, "y": y}
    sizes = {"N": n, "strides": (*(each.strides[0] for each in tensors.values()), n // 8)}
    decoding = Decoding.of(packing, packing.scales)
    return pass_launch(_repack, triton.cdiv(n, 128) * (k // STEP), 2, tensors, sizes, GROUP=group, D=decoding)

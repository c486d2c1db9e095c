"""Device code for block-scaled fp8 and fp4 operands.

Each stretch of K within one scale block is multiplied alone, and joins the fp32 sums times its scales. Scales are
read where they lie, by their strides. A kernel's constant for each operand is an `arguments.Scaling`.
"""

import triton
import triton.language as tl

from .tiles import load_k, masked_unless, multiply_add, shuffled_offsets, shuffled_scale_offsets


@triton.jit
def load_block_scales(
    scales: tl.tensor, row: tl.tensor, rows: tl.tensor, stride_row: tl.tensor,
    k: tl.tensor, K: tl.tensor, stride_k: tl.tensor, SCALING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The fp32 scales of the operand's elements at `row` and `k`, and zero beyond it. Integers are UE8M0."""
    block = k // SCALING.depth
    if SCALING.shuffled_scales:
        scales += shuffled_scale_offsets(row, block, stride_row)
    else:
        scales += (row // SCALING.rows).to(tl.int64) * stride_row
    inside = masked_unless(k < K, row < rows)
    if scales.dtype.element_ty.is_int32():
        word = tl.load(scales + tl.cast(block // 4, tl.int64) * stride_k, mask=inside, other=0)
        values = ((word >> block % 4 * 8 & 255) << 23).to(tl.float32, bitcast=True)
    elif scales.dtype.element_ty.is_uint8():
        if not SCALING.shuffled_scales:
            scales += tl.cast(block, tl.int64) * stride_k
        values = (tl.load(scales, mask=inside, other=0).to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        values = tl.load(scales + tl.cast(block, tl.int64) * stride_k, mask=inside, other=0.0)
    return values


@triton.jit
def fp4_as_fp16(codes: tl.tensor) -> tl.tensor:
    """From the low four bits. They become the top of an fp16, whose exponent's bias is 14 more."""
    codes = codes.to(tl.uint16)
    return ((codes & 8) << 12 | (codes & 7) << 9).to(tl.float16, bitcast=True) * 16384.0


@triton.jit
def fp8_as_fp16(codes: tl.tensor, IS_FNUZ: tl.constexpr) -> tl.tensor:
    codes = codes.to(tl.uint16)
    is_nan = codes == 128 if IS_FNUZ else codes & 127 == 127
    bits = tl.where(is_nan, 0x7E00, (codes & 128) << 8 | (codes & 127) << 7)
    return bits.to(tl.float16, bitcast=True) * (128.0 if IS_FNUZ else 256.0)


@triton.jit
def _load_values(
    operand: tl.tuple, k_start: tl.tensor, K: tl.tensor,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, EVEN_K: tl.constexpr, SCALING: tl.constexpr, STREAMS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A `[ROWS, DEPTH]` tile, as fp8 if the matrix units take that and otherwise as fp16, which is exact."""
    values, start, rows, stride_row, stride_k = operand[0], operand[1], operand[2], operand[3], operand[4]
    if SCALING.order == "tma":
        tile = values.load([operand[8] + start, k_start])
    else:
        # How many elements share a byte along each axis.
        ALONG_ROWS: tl.constexpr = 2 if SCALING.order == "mn_pairs" else 1
        ALONG_K: tl.constexpr = 2 if SCALING.order == "k_pairs" else 1
        row = start // ALONG_ROWS + tl.arange(0, ROWS // ALONG_ROWS)[:, None]
        k = tl.arange(0, DEPTH // ALONG_K)[None, :]
        if SCALING.shuffled_values and ALONG_K == 2:
            values += shuffled_offsets(row, k, K // 2, 16) + 8 * tl.cast(k_start, tl.int64)
        elif SCALING.shuffled_values:
            values += shuffled_offsets(row, k, K, 16) + 16 * tl.cast(k_start, tl.int64)
        else:
            values += row.to(tl.int64) * stride_row + k.to(tl.int64) * stride_k
            values += tl.cast(k_start // ALONG_K, tl.int64) * stride_k
        tile = load_k(values, row < rows // ALONG_ROWS, k < (K - k_start) // ALONG_K, EVEN_K, STREAMS)
    if SCALING.order == "k_pairs":
        tile = tl.interleave(fp4_as_fp16(tile), fp4_as_fp16(tile >> 4))
    elif SCALING.order == "mn_pairs":
        tile = tl.interleave(fp4_as_fp16(tile.T), fp4_as_fp16(tile.T >> 4)).T
    elif SCALING.decode == "native":
        tile = tile.to(tl.float16)
    elif SCALING.decode is not None:
        tile = fp8_as_fp16(tile, SCALING.decode == "e4m3fnuz")
    return tile


@triton.jit
def _tile_scales(
    operand: tl.tuple, k: tl.tensor, K: tl.tensor, ROWS: tl.constexpr, AXIS: tl.constexpr, SCALING: tl.constexpr
) -> tl.tensor:
    """Scales for a tile whose rows lie along `AXIS`: just one, if those rows share it."""
    COUNT: tl.constexpr = 1 if SCALING.rows % ROWS == 0 else ROWS
    row = operand[1] + tl.arange(0, COUNT)
    scales = load_block_scales(operand[5], row, operand[2], operand[6], k, K, operand[7], SCALING)
    return tl.expand_dims(scales, 1 - AXIS)


@triton.jit
def scaled_loop(
    a: tl.tuple, b: tl.tuple, K: tl.tensor, first_step: tl.tensor, end_step: tl.tensor,
    BLOCK_A: tl.constexpr, BLOCK_B: tl.constexpr, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The operands are as `mainloop` takes them."""
    DEPTH: tl.constexpr = A.stretch
    acc = tl.zeros((BLOCK_A, BLOCK_B), tl.float32)
    # Naming the stages makes Triton fetch the scales ahead too, and not only what feeds the matrix units.
    for step in tl.range(first_step, end_step, num_stages=A.stages):
        for offset in tl.static_range(0, tl.constexpr(C.block_k), DEPTH):
            k = step * C.block_k + offset
            a_tile = _load_values(a, k, K, BLOCK_A, DEPTH, C.even_k, A, tl.constexpr(C.streams))
            b_tile = _load_values(b, k, K, BLOCK_B, DEPTH, C.even_k, B, None)
            scales = _tile_scales(a, k, K, BLOCK_A, 0, A) * _tile_scales(b, k, K, BLOCK_B, 1, B)
            acc = tl.fma(multiply_add(a_tile, b_tile.T, None, DEPTH, C), scales, acc)
    return acc

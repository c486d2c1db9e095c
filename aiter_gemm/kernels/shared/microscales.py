"""The loop over K for gfx950's scaled matrix instructions, which take fp4 or fp8 and an exponent for each 32 values.

On other AMD cards the values are scaled into bf16, which holds them exactly. Neither needs a second accumulator.
"""

import triton
import triton.language as tl

from .block_scales import fp4_as_fp16, fp8_as_fp16
from .tiles import load_k, multiply_add, shuffled_offsets, shuffled_scale_offsets


@triton.jit
def _load_step(
    operand: tl.tuple, k_start: tl.tensor, K: tl.tensor, ROWS: tl.constexpr, SCALING: tl.constexpr, C: tl.constexpr,
    STREAMS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A step's bytes and exponents, for the tile's rows."""
    values, start, rows, stride_row, stride_k = operand[0], operand[1], operand[2], operand[3], operand[4]
    PER_BYTE: tl.constexpr = 2 if SCALING.decode == "e2m1" or SCALING.decode == "fp4" else 1
    row = start + tl.arange(0, ROWS)[:, None]
    byte = k_start // PER_BYTE + tl.arange(0, C.block_k // PER_BYTE)[None, :]
    if SCALING.shuffled_values:
        values += shuffled_offsets(row, tl.arange(0, C.block_k // PER_BYTE)[None, :], K // PER_BYTE, 16)
        values += 16 * tl.cast(k_start // PER_BYTE, tl.int64)
    else:
        values += row.to(tl.int64) * stride_row + byte.to(tl.int64) * stride_k
    # Written so, the bound keeps a multiple that lets the masked loads be wide.
    end = K // SCALING.stretch * (SCALING.stretch // PER_BYTE)
    tile = load_k(values, row < rows, byte < end, C.even_k, STREAMS)

    run = k_start // 32 + tl.arange(0, C.block_k // 32)[None, :]
    block = run // (SCALING.depth // 32)
    PER_WORD: tl.constexpr = operand[5].dtype.element_ty.primitive_bitwidth // 8
    if SCALING.shuffled_scales:
        words = operand[5] + shuffled_scale_offsets(row, block, operand[6])
    else:
        words = operand[5] + row.to(tl.int64) * operand[6] + (block // PER_WORD).to(tl.int64) * operand[7]
    exponents = load_k(words, row < rows, 32 * run < K, C.even_k) >> block % PER_WORD * 8
    return tile, exponents.to(tl.uint8)


@triton.jit
def _in_bf16(codes: tl.tensor, exponents: tl.tensor, SCALING: tl.constexpr) -> tl.tensor:
    if SCALING.decode == "fp4":
        values = tl.interleave(fp4_as_fp16(codes), fp4_as_fp16(codes >> 4))
    else:
        values = fp8_as_fp16(codes, SCALING.decode == "e4m3fnuz")
    scales = (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    runs = values.to(tl.float32).reshape(exponents.shape[0], exponents.shape[1], 32) * scales[:, :, None]
    # The low half of each is zero, so there is nothing to round.
    return (runs.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True).reshape(values.shape)


@triton.jit
def microscaled_loop(
    a: tl.tuple, b: tl.tuple, K: tl.tensor, first_step: tl.tensor, end_step: tl.tensor,
    BLOCK_A: tl.constexpr, BLOCK_B: tl.constexpr, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The operands are as `mainloop` takes them."""
    A_FORMAT: tl.constexpr = A.decode  # Triton 3.6 takes no member of a tuple for these.
    B_FORMAT: tl.constexpr = B.decode
    acc = tl.zeros((BLOCK_A, BLOCK_B), tl.float32)
    for step in range(first_step, end_step):
        a_tile, a_exponents = _load_step(a, step * C.block_k, K, BLOCK_A, A, C, tl.constexpr(C.streams))
        b_tile, b_exponents = _load_step(b, step * C.block_k, K, BLOCK_B, B, C, None)
        if A_FORMAT == "e2m1" or A_FORMAT == "e4m3":
            acc = tl.dot_scaled(a_tile, a_exponents, A_FORMAT, b_tile.T, b_exponents, B_FORMAT, acc)
        else:
            acc = multiply_add(_in_bf16(a_tile, a_exponents, A), _in_bf16(b_tile, b_exponents, B).T, acc, C.block_k, C)
    return acc

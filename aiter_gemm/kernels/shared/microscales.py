"""The loop over K for gfx950's scaled matrix instructions, which take fp4 or fp8 and an exponent for each 32 values.

For other AMD cards Triton scales the values into bf16, which holds them exactly. Neither needs a second accumulator.
"""

import triton
import triton.language as tl

from .tiles import load_k, shuffled_offsets, shuffled_scale_offsets


@triton.jit
def _load_step(
    operand: tl.tuple, k_start: tl.tensor, K: tl.tensor, ROWS: tl.constexpr, SCALING: tl.constexpr, C: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A step's bytes and exponents, for the tile's rows."""
    values, start, rows, stride_row, stride_k = operand[0], operand[1], operand[2], operand[3], operand[4]
    PER_BYTE: tl.constexpr = 2 if SCALING.decode == "e2m1" else 1
    row = start + tl.arange(0, ROWS)[:, None]
    byte = k_start // PER_BYTE + tl.arange(0, C.block_k // PER_BYTE)[None, :]
    if SCALING.shuffled_values:
        values += shuffled_offsets(row, tl.arange(0, C.block_k // PER_BYTE)[None, :], K // PER_BYTE, 16)
        values += 16 * tl.cast(k_start // PER_BYTE, tl.int64)
    else:
        values += row.to(tl.int64) * stride_row + byte.to(tl.int64) * stride_k
    tile = load_k(values, row < rows, byte < K // PER_BYTE, C.even_k, CACHE)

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
def microscaled_loop(
    a: tl.tuple, b: tl.tuple, K: tl.tensor, first_step: tl.tensor, end_step: tl.tensor,
    BLOCK_A: tl.constexpr, BLOCK_B: tl.constexpr, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The operands are as `mainloop` takes them."""
    acc = tl.zeros((BLOCK_A, BLOCK_B), tl.float32)
    for step in range(first_step, end_step):
        a_tile, a_exponents = _load_step(a, step * C.block_k, K, BLOCK_A, A, C, C.first_cache)
        b_tile, b_exponents = _load_step(b, step * C.block_k, K, BLOCK_B, B, C, "")
        acc = tl.dot_scaled(a_tile, a_exponents, A.decode, b_tile.T, b_exponents, B.decode, acc)
    return acc

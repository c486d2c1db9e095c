"""AWQ's 4-bit weights, read as the checkpoint packs them: `y = x @ w`, and the weights alone.

A word holds eight columns of one row of K. Each weight is rounded to the scales' type before it is multiplied, so
the product is that of the dequantized weights. Otherwise it works as `split_k` does.
"""

from typing import Any

import triton
import triton.language as tl

from ...core.call import Call
from ...core.operands import Operand
from ..launching.launch import Launch, pass_launch
from ..shared.epilogue import store_result
from ..shared.reduction import partial_offsets, reduce_partials, split_k_launch
from ..shared.tiles import load_k, multiply_add


@triton.jit
def _unpacked(words: tl.tensor) -> tl.tensor:
    """The even columns are in the low half of a word, and the odd ones in the high half."""
    column = tl.arange(0, 8)[None, None, :]
    nibbles = words[:, :, None] >> column // 2 * 4 + column % 2 * 16 & 15
    # Under this exponent an integer reads as itself plus 2**23, which spares a slow conversion.
    return (nibbles | 0x4B000000).to(tl.float32, bitcast=True).reshape(words.shape[0], 8 * words.shape[1])


@triton.jit
def _dequantized_tile(
    w: tl.tensor, scales: tl.tensor, zeros: tl.tensor, strides: tl.tuple, k_start: tl.tensor, n_start: tl.tensor,
    K: tl.tensor, N: tl.tensor, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[BLOCK_K, BLOCK_N]`, and zero outside the weights.

    `strides` has two for each of the three tensors, and then N / 8, whose own multiple lets the loads be wide.
    """
    k = k_start + tl.arange(0, BLOCK_K)[:, None]
    n = n_start + tl.arange(0, BLOCK_N)[None, :]
    word = n_start // 8 + tl.arange(0, BLOCK_N // 8)[None, :]
    GROUPS: tl.constexpr = 1 if GROUP % BLOCK_K == 0 else BLOCK_K
    first = k_start + tl.arange(0, GROUPS)[:, None]
    group, word_inside = (first // GROUP).to(tl.int64), word < strides[6]
    words = tl.load(w + k.to(tl.int64) * strides[0] + word.to(tl.int64) * strides[1], (k < K) & word_inside, 0)
    scale = tl.load(scales + group * strides[2] + n.to(tl.int64) * strides[3], (first < K) & (n < N), 0.0)
    zero = tl.load(zeros + group * strides[4] + word.to(tl.int64) * strides[5], (first < K) & word_inside, 0)
    return ((_unpacked(words) - _unpacked(zero)) * scale.to(tl.float32)).to(scale.dtype)


@triton.jit
def _dequantize(
    w: tl.tensor, scales: tl.tensor, zeros: tl.tensor, y: tl.tensor, K: tl.tensor, N: tl.tensor, strides: tl.tuple,
    BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    n_tiles = tl.cdiv(N, BLOCK_N)
    k_start, n_start = tl.program_id(0) // n_tiles * BLOCK_K, tl.program_id(0) % n_tiles * BLOCK_N
    values = _dequantized_tile(w, scales, zeros, strides, k_start, n_start, K, N, BLOCK_K, BLOCK_N, GROUP)
    k, n = k_start + tl.arange(0, BLOCK_K)[:, None], n_start + tl.arange(0, BLOCK_N)[None, :]
    tl.store(y + k.to(tl.int64) * N + n, values, (k < K) & (n < N))


@triton.jit(do_not_specialize=["M", "split"])
def _awq(
    x: tl.tensor, w: tl.tensor, y: tl.tensor, epilogue: tl.tuple, scale_b: tl.tensor,
    workspace: tl.tensor, counters: tl.tensor, zeros: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor, strides: tl.tuple, split: tl.tensor, awq_strides: tl.tuple,
    C: tl.constexpr, GROUP: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK_M: tl.constexpr = C.block_m
    BLOCK_N: tl.constexpr = C.block_n
    m_tiles = tl.cdiv(M, BLOCK_M)
    tile, part = tl.program_id(0), tl.program_id(1)
    m = tile % m_tiles * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    n_start = tile // m_tiles * BLOCK_N
    steps = tl.cdiv(K, C.block_k)
    x += m.to(tl.int64) * strides.x_m
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(steps * part // split, steps * (part + 1) // split):
        k = step * C.block_k + tl.arange(0, C.block_k)[:, None]
        x_tile = load_k(x + k.to(tl.int64) * strides.x_k, m < M, k < K, C.even_k)
        values = _dequantized_tile(
            w, scale_b, zeros, awq_strides, step * C.block_k, n_start, K, N, C.block_k, BLOCK_N, GROUP
        )
        acc = multiply_add(values.T, x_tile, acc, C.block_k, C)
    is_last = True
    if workspace is not None:
        partials = workspace + partial_offsets(BLOCK_N, BLOCK_M)
        is_last, acc = reduce_partials(acc, partials, counters, tile, part, split, m < M, R)
    if is_last:
        store_result(acc, 0, m, n_start + tl.arange(0, BLOCK_N)[:, None], M, N, y, strides, epilogue)


def awq_launch(
    kernel: Any, call: Call, block: tuple[int, int, int], split: int, warps: int, stages: int, amd: dict[str, int]
) -> Launch:
    """The arguments of `_awq`."""
    assert call.scale_b and call.zeros
    launch = split_k_launch(kernel, call, block, split, warps, stages, 0, amd)
    launch.arguments.update(
        awq_strides=(*call.w.strides, *call.scale_b.strides, *call.zeros.strides, call.problem.n // 8)
    )
    launch.constants.update(GROUP=call.problem.group_size)
    return launch


def describe(
    call: Call, *, block_m: int = 16, block_n: int = 128, block_k: int = 64, split: int = 1, warps: int = 4,
    stages: int = 2, **amd: int,
) -> Launch:  # fmt: skip
    return awq_launch(_awq, call, (block_m, block_n, block_k), split, warps, stages, amd)


def dequantize(w: Operand, scales: Operand, zeros: Operand, y: Operand, k: int, n: int, group: int) -> Launch:
    block_k, block_n, warps = 32, 256, 4
    blocks = triton.cdiv(k, block_k) * triton.cdiv(n, block_n)
    tensors = {"w": w, "scales": scales, "zeros": zeros, "y": y}
    sizes = {"K": k, "N": n, "strides": (*w.strides, *scales.strides, *zeros.strides, n // 8)}
    return pass_launch(_dequantize, blocks, warps, tensors, sizes, BLOCK_K=block_k, BLOCK_N=block_n, GROUP=group)

"""Device code that reads weights in `core.shuffle`'s order."""

import triton
import triton.language as tl

from .mainloop import load_k, multiply_add, zero_sums


@triton.jit
def shuffled_offsets(n: tl.tensor, k: tl.tensor, K: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """For `k` within one step. A step along K moves them all by 16 times its length."""
    return (n // 16).to(tl.int64) * 16 * K + (n % 16 * RUN + k // RUN * 16 * RUN + k % RUN)


@triton.jit
def sum_shuffled_tile(
    w: tl.tensor, n_start: tl.tensor, N: tl.tensor,
    x: tl.tensor, m_start: tl.tensor, M: tl.tensor, stride_x_m: tl.tensor, stride_x_k: tl.tensor,
    K: tl.tensor, first_step: tl.tensor, end_step: tl.tensor,
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr, SHUFFLE: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`sum_tile` of `w @ x.T`.

    With `SHUFFLE` of "stretch", 16 rows are read as they lie and then put in order. "gather" reads each row's runs.
    NVIDIA needs the first, to use whole memory sectors. Triton compiles that for AMD with element-wide reads of
    shared memory, so AMD gets the second.
    """
    RUN: tl.constexpr = 128 // w.dtype.element_ty.primitive_bitwidth
    if SHUFFLE == "gather":
        n = n_start + tl.arange(0, BLOCK_N)[:, None]
        w_k = tl.arange(0, BLOCK_K)[None, :]
        w += shuffled_offsets(n, w_k, K, RUN)
    else:
        n = n_start + 16 * tl.arange(0, BLOCK_N // 16)[:, None]
        stretch = tl.arange(0, 16 * BLOCK_K)[None, :]
        w_k = stretch // 16  # Not each element's own k, but on the same side of any multiple of a run.
        w += n.to(tl.int64) * K + stretch
    m = m_start + tl.arange(0, BLOCK_M)[None, :]
    x_k = tl.arange(0, BLOCK_K)[:, None]
    k_start = tl.cast(first_step * BLOCK_K, tl.int64)
    w += 16 * k_start
    x += m.to(tl.int64) * stride_x_m + (k_start + x_k) * stride_x_k
    sums = zero_sums(w.dtype.element_ty, (BLOCK_N, BLOCK_M))
    for step in range(first_step, end_step):
        left = K - step * BLOCK_K
        tile = load_k(w, n < N, w_k < left, EVEN_K)
        if SHUFFLE == "stretch":
            tile = tile.reshape(BLOCK_N // 16, BLOCK_K // RUN, 16, RUN).permute(0, 2, 1, 3).reshape(BLOCK_N, BLOCK_K)
        sums = multiply_add(tile, load_k(x, m < M, x_k < left, EVEN_K), sums, BLOCK_K, PRECISION)
        w += 16 * BLOCK_K
        x += BLOCK_K * tl.cast(stride_x_k, tl.int64)
    return sums

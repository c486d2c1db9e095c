"""Device code that reads weights in `formats.shuffled`'s order."""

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
    K: tl.tensor, first_step: tl.tensor, end_step: tl.tensor, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`sum_tile` of `w @ x.T`.

    With a `C.shuffle` of "stretch", 16 rows are read as they lie and then put in order. "gather" reads each row's runs.
    NVIDIA needs the first, to use whole memory sectors. Triton compiles that for AMD with element-wide reads of
    shared memory, so AMD gets the second.
    """
    BLOCK_M: tl.constexpr = C.block_m
    BLOCK_N: tl.constexpr = C.block_n
    RUN: tl.constexpr = 128 // w.dtype.element_ty.primitive_bitwidth
    if C.shuffle == "gather":
        n = n_start + tl.arange(0, BLOCK_N)[:, None]
        w_k = tl.arange(0, C.block_k)[None, :]
        w += shuffled_offsets(n, w_k, K, RUN)
    else:
        n = n_start + 16 * tl.arange(0, BLOCK_N // 16)[:, None]
        stretch = tl.arange(0, 16 * C.block_k)[None, :]
        w_k = stretch // 16  # Not each element's own k, but on the same side of any multiple of a run.
        w += n.to(tl.int64) * K + stretch
    m = m_start + tl.arange(0, BLOCK_M)[None, :]
    x_k = tl.arange(0, C.block_k)[:, None]
    k_start = tl.cast(first_step * C.block_k, tl.int64)
    w += 16 * k_start
    x += m.to(tl.int64) * stride_x_m + (k_start + x_k) * stride_x_k
    sums = zero_sums(w.dtype.element_ty, (BLOCK_N, BLOCK_M))
    for step in range(first_step, end_step):
        left = K - step * C.block_k
        tile = load_k(w, n < N, w_k < left, C.even_k)
        if C.shuffle == "stretch":
            runs = tile.reshape(BLOCK_N // 16, C.block_k // RUN, 16, RUN)
            tile = runs.permute(0, 2, 1, 3).reshape(BLOCK_N, C.block_k)
        sums = multiply_add(tile, load_k(x, m < M, x_k < left, C.even_k), sums, C.block_k, C)
        w += 16 * C.block_k
        x += C.block_k * tl.cast(stride_x_k, tl.int64)
    return sums

"""The portable kernels' loops over K.

An operand is a tuple: its values, the tile's first row, its number of rows, the values' two strides, its scales,
theirs, and the row of a descriptor at which it begins.
"""

import triton
import triton.language as tl

from .block_scales import scaled_loop
from .microscales import microscaled_loop
from .tiles import load_k, multiply_add, shuffled_offsets, weight_rows, zero_acc


@triton.jit
def _plain_loop(
    of_a: tl.tuple, of_b: tl.tuple, K: tl.tensor, first_step: tl.tensor, end_step: tl.tensor,
    BLOCK_A: tl.constexpr, BLOCK_B: tl.constexpr, SWAP: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    a, a_start, a_rows, stride_a_row, stride_a_k = of_a[0], of_a[1], of_a[2], of_a[3], of_a[4]
    b, b_start, b_rows, stride_b_row, stride_b_k = of_b[0], of_b[1], of_b[2], of_b[3], of_b[4]
    acc = zero_acc(a.dtype if C.tma else a.dtype.element_ty, (BLOCK_A, BLOCK_B))
    if C.tma:
        a_start, b_start = a_start + of_a[8], b_start + of_b[8]
        for step in range(first_step, end_step):
            a_tile = a.load([a_start, step * C.block_k])
            b_tile = b.load([b_start, step * C.block_k])
            acc = multiply_add(a_tile, b_tile.T, acc, C.block_k, C)
    else:
        i = weight_rows(a_start, tl.arange(0, BLOCK_A), a_rows, BLOCK_A, C.is_gated and SWAP)[:, None]
        j = weight_rows(b_start, tl.arange(0, BLOCK_B), b_rows, BLOCK_B, C.is_gated and not SWAP)[None, :]
        k = first_step * C.block_k + tl.arange(0, C.block_k)
        a += i.to(tl.int64) * stride_a_row + k[None, :].to(tl.int64) * stride_a_k
        b += j.to(tl.int64) * stride_b_row + k[:, None].to(tl.int64) * stride_b_k
        for step in range(first_step, end_step):
            k_inside = tl.arange(0, C.block_k) < K - step * C.block_k
            a_tile = load_k(a, i < a_rows, k_inside[None, :], C.even_k, tl.constexpr(C.streams))
            b_tile = load_k(b, j < b_rows, k_inside[:, None], C.even_k)
            acc = multiply_add(a_tile, b_tile, acc, C.block_k, C)
            a += C.block_k * tl.cast(stride_a_k, tl.int64)
            b += C.block_k * tl.cast(stride_b_k, tl.int64)
    return acc


@triton.jit
def _shuffled_loop(
    of_w: tl.tuple, of_x: tl.tuple, K: tl.tensor, first_step: tl.tensor, end_step: tl.tensor,
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """With a `C.shuffle` of "stretch", 16 rows are read as they lie and then ordered. "gather" reads each row's runs.

    NVIDIA needs the first, to use whole memory sectors. Triton compiles that for AMD with element-wide reads of
    shared memory, so AMD gets the second.
    """
    w, n_start, N = of_w[0], of_w[1], of_w[2]
    x, m_start, M, stride_x_m, stride_x_k = of_x[0], of_x[1], of_x[2], of_x[3], of_x[4]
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
    acc = zero_acc(w.dtype.element_ty, (BLOCK_N, BLOCK_M))
    for step in range(first_step, end_step):
        left = K - step * C.block_k
        tile = load_k(w, n < N, w_k < left, C.even_k, tl.constexpr(C.streams))
        if C.shuffle == "stretch":
            runs = tile.reshape(BLOCK_N // 16, C.block_k // RUN, 16, RUN)
            tile = runs.permute(0, 2, 1, 3).reshape(BLOCK_N, C.block_k)
        acc = multiply_add(tile, load_k(x, m < M, x_k < left, C.even_k), acc, C.block_k, C)
        w += 16 * C.block_k
        x += C.block_k * tl.cast(stride_x_k, tl.int64)
    return acc


@triton.jit
def _a_by_b(
    a: tl.tuple, b: tl.tuple, K: tl.tensor, first_step: tl.tensor, end_step: tl.tensor,
    BLOCK_A: tl.constexpr, BLOCK_B: tl.constexpr, SWAP: tl.constexpr, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if A is not None and A.order == "microscaled":
        acc = microscaled_loop(a, b, K, first_step, end_step, BLOCK_A, BLOCK_B, A, B, C)
    elif A is not None:
        acc = scaled_loop(a, b, K, first_step, end_step, BLOCK_A, BLOCK_B, A, B, C)
    elif C.shuffle is not None:
        acc = _shuffled_loop(a, b, K, first_step, end_step, BLOCK_A, BLOCK_B, C)
    else:
        acc = _plain_loop(a, b, K, first_step, end_step, BLOCK_A, BLOCK_B, SWAP, C)
    return acc


@triton.jit
def mainloop(
    x: tl.tuple, w: tl.tuple, K: tl.tensor, first_step: tl.tensor, end_step: tl.tensor, SWAP: tl.constexpr,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One tile of `x @ w.T`, or with `SWAP` of `w @ x.T`, in fp32 or int32, over a range of steps of `C.block_k`."""
    if C.m_multiple > 1:
        x = x[0], x[1], x[2] // C.m_multiple * C.m_multiple, x[3], x[4], x[5], x[6], x[7], x[8]
    if SWAP:
        acc = _a_by_b(w, x, K, first_step, end_step, C.block_n, C.block_m, True, B, A, C)
    elif A is None and C.shuffle is not None:  # That loop takes the weights first.
        acc = _a_by_b(w, x, K, first_step, end_step, C.block_n, C.block_m, True, B, A, C).T
    else:
        acc = _a_by_b(x, w, K, first_step, end_step, C.block_m, C.block_n, False, A, B, C)
    return acc

"""Device code that the product kernels share: the loop over K, and the step from sums to output."""

import triton
import triton.language as tl

# Kernels read no module-level constant. Triton 3.6 hashes those differently depending on which kernel a process
# compiled first, so the tuner's workers would not find each other's binaries in the cache.


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """A dependent launch starts before the previous kernel has ended, so this precedes every access."""
    if PDL:
        tl.extra.cuda.gdc_wait()


@triton.jit
def grouped_by_chiplet(block: tl.tensor, blocks: tl.tensor, XCDS: tl.constexpr) -> tl.tensor:
    """AMD deals blocks to its chiplets in turn. This renumbers them, so that neighbours share a chiplet's cache."""
    chiplet = block % XCDS
    return chiplet * (blocks // XCDS) + min(chiplet, blocks % XCDS) + block // XCDS


@triton.jit
def load_k(pointers: tl.tensor, rows_inside: tl.tensor, k_inside: tl.tensor, EVEN_K: tl.constexpr) -> tl.tensor:
    return tl.load(pointers, mask=rows_inside if EVEN_K else rows_inside & k_inside, other=0.0)


@triton.jit
def multiply_add(
    a: tl.tensor, b: tl.tensor, sums: tl.tensor, DEPTH: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    if PRECISION == "interpreter":
        # The interpreter multiplies bf16 as if its bits were integers.
        sums = tl.dot(a.to(tl.float32), b.to(tl.float32), sums, input_precision="ieee")
    elif a.dtype.is_fp8():
        # Hopper's fp8 units keep about 14 bits, so their sums move to fp32 every 128 elements.
        if DEPTH <= 128:
            sums += tl.dot(a, b)
        else:
            sums = tl.dot(a, b, sums, max_num_imprecise_acc=128)
    else:
        sums = tl.dot(a, b, sums, input_precision=PRECISION)
    return sums


@triton.jit
def sum_tile(
    a: tl.tensor, a_start: tl.tensor, a_rows: tl.tensor, stride_a_row: tl.tensor, stride_a_k: tl.tensor,
    b: tl.tensor, b_start: tl.tensor, b_rows: tl.tensor, stride_b_row: tl.tensor, stride_b_k: tl.tensor,
    K: tl.tensor, first_step: tl.tensor, end_step: tl.tensor,
    BLOCK_A: tl.constexpr, BLOCK_B: tl.constexpr, BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr, TMA: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One `[BLOCK_A, BLOCK_B]` tile of `a @ b.T` in fp32, over a range of steps of `BLOCK_K`."""
    sums = tl.zeros((BLOCK_A, BLOCK_B), tl.float32)
    if TMA:
        for step in range(first_step, end_step):
            a_tile = a.load([a_start, step * BLOCK_K])
            b_tile = b.load([b_start, step * BLOCK_K])
            sums = multiply_add(a_tile, b_tile.T, sums, BLOCK_K, PRECISION)
    else:
        i = a_start + tl.arange(0, BLOCK_A)[:, None]
        j = b_start + tl.arange(0, BLOCK_B)[None, :]
        k = first_step * BLOCK_K + tl.arange(0, BLOCK_K)
        a += i.to(tl.int64) * stride_a_row + k[None, :].to(tl.int64) * stride_a_k
        b += j.to(tl.int64) * stride_b_row + k[:, None].to(tl.int64) * stride_b_k
        for step in range(first_step, end_step):
            k_inside = tl.arange(0, BLOCK_K) < K - step * BLOCK_K
            a_tile = load_k(a, i < a_rows, k_inside[None, :], EVEN_K)
            b_tile = load_k(b, j < b_rows, k_inside[:, None], EVEN_K)
            sums = multiply_add(a_tile, b_tile, sums, BLOCK_K, PRECISION)
            a += BLOCK_K * tl.cast(stride_a_k, tl.int64)
            b += BLOCK_K * tl.cast(stride_b_k, tl.int64)
    return sums


@triton.jit
def load_scale(scale: tl.tensor) -> tl.tensor:
    """Kernels call this before their loop, which then hides the load's latency."""
    return tl.load(scale) if scale is not None else 1.0


@triton.jit
def store_result(
    sums: tl.tensor, m: tl.tensor, n: tl.tensor, M: tl.tensor, N: tl.tensor,
    y: tl.tensor, stride_y_m: tl.tensor, stride_y_n: tl.tensor, bias: tl.tensor, stride_bias: tl.tensor,
    factor_ab: tl.tensor, factor_c: tl.tensor, LIMIT: tl.constexpr,
) -> None:  # fmt: skip
    """Scales, adds the bias, and rounds once. `m` and `n` are indices that broadcast to the tile."""
    result = sums * factor_ab
    if bias is not None:
        result += tl.load(bias + n.to(tl.int64) * stride_bias, mask=n < N, other=0.0).to(tl.float32)
    result *= factor_c
    if LIMIT is not None:
        # Comparisons are false for NaN, which therefore passes through.
        result = tl.where(result > LIMIT, LIMIT, tl.where(result < -LIMIT, -LIMIT, result))
    y += m.to(tl.int64) * stride_y_m + n.to(tl.int64) * stride_y_n
    tl.store(y, result.to(y.dtype.element_ty), mask=(m < M) & (n < N))

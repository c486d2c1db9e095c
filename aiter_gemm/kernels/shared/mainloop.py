"""Device code that the product kernels share: finding a tile, and the loop over K."""

import triton
import triton.language as tl

# Kernels read no module-level constant. Triton 3.6 hashes those differently depending on which kernel a process
# compiled first, so the tuner's workers would not find each other's binaries in the cache.

GROUP_M = 8  # what a launch passes for `grouped_tile`, unless its solution has a `group_m`


@triton.jit
def grouped_by_chiplet(block: tl.tensor, blocks: tl.tensor, XCDS: tl.constexpr) -> tl.tensor:
    """AMD deals blocks to its chiplets in turn. This renumbers them, so that neighbours share a chiplet's cache."""
    chiplet = block % XCDS
    return chiplet * (blocks // XCDS) + min(chiplet, blocks % XCDS) + block // XCDS


@triton.jit
def grouped_tile(tile: tl.tensor, m_tiles: tl.tensor, n_tiles: tl.tensor, group_m: tl.tensor) -> tl.tuple:
    """A tile's row and column. `group_m` rows of tiles are walked together, to share the cache."""
    group_start = tile // (group_m * n_tiles) * group_m
    height = min(group_m, m_tiles - group_start)
    within = tile % (group_m * n_tiles)
    return group_start + within % height, within // height


@triton.jit
def enter_batch(
    tile: tl.tensor, tiles: tl.tensor, x: tl.tensor, w: tl.tensor, strides: tl.tuple
) -> tl.tuple:  # fmt: skip
    """The batch of a tile, its number among that batch's `tiles`, and that batch's operands."""
    batch = 0
    if strides.x_batch is not None:
        batch = (tile // tiles).to(tl.int64)  # type: ignore[assignment]
        tile %= tiles
        x += batch * strides.x_batch
        w += batch * strides.w_batch
    return batch, tile, x, w


@triton.jit
def zero_sums(operand: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """In a tuple for a function, Triton 3.6 takes a member of `C` only once it has been made a `tl.constexpr`."""
    return tl.zeros(SHAPE, tl.int32 if operand.is_int8() else tl.float32)


@triton.jit
def masked_unless(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`condition & mask`. If the first is a scalar, `&` gives Triton's interpreter a mask that it then refuses."""
    return tl.where(condition, mask, False)


@triton.jit
def load_k(pointers: tl.tensor, rows_inside: tl.tensor, k_inside: tl.tensor, EVEN_K: tl.constexpr) -> tl.tensor:
    return tl.load(
        pointers,
        mask=rows_inside if EVEN_K else rows_inside & k_inside,
        other=0 if pointers.dtype.element_ty.is_int() else 0.0,
    )


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, sums: tl.tensor, DEPTH: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    if a.dtype.is_int8():
        sums = tl.dot(a, b, sums, out_dtype=tl.int32)
    elif C.precision == "interpreter":
        # The interpreter multiplies bf16 as if its bits were integers.
        sums = tl.dot(a.to(tl.float32), b.to(tl.float32), sums, input_precision="ieee")
    elif a.dtype.is_fp8():
        # Hopper's fp8 units keep about 14 bits, so their sums move to fp32 every 128 elements.
        if sums is None:
            sums = tl.dot(a, b)
        elif DEPTH <= 128:
            sums += tl.dot(a, b)
        else:
            sums = tl.dot(a, b, sums, max_num_imprecise_acc=128)
    else:
        sums = tl.dot(a, b, sums, input_precision=C.precision)
    return sums


@triton.jit
def sum_tile(
    a: tl.tensor, a_start: tl.tensor, a_rows: tl.tensor, stride_a_row: tl.tensor, stride_a_k: tl.tensor,
    b: tl.tensor, b_start: tl.tensor, b_rows: tl.tensor, stride_b_row: tl.tensor, stride_b_k: tl.tensor,
    K: tl.tensor, first_step: tl.tensor, end_step: tl.tensor,
    BLOCK_A: tl.constexpr, BLOCK_B: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One `[BLOCK_A, BLOCK_B]` tile of `a @ b.T` in fp32 or int32, over a range of steps of `C.block_k`."""
    sums = zero_sums(a.dtype if C.tma else a.dtype.element_ty, (BLOCK_A, BLOCK_B))
    if C.tma:
        for step in range(first_step, end_step):
            a_tile = a.load([a_start, step * C.block_k])
            b_tile = b.load([b_start, step * C.block_k])
            sums = multiply_add(a_tile, b_tile.T, sums, C.block_k, C)
    else:
        i = a_start + tl.arange(0, BLOCK_A)[:, None]
        j = b_start + tl.arange(0, BLOCK_B)[None, :]
        k = first_step * C.block_k + tl.arange(0, C.block_k)
        a += i.to(tl.int64) * stride_a_row + k[None, :].to(tl.int64) * stride_a_k
        b += j.to(tl.int64) * stride_b_row + k[:, None].to(tl.int64) * stride_b_k
        for step in range(first_step, end_step):
            k_inside = tl.arange(0, C.block_k) < K - step * C.block_k
            a_tile = load_k(a, i < a_rows, k_inside[None, :], C.even_k)
            b_tile = load_k(b, j < b_rows, k_inside[:, None], C.even_k)
            sums = multiply_add(a_tile, b_tile, sums, C.block_k, C)
            a += C.block_k * tl.cast(stride_a_k, tl.int64)
            b += C.block_k * tl.cast(stride_b_k, tl.int64)
    return sums

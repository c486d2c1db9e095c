"""Device code that the product kernels share: finding a tile, loading it and multiplying it."""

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
def weight_rows(
    start: tl.tensor, within: tl.tensor, N: tl.tensor, BLOCK_N: tl.constexpr, IS_GATED: tl.constexpr
) -> tl.tensor:
    """Of a tile. If the weights stack gate then up, its first half is of the one, and its second of the other."""
    if IS_GATED:
        column = start // 2 + within % (BLOCK_N // 2)
        rows = tl.where(column < N // 2, column + within // (BLOCK_N // 2) * (N // 2), N)
    else:
        rows = start + within
    return rows


@triton.jit
def shuffled_scale_offsets(row: tl.tensor, block: tl.tensor, stride_row: tl.tensor) -> tl.tensor:
    """In `formats.exponents`' order."""
    within = block // 8 * 256 + block % 4 * 64 + block % 8 // 4 * 2
    return (row // 32 * 32).to(tl.int64) * stride_row + (row % 16 * 4 + row % 32 // 16) + within


@triton.jit
def zero_acc(operand: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """In a tuple for a function, Triton 3.6 takes a member of `C` only once it has been made a `tl.constexpr`."""
    return tl.zeros(SHAPE, tl.int32 if operand.is_int8() else tl.float32)


@triton.jit
def masked_unless(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`condition & mask`. If the first is a scalar, `&` gives Triton's interpreter a mask that it then refuses."""
    return tl.where(condition, mask, False)


@triton.jit
def load_k(
    pointers: tl.tensor,
    rows_inside: tl.tensor,
    k_inside: tl.tensor,
    EVEN_K: tl.constexpr,
    STREAMS: tl.constexpr = None,
) -> tl.tensor:
    """Weights that leave L2 first do not push out code and activations, which saves an H200 0.3 to 0.7 us a call."""
    return tl.load(
        pointers,
        mask=rows_inside if EVEN_K else rows_inside & k_inside,
        other=0 if pointers.dtype.element_ty.is_int() else 0.0,
        cache_modifier=".cg" if STREAMS == ".cg" else "",
        eviction_policy="evict_first" if STREAMS == "evict_first" else "",
    )


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, acc: tl.tensor, DEPTH: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    if a.dtype.is_int8():
        acc = tl.dot(a, b, acc, out_dtype=tl.int32)
    elif C.precision == "interpreter":
        # The interpreter multiplies bf16 as if its bits were integers.
        acc = tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision="ieee")
    elif a.dtype.is_fp8():
        # Hopper's fp8 units keep about 14 bits, so their sums move to fp32 every 128 elements.
        if acc is None:
            acc = tl.dot(a, b)
        elif DEPTH <= 128:
            acc += tl.dot(a, b)
        else:
            acc = tl.dot(a, b, acc, max_num_imprecise_acc=128)
    else:
        acc = tl.dot(a, b, acc, input_precision=C.precision)
    return acc


@triton.jit
def shuffled_offsets(n: tl.tensor, k: tl.tensor, K: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """In `formats.shuffled`'s order, for `k` within one step. A step along K moves them all by 16 times its length."""
    return (n // 16).to(tl.int64) * 16 * K + (n % 16 * RUN + k // RUN * 16 * RUN + k % RUN)

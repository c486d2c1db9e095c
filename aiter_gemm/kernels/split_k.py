"""`y = x @ w.T` for small M, where reading the weights is nearly all of the work.

The weights are the tall operand of the matrix instruction, so a narrow M wastes little. K is cut into `split`
parts to give every compute unit a block. Each block stores its fp32 partial sums, and the last of a tile's
blocks to arrive adds them in the order of K. No block waits for another, and the bits do not depend on timing.
"""

import triton
import triton.language as tl

from ..core.call import Call
from ..core.errors import Declined
from .common import grouped_by_chiplet, load_k, load_scale, multiply_add, store_result, sum_tile, wait_for_inputs
from .launch import AMD_PARAMETERS, Launch, product_launch
from .shuffled import sum_shuffled_tile

PARAMETERS: dict[str, range | tuple[int, ...]] = {
    "block_m": (8, 16, 32, 64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "block_k": (32, 64, 128, 256, 512, 1024),
    "split": range(1, 129),
    "warp_k": (0, 1),  # each warp takes its own slice of a step, for tiles too small to share
    "warps": (1, 2, 4, 8),
    "stages": range(1, 17),
    "pdl": (0, 1),
    "tma": (0, 1),
    **AMD_PARAMETERS,
}


@triton.jit
def _sum_tile_by_warps(
    w: tl.tensor, n_start: tl.tensor, N: tl.tensor, stride_w_n: tl.tensor, stride_w_k: tl.tensor,
    x: tl.tensor, m_start: tl.tensor, M: tl.tensor, stride_x_m: tl.tensor, stride_x_k: tl.tensor,
    K: tl.tensor, first_step: tl.tensor, end_step: tl.tensor,
    BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr, SLICES: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `sum_tile`, with each step as a batch of slices, which the compiler deals out to the warps."""
    DEPTH: tl.constexpr = BLOCK_K // SLICES
    n = n_start + tl.arange(0, BLOCK_N)[None, :, None]
    m = m_start + tl.arange(0, BLOCK_M)[None, None, :]
    slices = tl.arange(0, SLICES)[:, None, None] * DEPTH
    w_k = slices + tl.arange(0, DEPTH)[None, None, :]
    x_k = slices + tl.arange(0, DEPTH)[None, :, None]
    w += n.to(tl.int64) * stride_w_n + (first_step * BLOCK_K + w_k).to(tl.int64) * stride_w_k
    x += m.to(tl.int64) * stride_x_m + (first_step * BLOCK_K + x_k).to(tl.int64) * stride_x_k
    sums = tl.zeros((SLICES, BLOCK_N, BLOCK_M), tl.float32)
    for step in range(first_step, end_step):
        left = K - step * BLOCK_K
        w_tile = load_k(w, n < N, w_k < left, EVEN_K)
        x_tile = load_k(x, m < M, x_k < left, EVEN_K)
        sums = multiply_add(w_tile, x_tile, sums, DEPTH, PRECISION)
        w += BLOCK_K * tl.cast(stride_w_k, tl.int64)
        x += BLOCK_K * tl.cast(stride_x_k, tl.int64)
    return tl.sum(sums, 0)


@triton.jit
def _add_parts(
    partials: tl.tensor, split: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr, GATHER: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros(partials.shape, tl.float32)
    for first in range(0, split, GATHER):
        # Loaded last to first and added first to last, so that the loads are all in flight together.
        # Otherwise the assembler saves registers by waiting for each load before it issues the next.
        parts = ()
        for offset in tl.static_range(GATHER - 1, -1, -1):
            wanted = inside & (first + offset < split)
            parts += (tl.load(partials + (first + offset) * SIZE, wanted, 0.0, volatile=True),)  # type: ignore[assignment]
        for position in tl.static_range(GATHER - 1, -1, -1):
            sums += parts[position]  # type: ignore[misc]
    return sums


@triton.jit(do_not_specialize=["M", "split"])
def _split_k(
    x: tl.tensor, w: tl.tensor, y: tl.tensor, bias: tl.tensor,
    scale_a: tl.tensor, scale_b: tl.tensor, scale_c: tl.tensor, partials: tl.tensor, counters: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor,
    stride_x_m: tl.tensor, stride_x_k: tl.tensor, stride_w_n: tl.tensor, stride_w_k: tl.tensor,
    stride_y_m: tl.tensor, stride_y_n: tl.tensor, stride_bias: tl.tensor, split: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr,
    LIMIT: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr, TMA: tl.constexpr,
    SHUFFLE: tl.constexpr, XCDS: tl.constexpr, SLICES: tl.constexpr, GATHER: tl.constexpr, DRAIN_STORES: tl.constexpr,
) -> None:  # fmt: skip
    # Blocks that read the same weights are neighbours, so that all but one find them in the cache.
    m_tiles = tl.cdiv(M, BLOCK_M)
    tile, part = tl.program_id(0), tl.program_id(1)
    if XCDS > 1:
        tiles = tl.num_programs(0)
        block = grouped_by_chiplet(part * tiles + tile, tiles * split, XCDS)
        tile, part = block % tiles, block // tiles
    m_tile = tile % m_tiles
    n_tile = tile // m_tiles
    m_start = m_tile * BLOCK_M
    if TMA:
        # TMA is slow to pad rows, so the last tile moves back instead. Shared rows get the same bits twice.
        m_start = max(min(m_start, M - BLOCK_M), 0)
    n_start = n_tile * BLOCK_N
    steps = tl.cdiv(K, BLOCK_K)
    first_step = steps * part // split
    end_step = steps * (part + 1) // split

    wait_for_inputs(PDL)
    factor_a, factor_b, factor_c = load_scale(scale_a), load_scale(scale_b), load_scale(scale_c)
    if SHUFFLE is not None:
        sums = sum_shuffled_tile(
            w, n_start, N, x, m_start, M, stride_x_m, stride_x_k,
            K, first_step, end_step, BLOCK_N, BLOCK_M, BLOCK_K, EVEN_K, SHUFFLE, PRECISION,
        )  # fmt: skip
    elif SLICES > 1:
        sums = _sum_tile_by_warps(
            w, n_start, N, stride_w_n, stride_w_k, x, m_start, M, stride_x_m, stride_x_k,
            K, first_step, end_step, BLOCK_N, BLOCK_M, BLOCK_K, EVEN_K, SLICES, PRECISION,
        )  # fmt: skip
    else:
        sums = sum_tile(
            w, n_start, N, stride_w_n, stride_w_k, x, m_start, M, stride_x_m, stride_x_k,
            K, first_step, end_step, BLOCK_N, BLOCK_M, BLOCK_K, EVEN_K, TMA, PRECISION,
        )  # fmt: skip

    n = n_start + tl.arange(0, BLOCK_N)[:, None]
    m = m_start + tl.arange(0, BLOCK_M)[None, :]
    is_last = True
    if partials is not None:
        SIZE: tl.constexpr = BLOCK_M * BLOCK_N
        partials += tile * split * SIZE
        partials += tl.arange(0, BLOCK_N)[:, None] + tl.arange(0, BLOCK_M)[None, :] * BLOCK_N
        tl.store(partials + part * SIZE, sums, mask=m < M)
        # One thread makes the atomic, and its release must cover the stores of all the others.
        if DRAIN_STORES is not None:
            tl.inline_asm_elementwise(DRAIN_STORES, "=v,~{memory}", [], tl.int32, is_pure=False, pack=1)
        tl.debug_barrier()
        counter = counters + tile
        is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == split - 1
    if is_last:
        if partials is not None:
            sums = _add_parts(partials, split, m < M, SIZE, GATHER)
            tl.store(counter, 0)
        store_result(
            sums, m, n, M, N, y, stride_y_m, stride_y_n, bias, stride_bias, factor_a * factor_b, factor_c, LIMIT
        )  # fmt: skip


def _drain_stores(arch: str) -> str | None:
    """The instruction that waits for a wave's stores. On AMD a barrier alone does not."""
    if arch.startswith("gfx9"):
        return "s_waitcnt vmcnt(0)"
    if arch.startswith(("gfx10", "gfx11")):
        return "s_waitcnt_vscnt null, 0"
    return "s_wait_storecnt 0" if arch.startswith("gfx") else None


def describe(
    call: Call, *, block_m: int = 16, block_n: int = 64, block_k: int = 128, split: int = 1,
    warp_k: int = 0, warps: int = 4, stages: int = 2, pdl: int = 0, tma: int = 0, **amd: int,
) -> Launch:  # fmt: skip
    m, n, k = call.problem[:3]
    slices = warps if warp_k else 1
    if block_k < 32 * slices or (warp_k and (tma or call.problem.preshuffled)):
        raise Declined("warp_k needs 32 elements of K for each warp, plain weights, and no tma")
    if call.problem.preshuffled and call.device.is_nvidia and call.w.dtype.itemsize == 1 and block_k > 128:
        raise Declined("Triton cannot keep fp8 sums precise over a step of more than 128 shuffled weights")
    tiles = triton.cdiv(m, block_m) * triton.cdiv(n, block_n)
    split = min(split, triton.cdiv(k, block_k))
    registers_per_part = triton.cdiv(block_m * block_n, call.device.lanes * warps)
    gather = max(1, min(triton.next_power_of_2(split), 128 // registers_per_part, 16))
    return product_launch(
        _split_k, call, (tiles, split), (block_m, block_n, block_k), warps, stages, pdl, tma, amd,
        partial_sums=tiles * split * block_m * block_n if split > 1 else 0,
        sizes={"split": split},
        constants={"SLICES": slices, "GATHER": gather, "DRAIN_STORES": _drain_stores(call.device.arch)},
    )  # fmt: skip

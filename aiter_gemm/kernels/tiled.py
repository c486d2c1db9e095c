"""`y = x @ w.T` for large M: one block sums all of K for a tile of the output."""

import triton
import triton.language as tl

from ..core.call import Call
from .common import grouped_by_chiplet, load_scale, store_result, sum_tile, wait_for_inputs
from .launch import AMD_PARAMETERS, Launch, product_launch
from .shuffled import sum_shuffled_tile

PARAMETERS: dict[str, range | tuple[int, ...]] = {
    "block_m": (16, 32, 64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "block_k": (32, 64, 128, 256),
    "group_m": range(1, 65),  # rows of tiles that are walked together, to share the cache
    "persistent": (0, 1),  # one block for each compute unit, which loops over tiles
    "warps": (1, 2, 4, 8),
    "stages": range(1, 17),
    "pdl": (0, 1),
    "tma": (0, 1),
    **AMD_PARAMETERS,
}


@triton.jit(do_not_specialize=["M", "group_m"])
def _tiled(
    x: tl.tensor, w: tl.tensor, y: tl.tensor, bias: tl.tensor,
    scale_a: tl.tensor, scale_b: tl.tensor, scale_c: tl.tensor, partials: tl.tensor, counters: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor,
    stride_x_m: tl.tensor, stride_x_k: tl.tensor, stride_w_n: tl.tensor, stride_w_k: tl.tensor,
    stride_y_m: tl.tensor, stride_y_n: tl.tensor, stride_bias: tl.tensor, group_m: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr,
    LIMIT: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr, TMA: tl.constexpr,
    SHUFFLE: tl.constexpr, XCDS: tl.constexpr, FLATTEN: tl.constexpr,
) -> None:  # fmt: skip
    m_tiles = tl.cdiv(M, BLOCK_M)
    n_tiles = tl.cdiv(N, BLOCK_N)
    steps = tl.cdiv(K, BLOCK_K)
    wait_for_inputs(PDL)
    factor_a, factor_b, factor_c = load_scale(scale_a), load_scale(scale_b), load_scale(scale_c)
    first = tl.program_id(0)
    if XCDS > 1:
        first = grouped_by_chiplet(first, tl.num_programs(0), XCDS)
    # Flattening lets the next tile's loads start while this one is being stored.
    for tile in tl.range(first, m_tiles * n_tiles, tl.num_programs(0), flatten=FLATTEN):
        group_start = tile // (group_m * n_tiles) * group_m
        height = min(group_m, m_tiles - group_start)
        within = tile % (group_m * n_tiles)
        m_start = (group_start + within % height) * BLOCK_M
        n_start = within // height * BLOCK_N
        if SHUFFLE is not None:
            sums = sum_shuffled_tile(
                w, n_start, N, x, m_start, M, stride_x_m, stride_x_k,
                K, 0, steps, BLOCK_N, BLOCK_M, BLOCK_K, EVEN_K, SHUFFLE, PRECISION,
            ).T  # fmt: skip
        else:
            sums = sum_tile(
                x, m_start, M, stride_x_m, stride_x_k, w, n_start, N, stride_w_n, stride_w_k,
                K, 0, steps, BLOCK_M, BLOCK_N, BLOCK_K, EVEN_K, TMA, PRECISION,
            )  # fmt: skip
        m = m_start + tl.arange(0, BLOCK_M)[:, None]
        n = n_start + tl.arange(0, BLOCK_N)[None, :]
        store_result(
            sums, m, n, M, N, y, stride_y_m, stride_y_n, bias, stride_bias, factor_a * factor_b, factor_c, LIMIT
        )  # fmt: skip


def describe(
    call: Call, *, block_m: int = 64, block_n: int = 64, block_k: int = 64, group_m: int = 8,
    persistent: int = 0, warps: int = 4, stages: int = 2, pdl: int = 0, tma: int = 0, **amd: int,
) -> Launch:  # fmt: skip
    m_tiles = triton.cdiv(call.problem.m, block_m)
    tiles = m_tiles * triton.cdiv(call.problem.n, block_n)
    blocks = min(tiles, call.device.cu_num) if persistent else tiles
    return product_launch(
        _tiled, call, (blocks, 1), (block_m, block_n, block_k), warps, stages, pdl, tma, amd,
        sizes={"group_m": min(group_m, m_tiles)},
        constants={"FLATTEN": bool(persistent)},
    )  # fmt: skip

"""`y = x @ w.T` for large M: one block sums all of K for a tile of the output."""

import triton
import triton.language as tl

from ...core.call import Call
from ..launching.launch import Launch
from ..shared.arguments import gates_plainly, product_launch
from ..shared.epilogue import load_scale, store_tile
from ..shared.mainloop import mainloop
from ..shared.tiles import GROUP_M, enter_batch, grouped_by_chiplet, grouped_tile, weight_rows


@triton.jit(do_not_specialize=["M", "tiles", "group_m"])
def _tiled(
    x: tl.tensor, w: tl.tensor, y: tl.tensor, epilogue: tl.tuple, scale_a: tl.tensor, scale_b: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor, strides: tl.tuple, tiles: tl.tensor, group_m: tl.tensor,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, FLATTEN: tl.constexpr,
) -> None:  # fmt: skip
    m_tiles = tl.cdiv(M, C.block_m)
    n_tiles = tl.cdiv(N, C.block_n)
    steps = tl.cdiv(K, C.block_k)
    first = tl.program_id(0)
    if C.xcds > 1:
        first = grouped_by_chiplet(first, tl.num_programs(0), C.xcds)
    # Flattening lets the next tile's loads start while this one is being stored.
    for tile in tl.range(first, tiles, tl.num_programs(0), flatten=FLATTEN):
        batch, within, x_batch, w_batch = enter_batch(tile, m_tiles * n_tiles, x, w, strides)
        of_a, of_b = scale_a, scale_b
        if strides.a_batch is not None:
            of_a, of_b = scale_a + batch * strides.a_batch, scale_b + batch * strides.b_batch
        m_tile, n_tile = grouped_tile(within, m_tiles, n_tiles, group_m)
        m_start, n_start = m_tile * C.block_m, n_tile * C.block_n
        acc = mainloop(
            (x_batch, m_start, M, strides.x_m, strides.x_k, of_a, strides.a_m, strides.a_k, 0),
            (w_batch, n_start, N, strides.w_n, strides.w_k, of_b, strides.b_n, strides.b_k, 0),
            K, 0, steps, False, A, B, C,
        )  # fmt: skip
        m = m_start + tl.arange(0, C.block_m)[:, None]
        n = weight_rows(n_start, tl.arange(0, C.block_n), N, C.block_n, C.is_gated)[None, :]
        scale = load_scale(of_a, m, M, strides.a_m, A) * load_scale(of_b, n, N, strides.b_n, B)
        store_tile(acc, batch, m, n_start, M, N, y, strides, epilogue, 1, scale)


def describe(
    call: Call, *, block_m: int = 64, block_n: int = 64, block_k: int = 64,
    persistent: int = 0, warps: int = 4, stages: int = 2, tma: int = 0, **amd: int,
) -> Launch:  # fmt: skip
    tiles = call.problem.tiles(block_m, block_n)
    blocks = call.launches.blocks(min(tiles, call.device.cu_num) if persistent else tiles)
    block, gates = (block_m, block_n, block_k), gates_plainly(call)
    launch = product_launch(_tiled, call, (blocks, 1), block, warps, stages, tma and not gates, amd, gates=gates)
    launch.arguments.update(tiles=tiles, group_m=min(GROUP_M, triton.cdiv(call.problem.m, block_m)))
    launch.constants.update(FLATTEN=bool(persistent))
    return launch

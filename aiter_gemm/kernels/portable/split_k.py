"""`y = x @ w.T` for small M, where reading the weights is nearly all of the work.

The weights are the tall operand of the matrix instruction, so a narrow M wastes little. K is cut into `split`
parts to give every compute unit a block; see `shared.reduction`.
"""

import triton
import triton.language as tl

from ...core.call import Call
from ...core.errors import Declined
from ..launching.launch import Launch
from ..shared.arguments import gates_plainly
from ..shared.epilogue import load_residual, load_scale, preload, store_tile
from ..shared.mainloop import mainloop
from ..shared.reduction import partial_offsets, reduce_partials, split_k_launch
from ..shared.tiles import enter_batch, grouped_by_chiplet, load_k, multiply_add, weight_rows, zero_acc


@triton.jit
def _loop_by_warps(
    w: tl.tensor, n_start: tl.tensor, N: tl.tensor, stride_w_n: tl.tensor, stride_w_k: tl.tensor,
    x: tl.tensor, m_start: tl.tensor, M: tl.tensor, stride_x_m: tl.tensor, stride_x_k: tl.tensor,
    K: tl.tensor, first_step: tl.tensor, end_step: tl.tensor, SLICES: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `mainloop`, with each step as a batch of slices, which the compiler deals out to the warps.

    For the matrix units they are loaded as the rows of one matrix. From Triton 3.8, a load with three axes puts the
    slices innermost in shared memory, where reading them meets bank conflicts. fp32 keeps its three axes, as reshaping
    would send it through shared memory twice.
    """
    BLOCK_M: tl.constexpr = C.block_m
    BLOCK_N: tl.constexpr = C.block_n
    DEPTH: tl.constexpr = C.block_k // SLICES
    AS_ROWS: tl.constexpr = w.dtype.element_ty != tl.float32
    if AS_ROWS:
        w_row, x_row = tl.arange(0, SLICES * BLOCK_N)[:, None], tl.arange(0, SLICES * BLOCK_M)[:, None]
        n, w_k = w_row % BLOCK_N, w_row // BLOCK_N * DEPTH + tl.arange(0, DEPTH)[None, :]
        m, x_k = m_start + x_row % BLOCK_M, x_row // BLOCK_M * DEPTH + tl.arange(0, DEPTH)[None, :]
    else:
        starts = tl.arange(0, SLICES)[:, None, None] * DEPTH
        n, w_k = tl.arange(0, BLOCK_N)[None, :, None], starts + tl.arange(0, DEPTH)[None, None, :]
        m, x_k = m_start + tl.arange(0, BLOCK_M)[None, None, :], starts + tl.arange(0, DEPTH)[None, :, None]
    n = weight_rows(n_start, n, N, BLOCK_N, C.is_gated)
    w += n.to(tl.int64) * stride_w_n + (first_step * C.block_k + w_k).to(tl.int64) * stride_w_k
    x += m.to(tl.int64) * stride_x_m + (first_step * C.block_k + x_k).to(tl.int64) * stride_x_k
    acc = zero_acc(w.dtype.element_ty, (SLICES, BLOCK_N, BLOCK_M))
    for step in range(first_step, end_step):
        left = K - step * C.block_k
        w_tile = load_k(w, n < N, w_k < left, C.even_k, tl.constexpr(C.streams))
        x_tile = load_k(x, m < M, x_k < left, C.even_k)
        if AS_ROWS:
            w_tile = w_tile.reshape(SLICES, BLOCK_N, DEPTH)
            x_tile = x_tile.reshape(SLICES, BLOCK_M, DEPTH).permute(0, 2, 1)
        acc = multiply_add(w_tile, x_tile, acc, DEPTH, C)
        w += C.block_k * tl.cast(stride_w_k, tl.int64)
        x += C.block_k * tl.cast(stride_x_k, tl.int64)
    return tl.sum(acc, 0)


@triton.jit(do_not_specialize=["M", "split"])
def _split_k(
    x: tl.tensor, w: tl.tensor, y: tl.tensor, epilogue: tl.tuple, scale_a: tl.tensor, scale_b: tl.tensor,
    workspace: tl.tensor, counters: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor, strides: tl.tuple, split: tl.tensor,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, SLICES: tl.constexpr, IN_TURN: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    # Blocks that read the same weights are neighbours, so that all but one find them in the cache.
    m_tiles = tl.cdiv(M, C.block_m)
    tile, part = tl.program_id(0), tl.program_id(1)
    if C.xcds > 1:
        tiles = tl.num_programs(0)
        block = grouped_by_chiplet(part * tiles + tile, tiles * tl.num_programs(1), C.xcds)
        tile, part = block % tiles, block // tiles
    batch, within, x, w = enter_batch(tile, m_tiles * tl.cdiv(N, C.block_n), x, w, strides)
    if strides.a_batch is not None:
        scale_a, scale_b = scale_a + batch * strides.a_batch, scale_b + batch * strides.b_batch
    own_start = within % m_tiles * C.block_m
    # TMA is slow to pad rows, so the last tile moves back instead. Shared rows get the same bits twice.
    # That is not for a tile whose rows share a scale.
    MOVES_BACK: tl.constexpr = C.tma and (A is None or A.rows == 1)
    m_start = max(min(own_start, M - C.block_m), 0) if MOVES_BACK else own_start
    n_start = within // m_tiles * C.block_n
    n = weight_rows(n_start, tl.arange(0, C.block_n), N, C.block_n, C.is_gated)[:, None]
    m = m_start + tl.arange(0, C.block_m)[None, :]
    steps = tl.cdiv(K, C.block_k)
    first_step = steps * part // split
    end_step = steps * (part + 1) // split

    of_a = load_scale(scale_a, m, M, strides.a_m, A)
    of_b = load_scale(scale_b, n, N, strides.b_n, B)
    preloaded, residual = preload(epilogue), None
    if C.block_m <= 32 and not C.is_gated:
        residual = load_residual(epilogue, m, n, M, N)
    if SLICES > 1:
        acc = _loop_by_warps(
            w, n_start, N, strides.w_n, strides.w_k, x, m_start, M, strides.x_m, strides.x_k,
            K, first_step, end_step, SLICES, C,
        )  # fmt: skip
    elif IN_TURN:
        acc = zero_acc(w.dtype if C.tma else w.dtype.element_ty, (tl.constexpr(C.block_n), tl.constexpr(C.block_m)))
        for turn in range(split):
            acc += mainloop(
                (x, m_start, M, strides.x_m, strides.x_k, scale_a, strides.a_m, strides.a_k, 0),
                (w, n_start, N, strides.w_n, strides.w_k, scale_b, strides.b_n, strides.b_k, 0),
                K, steps * turn // split, steps * (turn + 1) // split, True, A, B, C,
            )  # fmt: skip
    else:
        acc = mainloop(
            (x, m_start, M, strides.x_m, strides.x_k, scale_a, strides.a_m, strides.a_k, 0),
            (w, n_start, N, strides.w_n, strides.w_k, scale_b, strides.b_n, strides.b_k, 0),
            K, first_step, end_step, True, A, B, C,
        )  # fmt: skip

    if MOVES_BACK and (epilogue.addend is not None or epilogue.residual is not None):
        m = tl.where(m < own_start, M, m)  # Either may be the result itself, so no row may be written twice.
    is_last = True
    if workspace is not None:
        partials = workspace + partial_offsets(C.block_n, C.block_m)
        is_last, acc = reduce_partials(acc, partials, counters, tile, part, split, m < M, R)
    if is_last:
        store_tile(acc, batch, m, n_start, M, N, y, strides, epilogue, 0, of_a * of_b, preloaded, residual)


def describe(
    call: Call, *, block_m: int = 16, block_n: int = 64, block_k: int = 128, split: int = 1,
    in_turn: int = 0, warp_k: int = 0, warps: int = 4, stages: int = 2, tma: int = 0, **amd: int,
) -> Launch:  # fmt: skip
    problem = call.problem
    slices = warps if warp_k else 1
    if block_k < 32 * slices or (warp_k and (tma or in_turn or problem.preshuffled or problem.blocks)):
        raise Declined("warp_k needs 32 elements of K for each warp, plain weights, no block scales, in_turn or tma")
    if problem.preshuffled and call.device.is_nvidia and call.w.dtype.itemsize == 1 and block_k > 128:
        raise Declined("Triton cannot keep fp8 sums precise over a step of more than 128 shuffled weights")
    block, gates = (block_m, block_n, block_k), gates_plainly(call)
    launch = split_k_launch(
        _split_k,
        call,
        block,
        1 if in_turn else split,
        warps,
        stages,
        tma and not gates,
        amd,
        gates=gates,
        reads_once=block_m <= 32,
    )
    if in_turn:
        launch.arguments.update(split=min(split, triton.cdiv(problem.k, block_k)))
    launch.constants.update(SLICES=slices, IN_TURN=bool(in_turn))
    return launch

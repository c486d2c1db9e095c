"""`y = x @ w.T` on NVIDIA Hopper, in Gluon, for tiles of 64 rows or more. `producer` says how."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...core.call import Call
from ...core.errors import Declined
from ...core.scratch import MAX_COUNTERS
from ..launching.launch import Launch
from ..shared.arguments import product_launch
from ..shared.epilogue import load_scale, preload, store_result
from ..shared.reduction import reduce_partials, reduction_for
from ..shared.tiles import grouped_tile
from . import producer, ptx
from .config import boxes, configured, fitted
from .consumer import first_cursors, sum_slabs
from .stores import slab_results, store_slab, strip_indices, wait_until_read


@gluon.jit
def _corner(job: gl.tensor, sizes: gl.tuple, C: gl.constexpr, SPLIT: gl.constexpr) -> gl.tuple:
    """A job's first row and column. The jobs of a pair, or of a tile's parts, are neighbours."""
    M, N, group_m = sizes[0], sizes[1], sizes[3]
    HEIGHT: gl.constexpr = C.block_m * C.pair
    tile, m_tiles = job // (C.pair * SPLIT), gl.cdiv(M, HEIGHT)
    m_tile, n_tile = tile & m_tiles - 1, tile >> m_tiles - 1
    if m_tiles > 2:  # Small products are spared its divisions.
        m_tile, n_tile = grouped_tile(tile, m_tiles, gl.cdiv(N, C.block_n), group_m)
    return m_tile * HEIGHT + job % 2 * (HEIGHT - C.block_m), n_tile * C.block_n


@gluon.jit
def _steps(job: gl.tensor, sizes: gl.tuple, C: gl.constexpr, SPLIT: gl.constexpr) -> gl.tuple:
    steps, part = gl.cdiv(sizes[2], C.block_k), job % SPLIT
    return steps * part // SPLIT, steps * (part + 1) // SPLIT


@gluon.jit
def _rows(sizes: gl.tuple, C: gl.constexpr) -> gl.tensor:
    """Of x in a step. TMA is slow to pad, so with fewer rows than one slab has, the rest keep whatever they held."""
    return min(sizes[0], 64) if C.slabs == 1 else C.block_m


@gluon.jit
def _head_start(sizes: gl.tuple, C: gl.constexpr, SPLIT: gl.constexpr) -> gl.tensor:
    """How many steps are fetched before the warps have roles, which takes them a microsecond."""
    first, end = _steps(gl.program_id(0), sizes, C, SPLIT)
    return min(end - first, min(C.stages - 1, 2 // C.halves)) if C.pair == 1 else 0


@gluon.jit
def _fetch_first_steps(sizes: gl.tuple, C: gl.constexpr, SPLIT: gl.constexpr) -> None:
    if ptx.thread() < 32:
        x, w = ptx.given_descriptor("_hopper", 0), ptx.given_descriptor("_hopper", 5)
        m_start, n_start = _corner(gl.program_id(0), sizes, C, SPLIT)
        first, zero = _steps(gl.program_id(0), sizes, C, SPLIT)[0], gl.to_tensor(0)
        end = first + _head_start(sizes, C, SPLIT)
        producer.fetch_operands(x, w, m_start, n_start, 0, _rows(sizes, C), first, end, zero, zero, C, True, True)


@gluon.jit
def _fetch_operands(sizes: gl.tuple, C: gl.constexpr, SPLIT: gl.constexpr) -> None:
    x, w = ptx.given_descriptor("_hopper", 0), ptx.given_descriptor("_hopper", 5)
    producer.meet_partner(C)
    stage, phase, rows = _head_start(sizes, C, SPLIT), 0, _rows(sizes, C)
    for job in range(gl.program_id(0), sizes[4], gl.num_programs(0)):
        m_start, n_start = _corner(job, sizes, C, SPLIT)
        first, end = _steps(job, sizes, C, SPLIT)
        first += gl.where(job == gl.program_id(0), stage, 0)
        stage, phase = producer.fetch_operands(x, w, m_start, n_start, 0, rows, first, end, stage, phase, C, True)
    producer.outlast_partner(stage, phase, C)


@gluon.jit
def _fetch_scales(
    scale_a: gl.tensor, scale_b: gl.tensor, strides: gl.tuple, factors: gl.tuple, sizes: gl.tuple,
    A: gl.constexpr, B: gl.constexpr, C: gl.constexpr, SPLIT: gl.constexpr,
) -> None:  # fmt: skip
    producer.meet_partner(C)
    if A is not None:
        slot, phase = 0, 0
        for job in range(gl.program_id(0), sizes[4], gl.num_programs(0)):
            m_start, n_start = _corner(job, sizes, C, SPLIT)
            first, end = _steps(job, sizes, C, SPLIT)
            slot, phase = producer.fetch_scales(
                scale_a, scale_b, strides, m_start, n_start, sizes, first, end, factors, slot, phase, A, B, C
            )


@gluon.jit
def _finish_slab(
    strips: gl.tuple, job: gl.tensor, m_start: gl.tensor, n_start: gl.tensor, y: gl.tensor, epilogue: gl.tuple,
    pointers: gl.tuple, strides: gl.tuple, sizes: gl.tuple, SLAB: gl.constexpr,
    A: gl.constexpr, B: gl.constexpr, C: gl.constexpr, SPLIT: gl.constexpr, R: gl.constexpr,
) -> None:  # fmt: skip
    scale_a, scale_b, workspace, counters = pointers
    M, N = sizes[0], sizes[1]
    rows, columns = strip_indices(strips, 0, 0, C)
    m, n = m_start + rows, n_start + columns
    of_a, preloaded = load_scale(scale_a, m, M, strides.a_m, A), preload(epilogue)
    if SPLIT > 1:
        partials, unit = workspace + (rows * C.strip + columns), job // SPLIT * C.slabs + SLAB
        scale = of_a * load_scale(scale_b, n, N, strides.b_n, B)
        is_last, acc = reduce_partials(strips[0], partials, counters, unit, job % SPLIT, SPLIT, m < M, R)
        if is_last:
            store_result(acc, 0, m, n, M, N, y, strides, epilogue, scale, preloaded)
    else:
        results = slab_results(strips, 0, m, n, M, N, epilogue, C, of_a, scale_b, strides.b_n, B, preloaded)
        store_slab(results, ptx.given_descriptor("_hopper", 10), m_start, n_start, SLAB, False, C)


@gluon.jit
def _multiply(
    factors: gl.tuple, y: gl.tensor, epilogue: gl.tuple, pointers: gl.tuple, strides: gl.tuple, sizes: gl.tuple,
    GROUP: gl.constexpr, A: gl.constexpr, B: gl.constexpr, C: gl.constexpr, SPLIT: gl.constexpr, R: gl.constexpr,
) -> None:  # fmt: skip
    OWN: gl.constexpr = C.slabs // C.groups
    producer.meet_partner(C)
    cursors = first_cursors(GROUP, C)
    for job in range(gl.program_id(0), sizes[4], gl.num_programs(0)):
        first, end = _steps(job, sizes, C, SPLIT)
        m_start, n_start = producer.corner(cursors[0], cursors[1])
        acc, cursors = sum_slabs(end - first, factors, cursors, GROUP, C)
        for slab in gl.static_range(GROUP * OWN, (GROUP + 1) * OWN):
            _finish_slab(
                acc[slab % OWN], job, m_start + 64 * slab, n_start, y, epilogue, pointers, strides, sizes, slab,
                A, B, C, SPLIT, R,
            )  # fmt: skip
    wait_until_read()


@gluon.jit(do_not_specialize=["M", "jobs", "group_m"])
def _hopper(
    x: gl.tensor, w: gl.tensor, y: gl.tensor, epilogue: gl.tuple, scale_a: gl.tensor, scale_b: gl.tensor,
    workspace: gl.tensor, counters: gl.tensor,
    M: gl.tensor, N: gl.tensor, K: gl.tensor, strides: gl.tuple, jobs: gl.tensor, group_m: gl.tensor,
    A: gl.constexpr, B: gl.constexpr, C: gl.constexpr, SPLIT: gl.constexpr, R: gl.constexpr,
) -> None:  # fmt: skip
    """`y` is a pointer if K is split, and else a descriptor."""
    for position in gl.static_range(2 if SPLIT > 1 else 3):
        ptx.prefetch(ptx.given_descriptor("_hopper", 5 * position))
    factors, sizes = producer.set_up(C), (M, N, K, group_m, jobs)
    if C.pair == 1:
        _fetch_first_steps(sizes, C, SPLIT)
    result, pointers = y if SPLIT > 1 else None, (scale_a, scale_b, workspace, counters)
    HELPERS: gl.constexpr = C.helper_registers
    if C.groups == 1:
        gl.warp_specialize(
            [
                (_multiply, (factors, result, epilogue, pointers, strides, sizes, 0, A, B, C, SPLIT, R)),
                (_fetch_scales, (scale_a, scale_b, strides, factors, sizes, A, B, C, SPLIT)),
                (_fetch_operands, (sizes, C, SPLIT)),
            ],
            [2, 1], [HELPERS, HELPERS],
        )  # fmt: skip
    else:
        # Warps come in fours, and a pair of blocks would wait for ever for one that had no role.
        gl.warp_specialize(
            [
                (_multiply, (factors, result, epilogue, pointers, strides, sizes, 0, A, B, C, SPLIT, R)),
                (_multiply, (factors, result, epilogue, pointers, strides, sizes, 1, A, B, C, SPLIT, R)),
                (_fetch_scales, (scale_a, scale_b, strides, factors, sizes, A, B, C, SPLIT)),
                (_fetch_operands, (sizes, C, SPLIT)),
                (producer.meet_partner, (C,)),
            ],
            [4, 2, 1, 1], [252 - HELPERS // 2, HELPERS, HELPERS, HELPERS],
        )  # fmt: skip


def describe(
    call: Call, *, block_m: int = 128, block_n: int = 128, block_k: int = 128, group_m: int = 8, split: int = 1,
    multicast: int = 0, no_turns: int = 0, stages: int = 16,
) -> Launch:  # fmt: skip
    m, n, k = call.sizes
    split = min(split, triton.cdiv(k, block_k))
    config = configured(call, (block_m, block_n, block_k), multicast, is_split=split > 1)
    config = config._replace(takes_turns=config.takes_turns and not no_turns)
    config = fitted(config, call.y.dtype.itemsize * (split == 1), stages)
    height = block_m * config.pair
    tiles = call.problem.tiles(height, block_n) * config.pair
    if split > 1 and tiles * config.slabs > MAX_COUNTERS:
        raise Declined(f"the partial sums of {tiles} tiles in {split} parts do not fit in the workspace")
    partials = tiles * split * block_m * block_n if split > 1 else 0
    launch = product_launch(_hopper, call, (tiles, split), (64, 64, 128), 4, 1, 1, {}, partials=partials)
    launch.arguments.update(
        x=boxes("operands.x", call.x, 1, (m, k), min(m, 64) if block_m == 64 else 64),
        w=boxes("operands.w", call.w, 1, (n, k), block_n // config.pair),
        jobs=tiles * split,
        group_m=min(group_m, triton.cdiv(m, height)),
    )
    if split == 1:
        launch.arguments.update(y=boxes("y", call.y, 1, (m, n), 16, config.strip))
    launch.constants.update(R=reduction_for(call.device, 64 * block_n, 4, split), C=config, SPLIT=split)
    blocks = min(
        tiles * split, call.launches.blocks(config.residents * call.device.cu_num) // config.pair * config.pair
    )
    if not blocks:
        raise Declined("hopper needs two blocks for multicast, and set_num_sms allows one")
    return launch._replace(grid=(blocks, 1), options=config.options, cluster=config.pair, own_bytes=config.own_bytes)

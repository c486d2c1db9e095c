"""`y = x @ w.T` in fp8 on NVIDIA Hopper, in Gluon, for tiles of 64 rows or more.

fp8 sums must leave the matrix units every 128 elements of K, and a Triton kernel stalls while they do. Here warps
have roles. One fetches the operands by TMA, two turn block scales of any layout into factors in shared memory, and
one or two groups of four multiply, so that one group scales while the other has the matrix units. A block stays
for many tiles, and the fetching runs ahead into the next.

A tile is cut into slabs of 64 rows, which is what one matrix instruction takes.
"""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..core.call import ALIGNMENT, Call, Operand
from ..core.errors import Declined
from ..core.scratch import MAX_COUNTERS
from .blocks import load_block_scales
from .common import grouped_tile
from .launch import Launch, Tiles
from .parts import joined_parts, part_constants
from .product import product_launch
from .result import load_factor, unrounded_result

_SHARED_BYTES = 227 << 10
_CHUNK = 8  # blocks of K whose scales are fetched together: a whole memory sector, if they lie along K


@gluon.jit
def _locate(job: gl.tensor, sizes: gl.tuple, C: gl.constexpr) -> gl.tuple:
    """A job's first row and column, and its range of steps."""
    M, N, K, split, group_m = sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]
    m_tile, n_tile = grouped_tile(job // split, gl.cdiv(M, C.block_m), gl.cdiv(N, C.block_n), group_m)
    steps, part = gl.cdiv(K, C.block_k), job % split
    return m_tile * C.block_m, n_tile * C.block_n, steps * part // split, steps * (part + 1) // split


@gluon.jit
def _advanced(slot: gl.tensor, phase: gl.tensor, SLOTS: gl.constexpr) -> gl.tuple:
    wraps = slot == SLOTS - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _ring(SLOTS: gl.constexpr, READERS: gl.constexpr) -> gl.tuple:
    """The barriers that say of each slot of a buffer that it is filled, and that it is free."""
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), count=1)
        mbarrier.init(free.index(slot), count=READERS)
    return filled, free


@gluon.jit
def _fetch_operands(x: gl.tensor, w: gl.tensor, stages: gl.tuple, sizes: gl.tuple, C: gl.constexpr) -> None:
    x_tiles, w_tiles, filled, free = stages
    stage, phase = 0, 0
    for job in range(gl.program_id(0), sizes[5], gl.num_programs(0)):
        m_start, n_start, first_step, end_step = _locate(job, sizes, C)
        for step in range(first_step, end_step):
            mbarrier.wait(free.index(stage), phase ^ 1)
            arrived = filled.index(stage)
            mbarrier.expect(arrived, (C.block_m + C.block_n) * C.block_k)
            for half in gl.static_range(gl.constexpr(C.halves)):
                k, at = step * C.block_k + half * 128, stage * C.halves + half
                tma.async_copy_global_to_shared(w, [n_start, k], arrived, w_tiles.index(at))
                for slab in gl.static_range(gl.constexpr(C.slabs)):
                    target = x_tiles.index(at * C.slabs + slab)
                    tma.async_copy_global_to_shared(x, [m_start + 64 * slab, k], arrived, target)
            stage, phase = _advanced(stage, phase, C.stages)


@gluon.jit
def _fetch_scales(
    scale_a: gl.tensor, scale_b: gl.tensor, strides: gl.tuple, factors: gl.tuple, sizes: gl.tuple,
    A: gl.constexpr, B: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    buffer, by_column, filled, free = factors
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    chunks = buffer._reinterpret(gl.float32, [2 * C.slabs, C.chunk, 64], PLAIN)
    DEEP: gl.constexpr = C.chunk if C.along_k else 1  # A warp's threads follow the scales' memory.
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [DEEP, 32 // DEEP], [1, 2], [0, 1])
    depths = 128 * gl.arange(0, C.chunk, gl.SliceLayout(1, layout))[:, None]
    rows = gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
    M, N, K = sizes[0], sizes[1], sizes[2]
    if A is not None:
        slot, phase = 0, 0
        for job in range(gl.program_id(0), sizes[5], gl.num_programs(0)):
            m_start, n_start, first_step, end_step = _locate(job, sizes, C)
            for start in range(first_step * C.block_k, end_step * C.block_k, 128 * C.chunk):
                k = start + depths
                of_b = 1.0 if C.by_column else load_block_scales(scale_b, n_start, N, strides.b_n, k, K, strides.b_k, B)
                mbarrier.wait(free.index(slot), phase ^ 1)
                if C.by_column:
                    n = n_start + gl.arange(0, C.block_n, gl.SliceLayout(0, layout))[None, :]
                    columns = by_column._reinterpret(gl.float32, [2, C.chunk, C.block_n], PLAIN)
                    columns.index(slot).store(load_block_scales(scale_b, n, N, strides.b_n, k, K, strides.b_k, B))
                for slab in range(min(C.slabs, gl.cdiv(M - m_start, 64))):
                    of_a = load_block_scales(scale_a, m_start + 64 * slab + rows, M, strides.a_m, k, K, strides.a_k, A)
                    chunks.index(slot * C.slabs + slab).store(of_a * of_b)
                gl.thread_barrier()
                mbarrier.arrive(filled.index(slot))
                slot, phase = _advanced(slot, phase, 2)


@gluon.jit
def _multiply_step(
    sums: gl.tuple, stages: gl.tuple, stage: gl.tensor, factors: gl.tuple, slot: gl.tensor, step: gl.tensor,
    FIRST_SLAB: gl.constexpr, IS_SCALED: gl.constexpr, C: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Adds one stage to the sums of this group's slabs, and frees it."""
    HALVES: gl.constexpr = C.halves
    x_tiles, w_tiles, _, free = stages
    updated, part = (), gl.zeros_like(sums[0])
    for own in gl.static_range(len(sums)):
        total, slab = sums[own], FIRST_SLAB + own
        pending = ()
        for half in gl.static_range(HALVES):
            at = stage * HALVES + half
            a, b = x_tiles.index(at * C.slabs + slab), w_tiles.index(at).permute((1, 0))
            # A second slab pretends that it may add to the first's product. That keeps both in the same registers.
            pending += (hopper.warpgroup_mma(a, b, part, use_acc=own > 0 and slot < 0, is_async=True),)  # type: ignore[assignment]
        for half in gl.static_range(HALVES):
            if IS_SCALED:
                block = step * HALVES + half
                of_rows = factors[0].index((slot * C.slabs + slab) * C.chunk + block)
                factor = of_rows.load(gl.SliceLayout(1, total.type.layout))[:, None]
                if C.by_column:
                    of_columns = factors[1].index(slot * C.chunk + block)
                    factor *= of_columns.load(gl.SliceLayout(0, total.type.layout))[None, :]
            part = hopper.warpgroup_mma_wait(HALVES - 1 - half, deps=(pending[half],))  # type: ignore[misc]
            if own == len(sums) - 1 and half == HALVES - 1:
                gl.thread_barrier()
                mbarrier.arrive(free.index(stage))
            total += part * factor if IS_SCALED else part
        if len(sums) > 1:
            # Left free, the compiler starts the next slab first, and then has too few registers.
            total = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], gl.float32, is_pure=False, pack=1)
        updated += (total,)  # type: ignore[assignment]
    return updated


@gluon.jit
def _finish_slab(
    sums: gl.tensor, job: gl.tensor, m_start: gl.tensor, n_start: gl.tensor, staging: gl.tensor, outputs: gl.tuple,
    strides: gl.tuple, sizes: gl.tuple, SLAB: gl.constexpr, A: gl.constexpr, B: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    y, added, scale_a, scale_b, scale_c, partials, counters, extra = outputs
    M, N, split = sizes[0], sizes[1], sizes[3]
    rows = gl.arange(0, 64, gl.SliceLayout(1, sums.type.layout))[:, None]
    columns = gl.arange(0, C.block_n, gl.SliceLayout(0, sums.type.layout))[None, :]
    m, n = m_start + 64 * SLAB + rows, n_start + columns
    is_last = True
    if partials is not None:
        places, unit = partials + (rows * C.block_n + columns), job // split * C.slabs + SLAB
        is_last, sums = joined_parts(sums, places, counters, unit, job % split, split, m < M, C.gather, None)
    if is_last:
        factor = load_factor(scale_a, m, M, strides.a_m, A) * load_factor(scale_b, n, N, strides.b_n, B)
        factor_c = load_factor(scale_c, 0, 1, None, None)
        result = unrounded_result(sums, 0, m, n, M, N, added, extra, strides, factor, factor_c).to(y.dtype)
        # Split jobs skip stores, so their count says nothing about which of them has read this buffer.
        tma.store_wait(C.slabs // C.groups - 1 if partials is None else 0)
        gl.thread_barrier()
        staging.index(SLAB).store(result)
        hopper.fence_async_shared()
        gl.thread_barrier()
        tma.async_copy_shared_to_global(y, [m_start + 64 * SLAB, n_start], staging.index(SLAB))


@gluon.jit
def _multiply(
    stages: gl.tuple, factors: gl.tuple, staging: gl.tensor, outputs: gl.tuple, strides: gl.tuple, sizes: gl.tuple,
    GROUP: gl.constexpr, A: gl.constexpr, B: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    OWN: gl.constexpr = C.slabs // C.groups
    STEPS: gl.constexpr = C.chunk // C.halves
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, C.block_n, 32])
    factors_filled, factors_free = factors[2], factors[3]
    stage, phase, slot, slot_phase = 0, 0, 0, 0
    for job in range(gl.program_id(0), sizes[5], gl.num_programs(0)):
        m_start, n_start, first_step, end_step = _locate(job, sizes, C)
        sums = ()
        for _ in gl.static_range(OWN):
            sums += (gl.full([64, C.block_n], 0, gl.float32, layout),)  # type: ignore[assignment]
        for start in range(first_step, end_step, STEPS):
            if A is not None:
                mbarrier.wait(factors_filled.index(slot), slot_phase)
            for step in range(min(STEPS, end_step - start)):
                mbarrier.wait(stages[2].index(stage), phase)
                sums = _multiply_step(sums, stages, stage, factors, slot, step, GROUP * OWN, A is not None, C)
                stage, phase = _advanced(stage, phase, C.stages)
            if A is not None:
                gl.thread_barrier()
                mbarrier.arrive(factors_free.index(slot))
                slot, slot_phase = _advanced(slot, slot_phase, 2)
        for own in gl.static_range(OWN):
            _finish_slab(sums[own], job, m_start, n_start, staging, outputs, strides, sizes, GROUP * OWN + own, A, B, C)  # type: ignore[misc]
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["M", "jobs", "split", "group_m"])
def _hopper(
    x: gl.tensor, w: gl.tensor, y: gl.tensor, added: gl.tensor, scale_a: gl.tensor, scale_b: gl.tensor,
    scale_c: gl.tensor, partials: gl.tensor, counters: gl.tensor, extra: gl.tuple,
    M: gl.tensor, N: gl.tensor, K: gl.tensor, strides: gl.tuple, jobs: gl.tensor, split: gl.tensor, group_m: gl.tensor,
    A: gl.constexpr, B: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    x_tiles = gl.allocate_shared_memory(x.dtype, [C.stages * C.halves * C.slabs, 64, 128], x.layout)
    w_tiles = gl.allocate_shared_memory(w.dtype, [C.stages * C.halves, C.block_n, 128], w.layout)
    staging = gl.allocate_shared_memory(y.dtype, [C.slabs, 64, C.block_n], y.layout)
    ROW: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    by_row = gl.allocate_shared_memory(gl.float32, [2 * C.slabs * C.chunk, 64], ROW)
    by_column = by_row
    if C.by_column:
        by_column = gl.allocate_shared_memory(gl.float32, [2 * C.chunk, C.block_n], ROW)
    stages = (x_tiles, w_tiles) + _ring(C.stages, C.groups)  # noqa: RUF005
    factors = (by_row, by_column) + _ring(2, C.groups)  # noqa: RUF005
    hopper.fence_async_shared()
    sizes = (M, N, K, split, group_m, jobs)
    outputs = (y, added, scale_a, scale_b, scale_c, partials, counters, extra)
    if C.groups == 1:
        gl.warp_specialize(
            [
                (_multiply, (stages, factors, staging, outputs, strides, sizes, 0, A, B, C)),
                (_fetch_scales, (scale_a, scale_b, strides, factors, sizes, A, B, C)),
                (_fetch_operands, (x, w, stages, sizes, C)),
            ],
            [2, 1], [40, 40],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_multiply, (stages, factors, staging, outputs, strides, sizes, 0, A, B, C)),
                (_multiply, (stages, factors, staging, outputs, strides, sizes, 1, A, B, C)),
                (_fetch_scales, (scale_a, scale_b, strides, factors, sizes, A, B, C)),
                (_fetch_operands, (x, w, stages, sizes, C)),
            ],
            [4, 2, 1], [232, 40, 40],
        )  # fmt: skip


class _Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    slabs: int
    halves: int
    groups: int
    stages: int
    chunk: int
    gather: int
    along_k: bool  # how the scales of A lie
    by_column: bool  # whether those of B differ within a tile


def describe(
    call: Call, *, block_m: int = 128, block_n: int = 128, block_k: int = 128, group_m: int = 8, split: int = 1,
    stages: int = 16,
) -> Launch:  # fmt: skip
    """There are fewer `stages` if that many do not fit in shared memory."""
    m, n, k = call.problem[:3]
    blocks = call.problem.blocks
    if call.device.generation != 90:
        raise Declined("hopper needs an NVIDIA GPU of sm90")
    if call.x.dtype != torch.float8_e4m3fn or call.y.dtype.itemsize == 1 or not call.y.has_aligned_rows(n):
        raise Declined("hopper needs fp8 operands, and a wider row-major result whose rows start on 16 bytes")
    if n * call.y.dtype.itemsize % ALIGNMENT:  # TMA would write on to the end of a row's last 16 bytes.
        raise Declined("hopper needs the result's rows to be a multiple of 16 bytes long")
    if blocks and (blocks.a_depth % 128 or blocks.b_depth % 128):
        raise Declined("hopper needs scale blocks of a multiple of 128 along K")
    slabs, halves = block_m // 64, block_k // 128
    groups, by_column = min(slabs, 2), bool(blocks and blocks.b_rows % block_n)
    if (slabs // groups + halves + by_column) * block_n > 3 * 128:
        raise Declined("the tile's sums do not fit in registers")
    tiles = call.problem.tiles(block_m, block_n)
    split = min(split, triton.cdiv(k, block_k))
    if split > 1 and tiles * slabs > MAX_COUNTERS:
        raise Declined(f"the partial sums of {tiles} tiles in {split} parts do not fit in the workspace")
    fixed_bytes = block_m * block_n * call.y.dtype.itemsize + 8 * _CHUNK * (block_m + block_n * by_column) + 1024
    stage_bytes = (block_m + block_n) * block_k
    stages = min(stages, (_SHARED_BYTES - fixed_bytes) // stage_bytes)
    if stages < 2:
        raise Declined("the tile does not fit in shared memory")
    residents = 2 if groups == 1 and 2 * (fixed_bytes + stages * stage_bytes) < _SHARED_BYTES else 1
    shared = product_launch(
        _hopper, call, (tiles, split), (block_m, block_n, 128), 4, 1, 0, 1, {},
        partial_sums=tiles * split * block_m * block_n if split > 1 else 0,
        sizes={"jobs": tiles * split, "split": split, "group_m": min(group_m, triton.cdiv(m, block_m))},
    )  # fmt: skip
    gather = part_constants(call.device, 64 * block_n, 4, split)["GATHER"]
    config = _Config(
        block_m, block_n, block_k, slabs, halves, groups, stages, _CHUNK, gather, call.problem.s_major == "k", by_column
    )
    heights = 64, block_n, 64
    return shared._replace(
        grid=(min(tiles * split, residents * call.device.cu_num), 1),
        buffers=(
            *map(_described, (call.x, call.w, call.y), ((m, k), (n, k), (m, n)), heights, (128, 128, block_n)),
            *shared.buffers[3:],
        ),
        constants={"A": shared.constants["A_SCALING"], "B": shared.constants["B_SCALING"], "C": config},
        options={"num_warps": 4, "maxnreg": 168 if groups == 2 else 128},
    )  # fmt: skip


def _described(matrix: Operand, shape: tuple[int, int], height: int, width: int) -> Tiles:
    size = matrix.dtype.itemsize
    layout = gl.NVMMASharedLayout(min(width * size, 128), 8 * size, 2)
    return Tiles(matrix.dtype, shape, matrix.strides[0], (height, width), layout)

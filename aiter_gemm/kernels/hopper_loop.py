"""The loop over K on NVIDIA Hopper, in Gluon, which the dense and the grouped kernel share.

fp8 sums must leave the matrix units every 128 elements of K, and a Triton kernel stalls while they do. Here warps
have roles. One fetches the operands by TMA, two turn block scales of any layout into factors in shared memory, and
one or two groups of four multiply, so that one group scales while the other has the matrix units. A block stays
for many tiles, and the fetching runs ahead into the next.

A tile is cut into slabs of 64 rows, which is what one matrix instruction takes. Each role has a function here that
does one tile, and carries a cursor, a slot and its phase, for each ring of buffers that it uses.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..core.call import ALIGNMENT, Call
from ..core.errors import Declined
from .blocks import load_block_scales
from .launch import Tiles

_SHARED_BYTES = 227 << 10
_CHUNK = 8  # blocks of K whose scales are fetched together: a whole memory sector, if they lie along K


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    depth: int  # elements in 128 bytes, which is what one fetch takes of K
    halves: int  # such fetches in a step
    slabs: int
    groups: int  # of warps that multiply
    stages: int
    chunk: int
    is_scaled: bool  # in blocks
    along_k: bool  # how the scales of A lie
    by_column: bool  # whether those of B differ within a tile
    x_is_mn: bool
    w_is_mn: bool
    helper_registers: int  # for each thread that does not multiply

    @property
    def shared_bytes(self) -> int:
        """Without what holds results."""
        factors = 8 * self.chunk * (self.block_m + self.block_n * self.by_column) * (self.depth == 128)
        return self.stages * (self.block_m + self.block_n) * 128 * self.halves + factors + 1024

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4, "maxnreg": 168 if self.groups == 2 else 128}


@gluon.jit
def advanced(slot: gl.tensor, phase: gl.tensor, SLOTS: gl.constexpr) -> gl.tuple:
    wraps = slot == SLOTS - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def ring(SLOTS: gl.constexpr, READERS: gl.constexpr) -> gl.tuple:
    """The barriers that say of each slot of a buffer that it is filled, and that it is free.

    Make none that no role uses. The compiler would give its memory to another buffer, and when the GPU switches between
    processes, the barrier's state is written back over that buffer's data.
    """
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), count=1)
        mbarrier.init(free.index(slot), count=READERS)
    return filled, free


@gluon.jit
def allocate(DTYPE: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """The stages of operands and any factors, each followed by its ring."""
    TILE: gl.constexpr = gl.NVMMASharedLayout(128, 1024 // C.depth, 2)
    x_tiles = gl.allocate_shared_memory(DTYPE, [C.stages * C.halves * C.slabs, 64, C.depth], TILE)
    if C.w_is_mn:
        w_tiles = gl.allocate_shared_memory(DTYPE, [C.stages * C.halves, C.depth, C.block_n], TILE)
    else:
        w_tiles = gl.allocate_shared_memory(DTYPE, [C.stages * C.halves, C.block_n, C.depth], TILE)
    stages = (x_tiles, w_tiles) + ring(C.stages, C.groups)  # noqa: RUF005
    factors = ()
    if C.is_scaled:
        ROW: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        by_row = gl.allocate_shared_memory(gl.float32, [2 * C.slabs * C.chunk, 64], ROW)
        by_column = by_row
        if C.by_column:
            by_column = gl.allocate_shared_memory(gl.float32, [2 * C.chunk, C.block_n], ROW)
        factors = (by_row, by_column) + ring(2, C.groups)  # noqa: RUF005
    return stages, factors


@gluon.jit
def fetch_operands(
    x: gl.tensor, w: gl.tensor, m_start: gl.tensor, n_start: gl.tensor, w_first_k: gl.tensor, slabs: gl.tensor,
    first_step: gl.tensor, end_step: gl.tensor, stages: gl.tuple, stage: gl.tensor, phase: gl.tensor, C: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Fetches only the first `slabs` of x, unless that is None."""
    x_tiles, w_tiles, filled, free = stages
    for step in range(first_step, end_step):
        mbarrier.wait(free.index(stage), phase ^ 1)
        arrived = filled.index(stage)
        for count in gl.static_range(gl.constexpr(C.slabs if slabs is None else 1), gl.constexpr(C.slabs + 1)):
            mbarrier.expect(
                arrived, (64 * count + C.block_n) * 128 * C.halves, True if slabs is None else slabs == count
            )
        for half in gl.static_range(gl.constexpr(C.halves)):
            k, at = step * C.block_k + half * C.depth, stage * C.halves + half
            corner = [w_first_k + k, n_start] if C.w_is_mn else [n_start, k]
            tma.async_copy_global_to_shared(w, corner, arrived, w_tiles.index(at))
            for slab in gl.static_range(gl.constexpr(C.slabs)):
                m, target = m_start + 64 * slab, x_tiles.index(at * C.slabs + slab)
                is_wanted = True if slabs is None or slab == 0 else slab < slabs
                tma.async_copy_global_to_shared(x, [k, m] if C.x_is_mn else [m, k], arrived, target, is_wanted)
        stage, phase = advanced(stage, phase, C.stages)
    return stage, phase


@gluon.jit
def fetch_scales(
    scale_a: gl.tensor, scale_b: gl.tensor, strides: gl.tuple, m_start: gl.tensor, n_start: gl.tensor, sizes: gl.tuple,
    first_step: gl.tensor, end_step: gl.tensor, factors: gl.tuple, slot: gl.tensor, phase: gl.tensor,
    A: gl.constexpr, B: gl.constexpr, C: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    buffer, by_column, filled, free = factors
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    chunks = buffer._reinterpret(gl.float32, [2 * C.slabs, C.chunk, 64], PLAIN)
    DEEP: gl.constexpr = C.chunk if C.along_k else 1  # A warp's threads follow the scales' memory.
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [DEEP, 32 // DEEP], [1, 2], [0, 1])
    depths = 128 * gl.arange(0, C.chunk, gl.SliceLayout(1, layout))[:, None]
    rows = gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
    M, N, K = sizes[0], sizes[1], sizes[2]
    n = n_start + gl.arange(0, C.block_n, gl.SliceLayout(0, layout))[None, :] if C.by_column else n_start
    for start in range(first_step * C.block_k, end_step * C.block_k, 128 * C.chunk):
        k = start + depths
        of_b = load_block_scales(scale_b, n, N, strides.b_n, k, K, strides.b_k, B)
        mbarrier.wait(free.index(slot), phase ^ 1)
        if C.by_column:
            by_column._reinterpret(gl.float32, [2, C.chunk, C.block_n], PLAIN).index(slot).store(of_b)
        for slab in range(min(C.slabs, gl.cdiv(M - m_start, 64))):
            of_a = load_block_scales(scale_a, m_start + 64 * slab + rows, M, strides.a_m, k, K, strides.a_k, A)
            chunks.index(slot * C.slabs + slab).store(of_a if C.by_column else of_a * of_b)
        gl.thread_barrier()
        mbarrier.arrive(filled.index(slot))
        slot, phase = advanced(slot, phase, 2)
    return slot, phase


@gluon.jit
def _add_8_bit_step(
    sums: gl.tuple, stages: gl.tuple, stage: gl.tensor, factors: gl.tuple, slot: gl.tensor, step: gl.tensor,
    FIRST_SLAB: gl.constexpr, C: gl.constexpr,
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
            if C.is_scaled:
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
            total += part * factor if C.is_scaled else part
        if len(sums) > 1:
            # Left free, the compiler starts the next slab first, and then has too few registers.
            total = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], gl.float32, is_pure=False, pack=1)
        updated += (total,)  # type: ignore[assignment]
    return updated


@gluon.jit
def _sum_16_bit(
    sums: gl.tuple, stages: gl.tuple, stage: gl.tensor, phase: gl.tensor, steps: gl.tensor,
    FIRST_SLAB: gl.constexpr, C: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The sums stay in the matrix units, which get each step before they have finished the last."""
    x_tiles, w_tiles, filled, free = stages
    for step in range(steps):
        mbarrier.wait(filled.index(stage), phase)
        pending = ()
        for own in gl.static_range(len(sums)):
            a, b = x_tiles.index(stage * C.slabs + FIRST_SLAB + own), w_tiles.index(stage)
            a, b = a.permute((1, 0)) if C.x_is_mn else a, b if C.w_is_mn else b.permute((1, 0))
            pending += (hopper.warpgroup_mma(a, b, sums[own], is_async=True),)  # type: ignore[assignment]
        sums = _finished(pending, len(sums))
        gl.thread_barrier()
        mbarrier.arrive(free.index(_before(stage, C.stages)), pred=step > 0)
        stage, phase = advanced(stage, phase, C.stages)
    sums = _finished(sums, 0)
    gl.thread_barrier()
    mbarrier.arrive(free.index(_before(stage, C.stages)), pred=steps > 0)
    return sums, stage, phase


@gluon.jit
def _before(slot: gl.tensor, SLOTS: gl.constexpr) -> gl.tensor:
    """Triton would not carry a copy of the slot round a loop: on its first pass, that copy does not change."""
    return gl.where(slot == 0, SLOTS, slot) - 1


@gluon.jit
def _finished(sums: gl.tuple, IN_FLIGHT: gl.constexpr) -> gl.tuple:
    done = hopper.warpgroup_mma_wait(IN_FLIGHT, deps=sums)
    return (done,) if len(sums) == 1 else done


@gluon.jit
def sum_slabs(
    first_step: gl.tensor, end_step: gl.tensor, stages: gl.tuple, factors: gl.tuple, cursors: gl.tuple,
    GROUP: gl.constexpr, C: gl.constexpr, ONLY_FREES: gl.constexpr = False,
) -> gl.tuple:  # fmt: skip
    """The sums of one group's slabs. A group that has no rows of the tile still has to free its buffers."""
    OWN: gl.constexpr = C.slabs // C.groups
    STEPS: gl.constexpr = C.chunk // C.halves
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, C.block_n, C.depth // 4])
    stage, phase, slot, slot_phase = cursors
    sums = ()
    for _ in gl.static_range(OWN):
        sums += (gl.full([64, C.block_n], 0, gl.float32, layout),)  # type: ignore[assignment]
    if C.depth == 64 and not ONLY_FREES:
        sums, stage, phase = _sum_16_bit(sums, stages, stage, phase, end_step - first_step, GROUP * OWN, C)
    else:
        for start in range(first_step, end_step, STEPS):
            if C.is_scaled:
                mbarrier.wait(factors[2].index(slot), slot_phase)
            for step in range(min(STEPS, end_step - start)):
                mbarrier.wait(stages[2].index(stage), phase)
                if ONLY_FREES:
                    gl.thread_barrier()
                    mbarrier.arrive(stages[3].index(stage))
                else:
                    sums = _add_8_bit_step(sums, stages, stage, factors, slot, step, GROUP * OWN, C)
                stage, phase = advanced(stage, phase, C.stages)
            if C.is_scaled:
                gl.thread_barrier()
                mbarrier.arrive(factors[3].index(slot))
                slot, slot_phase = advanced(slot, slot_phase, 2)
    return sums, (stage, phase, slot, slot_phase)


def configured(call: Call, block: tuple[int, int, int], stages: int, result_bytes: int) -> Config:
    """There are fewer `stages` if that many do not fit in shared memory beside `result_bytes`."""
    problem, blocks = call.problem, call.problem.blocks
    block_m, block_n, block_k = block
    if call.device.generation != 90:
        raise Declined("hopper needs an NVIDIA GPU of sm90")
    if call.y.dtype.itemsize == 1 or not call.y.has_aligned_rows(problem.n):
        raise Declined("hopper needs a row-major result of 16 bits or more, whose rows start on 16 bytes")
    if problem.n * call.y.dtype.itemsize % ALIGNMENT:  # TMA would write on to the end of a row's last 16 bytes.
        raise Declined("hopper needs the result's rows to be a multiple of 16 bytes long")
    if blocks and (blocks.a_depth % 128 or blocks.b_depth % 128):
        raise Declined("hopper needs scale blocks of a multiple of 128 along K")
    depth, slabs = 128 // call.x.dtype.itemsize, block_m // 64
    if block_k not in ((128, 256) if depth == 128 else (64,)):
        raise Declined("hopper needs a block_k of 128 or 256 for fp8, and of 64 for 16 bits")
    halves, groups, by_column = block_k // depth, min(slabs, 2), bool(blocks and blocks.b_rows % block_n)
    if (slabs // groups + halves * (depth == 128) + by_column) * block_n > 3 * 128 or block_n > 128 * groups:
        raise Declined("the tile's sums do not fit in registers")
    has_spare = depth == 64 or (by_column and groups == 2)
    config = Config(
        block_m, block_n, block_k, depth, halves, slabs, groups, 0, _CHUNK, bool(blocks), problem.s_major == "k",
        by_column, problem.a_major == "mn", problem.b_major == "mn", 72 if has_spare else 40,
    )  # fmt: skip
    stages = min(stages, (spare_bytes(config) - result_bytes) // ((block_m + block_n) * 128 * halves))
    if stages < 2:
        raise Declined("the tile does not fit in shared memory")
    return config._replace(stages=stages)


def spare_bytes(config: Config) -> int:
    return _SHARED_BYTES - config.shared_bytes


def residents(config: Config, result_bytes: int) -> int:
    """How many blocks fit on a compute unit."""
    return 2 if config.groups == 1 and 2 * (config.shared_bytes + result_bytes) < _SHARED_BYTES else 1


def swizzled(tiles: Tiles) -> Tiles:
    size = tiles.dtype.itemsize
    return tiles._replace(layout=gl.NVMMASharedLayout(min(tiles.block[1] * size, 128), 8 * size, 2))

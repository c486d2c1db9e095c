"""The loop over K on NVIDIA Hopper, in Gluon, which the dense and the grouped kernel share.

fp8 sums must leave the matrix units every 128 elements of K, and a Triton kernel stalls while they do. Here warps
have roles. One fetches the operands by TMA, two turn block scales of any layout into factors in shared memory, and
one or two groups of four multiply, so that one group scales while the other has the matrix units. A block stays
for many tiles, and the fetching runs ahead into the next.

A tile is cut into slabs of 64 rows, which is what one matrix instruction takes. Each role has a function, here or in
`consumer`, that does one tile, and carries a cursor, a slot and its phase, for each ring of buffers that it uses.
`C` is a `config.Config`.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..shared.block_scales import load_block_scales
from . import outer, ptx, renamed


@gluon.jit
def advanced(slot: gl.tensor, phase: gl.tensor, SLOTS: gl.constexpr) -> gl.tuple:
    wraps = slot == SLOTS - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _control(OFFSET: gl.constexpr) -> gl.tensor:
    """An address in the last 1024 bytes of the kernel's own memory. The functions below are a map of them."""
    return ptx.own_memory(1024) + OFFSET


@gluon.jit
def filled(stage: gl.tensor) -> gl.tensor:
    return _control(0) + 8 * stage


@gluon.jit
def free(stage: gl.tensor) -> gl.tensor:
    return _control(128) + 8 * stage


@gluon.jit
def factors_filled(slot: gl.tensor) -> gl.tensor:
    return _control(256) + 8 * slot


@gluon.jit
def factors_free(slot: gl.tensor) -> gl.tensor:
    return _control(272) + 8 * slot


@gluon.jit
def idle_barrier() -> gl.tensor:
    return _control(288)


@gluon.jit
def received(slab: gl.tensor) -> gl.tensor:
    """See `exchange`."""
    return _control(320) + 8 * slab


@gluon.jit
def descriptor_draft() -> gl.tensor:
    """128 bytes."""
    return _control(512)


@gluon.jit
def _label(stage: gl.tensor) -> gl.tensor:
    """Two words."""
    return _control(640) + 8 * stage


@gluon.jit
def set_up(C: gl.constexpr) -> gl.tuple:
    """Makes the barriers, and returns the buffers for factors. The first warp can then fetch at once."""
    if ptx.thread() >> 5 == 0:
        ptx.init_barriers(filled(0), C.stages, 1)
        ptx.publish_barriers()
    elif ptx.thread() >> 5 == 1:
        ptx.init_barriers(free(0), C.stages, 4 * C.groups * C.pair)
        ptx.publish_barriers()
    elif ptx.thread() >> 5 == 2:
        ptx.init_barriers(factors_filled(0), 2, 2)
        ptx.init_barriers(factors_free(0), 2, 4 * C.groups)
        ptx.init_barriers(idle_barrier(), 1, 1)
        if C.in_cluster:
            ptx.init_barriers(received(0), C.slabs, 4)
        ptx.publish_barriers()
    factors = ()
    if C.is_scaled:
        ROW: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        factors = (gl.allocate_shared_memory(gl.float32, [2 * C.slabs * C.chunk, 64], ROW),)  # type: ignore[assignment]
        if C.strip_scales and not C.outer_bytes:
            factors += (gl.allocate_shared_memory(gl.float32, [2 * C.chunk * padded_strips(C), C.strip_scales], ROW),)  # type: ignore[assignment]
    return factors


@gluon.jit
def meet_partner(C: gl.constexpr) -> None:
    """Where blocks may be paired, every role begins with this."""
    if C.pair > 1:
        ptx.meet_cluster()


@gluon.constexpr_function
def padded_strips(config: Any) -> int:
    return 1 << (config.block_n // config.strip - 1).bit_length()  # type: ignore[no-any-return]


@gluon.jit
def _fetch_rows(
    matrix: gl.tuple, at: gl.tuple, left: gl.tensor, HEIGHT: gl.constexpr, tile: gl.tensor, arrived: gl.tensor,
    FOR_BOTH: gl.constexpr = False, policy: gl.tensor = None,
) -> None:  # fmt: skip
    """A box, or the rows that are `left`. TMA is slow to pad, so beyond those the tile keeps whatever it held."""
    ptx.fetch(gl.where(left >= HEIGHT, matrix[0], matrix[1]), at[0], at[1], tile, arrived, FOR_BOTH, left > 0, policy)


@gluon.jit
def _fetch_weights(
    w: gl.tuple, policy: gl.tensor, n_start: gl.tensor, columns: gl.tensor, k: gl.tensor, w_offset: gl.tensor,
    tile: gl.tensor, arrived: gl.tensor, C: gl.constexpr,
) -> None:  # fmt: skip
    rank = ptx.rank() if C.pair > 1 else 0
    tile += 64 * C.block_n * rank
    if C.w_is_mn:
        for run in gl.static_range(C.block_n // 64):
            ptx.fetch(w[0], w_offset + k, n_start + 64 * run, tile + 8192 * run, arrived, False, policy=policy)
    elif C.is_shuffled:  # See `config.shuffled_boxes`.
        indices = k // (C.depth // 8) + 4 * rank, 0, n_start >> 4, 0
        ptx.fetch_at(w[0], indices, tile, arrived, C.pair > 1, policy=policy)
    elif C.is_gated:
        _fetch_rows(w, (n_start + rank * w_offset, k), columns, C.width, tile, arrived, C.pair > 1, policy)
        if C.pair == 1:
            _fetch_rows(w, (n_start + w_offset, k), columns, C.width, tile + 64 * C.block_n, arrived, False, policy)
    else:
        SHARE: gl.constexpr = C.block_n // C.pair
        _fetch_rows(w, (n_start + rank * SHARE, k), columns - rank * SHARE, SHARE, tile, arrived, C.pair > 1, policy)


@gluon.jit
def fetch_operands(
    x: gl.tuple, w: gl.tuple, policy: gl.tensor, m_start: gl.tensor, n_start: gl.tensor, w_offset: gl.tensor,
    extent: gl.tuple, first_step: gl.tensor, end_step: gl.tensor, stage: gl.tensor, phase: gl.tensor, C: gl.constexpr,
    LABELS: gl.constexpr = False, ARE_FREE: gl.constexpr = False,
) -> gl.tuple:  # fmt: skip
    """For the tile's first `extent` rows and columns. See `corner` for `LABELS`. `policy` is for w.

    `x` and `w` are each two descriptors: of whole boxes, and of the lower one that ends the matrix.
    `w_offset` is the first row of a group's MN-major weights, or of the up projection.
    """
    rows, columns = extent
    for step in range(first_step, end_step):
        if not ARE_FREE:
            ptx.wait(free(stage), phase ^ 1)
        if LABELS:
            ptx.store_word(_label(stage), m_start)
            ptx.store_word(_label(stage) + 4, n_start)
        arrived = filled(stage)
        ptx.expect(arrived, (rows + columns * (C.block_n // C.width)) * 128 * C.halves)
        for half in gl.static_range(gl.constexpr(C.halves)):
            k = step * C.block_k + half * C.depth
            x_tile = ptx.own_memory(C.own_bytes) + stage * C.stage_bytes + half * C.stage_bytes // C.halves
            _fetch_weights(w, policy, n_start, columns, k, w_offset, x_tile + 128 * C.block_m, arrived, C)
            for slab in gl.static_range(gl.constexpr(C.slabs)):
                at = (k, m_start + 64 * slab) if C.x_is_mn else (m_start + 64 * slab, k)
                _fetch_rows(x, at, rows - 64 * slab, 64, x_tile + 8192 * slab, arrived)
        stage, phase = advanced(stage, phase, C.stages)
    return stage, phase


@gluon.jit
def corner(stage: gl.tensor, phase: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """The first row and column of a labelled stage's tile. Working them out would keep the matrix units waiting."""
    ptx.wait(filled(stage), phase)
    ZEROS: gl.constexpr = 3 if C.width % 16 else 4
    return ptx.load_word(_label(stage)), ptx.load_word(_label(stage) + 4) >> ZEROS << ZEROS


@gluon.jit
def outlast_partner(stage: gl.tensor, phase: gl.tensor, C: gl.constexpr) -> None:
    """A block must not end while the other of its pair can still arrive at its barriers."""
    if C.pair > 1:
        for _ in range(C.stages):
            ptx.wait(free(stage), phase ^ 1)
            stage, phase = advanced(stage, phase, C.stages)


@gluon.jit
def fetch_scales(
    scale_a: gl.tensor, scale_b: gl.tensor, strides: gl.tuple, m_start: gl.tensor, n_start: gl.tensor, sizes: gl.tuple,
    first_step: gl.tensor, end_step: gl.tensor, factors: gl.tuple, slot: gl.tensor, phase: gl.tensor,
    A: gl.constexpr, B: gl.constexpr, C: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    chunks = renamed.reinterpret(factors[0], gl.float32, [2 * C.slabs, C.chunk, 64], PLAIN)
    # Threads follow the scales' memory, but each keeps to a few rows, for it holds their addresses in registers.
    DEEP: gl.constexpr = 2 if C.along_k else 1
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [DEEP, 32 // DEEP], [1, 2], [0, 1])
    depths = 128 * gl.arange(0, C.chunk, gl.SliceLayout(1, layout))[:, None]
    rows = gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
    M, N, K = sizes[0], sizes[1], sizes[2]
    COLUMNS: gl.constexpr = padded_strips(C) * C.strip_scales
    if COLUMNS:
        n = n_start + C.strip // C.strip_scales * gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]
    else:
        n = n_start
    for start in range(first_step * C.block_k, end_step * C.block_k, 128 * C.chunk):
        k = start + depths
        of_b = load_block_scales(scale_b, n, N, strides.b_n, k, K, strides.b_k, B)
        # Loads take longer than a short tile does, so those of two slabs are in flight together.
        for first in gl.static_range(0, gl.constexpr(C.slabs), 2):
            of_a = ()
            for slab in gl.static_range(first, first + C.groups):
                of_a += (load_block_scales(scale_a, m_start + 64 * slab + rows, M, strides.a_m, k, K, strides.a_k, A),)  # type: ignore[assignment]
            if first == 0:
                ptx.wait(factors_free(slot), phase ^ 1)
                if C.outer_bytes:
                    outer.store_columns(of_b, slot, depths >> 7, n - n_start, C)
                elif COLUMNS:
                    renamed.reinterpret(factors[1], gl.float32, [2, C.chunk, COLUMNS], PLAIN).index(slot).store(of_b)
            for each in gl.static_range(len(of_a)):
                chunks.index(slot * C.slabs + first + each).store(of_a[each] if COLUMNS else of_a[each] * of_b)
        ptx.sync_warp()
        ptx.arrive(factors_filled(slot))
        slot, phase = advanced(slot, phase, 2)
    return slot, phase

"""The role that multiplies, in the loop that `producer` describes.

A group's time for a step is a chain: its product, the scaling, and the way to its next product. So whatever that
next product needs is got ready while the matrix units are still at work.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import outer, ptx, wgmma
from .producer import advanced, factors_filled, factors_free, filled, free, idle_barrier, padded_strips


@gluon.jit
def _tiles(stage: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """A stage's address as the matrix units take it."""
    return (ptx.own_memory(C.own_bytes) >> 4 & 0x3FFF) + stage * (C.stage_bytes // 16)


@gluon.jit
def _start_product(
    tiles: gl.tensor, HALF: gl.constexpr, SLAB: gl.constexpr, acc: gl.tuple, adds: gl.tensor, C: gl.constexpr
) -> gl.tuple:
    tiles += HALF * C.stage_bytes // (16 * C.halves)
    return wgmma.start(tiles + 512 * SLAB, tiles + 8 * C.block_m, acc, adds, C)


@gluon.jit
def _column_scales(factors: gl.tuple, slot: gl.tensor, block: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """For each strip, unless they are part of the rows' factors."""
    found = ()
    for strip in gl.static_range(C.block_n // C.strip if C.strip_scales else 0):
        scales = factors[1].index((slot * C.chunk + block) * padded_strips(C) + strip)
        found += (scales.load(gl.SliceLayout(0, wgmma.strip_layout(C.strip)))[None, :],)  # type: ignore[assignment]
    return found


@gluon.jit
def _row_factors(
    factors: gl.tuple, slot: gl.tensor, block: gl.tensor, SLAB: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    layout: gl.constexpr = gl.SliceLayout(1, wgmma.strip_layout(C.strip))
    return factors[0].index((slot * C.slabs + SLAB) * C.chunk + block).load(layout)[:, None]


@gluon.jit
def _strip_factors(
    factors: gl.tuple, of_columns: gl.tuple, slot: gl.tensor, block: gl.tensor, SLAB: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    found = ()
    if C.is_scaled:
        of_rows = _row_factors(factors, slot, block, SLAB, C)
        for strip in gl.static_range(C.block_n // C.strip):
            found += (of_rows * of_columns[strip] if C.strip_scales else of_rows,)  # type: ignore[assignment]
    return found


@gluon.jit
def _added(totals: gl.tuple, parts: gl.tuple, scales: gl.tuple) -> gl.tuple:
    added = ()
    for strip in gl.static_range(len(parts)):
        total, part = totals[strip], parts[strip]
        added += (gl.fma(part, scales[strip], total) if len(scales) else total + part,)  # type: ignore[assignment]
    # Left free, the compiler starts the next product first, and then has too few registers.
    return wgmma.finished(added, None)


@gluon.jit
def _free_factors(slot: gl.tensor, phase: gl.tensor) -> gl.tuple:
    ptx.sync_warp()
    ptx.arrive(factors_free(slot))
    return advanced(slot, phase, 2)


@gluon.jit
def _wait_unless(is_done: gl.tensor, stage: gl.tensor, phase: gl.tensor) -> None:
    """Without a branch. A barrier at which nothing arrives has always just completed its odd phase."""
    ptx.wait(gl.where(is_done, idle_barrier(), filled(stage)), gl.where(is_done, 1, phase))


@gluon.jit
def _await_turn(GROUP: gl.constexpr, C: gl.constexpr) -> None:
    """Left to themselves, two groups fall into step: they share the matrix units, and then both leave them idle."""
    if C.takes_turns:
        ptx.run("bar.sync 15, 256;" if GROUP else "bar.sync 14, 256;", ())  # Triton counts its own from 0.


@gluon.jit
def _pass_turn(GROUP: gl.constexpr, C: gl.constexpr) -> None:
    if C.takes_turns:
        ptx.run("bar.arrive 14, 256;" if GROUP else "bar.arrive 15, 256;", ())


@gluon.jit
def _add_step(
    acc: gl.tuple, tiles: gl.tensor, stage: gl.tensor, factors: gl.tuple, slot: gl.tensor, block: gl.tensor,
    GROUP: gl.constexpr, C: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Adds one stage to the sums of this group's slabs, and frees it."""
    OWN: gl.constexpr = len(acc)
    updated, parts = (), ()
    for own in gl.static_range(OWN):
        # A scale for each column takes longer to read than the product does.
        if own == 0 and C.strip_scales > 1:
            of_columns = _column_scales(factors, slot, block, C)
            scales = _strip_factors(factors, of_columns, slot, block, GROUP * OWN, C)
        _await_turn(GROUP, C)
        # A second slab pretends that it may add to the first's product. That keeps both in the same registers.
        parts = _start_product(tiles, 0, GROUP * OWN + own, parts, slot >> 1 if own else 0, C)
        _pass_turn(GROUP, C)
        if own == 0 and C.strip_scales <= 1:
            of_columns = _column_scales(factors, slot, block, C)
        if own > 0 or C.strip_scales <= 1:
            scales = _strip_factors(factors, of_columns, slot, block, GROUP * OWN + own, C)
        parts = wgmma.finished(parts, 0)
        if own == OWN - 1:
            ptx.arrive(free(stage), C.pair)
        updated += (_added(acc[own], parts, scales),)  # type: ignore[assignment]
    return updated


@gluon.jit
def _add_outer_step(
    totals: gl.tuple, tiles: gl.tensor, stage: gl.tensor, factors: gl.tuple, slot: gl.tensor, block: gl.tensor,
    SLAB: gl.constexpr, C: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """As `_add_step`, with the factors from `outer`."""
    of_rows = _row_factors(factors, slot, block, SLAB, C)
    _await_turn(SLAB, C)
    parts = _start_product(tiles, 0, SLAB, (), 0, C)
    scales = outer.start(of_rows, slot, block, C)
    _pass_turn(SLAB, C)
    parts, scales = _all_finished((parts, scales), 0)
    ptx.arrive(free(stage), C.pair)
    return _added(totals, parts, scales)


@gluon.jit
def _sum_one_by_one(
    acc: gl.tuple, steps: gl.tensor, factors: gl.tuple, cursors: gl.tuple, GROUP: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    """fp8 with one product in flight, for tiles that leave no registers for a second."""
    stage, phase, slot, slot_phase = cursors
    tiles = _tiles(stage, C)
    ptx.wait(filled(stage), phase)
    for start in range(0, steps, C.chunk):
        if C.is_scaled:
            ptx.wait(factors_filled(slot), slot_phase)
        for block in range(max(min(C.chunk, steps - start), 1)):
            if C.outer_bytes:
                acc = (_add_outer_step(acc[0], tiles, stage, factors, slot, block, GROUP, C),)
            else:
                acc = _add_step(acc, tiles, stage, factors, slot, block, GROUP, C)
            stage, phase = advanced(stage, phase, C.stages)
            tiles = _tiles(stage, C)
            # Here and not at the top, the assembler asks in the midst of the scaling.
            _wait_unless(start + block + 1 == steps, stage, phase)
        if C.is_scaled:
            slot, slot_phase = _free_factors(slot, slot_phase)
    return acc, (stage, phase, slot, slot_phase)


@gluon.jit
def _add_run(
    totals: gl.tuple, first: gl.tensor, stage: gl.tensor, phase: gl.tensor, factors: gl.tuple, slot: gl.tensor,
    SLAB: gl.constexpr, STEPS: gl.constexpr, C: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Steps from a chunk's `first` on, each product scaled while the next is in flight."""
    ptx.wait(filled(stage), phase)
    pending = _start_product(_tiles(stage, C), 0, SLAB, (), 0, C)
    for step in gl.static_range(STEPS):
        parts, emptied = pending, free(stage)
        stage, phase = advanced(stage, phase, C.stages)
        if step < STEPS - 1:
            ptx.wait(filled(stage), phase)
            pending = _start_product(_tiles(stage, C), 0, SLAB, (), 0, C)
        scales = _strip_factors(factors, _column_scales(factors, slot, first + step, C), slot, first + step, SLAB, C)
        parts = wgmma.finished(parts, 1 if step < STEPS - 1 else 0)
        ptx.arrive(emptied, C.pair)
        totals = _added(totals, parts, scales)
    return totals, stage, phase


@gluon.jit
def _sum_overlapped(
    totals: gl.tuple, steps: gl.tensor, factors: gl.tuple, cursors: gl.tuple, SLAB: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    """fp8 in runs of four steps. The assembler would let no product be in flight where a loop goes round."""
    stage, phase, slot, slot_phase = cursors
    for start in range(0, steps, C.chunk):
        count = min(C.chunk, steps - start)
        if C.is_scaled:
            ptx.wait(factors_filled(slot), slot_phase)
        for first in range(0, count & -4, 4):
            totals, stage, phase = _add_run(totals, first, stage, phase, factors, slot, SLAB, 4, C)
        for first in range(count & -4, count):
            totals, stage, phase = _add_run(totals, first, stage, phase, factors, slot, SLAB, 1, C)
        if C.is_scaled:
            slot, slot_phase = _free_factors(slot, slot_phase)
    return (totals,), (stage, phase, slot, slot_phase)


@gluon.jit
def _sum_16_bit(
    acc: gl.tuple, steps: gl.tensor, cursors: gl.tuple, FIRST_SLAB: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    """The sums stay in the matrix units, which get each step before they have finished the last."""
    stage, phase = cursors[0], cursors[1]
    for step in range(steps):
        ptx.wait(filled(stage), phase)
        for half in gl.static_range(gl.constexpr(C.halves)):
            pending = ()
            for own in gl.static_range(len(acc)):
                pending += (_start_product(_tiles(stage, C), half, FIRST_SLAB + own, acc[own], 1, C),)  # type: ignore[assignment]
            acc = pending
        acc = _all_finished(acc, len(acc) * C.halves)
        ptx.arrive(free(_before(stage, C.stages)), C.pair, step > 0)
        stage, phase = advanced(stage, phase, C.stages)
    acc = _all_finished(acc, 0)
    ptx.arrive(free(_before(stage, C.stages)), C.pair)
    return acc, (stage, phase, cursors[2], cursors[3])


@gluon.jit
def _before(slot: gl.tensor, SLOTS: gl.constexpr) -> gl.tensor:
    """Triton would not carry a copy of the slot round a loop: on its first pass, that copy does not change."""
    return gl.where(slot == 0, SLOTS, slot) - 1


@gluon.jit
def _all_finished(acc: gl.tuple, IN_FLIGHT: gl.constexpr) -> gl.tuple:
    done = ()
    for own in gl.static_range(len(acc)):
        done += (wgmma.finished(acc[own], IN_FLIGHT if own == 0 else None),)  # type: ignore[assignment]
    return done


@gluon.jit
def sum_slabs(
    steps: gl.tensor,
    factors: gl.tuple,
    cursors: gl.tuple,
    GROUP: gl.constexpr,
    C: gl.constexpr,
    MAY_BE_EMPTY: gl.constexpr = False,
) -> gl.tuple:
    """The strips of each of one group's slabs, and the cursors after them."""
    OWN: gl.constexpr = C.slabs // C.groups
    zeros, acc = (), ()
    for _ in gl.static_range(C.block_n // C.strip):
        zeros += (gl.full([64, C.strip], 0, gl.float32, wgmma.strip_layout(C.strip)),)  # type: ignore[assignment]
    for _ in gl.static_range(OWN):
        acc += (zeros,)  # type: ignore[assignment]
    if steps > 0 if MAY_BE_EMPTY else True:
        steps = max(steps, 1)  # A way round the loops would cost copies of all the sums.
        if C.depth == 64:
            acc, cursors = _sum_16_bit(acc, steps, cursors, GROUP * OWN, C)
        elif C.overlaps:
            acc, cursors = _sum_overlapped(zeros, steps, factors, cursors, GROUP, C)
        else:
            acc, cursors = _sum_one_by_one(acc, steps, factors, cursors, GROUP, C)
    return acc, cursors


@gluon.jit
def skip_slabs(steps: gl.tensor, cursors: gl.tuple, C: gl.constexpr) -> gl.tuple:
    """If the second group has no rows of the tile, it still has to free its buffers and pass its turns."""
    stage, phase, slot, slot_phase = cursors
    for start in range(0, steps, C.chunk):
        if C.is_scaled:
            ptx.wait(factors_filled(slot), slot_phase)
            slot, slot_phase = _free_factors(slot, slot_phase)
        for _ in range(min(C.chunk, steps - start)):
            ptx.wait(filled(stage), phase)
            ptx.arrive(free(stage))
            _await_turn(1, C)
            _pass_turn(1, C)
            stage, phase = advanced(stage, phase, C.stages)
    return stage, phase, slot, slot_phase


@gluon.jit
def first_cursors(GROUP: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """Each group calls this once."""
    if GROUP == 1:
        _pass_turn(GROUP, C)
    zero = gl.to_tensor(0)
    return zero, zero, zero, zero

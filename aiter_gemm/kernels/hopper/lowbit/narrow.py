"""For few rows of x, where the time is that of reading the weights once, and of starting and ending.

The warps take the steps of K in turn, and share nothing until they add their sums. A warp loads its strips of a
step straight into registers, and its x passes through shared memory. It does not load ahead, because the
assembler would make it wait for all its loads at once; the other warps hide the wait.
"""

from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....core.call import Call
from ....core.errors import Declined
from ....formats.lowbit.packing import STEP, STRIP
from ...launching.launch import Launch
from ...shared import lowbit
from ...shared.tiles import weight_rows
from .. import ptx
from . import decode, finish

_ROW_BYTES = 2 * STEP + 16  # so that eight rows are read from different banks


@gluon.jit
def _copy_input(
    source: gl.tensor, stride: gl.tensor, step: gl.tensor, target: gl.tensor, lane: gl.tensor, rows: gl.tensor,
    K: gl.tensor, MOST: gl.constexpr,
) -> None:  # fmt: skip
    """Two rows at a time. Beyond K it writes zeros, and a row that x lacks keeps whatever it held.

    It goes through L1, or all the card's warps would queue for the same few lines of L2.
    """
    k, row = step * 128 + 8 * (lane & 15), lane >> 4
    source += gl.minimum(k, K - 8).to(gl.uint32)
    for first in gl.static_range(0, MOST, 2):
        gl.inline_asm_elementwise(
            "@$4 cp.async.ca.shared.global [$1], [$2], 16, $3;", "=r,r,l,b,b,~{memory}",
            [target + (first + row) * 272 + 16 * (lane & 15), source.to(gl.int64), k >= K, first < rows - row],
            gl.int32, False, 1,
        )  # fmt: skip
        source += 2 * gl.cast(stride, gl.int64)


@gluon.jit
def _prefetch(strips: gl.tuple, step: gl.tensor, end: gl.tensor, D: gl.constexpr) -> None:
    if step < end:
        for strip in gl.static_range(len(strips)):
            record = strips[strip] + (step * D.record_bytes).to(gl.uint32)
            gl.inline_asm_elementwise(
                "{ .reg .pred p; elect.sync _|p, -1; @p cp.async.bulk.prefetch.L2.global [$1], $2; }", "=r,l,r",
                [record, gl.to_tensor(D.record_bytes)], gl.int32, False, 1,
            )  # fmt: skip


@gluon.constexpr_function
def _multiplying(decoding: Any) -> str:
    element = "bf16" if decoding.element == "bf16" else "f16"
    return (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{element}.{element}.f32"
        " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )


@gluon.jit
def _multiply(
    acc: gl.tuple, records: gl.tuple, stage: gl.tensor, lane: gl.tensor, C: gl.constexpr, D: gl.constexpr
) -> gl.tuple:
    """One step. `acc` has four sums for each strip and eight rows of x."""
    EIGHTS: gl.constexpr = (C.block_m + 7) // 8
    ROW_BYTES: gl.constexpr = 272
    stage += (lane & min(C.block_m, 8) - 1) * ROW_BYTES + (lane >> 3) * 16
    for quarter in gl.static_range(4):
        inputs = ()
        for eight in gl.static_range(EIGHTS):
            inputs += gl.inline_asm_elementwise(
                "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];", "=r,=r,=r,=r,r,~{memory}",
                [stage + (8 * eight * ROW_BYTES + 64 * quarter)], decode.types(gl.int32, 4), False, 1,
            )  # fmt: skip
        for half in gl.static_range(2):
            updated = ()
            for strip in gl.static_range(len(records)):
                weights = decode.fragment(records[strip], 2 * quarter + half, D)
                for eight in gl.static_range(EIGHTS):
                    of_x = inputs[4 * eight + 2 * half], inputs[4 * eight + 2 * half + 1]  # type: ignore[misc]
                    sums = gl.inline_asm_elementwise(
                        _multiplying(D), "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
                        weights + of_x + acc[strip * EIGHTS + eight], decode.types(gl.float32, 4), False, 1,
                    )  # fmt: skip
                    updated += (sums,)  # type: ignore[assignment]
            acc = updated
    return acc


@gluon.jit(do_not_specialize=lowbit.RUN_TIME)
def _lowbit_narrow(
    x: gl.tensor, w: gl.tensor, y: gl.tensor, epilogue: gl.tuple, workspace: gl.tensor, counters: gl.tensor,
    layout: gl.tensor, M: gl.tensor, N: gl.tensor, K: gl.tensor, strides: gl.tuple, steps: gl.tensor,
    groups: gl.tensor, alignment: gl.tensor, layout_stride: gl.tensor, group_m: gl.tensor,
    C: gl.constexpr, D: gl.constexpr, F: gl.constexpr, R: gl.constexpr, PARTIAL_ROWS: gl.constexpr,
    AHEAD: gl.constexpr,
) -> None:  # fmt: skip
    STRIPS: gl.constexpr = C.block_n // 16
    EIGHTS: gl.constexpr = (C.block_m + 7) // 8
    sizes = M, N, K, groups, alignment, 0, layout_stride, group_m
    warp, lane, tile, begin, end = finish.start(layout, sizes, steps, C, F)
    own = ptx.own_memory(C.own_bytes) + warp * C.slice_bytes
    strips = ()
    for strip in gl.static_range(STRIPS):
        n = weight_rows(tile[3], 16 * strip, N, C.block_n, C.is_gated)
        strips += (lowbit.strips_of(w, tile[0], n, N, strides).to(gl.int64),)  # type: ignore[assignment]
    source, rows = x + (tile[1] + (lane >> 4)).to(gl.int64) * strides.x_m, tile[2] - tile[1]
    scales = finish.load_row_scales(w, tile, sizes, strides, C, D)

    zero, acc = gl.full(lane.shape, 0, gl.float32, lane.type.layout), ()
    for _ in gl.static_range(STRIPS * EIGHTS):
        acc += ((zero, zero, zero, zero),)  # type: ignore[assignment]
    for step in range(begin + warp, end, C.slices):
        records = ()
        for strip in gl.static_range(STRIPS):
            record = strips[strip] + (step * D.record_bytes).to(gl.uint32)  # type: ignore[misc]
            records += (decode.load_record(record, lane, D),)  # type: ignore[assignment]
        _copy_input(source, strides.x_m, step, own, lane, rows, K, C.block_m)
        if AHEAD:
            _prefetch(strips, step + C.slices, end, D)
        ptx.run("bar.warp.sync -1; cp.async.wait_all;", ())  # The first keeps the assembler from loading later.
        ptx.sync_warp()
        acc = _multiply(acc, records, own, lane, C, D)

    ptx.sync_warp()
    for strip in gl.static_range(STRIPS):
        sums = ()
        for eight in gl.static_range(EIGHTS):
            sums += acc[strip * EIGHTS + eight]  # type: ignore[misc, assignment]
        finish.put_sums(sums, own + 64 * strip, lane, C)
    if workspace is None:
        finish.write_result((y, tile, N, scales), epilogue, strides, warp, C)
    else:
        finish.write_through_workspace((y, tile, N, scales), epilogue, strides, workspace, counters, PARTIAL_ROWS, C, R)


def describe(
    call: Call, *, block_m: int = 8, block_n: int = 32, split: int = 1, cluster: int = 0, warps: int = 8, ahead: int = 0
) -> Launch:
    if call.epilogue.is_gated:  # It takes a strip of each.
        block_n = max(block_n, 2 * STRIP)
    decoding, strips = lowbit.decoding_of(call), block_n // STRIP
    record = 2 * decoding.bits + triton.cdiv(decoding.groups * decoding.scale_size, 2) + decoding.has_zeros
    needed = strips * (record + 4 * triton.cdiv(block_m, 8)) + block_m // 2 + 29
    registers = next((each for each in (64, 80, 96, 128, 168, 255) if each >= needed), 256)
    if registers > min(255, 2048 // warps):
        raise Declined("the tile's weights and sums do not fit in registers")
    stage_bytes = block_m * _ROW_BYTES
    slice_bytes = max(stage_bytes, finish.sums_bytes(block_m, block_n))
    split = min(split, triton.cdiv(call.sizes[2], STEP))
    config = finish.Config(
        block_m, block_n, STEP, warps, split, bool(cluster), 1, stage_bytes, warps, slice_bytes, warps * slice_bytes
    )
    launch = finish.finishing_launch(_lowbit_narrow, call, config)
    launch.constants.update(AHEAD=ahead)
    return launch._replace(options={"num_warps": warps, "maxnreg": registers})

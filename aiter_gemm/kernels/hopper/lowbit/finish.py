"""From the warps' sums to the result, by way of shared memory, where they are transposed and the parts of K meet.

A block's warps may hold `slices` of K, and `split` blocks hold parts of it. Both are added in order. The parts meet in
the workspace, or in a cluster's shared memory. That is quicker, but only clusters of two can fill the card.
"""

from typing import Any, NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....core.call import Call
from ....core.errors import Declined
from ....formats.lowbit.packing import STRIP
from ...launching.launch import Launch
from ...shared import lowbit, schedule
from ...shared.epilogue import store_result
from ...shared.reduction import reduce_partials, reduction_for
from ...shared.tiles import weight_rows
from .. import ptx

SHARED_BYTES = 226 << 10  # and 1 KiB for the compiler


class Config(NamedTuple):
    """What a kernel is compiled for, as its constant `C`."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    split: int
    is_cluster: bool
    stages: int
    stage_bytes: int
    slices: int
    slice_bytes: int  # from one slice's sums to the next
    own_bytes: int
    is_gated: bool = False  # see `weight_rows`


def sums_bytes(block_m: int, block_n: int) -> int:
    """Rows are four elements apart, so that a warp writes to all banks."""
    return 4 * block_m * (block_n + 4)


def finishing_launch(kernel: Any, call: Call, config: Config) -> Launch:
    decoding, k = lowbit.decoding_of(call), call.sizes[2]
    if decoding.depth < 8 or decoding.groups * decoding.scale_size > 16:
        raise Declined("the scales of so many groups do not fit in registers")
    if not call.x.has_aligned_rows(k) or k % 8:
        raise Declined("the input must be row-major, with rows that start and end on 16 bytes")
    if config.own_bytes > SHARED_BYTES:
        raise Declined("the tile does not fit in shared memory")
    if config.is_cluster and config.split > 8:
        raise Declined("a cluster has at most 8 blocks")
    in_workspace = 1 if config.is_cluster else config.split
    rows = max(128 * config.warps // config.block_n, triton.next_power_of_2(config.block_m))
    if in_workspace > 1 and config.block_m > 64:
        raise Declined("a split without a cluster needs a block_m of at most 64")
    gates = in_workspace == 1 and (call.problem.n | config.block_n) % (2 * STRIP) == 0 and bool(call.format)
    launch = lowbit.lowbit_launch(
        kernel, call, config[:3], config.warps, split=in_workspace, partial_rows=rows, gates=gates
    )
    down = 1 if call.grouping else triton.cdiv(call.problem.m, config.block_m)
    across = launch.grid[0] // down * config.split
    if across * 32 * config.warps >= 2**31 or down >= 2**16:
        raise Declined("the grid is too large")
    own_bytes = triton.cdiv(config.own_bytes, 1024) * 1024
    launch.constants.update(C=config._replace(own_bytes=own_bytes, is_gated=call.epilogue.is_gated), PARTIAL_ROWS=rows)
    launch.constants.update(R=reduction_for(call.device, 4 * rows * config.block_n, config.warps, in_workspace))
    return launch._replace(grid=(across, down), cluster=config.split // in_workspace, own_bytes=own_bytes)


@gluon.jit
def group_lanes(C: gl.constexpr, F: gl.constexpr) -> gl.tensor:
    """The scheduler's. Each warp has them all, so that none waits for another."""
    lanes = 0
    if F is not None:
        lanes = gl.arange(0, F.lanes, gl.BlockedLayout([F.lanes // 32], [32], [C.warps], [0]))
    return lanes


@gluon.jit
def declare_memory(C: gl.constexpr) -> None:
    """The compiler declares shared memory, from which ours is found, only if it has a use for some itself."""
    gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0])).store(
        gl.zeros([1], gl.int32, gl.BlockedLayout([1], [32], [C.warps], [0]))
    )


@gluon.jit
def warp_and_lane(C: gl.constexpr) -> gl.tuple:
    lane = gl.arange(0, 32 * C.warps, gl.BlockedLayout([1], [32], [C.warps], [0])) & 31
    return ptx.uniform(ptx.thread() >> 5), lane


@gluon.jit
def start(layout: gl.tensor, sizes: gl.tuple, steps: gl.tensor, C: gl.constexpr, F: gl.constexpr) -> gl.tuple:
    """The thread's warp and lane, the tile as `place_tile` has it, and this block's first and last step."""
    declare_memory(C)
    across, down = gl.program_id(0) // C.split, gl.program_id(1)
    tile = lowbit.place_tile(across, down, layout, group_lanes(C, F), sizes, steps, C, F)
    warp, lane = warp_and_lane(C)
    steps, part = tile[4].to(gl.uint32), (gl.program_id(0) % C.split).to(gl.uint32)
    return warp, lane, tile, (steps * part // C.split).to(gl.int32), (steps * (part + 1) // C.split).to(gl.int32)


@gluon.jit
def put_sums(sums: gl.tuple, corner: gl.tensor, lane: gl.tensor, C: gl.constexpr) -> None:
    """A strip's, which are four for each eight rows of x. `corner` is the address of the first."""
    PITCH: gl.constexpr = 4 * (C.block_n + 4)
    row = 2 * (lane & 3)
    corner += row * PITCH + (lane & 28)
    for each in gl.static_range(len(sums)):
        below = each // 4 * 8 + each % 2
        is_wanted = (row + below < C.block_m) if C.block_m < 8 else lane >= 0
        gl.inline_asm_elementwise(
            "@$3 st.shared.f32 [$1], $2;", "=r,r,f,b,~{memory}",
            [corner + below * PITCH + each % 4 // 2 * 32, sums[each], is_wanted], gl.int32, False, 1,
        )  # fmt: skip


@gluon.constexpr_function
def _layout(config: Any) -> gl.BlockedLayout:
    across = min(32, config.block_n // 4)
    warps_across = config.block_n // (4 * across)
    return gl.BlockedLayout([1, 4], [32 // across, across], [config.warps // warps_across, warps_across], [1, 0])


@gluon.constexpr_function
def _rows_at_once(config: Any, rows: int) -> int:
    least = 128 * config.warps // config.block_n
    return max(least, min(4 * least, 1 << (rows - 1).bit_length()))  # type: ignore[no-any-return]


@gluon.constexpr_function
def _adding(count: int, apart: int) -> str:
    """Four neighbours, from `count` slices that many bytes apart, or with 0 from each block of the cluster."""
    lines = [f"{{ .reg .b32 there; .reg .f32 v<{4 * count}>;"]
    for each in range(count):
        target = ", ".join(f"v{4 * each + column}" for column in range(4))
        if apart:
            lines.append(f"ld.shared.v4.f32 {{{target}}}, [$4 + {each * apart}];")
        else:
            lines.append(f"mapa.shared::cluster.u32 there, $4, {each};")
            lines.append(f"ld.shared::cluster.v4.f32 {{{target}}}, [there];")
    lines += (f"add.rn.f32 v{each % 4}, v{each % 4}, v{each};" for each in range(4, 4 * count))
    return " ".join([*lines, *(f"mov.f32 ${column}, v{column};" for column in range(4)), "}"])


@gluon.jit
def _added(addresses: gl.tensor, COUNT: gl.constexpr, APART: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(
        _adding(COUNT, APART), "=f,=f,=f,=f,r,r,r,r,~{memory}", [addresses], gl.float32, False, 4
    )


@gluon.jit
def _columns(C: gl.constexpr) -> gl.tensor:
    return gl.arange(0, C.block_n, gl.SliceLayout(0, _layout(C)))[None, :]


@gluon.jit
def _addresses(rows: gl.tensor, height: gl.tensor, C: gl.constexpr, columns: gl.tensor = None) -> gl.tensor:
    """Of those rows of sums. Any beyond `height` are the last again."""
    across = _columns(C) if columns is None else columns
    return ptx.own_memory(C.own_bytes) + 4 * (gl.minimum(rows, height - 1) * (C.block_n + 4) + across)


@gluon.jit
def _row_scales(
    w: gl.tensor, tile: gl.tuple, columns: gl.tensor, sizes: gl.tuple, strides: gl.tuple,
    C: gl.constexpr, D: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    n = weight_rows(tile[3], columns, sizes[1], C.block_n, C.is_gated)
    return gl.to_tensor(lowbit.row_scales(lowbit.strips_of(w, tile[0], n, sizes[1], strides), n, sizes[2], D))


@gluon.jit
def load_row_scales(
    w: gl.tensor, tile: gl.tuple, sizes: gl.tuple, strides: gl.tuple, C: gl.constexpr, D: gl.constexpr
) -> gl.tensor:
    if C.is_gated:
        gate, up = _columns(C) & C.block_n // 2 - 1, _columns(C) | C.block_n // 2
        scales = _row_scales(w, tile, gate, sizes, strides, C, D), _row_scales(w, tile, up, sizes, strides, C, D)
    else:
        scales = _row_scales(w, tile, _columns(C), sizes, strides, C, D)
    return scales


@gluon.jit
def clear_rows(
    y: gl.tensor, rows: gl.tuple, n_start: gl.tensor, N: gl.tensor, strides: gl.tuple, C: gl.constexpr, F: gl.constexpr
) -> None:
    some = gl.arange(0, _rows_at_once(C, 1), gl.SliceLayout(1, _layout(C)))[:, None]
    schedule.clear_padding(y, rows[0], rows[1], some, n_start + _columns(C), N, strides, F)


@gluon.jit
def write_through_workspace(
    target: gl.tuple,
    epilogue: gl.tuple,
    strides: gl.tuple,
    workspace: gl.tensor,
    counters: gl.tensor,
    ROWS: gl.constexpr,
    C: gl.constexpr,
    R: gl.constexpr,
) -> None:
    """Every thread calls this or `write_result`, once it has put its sums."""
    y, tile, N, scales = target
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, _layout(C)))[:, None], _columns(C)
    m, job = tile[1] + rows, gl.program_id(1) * gl.num_programs(0) + gl.program_id(0)
    ptx.run("bar.sync 0;", ())
    is_last, sums = reduce_partials(
        _added(_addresses(rows, C.block_m, C), C.slices, C.slice_bytes), workspace + (rows * C.block_n + columns),
        counters, job // C.split, job % C.split, C.split, m < tile[2], R,
    )  # fmt: skip
    if is_last:
        store_result(sums, 0, m, tile[3] + columns, tile[2], N, y, strides, epilogue, scales)


@gluon.jit
def _add_slices(first: gl.tensor, height: gl.tensor, C: gl.constexpr) -> None:
    """Into the first, for some rows from `first` on."""
    rows = first + gl.arange(0, _rows_at_once(C, 1), gl.SliceLayout(1, _layout(C)))[:, None]
    addresses = _addresses(rows, height, C)
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $12, 0; @p st.shared.v4.f32 [$4], {$8, $9, $10, $11}; }",
        "=r,=r,=r,=r,r,r,r,r,f,f,f,f,r,r,r,r,~{memory}",
        [addresses, _added(addresses, C.slices, C.slice_bytes), height - rows], gl.int32, False, 4,
    )  # fmt: skip


@gluon.jit
def _totals(sources: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return _added(sources, C.split, 0) if C.split > 1 else _added(sources, C.slices, C.slice_bytes)


@gluon.jit
def _write_rows(
    first: gl.tensor, target: gl.tuple, epilogue: gl.tuple, strides: gl.tuple, ROWS: gl.constexpr, C: gl.constexpr
) -> None:
    y, tile, N, scales = target
    rows = first + C.split * gl.arange(0, ROWS, gl.SliceLayout(1, _layout(C)))[:, None]
    if C.is_gated:  # The threads of the second half of the columns write nothing.
        gate = _addresses(rows, tile[2] - tile[1], C, _columns(C) & C.block_n // 2 - 1)
        sums, n = (_totals(gate, C), _totals(gate + 2 * C.block_n, C)), tile[3] // 2 + _columns(C)
        m = gl.where(_columns(C) < C.block_n // 2, tile[1] + rows, tile[2])
        store_result(sums, 0, m, n, tile[2], N // 2, y, strides, epilogue, scales)
    else:
        sums = _totals(_addresses(rows, tile[2] - tile[1], C), C)
        store_result(sums, 0, tile[1] + rows, tile[3] + _columns(C), tile[2], N, y, strides, epilogue, scales)


@gluon.jit
def write_result(target: gl.tuple, epilogue: gl.tuple, strides: gl.tuple, warp: gl.tensor, C: gl.constexpr) -> None:
    """The blocks of a cluster take the rows in turn. A warp that has none stays out of the others' way."""
    height, rank = target[1][2] - target[1][1], gl.program_id(0) % C.split
    above = (warp.to(gl.uint32) * 128 // C.block_n).to(gl.int32)
    if C.slices > 1 or C.split == 1:
        ptx.run("bar.sync 0;", ())
    if C.slices > 1 and C.split > 1:
        for first in gl.static_range(0, gl.constexpr(C.block_m), _rows_at_once(C, 1)):
            if first + above < height:
                _add_slices(first, height, C)
    if C.split > 1:  # A plain release would wait for global memory too.
        ptx.run(
            "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;",
            (),
        )
    ROWS: gl.constexpr = _rows_at_once(C, 1 if C.slices > 1 else (C.block_m + C.split - 1) // C.split)
    if C.block_m > C.split * ROWS:
        for turn in range(rank, height - C.split * above, C.split * ROWS):
            _write_rows(turn, target, epilogue, strides, ROWS, C)
    elif rank + C.split * above < height:
        _write_rows(rank, target, epilogue, strides, ROWS, C)
    if C.split > 1:  # A block's memory must outlast the others' reading of it.
        ptx.run("barrier.cluster.arrive.relaxed; barrier.cluster.wait;", ())

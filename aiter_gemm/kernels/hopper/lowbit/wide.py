"""For more rows of x, which `wgmma` reads from shared memory while each warp decodes its next weights.

A warp has one strip, and fetches that itself. Nobody waits for a stage to be free: whichever warp is the last to
finish with it fetches its next tile of x. So the warps need no roles, which would take a microsecond to assign.
"""

from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....core.call import Call
from ....core.errors import Declined
from ....core.problem import MASKED
from ....formats.lowbit.packing import STEP, STRIP
from ...launching.launch import Launch
from ...shared import lowbit, schedule
from ...shared.tiles import weight_rows
from .. import ptx
from ..config import boxes
from ..producer import advanced
from . import decode, finish, unpacked

_CONTROL_BYTES = 256  # a barrier for each stage, and then a count of the warps that have left it


@gluon.jit
def _filled(memory: gl.tensor, stage: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return memory + (C.own_bytes - 256) + 8 * stage


@gluon.jit
def _records(memory: gl.tensor, stage: gl.tensor, warp: gl.tensor, C: gl.constexpr, D: gl.constexpr) -> gl.tensor:
    """A stage has the tile of x, and then each warp's records."""
    return memory + stage * C.stage_bytes + 2 * C.block_m * C.block_k + warp * (C.block_k // 128 * D.record_bytes)


@gluon.jit
def _fill(
    source: gl.tuple, step: gl.tensor, stage: gl.tensor, warp: gl.tensor, has_input: gl.tensor,
    C: gl.constexpr, D: gl.constexpr,
) -> None:  # fmt: skip
    """With `block_k` elements of K from `step` on, or of the weights with those that are left."""
    memory, strip, m_start, rows, end, lying, policy = source
    size = min(end - step, C.block_k // 128) * D.record_bytes if C.block_k > 128 else gl.to_tensor(D.record_bytes)
    filled = _filled(memory, stage, C)
    of_input, records = gl.where(has_input, 2 * C.block_k * rows, 0), _records(memory, stage, warp, C, D)
    if D.lying_depth:
        unpacked.gather(lying, step, end, records, filled, C, D)
        ptx.expect(filled, of_input)
    else:
        ptx.expect(filled, size + of_input)
        ptx.fetch_bytes(strip + (step * D.record_bytes).to(gl.uint32), records, size, filled, policy)
    if has_input:
        x, tile = ptx.given_descriptor("_lowbit_wide", 0), memory + stage * C.stage_bytes
        for box in gl.static_range(C.block_k // 64):
            ptx.fetch(x, m_start, 128 * step + 64 * box, tile + 128 * C.block_m * box, filled, False)


@gluon.jit
def _is_last_to_leave(count: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The count starts again by itself."""
    return gl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 seen; mov.b32 seen, -1; elect.sync _|p, -1; @p atom.shared.inc.u32 seen, [$1], $2;"
        " setp.eq.u32 p, seen, $2; vote.sync.any.pred $0, p, -1; }",
        "=b,r,r,~{memory}", [count, gl.to_tensor(C.warps - 1)], gl.int1, False, 1,
    )  # fmt: skip


@gluon.constexpr_function
def _multiplying(config: Any, decoding: Any) -> str:
    """64 elements of K. After the sums come 16 registers of weights, and the address of x in units of 16 bytes."""
    count, element = config.block_m // 2, "bf16" if decoding.element == "bf16" else "f16"
    sums = ", ".join(f"${each}" for each in range(count))
    lines = ["{ .reg .b32 low; .reg .b64 b; wgmma.fence.sync.aligned;"]
    for quarter in range(4):
        weights = ", ".join(f"${2 * count + 4 * quarter + each}" for each in range(4))
        lines.append(f"add.u32 low, ${2 * count + 16}, {2 * quarter}; mov.b64 b, {{low, {64 | 1 << 30}}};")
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n{config.block_m}k16.f32.{element}.{element}"
            f" {{{sums}}}, {{{weights}}}, b, 1, 1, 1, 0;"
        )
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1; }"])


@gluon.constexpr_function
def _tied(count: int, others: int) -> str:
    return ",".join(["=f"] * count + [str(each) for each in range(count)] + ["r"] * others + ["~{memory}"])


@gluon.jit
def _start_product(
    acc: gl.tuple, record: gl.tuple, box: gl.tensor, HALF: gl.constexpr, C: gl.constexpr, D: gl.constexpr
) -> gl.tuple:
    """Of half a record. When this returns, the product before it has finished."""
    arguments = acc
    for block in gl.static_range(4 * HALF, 4 * HALF + 4):
        arguments += decode.fragment(record, block, D)
    arguments += ((box & 0x3FFFF) >> 4,)
    return gl.inline_asm_elementwise(
        _multiplying(C, D), _tied(len(acc), 17), arguments, decode.types(gl.float32, len(acc)), False, 1
    )


@gluon.jit
def _sum_steps(
    acc: gl.tuple, source: gl.tuple, begin: gl.tensor, end: gl.tensor, warp: gl.tensor, lane: gl.tensor,
    C: gl.constexpr, D: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    STAGES: gl.constexpr = C.stages
    STEPS: gl.constexpr = C.block_k // 128
    memory, stage, phase, previous, within = source[0], 0, 0, 0, 0
    for step in range(begin, end):  # With more steps in its body, the assembler would wait for each product.
        if STEPS == 1 or within == 0:
            ptx.wait(_filled(memory, stage, C), phase)
        inputs = memory + stage * C.stage_bytes + within * (256 * C.block_m)
        address = _records(memory, stage, warp, C, D) + within * D.record_bytes
        record = decode.load_record(address, lane, D)
        if D.lying_depth:
            record = unpacked.with_scales(record, address, source[5], step, D)
        acc = _start_product(acc, record, inputs, 0, C, D)
        if (within == 0) & (step > begin) & (step + (STAGES - 1) * STEPS < end):
            is_last = _is_last_to_leave(_filled(memory, previous, C) + 128, C)
            _fill(source, step + (STAGES - 1) * STEPS, previous, warp, is_last, C, D)
        acc = _start_product(acc, record, inputs + 128 * C.block_m, 1, C, D)
        within = (within + 1) & STEPS - 1
        if STEPS == 1 or within == 0:
            previous = stage
            stage, phase = advanced(stage, phase, STAGES)
    return gl.inline_asm_elementwise(
        "wgmma.wait_group.sync.aligned 0;", _tied(len(acc), 0), acc, decode.types(gl.float32, len(acc)), False, 1
    )


@gluon.jit
def _make_barriers(memory: gl.tensor, C: gl.constexpr, D: gl.constexpr) -> None:
    if ptx.thread() < 32:
        ptx.init_barriers(_filled(memory, 0, C), C.stages, C.warps * (33 if D.lying_depth else 1))
        ptx.store_word(_filled(memory, ptx.thread() & 15, C) + 128, gl.to_tensor(0))
        ptx.publish_barriers()


@gluon.jit
def _sum_tile(
    memory: gl.tensor, w: gl.tensor, scale_b: gl.tensor, placed: gl.tuple, inputs: gl.tuple, sizes: gl.tuple,
    strides: gl.tuple, C: gl.constexpr, D: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Puts the sums, and returns their row scales. `placed` is as `finish.start` gives it.

    `inputs` are the tile's first row in the descriptor of x, and the rows of a box.
    """
    STAGES: gl.constexpr = C.stages
    warp, lane, tile, begin, end = placed
    N, n = sizes[1], weight_rows(tile[3], 16 * warp, sizes[1], C.block_n, C.is_gated)
    lying = unpacked.locate(w, scale_b, tile[0], n, lane, N, strides) if D.lying_depth else 0
    policy = ptx.cache_policy(True if C.block_m <= 32 else sizes[0] <= 2 * C.block_m)
    source = memory, lowbit.strips_of(w, tile[0], n, N, strides).to(gl.int64), inputs[0], inputs[1], end, lying, policy
    ptx.run("bar.sync 0;", ())
    for first in range(min(gl.cdiv(end - begin, C.block_k // 128), STAGES)):
        _fill(source, begin + first * (C.block_k // 128), first, warp, warp == first % C.warps, C, D)
    scales = finish.load_row_scales(w, tile, sizes, strides, C, D)

    zero, acc = gl.full(lane.shape, 0, gl.float32, lane.type.layout), ()
    for _ in gl.static_range(C.block_m // 2):
        acc += (zero,)  # type: ignore[assignment]
    if begin < end:  # If a path around the loop joined before the last wait, the assembler would wait for each product.
        acc = _sum_steps(acc, source, begin, end, warp, lane, C, D)

    ptx.run("bar.sync 0;", ())  # The sums take the stages' place.
    finish.put_sums(acc, memory + 64 * warp, lane, C)
    return scales


@gluon.jit
def _run_jobs(
    memory: gl.tensor, w: gl.tensor, scale_b: gl.tensor, y: gl.tensor, epilogue: gl.tuple, layout: gl.tensor,
    steps: gl.tensor, rows: gl.tensor, sizes: gl.tuple, strides: gl.tuple,
    C: gl.constexpr, D: gl.constexpr, F: gl.constexpr,
) -> None:  # fmt: skip
    """DeepGEMM's groups may have padding, and use little of their buffer. So a block has any number of tiles."""
    finish.declare_memory(C)
    lanes = finish.group_lanes(C, F)
    warp, lane = finish.warp_and_lane(C)
    jobs, table = schedule.read_groups(layout, lanes, sizes, F)
    for job in range(gl.program_id(0), ptx.uniform(jobs), gl.num_programs(0)):
        located = schedule.locate(job, table, lanes, sizes, F)
        row, last, n_start = ptx.uniform(located[1]), ptx.uniform(located[3]), ptx.uniform(located[4])
        while row < last:
            piece = schedule.next_piece(row, located, layout, lanes, sizes, F)
            group, end, padded_end = ptx.uniform(piece[0]), ptx.uniform(piece[1]), ptx.uniform(piece[2])
            if row < end:
                tile, above = (group, row, end, n_start, steps), group * sizes[0] if F.is_masked else 0
                placed = warp, lane, tile, gl.to_tensor(0), steps
                scales = _sum_tile(memory, w, scale_b, placed, (above + row, rows), sizes, strides, C, D)
                own = y + group.to(gl.int64) * strides.y_batch if F.is_masked else y
                finish.write_result((own, tile, sizes[1], scales), epilogue, strides, warp, C)
                ptx.run("fence.proxy.async.shared::cta; bar.sync 0;", ())  # TMA will write over the sums.
                if ptx.thread() < 32:
                    ptx.retire_barriers(_filled(memory, 0, C), C.stages)
                _make_barriers(memory, C, D)
            finish.clear_rows(y, (end, padded_end), n_start, sizes[1], strides, C, F)
            row = padded_end


@gluon.jit(do_not_specialize=[*lowbit.RUN_TIME, "rows"])
def _lowbit_wide(
    x: gl.tensor, w: gl.tensor, y: gl.tensor, epilogue: gl.tuple, scale_b: gl.tensor, workspace: gl.tensor,
    counters: gl.tensor, layout: gl.tensor,
    M: gl.tensor, N: gl.tensor, K: gl.tensor, strides: gl.tuple, steps: gl.tensor, rows: gl.tensor,
    groups: gl.tensor, alignment: gl.tensor, layout_stride: gl.tensor, group_m: gl.tensor,
    C: gl.constexpr, D: gl.constexpr, F: gl.constexpr, R: gl.constexpr, PARTIAL_ROWS: gl.constexpr,
) -> None:  # fmt: skip
    """`x` is a descriptor, whose boxes have `rows` rows. TMA is slow to pad, so any others keep what they held."""
    ptx.prefetch(ptx.given_descriptor("_lowbit_wide", 0))
    memory = ptx.uniform(ptx.own_memory(C.own_bytes))
    _make_barriers(memory, C, D)
    sizes = M, N, K, groups, alignment, 0, layout_stride, group_m
    if F is not None and D.lying_depth:
        _run_jobs(memory, w, scale_b, y, epilogue, layout, steps, rows, sizes, strides, C, D, F)
    else:
        placed = finish.start(layout, sizes, steps, C, F)
        tile = placed[2]
        target = y, tile, N, _sum_tile(memory, w, scale_b, placed, (tile[1], rows), sizes, strides, C, D)
        if workspace is None:
            finish.write_result(target, epilogue, strides, placed[0], C)
        else:
            finish.write_through_workspace(target, epilogue, strides, workspace, counters, PARTIAL_ROWS, C, R)


def describe(
    call: Call, *, block_m: int = 128, block_n: int = 128, block_k: int = 128, split: int = 1, stages: int = 16,
    cluster: int = 0, blocks: int = 1,
) -> Launch:  # fmt: skip
    (m, _, k), decoding, warps = call.sizes, lowbit.decoding_of(call), block_n // STRIP
    registers = min(255, 2048 // (warps * blocks) // 8 * 8)
    has_jobs = bool(call.grouping and decoding.lying_depth)
    if has_jobs and split > 1:
        raise Declined("groups of weights that are not repacked have no split")
    if block_m // 2 + 2 * decoding.bits + 48 + 12 * bool(decoding.lying_depth) + 12 * has_jobs > registers:
        raise Declined("the tile's sums do not fit in registers")
    stage_bytes = triton.cdiv(2 * block_m * block_k + warps * block_k // STEP * decoding.record_bytes, 1024) * 1024
    room = (finish.SHARED_BYTES + 2048) // blocks // 1024 * 1024 - 3072
    stages, sums_bytes = min(stages, room // stage_bytes), finish.sums_bytes(block_m, block_n)
    if stages < 2 or sums_bytes > room:
        raise Declined("the tile does not fit in shared memory")
    config = finish.Config(
        block_m, block_n, block_k, warps, min(split, triton.cdiv(k, STEP)), bool(cluster), stages, stage_bytes, 1,
        sums_bytes, max(stages * stage_bytes, sums_bytes) + _CONTROL_BYTES,
    )  # fmt: skip
    launch = finish.finishing_launch(_lowbit_wide, call, config)
    matrices = call.problem.batch if call.problem.op == MASKED else 1
    launch.arguments.update(x=boxes("operands.x", call.x, matrices, (m, k), min(m, block_m)), rows=min(m, block_m))
    return launch._replace(options={"num_warps": warps, "maxnreg": registers})

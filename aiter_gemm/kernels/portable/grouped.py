"""Grouped products on any GPU: the dense loops over K, under the scheduler in `schedule`."""

import triton
import triton.language as tl

from ...core.call import FLAT_MULTIPLE, Call
from ...core.errors import Declined
from ..launching.launch import Launch
from ..shared import schedule
from ..shared.arguments import must_decode, product_launch, rows_apart
from ..shared.epilogue import store_result
from ..shared.mainloop import mainloop
from ..shared.tiles import grouped_by_chiplet


@triton.jit
def _operand(
    values: tl.tensor, start: tl.tensor, end: tl.tensor, rows: tl.tensor, strides: tl.tuple, rows_apart: tl.tensor,
    scales: tl.tensor, scale_strides: tl.tuple, group: tl.tensor, depth: tl.tuple, F: tl.constexpr, TMA: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """One group's operand, as `mainloop` takes it. Strides are along rows, along K, and between groups."""
    stride_row = strides[0]
    if F.flat_multiple:
        values += depth[0].to(tl.int64) * rows
        stride_row = depth[1]
    elif not TMA:
        values += group.to(tl.int64) * strides[2] + tl.cast(depth[0], tl.int64) * strides[1]
    first_row = group * rows_apart
    if scales is None:
        operand = values, start, end, stride_row, strides[1], 0, 0, 0, first_row
    else:
        scales += group.to(tl.int64) * scale_strides[2] + tl.cast(depth[2], tl.int64) * scale_strides[1]
        stride_scale_row, stride_scale_k = scale_strides[0], scale_strides[1]
        operand = values, start, end, stride_row, strides[1], scales, stride_scale_row, stride_scale_k, first_row
    return operand


@triton.jit(do_not_specialize=schedule.RUN_TIME)
def _grouped(
    x: tl.tensor, w: tl.tensor, y: tl.tensor, epilogue: tl.tuple, scale_a: tl.tensor, scale_b: tl.tensor,
    layout: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor, strides: tl.tuple, groups: tl.tensor,
    alignment: tl.tensor, scale_columns: tl.tensor, layout_stride: tl.tensor, group_m: tl.tensor, apart: tl.tuple,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, F: tl.constexpr, SWAP: tl.constexpr,
) -> None:  # fmt: skip
    sizes = M, N, K, groups, alignment, scale_columns, layout_stride, group_m
    lanes = tl.arange(0, F.lanes)
    jobs, table = schedule.read_groups(layout, lanes, sizes, F)
    first_job = tl.program_id(0)
    if C.xcds > 1:  # Only the blocks that have work are renumbered, or one chiplet would get all of it.
        busy = min(tl.num_programs(0), jobs)
        first_job = tl.where(first_job < busy, grouped_by_chiplet(first_job, busy, C.xcds), jobs)
    for job in range(first_job, jobs, tl.num_programs(0)):
        located = schedule.locate(job, table, lanes, sizes, F)
        row, n_start, depth = located[1], located[4], located[5]
        while row < located[3]:
            group, end, padded_end = schedule.next_piece(row, located, layout, lanes, sizes, F)
            a = _operand(
                x, row, M if F.along_k else end, M, (strides.x_m, strides.x_k, strides.x_batch), apart[0],
                scale_a, (strides.a_m, strides.a_k, strides.a_batch), group, depth, F, C.tma,
            )  # fmt: skip
            b = _operand(
                w, n_start, N, N, (strides.w_n, strides.w_k, strides.w_batch), apart[1],
                scale_b, (strides.b_n, strides.b_k, strides.b_batch), group, depth, F, C.tma,
            )  # fmt: skip
            steps = tl.where(row < end, tl.cdiv(depth[1], C.block_k), 0)
            acc = mainloop(a, b, depth[1], 0, steps, SWAP, A, B, C)
            m = row + tl.expand_dims(tl.arange(0, C.block_m), 1 - SWAP)
            n = n_start + tl.expand_dims(tl.arange(0, C.block_n), SWAP)
            store_result(acc, group.to(tl.int64), m, n, end, N, y, strides, epilogue)
            columns = n_start + tl.arange(0, C.block_n)[None, :]
            schedule.clear_padding(y, end, padded_end, tl.arange(0, 16)[:, None], columns, N, strides, F)
            row = padded_end


def describe(
    call: Call, *, block_m: int = 64, block_n: int = 64, block_k: int = 64, swap: int = 0, widen: int = 0,
    blocks: int = 16, warps: int = 4, stages: int = 2, tma: int = 0, **amd: int,
) -> Launch:  # fmt: skip
    problem, form = call.problem, schedule.form_of(call, block_m, block_n)
    if problem.blocks and problem.blocks.a_rows > 1 and not (form.is_masked or form.along_k):
        raise Declined("grouped needs a scale for each row of A, where a group may start on any row")
    jobs = min(schedule.most_jobs(call, form), schedule.likely_jobs(call, form))
    grid = call.launches.blocks(min(jobs, blocks * call.device.cu_num))
    launch = product_launch(_grouped, call, (grid, 1), (block_m, block_n, block_k), warps, stages, tma, amd)
    launch.arguments.update(schedule.arguments(call), apart=(rows_apart(call.x), rows_apart(call.w)) if tma else (0, 0))
    constants = launch.constants
    constants.update(F=form, SWAP=swap)
    if form.along_k:
        constants["C"] = constants["C"]._replace(even_k=FLAT_MULTIPLE % block_k == 0 and problem.is_flat)
    if widen and problem.blocks and not must_decode(call):
        constants.update({name: constants[name]._replace(decode="native") for name in ("A", "B")})
    return launch

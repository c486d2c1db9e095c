"""The tile scheduler of grouped products, for Triton and Gluon kernels alike.

Only the device knows the groups' sizes. Each block reads them, and so knows what each job is. A job is some columns
of a run of rows, and is worked through in pieces: rows of one group to multiply, then padding to clear. A piece
starts at any row, so no tile height need divide the alignment.

Every value from the layout is clamped here, so that none can lead outside a tensor.

`lanes` counts from 0 to `F.lanes`. `sizes` is `(M, N, K, groups, alignment, scale_columns, layout_stride, group_m)`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...core.call import FLAT_MULTIPLE, Call
from ...core.errors import Declined
from ...core.problem import BY_ENDS, BY_IDS, K_GROUPED, MASKED
from ..launching.launch import Varying, pointer
from .tiles import GROUP_M, grouped_tile

RUN_TIME = ["groups", "alignment", "scale_columns", "group_m"]  # arguments that must not cause a new binary
_LEAST_WINDOW = 128


class Form(NamedTuple):
    """What a kernel's scheduler is compiled for."""

    lanes: int  # one for each group, or with ids for each row of a job
    block_m: int = 0
    block_n: int = 0
    by_ids: bool = False
    by_ends: bool = False
    is_masked: bool = False
    along_k: bool = False
    flat_multiple: int = 0  # of the lengths, if each group of K is a matrix of its own
    scale_span: int = 0  # elements of a group of K for each column of scales
    clears_rest: bool = False  # whether the rows beyond the last group are padding, as they are in a new result


@triton.jit
def _clamped(layout: tl.tensor, index: tl.tensor, limit: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    values = tl.load(layout + index.to(tl.int64) * sizes[6], (index >= 0) & (index < sizes[3]), 0)
    return tl.minimum(tl.maximum(values, 0), limit)


@triton.jit
def _sum_before(values: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.cumsum(values.to(tl.int64), 0) - values, limit).to(tl.int32)


@triton.jit
def _greater(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _at(values: tl.tensor, lanes: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(lanes == lane, values, 0), 0)


@triton.jit
def read_spans(layout: tl.tensor, lanes: tl.tensor, limit: tl.tensor, sizes: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """Each group's start and length along the dimension that is grouped, whose size is `limit`, and the alignment."""
    lengths, alignment = _clamped(layout, lanes, 2**30 if F.by_ends else limit, sizes), sizes[4]
    if F.by_ends:
        # A group starts after all earlier ones, so that even ends that decrease give no row to two groups.
        reached = tl.associative_scan(_clamped(layout, lanes - 1, 2**30, sizes), 0, _greater)
        starts = tl.cdiv(reached, alignment) * alignment
        # An end within the last group's padding shows that there is none, as for `torch._grouped_mm`.
        has_no_gaps = tl.max(((reached < lengths) & (lengths < starts)).to(tl.int32), 0) > 0
        starts, alignment = (
            tl.minimum(tl.where(has_no_gaps, reached, starts), limit),
            tl.where(has_no_gaps, 1, alignment),
        )
        lengths = tl.maximum(tl.minimum(lengths, limit) - starts, 0)
    elif F.is_masked:
        starts = lengths * 0
    else:
        starts = _sum_before(lengths, limit)
        lengths = tl.minimum(lengths, limit - starts)
    return starts, lengths, alignment


@triton.jit
def read_groups(layout: tl.tensor, lanes: tl.tensor, sizes: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """The number of jobs, and what `locate` needs to know of each group."""
    M, K, n_tiles = sizes[0], sizes[2], tl.cdiv(sizes[1], F.block_n)
    if F.by_ids:
        jobs, table = tl.cdiv(M, F.lanes) * n_tiles, (lanes,)
    elif F.along_k:
        starts, lengths, _ = read_spans(layout, lanes, K, sizes, F)
        first_scales = starts
        if F.scale_span:
            first_scales = _sum_before(tl.cdiv(lengths, F.scale_span), sizes[5])
            lengths = tl.minimum(lengths, (sizes[5] - first_scales).to(tl.int64) * F.scale_span).to(tl.int32)
        jobs, table = sizes[3] * tl.cdiv(M, F.block_m) * n_tiles, (starts, lengths, first_scales)  # type: ignore[assignment]
    else:
        starts, lengths, alignment = read_spans(layout, lanes, M, sizes, F)
        counts = tl.cdiv(lengths, F.block_m) * n_tiles
        jobs, table = tl.sum(counts, 0), (starts, lengths, tl.cumsum(counts, 0), alignment)  # type: ignore[assignment]
        if F.clears_rest:
            used = min(tl.cdiv(tl.max(starts + lengths, 0), alignment) * alignment, M)
            table += (jobs, used)  # type: ignore[assignment]
            jobs += tl.cdiv(M - used, F.block_m) * n_tiles
    return jobs, table


@triton.jit
def locate(job: tl.tensor, table: tl.tuple, lanes: tl.tensor, sizes: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """A job's group, its first row, the ends of its rows without and with padding, its first column, and its part of K.

    That part is a start, a length and the first column of scales. With ids, the pieces have the groups.
    """
    M, n_tiles, group_m = sizes[0], tl.cdiv(sizes[1], F.block_n), sizes[7]
    depth = 0, sizes[2], 0
    if F.by_ids:
        m_tile, n_tile = grouped_tile(job, tl.cdiv(M, F.lanes), n_tiles, group_m)
        group, first = 0, m_tile * F.lanes
        end = min(first + F.lanes, M)
        padded_end = end
    elif F.along_k:
        m_tiles = tl.cdiv(M, F.block_m)
        group = job // (m_tiles * n_tiles)
        m_tile, n_tile = grouped_tile(job % (m_tiles * n_tiles), m_tiles, n_tiles, group_m)
        first = m_tile * F.block_m
        end = min(first + F.block_m, M)
        padded_end = end
        k_start, length = _at(table[0], lanes, group), _at(table[1], lanes, group)
        if F.flat_multiple:  # Wide loads from any other address would fault.
            k_start, length = k_start // F.flat_multiple * F.flat_multiple, length // F.flat_multiple * F.flat_multiple
        depth = k_start, length, _at(table[2], lanes, group) if F.scale_span else 0
    else:
        is_done = table[2] <= job
        group, within = tl.sum(is_done.to(tl.int32), 0), job - tl.max(tl.where(is_done, table[2], 0), 0)
        start, length = _at(table[0], lanes, group) if F.by_ends else 0, _at(table[1], lanes, group)
        if F.clears_rest:  # Those rows are dealt out like one more group's.
            is_rest = job >= table[4]
            start, length = tl.where(is_rest, table[5], start), tl.where(is_rest, M - table[5], length)
        m_tile, n_tile = grouped_tile(within, tl.cdiv(length, F.block_m), n_tiles, group_m)
        first = start + m_tile * F.block_m
        end = min(first + F.block_m, start + length)
        padded_end = end
        if F.by_ends:
            padded_end = tl.where(end == start + length, min(tl.cdiv(end, table[3]) * table[3], M), end)
        if F.clears_rest:
            group, end = tl.where(is_rest, 0, group), tl.where(is_rest, first, end)
    return group, first, end, padded_end, n_tile * F.block_n, depth


@triton.jit
def next_piece(
    row: tl.tensor, located: tl.tuple, layout: tl.tensor, lanes: tl.tensor, sizes: tl.tuple, F: tl.constexpr
) -> tl.tuple:
    """The group of the piece that starts at `row`, and the ends of its rows without and with padding."""
    group, end, padded_end = located[0], located[2], located[3]
    if F.by_ids:
        rows = located[1] + lanes
        ids = tl.load(layout + rows.to(tl.int64) * sizes[6], rows < padded_end, -1)
        ids = tl.where((ids >= 0) & (ids < sizes[3]), ids, -1)
        group = _at(ids, rows, row)
        end = tl.min(tl.where((rows >= row) & ((ids != group) | (ids < 0)), rows, padded_end), 0)
        end = min(end, row + F.block_m)
        padded_end = tl.min(tl.where((rows >= end) & (ids >= 0), rows, padded_end), 0)
        group = max(group, 0)
    return group, end, padded_end


@triton.jit
def clear_padding(
    y: tl.tensor, first: tl.tensor, end: tl.tensor, rows: tl.tensor, n: tl.tensor, N: tl.tensor, strides: tl.tuple,
    F: tl.constexpr,
) -> None:  # fmt: skip
    """`rows` counts from 0, and broadcasts with the columns `n`."""
    if F.by_ids or (F.by_ends and not F.along_k):
        y += n.to(tl.int64) * strides.y_n
        for start in range(first, end, rows.numel):
            m = start + rows
            tl.store(y + m.to(tl.int64) * strides.y_m, 0.0, (m < end) & (n < N))


def form_of(call: Call, block_m: int, block_n: int) -> Form:
    problem, grouping = call.problem, call.grouping
    assert grouping is not None
    along_k, by_ids = problem.op == K_GROUPED, problem.op == BY_IDS
    is_packed = problem.scale.endswith("ue8m0")
    return Form(
        max(block_m, _LEAST_WINDOW) if by_ids else max(32, triton.next_power_of_2(problem.batch)), block_m, block_n,
        by_ids, grouping.alignment > 0, problem.op == MASKED, along_k, FLAT_MULTIPLE * problem.is_flat,
        problem.blocks.a_depth * (4 if is_packed else 1) if along_k and problem.blocks else 0,
        clears_rest=problem.op == BY_ENDS and not call.has_out,
    )  # fmt: skip


def most_jobs(call: Call, form: Form) -> int:
    """Whatever the layout holds."""
    m, n, _ = call.sizes
    runs = triton.cdiv(m, form.lanes if form.by_ids else form.block_m)
    if form.is_masked or form.along_k:
        runs *= call.problem.batch
    elif form.by_ends:
        runs = min(runs + call.problem.batch, m)
    if (jobs := runs * triton.cdiv(n, form.block_n)) >= 2**30:
        raise Declined("the grid is too large")
    return jobs  # type: ignore[no-any-return]


def likely_jobs(call: Call, form: Form) -> int:
    """Blocks without a job cost time, so a buffer that is mostly unused gets few. Too few cost only balance."""
    larger = call.problem._replace(m=call.problem.m + call.problem.m // 3)
    return max(larger.tiles(form.lanes if form.by_ids else form.block_m, form.block_n), 2 * call.device.cu_num)


def arguments(call: Call) -> dict[str, Any]:
    grouping = call.grouping
    assert grouping is not None
    return {
        "M": Varying(grouping.m) if call.problem.op != K_GROUPED and call.problem.a_major == "k" else grouping.m,
        "layout": pointer("operands.layout", grouping.layout),
        "groups": call.problem.batch, "alignment": grouping.alignment, "scale_columns": grouping.scale_columns,
        "layout_stride": grouping.layout.strides[0], "group_m": GROUP_M,
    }  # fmt: skip

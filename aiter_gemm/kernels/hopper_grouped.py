"""Grouped products in fp8 or 16 bits on NVIDIA Hopper, in Gluon: `hopper_loop` under the scheduler in `schedule`.

One more warp runs the scheduler, posts each piece on a board in shared memory, and clears the padding. A posted piece
is its group, first row, number of rows and first column, and for groups of K their part of it. One with no rows says
that there are no more.

A block claims its next job from a counter, just before it needs one. Jobs differ in length, so if they were dealt out
in advance, blocks that read the same weights would drift apart, and the cache would no longer serve the second.
"""

from typing import Any, NamedTuple

import torch
from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..core.call import Call, Operand
from ..core.errors import Declined
from ..core.problem import K_GROUPED
from . import hopper_loop as loop
from .hopper_loop import advanced, allocate, fetch_operands, fetch_scales, ring, sum_slabs, swizzled
from .launch import Launch, Tiles
from .product import must_decode, product_launch, rows_apart, stacked
from .result import store_result
from .schedule import RUN_TIME, clear_padding, form_of, locate, most_jobs, next_piece, read_groups, schedule_sizes

_BUFFER_BYTES = 64 * 128  # A slab leaves in strips of 128 bytes.
_DESCRIPTOR_BYTES = 128


class _Strips(NamedTuple):
    width: int
    buffers: int  # for each group of warps


@builtin  # type: ignore[untyped-decorator]
def _add_shared_to_global(descriptor: Any, corner: Any, source: Any, _semantic: Any = None) -> None:
    """TMA's reduction, which Gluon's builder has and its language lacks."""
    corner = _semantic._convert_to_ir_values(corner, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, corner, source.handle)


@gluon.jit
def _post(piece: gl.tuple, board: gl.tuple, slot: gl.tensor, phase: gl.tensor) -> gl.tuple:
    """The board is four slots of eight cells, their ring, and a barrier by which the next piece is asked for."""
    cells, filled, free, _ = board
    zero = gl.full([1], 0, gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
    mbarrier.wait(free.index(slot), phase ^ 1)
    for field in gl.static_range(len(piece)):
        cells.index(8 * slot + field).store(zero + piece[field])
    gl.thread_barrier()
    mbarrier.arrive(filled.index(slot))
    return advanced(slot, phase, 4)


@gluon.jit
def _take(board: gl.tuple, slot: gl.tensor, phase: gl.tensor, F: gl.constexpr) -> gl.tuple:
    cells, filled, free, _ = board
    mbarrier.wait(filled.index(slot), phase)
    piece = ()
    for field in gl.static_range(7 if F.along_k else 4):
        cell = cells.index(8 * slot + field).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        # The shuffle shows the assembler that a warp agrees, so that the loop over K keeps to uniform registers.
        cell = gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [cell], gl.int32, False, 1)
        piece += (gl.sum(cell, 0) * (F.block_n if field == 3 else 1),)  # type: ignore[assignment]
    gl.thread_barrier()
    mbarrier.arrive(free.index(slot))
    slot, phase = advanced(slot, phase, 4)
    return piece, slot, phase


@gluon.jit
def _schedule(
    layout: gl.tensor, y: gl.tensor, in_place: gl.tensor, counters: gl.tensor, board: gl.tuple, sizes: gl.tuple,
    strides: gl.tuple, F: gl.constexpr,
) -> None:  # fmt: skip
    lanes = gl.arange(0, F.lanes, gl.BlockedLayout([1], [32], [1], [0]))
    TILE: gl.constexpr = gl.BlockedLayout([1, 8], [256 // F.block_n, F.block_n // 8], [1, 1], [1, 0])
    rows = gl.arange(0, 512 // F.block_n, gl.SliceLayout(1, TILE))[:, None]
    columns = gl.arange(0, F.block_n, gl.SliceLayout(0, TILE))[None, :]
    jobs, table = read_groups(layout, lanes, sizes, F)
    slot, phase, job = 0, 0, gl.program_id(0)
    while job < jobs:
        located = locate(job, table, lanes, sizes, F)
        row, n_start, depth = located[1], located[4], located[5]
        while row < located[3]:
            group, end, padded_end = next_piece(row, located, layout, lanes, sizes, F)
            piece = group, row, end - row, n_start // F.block_n  # Multiplying shows the column aligned.
            has_work = (depth[1] > 0) | ~in_place if F.along_k else row < end
            if has_work:
                slot, phase = _post(piece + depth if F.along_k else piece, board, slot, phase)
            clear_padding(y, end, padded_end, rows, n_start + columns, sizes[1], strides, F)
            mbarrier.wait(board[3], slot & 1 ^ 1, pred=has_work)
            row = padded_end
        job = gl.num_programs(0) + gl.atomic_add(counters, 1, sem="relaxed", scope="gpu")
    _post((0, 0, 0), board, slot, phase)
    # The last block to stop claiming leaves both counters at zero for the next launch.
    if gl.atomic_add(counters + 1, 1, sem="acq_rel", scope="gpu") == gl.num_programs(0) - 1:
        gl.store(counters, 0)
        gl.store(counters + 1, 0)


@gluon.jit
def _group_descriptor(
    values: gl.tensor, rows: gl.tensor, stride_k: gl.tensor, piece: gl.tuple, HEIGHT: gl.constexpr,
    F: gl.constexpr, C: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Of one group of K, beyond whose end it reads zeros."""
    TILE: gl.constexpr = gl.NVMMASharedLayout(128, 1024 // C.depth, 2)
    k_start, length = piece[4].to(gl.int64), max(piece[5], 1)
    if F.flat_multiple:
        made = tma.make_tensor_descriptor(values + k_start * rows, [rows, length], [length, 1], [HEIGHT, C.depth], TILE)
    else:
        made = tma.make_tensor_descriptor(
            values + k_start * stride_k, [length, rows], [stride_k, 1], [C.depth, HEIGHT], TILE
        )
    return made


@gluon.jit
def _fetch_operands(
    x: gl.tensor, w: gl.tensor, board: gl.tuple, stages: gl.tuple, sizes: gl.tuple, strides: gl.tuple, apart: gl.tuple,
    F: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    stage, phase = 0, 0
    piece, slot, turn = _take(board, gl.to_tensor(0), gl.to_tensor(0), F)
    while piece[2] > 0:
        group = piece[0]
        if F.along_k:
            # The descriptors are rewritten where they lie, so nothing may still be arriving through them.
            for each in range(C.stages):
                mbarrier.wait(stages[2].index(each), gl.where(each < stage, phase, phase ^ 1))
            of_x = _group_descriptor(x, sizes[0], strides.x_k, piece, 64, F, C)
            of_w = _group_descriptor(w, sizes[1], strides.w_k, piece, C.block_n, F, C)
        else:
            of_x, of_w = x, w
        while (piece[2] > 0) & (piece[0] == group):
            m_start, n_start = group * apart[0] + piece[1], piece[3] + (0 if C.w_is_mn else group * apart[1])
            steps = gl.cdiv(piece[5] if F.along_k else sizes[2], C.block_k)
            bounds = 0, max(steps - 4, 0), steps  # Four steps are time enough to find the next piece.
            for part in gl.static_range(2):
                mbarrier.arrive(board[3], pred=part == 1)
                stage, phase = fetch_operands(
                    of_x, of_w, m_start, n_start, group * apart[1], gl.cdiv(piece[2], 64), bounds[part],
                    bounds[part + 1], stages, stage, phase, C,
                )  # fmt: skip
            piece, slot, turn = _take(board, slot, turn, F)


@gluon.jit
def _fetch_scales(
    scale_a: gl.tensor, scale_b: gl.tensor, board: gl.tuple, factors: gl.tuple, sizes: gl.tuple, strides: gl.tuple,
    A: gl.constexpr, B: gl.constexpr, F: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    if A is not None:
        buffer, phase = 0, 0
        piece, slot, turn = _take(board, gl.to_tensor(0), gl.to_tensor(0), F)
        while piece[2] > 0:
            if F.along_k:
                K, column = piece[5], piece[6].to(gl.int64)
                of_a, of_b = scale_a + column * strides.a_k, scale_b + column * strides.b_k
            else:
                K, group = sizes[2], piece[0].to(gl.int64)
                of_a, of_b = scale_a + group * strides.a_batch, scale_b + group * strides.b_batch
            buffer, phase = fetch_scales(
                of_a, of_b, strides, piece[1], piece[3], (piece[1] + piece[2], sizes[1], K), 0, gl.cdiv(K, C.block_k),
                factors, buffer, phase, A, B, C,
            )  # fmt: skip
            piece, slot, turn = _take(board, slot, turn, F)


@gluon.jit
def _strips(sums: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """Each thread keeps the elements that it has."""
    if sums.shape[1] == WIDTH:
        layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
        strips = (gl.convert_layout(sums, layout, assert_trivial=True),)
    else:
        left, right = sums.reshape([64, 2, sums.shape[1] // 2]).permute((0, 2, 1)).split()
        strips = _strips(left, WIDTH) + _strips(right, WIDTH)
    return strips


@gluon.jit
def _store_slab(
    sums: gl.tensor, piece: gl.tuple, outputs: gl.tuple, N: gl.tensor, strides: gl.tuple, apart: gl.tuple,
    GROUP: gl.constexpr, SLAB: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """Whole slabs leave by TMA, which can add fp32 in place. The rows of any other may border on another group's."""
    described, staging, y, added, in_place = outputs
    group, m_start, end, n_start = piece[0], piece[1] + 64 * SLAB, piece[1] + piece[2], piece[3]
    strips = _strips(sums, S.width)
    is_whole = m_start + 64 <= end
    if added is not None:
        is_whole = is_whole & in_place if described.dtype.is_fp32() else False
    if is_whole:
        for at in gl.static_range(len(strips)):
            buffer = staging.index(GROUP * S.buffers + (SLAB * len(strips) + at) % S.buffers)
            tma.store_wait(S.buffers - 1)
            gl.thread_barrier()
            buffer.store(strips[at].to(described.dtype))
            hopper.fence_async_shared()
            gl.thread_barrier()
            corner = [group * apart[2] + m_start, n_start + at * S.width]
            if added is None:
                tma.async_copy_shared_to_global(described, corner, buffer)
            else:
                _add_shared_to_global(described, corner, buffer)
    else:
        tma.store_wait(0)  # Turns are skipped, after which a count of stores no longer says which buffers are free.
        m = m_start + gl.arange(0, 64, gl.SliceLayout(1, strips[0].type.layout))[:, None]
        n = n_start + gl.arange(0, S.width, gl.SliceLayout(0, strips[0].type.layout))[None, :]
        for at in gl.static_range(len(strips)):
            store_result(
                strips[at], group.to(gl.int64), m, n + at * S.width, end, N, y, added, None, strides, 1.0, 1.0, None
            )


@gluon.jit
def _multiply(
    board: gl.tuple, stages: gl.tuple, factors: gl.tuple, outputs: gl.tuple, sizes: gl.tuple, strides: gl.tuple,
    apart: gl.tuple, GROUP: gl.constexpr, F: gl.constexpr, C: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    OWN: gl.constexpr = C.slabs // C.groups
    zero = gl.to_tensor(0)
    cursors = zero, zero, zero, zero
    piece, slot, turn = _take(board, zero, zero, F)
    while piece[2] > 0:
        steps = gl.cdiv(piece[5] if F.along_k else sizes[2], C.block_k)
        if GROUP == 0 or piece[2] > 64 * OWN:
            sums, cursors = sum_slabs(0, steps, stages, factors, cursors, GROUP, C)
            for own in gl.static_range(OWN):
                _store_slab(sums[own], piece, outputs, sizes[1], strides, apart, GROUP, GROUP * OWN + own, S)
        else:
            cursors = sum_slabs(0, steps, stages, factors, cursors, GROUP, C, True)[1]
        piece, slot, turn = _take(board, slot, turn, F)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=RUN_TIME)
def _hopper_grouped(
    x: gl.tensor, w: gl.tensor, described: gl.tensor, y: gl.tensor, added: gl.tensor, scale_a: gl.tensor,
    scale_b: gl.tensor, layout: gl.tensor, counters: gl.tensor, workspace: gl.tensor,
    M: gl.tensor, N: gl.tensor, K: gl.tensor, strides: gl.tuple, groups: gl.tensor, alignment: gl.tensor,
    scale_columns: gl.tensor, layout_stride: gl.tensor, group_m: gl.tensor, apart: gl.tuple,
    A: gl.constexpr, B: gl.constexpr, F: gl.constexpr, C: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    stages, factors = allocate(x.dtype.element_ty if F.along_k else x.dtype, C)
    staging = gl.allocate_shared_memory(described.dtype, [C.groups * S.buffers, 64, S.width], described.layout)
    cells = gl.allocate_shared_memory(gl.int32, [4 * 8, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    nearly_done = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(nearly_done, count=1)
    board = (cells,) + ring(4, C.groups + 1 + C.is_scaled) + (nearly_done,)  # noqa: RUF005
    hopper.fence_async_shared()
    sizes = M, N, K, groups, alignment, scale_columns, layout_stride, group_m
    in_place = gl.to_tensor(False) if added is None else added.to(gl.int64) == y.to(gl.int64)
    outputs = described, staging, y, added, in_place
    HELPERS: gl.constexpr = C.helper_registers
    if C.groups == 1:
        gl.warp_specialize(
            [
                (_multiply, (board, stages, factors, outputs, sizes, strides, apart, 0, F, C, S)),
                (_fetch_scales, (scale_a, scale_b, board, factors, sizes, strides, A, B, F, C)),
                (_fetch_operands, (x, w, board, stages, sizes, strides, apart, F, C)),
                (_schedule, (layout, y, in_place, counters, board, sizes, strides, F)),
            ],
            [2, 1, 1], [HELPERS, HELPERS, HELPERS],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_multiply, (board, stages, factors, outputs, sizes, strides, apart, 0, F, C, S)),
                (_multiply, (board, stages, factors, outputs, sizes, strides, apart, 1, F, C, S)),
                (_fetch_scales, (scale_a, scale_b, board, factors, sizes, strides, A, B, F, C)),
                (_fetch_operands, (x, w, board, stages, sizes, strides, apart, F, C)),
                (_schedule, (layout, y, in_place, counters, board, sizes, strides, F)),
            ],
            [4, 2, 1, 1], [252 - HELPERS // 2, HELPERS, HELPERS, HELPERS],
        )  # fmt: skip


def describe(
    call: Call, *, block_m: int = 128, block_n: int = 128, block_k: int = 128, group_m: int = 8, stages: int = 16
) -> Launch:
    problem, form = call.problem, form_of(call, block_m, block_n)
    if must_decode(call) or call.x.dtype.itemsize > 2 or (call.x.dtype.itemsize == 1) != bool(problem.blocks):
        raise Declined("hopper_grouped needs block-scaled fp8 or 16-bit operands")
    width, groups = min(block_n, 128 // call.y.dtype.itemsize), min(block_m // 64, 2)
    config = loop.configured(call, (block_m, block_n, block_k), stages, 2 * groups * _BUFFER_BYTES)
    buffers = block_m // 64 // groups * block_n // width
    while buffers > 2 and (groups == 1 or groups * buffers * _BUFFER_BYTES > loop.spare_bytes(config)):
        buffers //= 2
    grid = min(most_jobs(call, form), loop.residents(config, groups * buffers * _BUFFER_BYTES) * call.device.cu_num)
    (x, x_apart), (w, w_apart) = _operands(call, config)
    shared = product_launch(
        _hopper_grouped, call, (grid, 1), (block_m, block_n, block_k), 4, 1, 0, 0, {},
        sizes={**schedule_sizes(call, group_m), "apart": (x_apart, w_apart, rows_apart(call.y))},
    )  # fmt: skip
    described = swizzled(stacked(call.y, problem.batch, call.sizes[:2], (64, width)))
    scratch = Operand(torch.int32, ()), Operand(torch.float32, ())
    return shared._replace(
        buffers=(x, w, described, *shared.buffers[2:6], shared.buffers[-1], *scratch),
        picks=(0, 1, 2, 2, 3, 4, 5, 9, 8, 7),
        constants={
            "A": shared.constants["A_SCALING"], "B": shared.constants["B_SCALING"], "F": form, "C": config,
            "S": _Strips(width, buffers),
        },
        options=config.options,
        workspace_bytes=2 * _DESCRIPTOR_BYTES * grid,
    )  # fmt: skip


def _operands(call: Call, config: loop.Config) -> list[tuple[Operand | Tiles, int]]:
    """Each with the rows between its groups. Groups of K come as pointers, and the kernel describes each."""
    problem, (m, n, k) = call.problem, call.sizes
    if (config.x_is_mn or config.w_is_mn) and (config.depth == 128 or config.block_n < 64):
        raise Declined("hopper_grouped needs 16 bits and a block_n of at least 64 for an MN-major operand")
    operands: list[tuple[Operand | Tiles, int]] = []
    for matrix, rows, height, is_mn in ((call.x, m, 64, config.x_is_mn), (call.w, n, config.block_n, config.w_is_mn)):
        stored = matrix.transposed if is_mn else matrix
        if not stored.has_aligned_rows(0 if problem.is_flat else rows if is_mn else k):
            raise Declined("hopper_grouped needs operands with dense rows or columns that start on 16 bytes")
        if problem.op == K_GROUPED:
            operands.append((matrix, 0))
        elif is_mn and (matrix is call.x or k % config.depth):  # A last step would read on into the next group.
            raise Declined("hopper_grouped needs a K-major A, and for an MN-major B a K that 64 divides")
        else:
            shape, block = ((k, rows), (config.depth, height)) if is_mn else ((rows, k), (height, config.depth))
            tiles = stacked(stored, problem.batch, shape, block)
            operands.append((swizzled(tiles), rows_apart(stored)))
    return operands

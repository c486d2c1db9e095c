"""Grouped products in fp8 or 16 bits on NVIDIA Hopper, in Gluon: `producer`'s loop under `shared.schedule`.

One more warp runs the scheduler, posts each piece on a board in shared memory, and clears the padding. A posted piece
is its group, first row, number of rows and first column, and for groups of K their part of it. One with no rows says
that there are no more.

A block claims its next job from a counter, just before it needs one. Jobs differ in length, so if they were dealt out
in advance, blocks that read the same weights would drift apart, and the cache would no longer serve the second.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...core.call import Call
from ...core.errors import Declined
from ...core.problem import K_GROUPED
from ..launching.launch import Descriptor, Launch
from ..shared import schedule
from ..shared.arguments import COUNTERS, WORKSPACE, product_launch, rows_apart
from ..shared.epilogue import store_result
from . import producer, ptx, renamed
from .config import Config, boxes, configured, fitted, reads_once
from .consumer import first_cursors, skip_slabs, sum_slabs
from .producer import advanced
from .stores import slab_results, store_slab, strip_indices, wait_until_read

_DESCRIPTOR_BYTES = 128


@gluon.jit
def _new_board(READERS: gl.constexpr) -> gl.tuple:
    """Four slots of eight cells, each slot's two barriers, and one by which the next piece is asked for.

    Make no barrier that no role uses. The compiler would give its memory to another buffer, and when the GPU switches
    between processes, the barrier's state is written back over that buffer's data.
    """
    cells = gl.allocate_shared_memory(gl.int32, [4 * 8, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    filled = gl.allocate_shared_memory(gl.int64, [4, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [4, 1], mbarrier.MBarrierLayout())
    nearly_done = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(nearly_done, count=1)
    for slot in gl.static_range(4):
        mbarrier.init(filled.index(slot), count=1)
        mbarrier.init(free.index(slot), count=READERS)
    return cells, filled, free, nearly_done


@gluon.jit
def _post(piece: gl.tuple, board: gl.tuple, slot: gl.tensor, phase: gl.tensor) -> gl.tuple:
    cells, filled, free, _ = board
    zero = gl.full([1], 0, gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
    mbarrier.wait(free.index(slot), phase ^ 1)
    for field in gl.static_range(len(piece)):
        cells.index(8 * slot + field).store(zero + piece[field])
    renamed.barrier()
    mbarrier.arrive(filled.index(slot))
    return advanced(slot, phase, 4)


@gluon.jit
def _take(board: gl.tuple, slot: gl.tensor, phase: gl.tensor, F: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    cells, filled, free, _ = board
    mbarrier.wait(filled.index(slot), phase)
    piece = ()
    for field in gl.static_range(7 if F.along_k else 4):
        cell = cells.index(8 * slot + field).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        # The shuffle shows the assembler that a warp agrees, so that the loop over K keeps to uniform registers.
        cell = gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [cell], gl.int32, False, 1)
        piece += (gl.sum(cell, 0) * (C.block_n if field == 3 else 1),)  # type: ignore[assignment]
    renamed.barrier()
    mbarrier.arrive(free.index(slot))
    slot, phase = advanced(slot, phase, 4)
    return piece, slot, phase


@gluon.jit
def _schedule(
    layout: gl.tensor, y: gl.tensor, in_place: gl.tensor, counters: gl.tensor, board: gl.tuple, sizes: gl.tuple,
    strides: gl.tuple, F: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    lanes = gl.arange(0, F.lanes, gl.BlockedLayout([1], [32], [1], [0]))
    WIDTH: gl.constexpr = producer.padded_strips(C) * C.strip
    TILE: gl.constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [1, 1], [1, 0])
    rows = gl.arange(0, 512 // WIDTH, gl.SliceLayout(1, TILE))[:, None]
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, TILE))[None, :]
    jobs, table = schedule.read_groups(layout, lanes, sizes, F)
    slot, phase, job = 0, 0, gl.program_id(0)
    while job < jobs:
        located = schedule.locate(job, table, lanes, sizes, F)
        row, n_tile, depth = located[1], located[4] // C.block_n, located[5]
        while row < located[3]:
            group, end, padded_end = schedule.next_piece(row, located, layout, lanes, sizes, F)
            piece = group, row, end - row, n_tile  # Multiplying shows the column aligned.
            has_work = (depth[1] > 0) | ~in_place if F.along_k else row < end
            if has_work:
                slot, phase = _post(piece + depth if F.along_k else piece, board, slot, phase)
            n_start = n_tile * C.block_n
            n, n_end = n_start + columns, min(sizes[1], n_start + C.block_n)
            schedule.clear_padding(y, end, padded_end, rows, n, n_end, strides, F)
            mbarrier.wait(board[3], slot & 1 ^ 1, pred=has_work)
            row = padded_end
        job = gl.num_programs(0) + gl.atomic_add(counters, 1, sem="relaxed", scope="gpu")
    _post((0, 0, 0), board, slot, phase)
    # The last block to stop claiming leaves both counters at zero for the next launch.
    if gl.atomic_add(counters + 1, 1, sem="acq_rel", scope="gpu") == gl.num_programs(0) - 1:
        gl.store(counters, 0)
        gl.store(counters + 1, 0)


@gluon.jit
def _describe_group(
    descriptor: gl.tensor, values: gl.tensor, rows: gl.tensor, stride_k: gl.tensor, piece: gl.tuple,
    HEIGHT: gl.constexpr, F: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    """One group of K, beyond whose end TMA then reads zeros."""
    k_start, length, draft = piece[4].to(gl.int64), max(piece[5], 1), producer.descriptor_draft()
    if F.flat_multiple:
        ptx.describe(descriptor, draft, values + k_start * rows, rows, length, length, HEIGHT)
    else:
        ptx.describe(descriptor, draft, values + k_start * stride_k, length, rows, stride_k, C.depth)


@gluon.jit
def _fetch_operands(
    pointers: gl.tuple, board: gl.tuple, sizes: gl.tuple, strides: gl.tuple, apart: gl.tuple, reads_once: gl.tensor,
    F: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    """For groups of K, `pointers` are x, w and the workspace."""
    if F.along_k:
        of_x = pointers[2].to(gl.int64) + 256 * gl.program_id(0)
        of_w = of_x + 128
    else:
        of_x, of_w = ptx.given_descriptor("_hopper_grouped", 5), ptx.given_descriptor("_hopper_grouped", 10)
        ptx.prefetch(of_x)
        ptx.prefetch(of_w)
    stage, phase, policy = 0, 0, ptx.cache_policy(reads_once)
    piece, slot, turn = _take(board, gl.to_tensor(0), gl.to_tensor(0), F, C)
    while piece[2] > 0:
        group = piece[0]
        if F.along_k:
            # The descriptors are rewritten where they lie, so nothing may still be arriving through them.
            for each in range(C.stages):
                ptx.wait(producer.filled(each), gl.where(each < stage, phase, phase ^ 1))
            _describe_group(of_x, pointers[0], sizes[0], strides.x_k, piece, 64, F, C)
            _describe_group(of_w, pointers[1], sizes[1], strides.w_k, piece, C.block_n, F, C)
        while (piece[2] > 0) & (piece[0] == group):
            m_start, n_start = group * apart[0] + piece[1], piece[3] + (0 if C.w_is_mn else group * apart[1])
            steps = gl.cdiv(piece[5] if F.along_k else sizes[2], C.block_k)
            bounds = 0, max(steps - 4, 0), steps  # Four steps are time enough to find the next piece.
            for part in gl.static_range(2):
                mbarrier.arrive(board[3], pred=part == 1)
                stage, phase = producer.fetch_operands(
                    (of_x, of_x), (of_w, of_w), policy, m_start, n_start, group * apart[1],
                    ((piece[2] + 63) & -64, gl.to_tensor(C.block_n)), bounds[part], bounds[part + 1], stage, phase, C,
                )  # fmt: skip
            piece, slot, turn = _take(board, slot, turn, F, C)


@gluon.jit
def _fetch_scales(
    scale_a: gl.tensor, scale_b: gl.tensor, board: gl.tuple, factors: gl.tuple, sizes: gl.tuple, strides: gl.tuple,
    A: gl.constexpr, B: gl.constexpr, F: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    if A is not None:
        buffer, phase = 0, 0
        piece, slot, turn = _take(board, gl.to_tensor(0), gl.to_tensor(0), F, C)
        while piece[2] > 0:
            if F.along_k:
                K, column = piece[5], piece[6].to(gl.int64)
                of_a, of_b = scale_a + column * strides.a_k, scale_b + column * strides.b_k
            else:
                K, group = sizes[2], piece[0].to(gl.int64)
                of_a, of_b = scale_a + group * strides.a_batch, scale_b + group * strides.b_batch
            buffer, phase = producer.fetch_scales(
                of_a, of_b, strides, piece[1], piece[3], (piece[1] + piece[2], sizes[1], K), 0, gl.cdiv(K, C.block_k),
                factors, buffer, phase, A, B, C,
            )  # fmt: skip
            piece, slot, turn = _take(board, slot, turn, F, C)


@gluon.jit
def _store_slab(
    strips: gl.tuple, piece: gl.tuple, y: gl.tensor, epilogue: gl.tuple, in_place: gl.tensor, N: gl.tensor,
    strides: gl.tuple, apart: gl.tuple, SLAB: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    """Whole slabs leave by TMA, which can add fp32 in place. The rows of any other may border on another group's."""
    group, m_start, end, n_start = piece[0], piece[1] + 64 * SLAB, piece[1] + piece[2], piece[3]
    ADDS: gl.constexpr = epilogue.addend is not None  # A grouped call with an addend has no other step.
    is_whole = m_start + 64 <= end
    if ADDS:
        is_whole = is_whole & in_place if y.dtype.element_ty.is_fp32() else False
    if is_whole:
        m, n = strip_indices(strips, m_start, n_start, C)
        results = strips if ADDS else slab_results(strips, group.to(gl.int64), m, n, end, N, epilogue, C)
        descriptor = ptx.given_descriptor("_hopper_grouped", 0)
        store_slab(results, descriptor, group * apart[2] + m_start, n_start, SLAB, ADDS, C)
    else:
        wait_until_read()
        m, n = strip_indices(strips, m_start, n_start, C)
        for at in gl.static_range(len(strips)):
            store_result(strips[at], group.to(gl.int64), m, n + at * C.strip, end, N, y, strides, epilogue)


@gluon.jit
def _multiply(
    board: gl.tuple, factors: gl.tuple, y: gl.tensor, epilogue: gl.tuple, in_place: gl.tensor, sizes: gl.tuple,
    strides: gl.tuple, apart: gl.tuple, GROUP: gl.constexpr, F: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    cursors = first_cursors(GROUP, C)
    piece, slot, turn = _take(board, gl.to_tensor(0), gl.to_tensor(0), F, C)
    while piece[2] > 0:
        steps = gl.cdiv(piece[5] if F.along_k else sizes[2], C.block_k)
        if GROUP == 0 or piece[2] > 64:
            acc, cursors = sum_slabs(steps, factors, cursors, GROUP, C, F.along_k)
            _store_slab(acc[0], piece, y, epilogue, in_place, sizes[1], strides, apart, GROUP, C)
        else:
            cursors = skip_slabs(steps, cursors, C)
        piece, slot, turn = _take(board, slot, turn, F, C)
    wait_until_read()


@gluon.jit(do_not_specialize=[*schedule.RUN_TIME, "reads_once"])
def _hopper_grouped(
    y_descriptor: gl.tensor, x: gl.tensor, w: gl.tensor, y: gl.tensor, epilogue: gl.tuple, scale_a: gl.tensor,
    scale_b: gl.tensor, layout: gl.tensor, counters: gl.tensor, workspace: gl.tensor,
    M: gl.tensor, N: gl.tensor, K: gl.tensor, strides: gl.tuple, groups: gl.tensor, alignment: gl.tensor,
    scale_columns: gl.tensor, layout_stride: gl.tensor, group_m: gl.tensor, apart: gl.tuple, reads_once: gl.tensor,
    A: gl.constexpr, B: gl.constexpr, F: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    board = _new_board(C.groups + 1 + C.is_scaled)
    factors = producer.set_up(C)
    sizes = M, N, K, groups, alignment, scale_columns, layout_stride, group_m
    in_place = gl.to_tensor(False) if epilogue.addend is None else epilogue.addend.to(gl.int64) == y.to(gl.int64)
    pointers = (x, w, workspace) if F.along_k else ()
    HELPERS: gl.constexpr = C.helper_registers
    if C.groups == 1:
        gl.warp_specialize(
            [
                (_multiply, (board, factors, y, epilogue, in_place, sizes, strides, apart, 0, F, C)),
                (_fetch_scales, (scale_a, scale_b, board, factors, sizes, strides, A, B, F, C)),
                (_fetch_operands, (pointers, board, sizes, strides, apart, reads_once, F, C)),
                (_schedule, (layout, y, in_place, counters, board, sizes, strides, F, C)),
            ],
            [2, 1, 1], [HELPERS, HELPERS, HELPERS],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_multiply, (board, factors, y, epilogue, in_place, sizes, strides, apart, 0, F, C)),
                (_multiply, (board, factors, y, epilogue, in_place, sizes, strides, apart, 1, F, C)),
                (_fetch_scales, (scale_a, scale_b, board, factors, sizes, strides, A, B, F, C)),
                (_fetch_operands, (pointers, board, sizes, strides, apart, reads_once, F, C)),
                (_schedule, (layout, y, in_place, counters, board, sizes, strides, F, C)),
            ],
            [4, 2, 1, 1], [252 - HELPERS // 2, HELPERS, HELPERS, HELPERS],
        )  # fmt: skip


def describe(call: Call, *, block_m: int = 128, block_n: int = 128) -> Launch:
    if (call.x.dtype.itemsize == 1) != bool(call.problem.blocks):
        raise Declined("hopper_grouped needs block-scaled fp8 or 16-bit operands")
    result_size, block_k = call.y.dtype.itemsize, 128 // call.x.dtype.itemsize
    config = fitted(configured(call, (block_m, block_n, block_k)), result_size)
    form = schedule.form_of(call, block_m, block_n)
    grid = call.launches.blocks(min(schedule.most_jobs(call, form), config.residents * call.device.cu_num))
    descriptors, apart = _descriptors(call, config)
    launch = product_launch(_hopper_grouped, call, (grid, 1), (block_m, block_n, block_k), 4, 1, 0, {})
    launch.arguments.update(
        schedule.arguments(call) | descriptors,
        y_descriptor=boxes("y", call.y, call.problem.batch, call.sizes[:2], 16, config.strip),
        apart=(*apart, rows_apart(call.y)),
        reads_once=reads_once(call, block_m),
        workspace=WORKSPACE,
        counters=COUNTERS,
    )
    launch.constants.update(F=form, C=config)
    workspace_bytes = 2 * _DESCRIPTOR_BYTES * grid
    return launch._replace(options=config.options, workspace_bytes=workspace_bytes, own_bytes=config.own_bytes)


def _descriptors(call: Call, config: Config) -> tuple[dict[str, Descriptor], list[int]]:
    """Of x and w, with the rows between their groups. Groups of K stay pointers, and the kernel describes each."""
    problem, (m, n, k) = call.problem, call.sizes
    if (config.x_is_mn or config.w_is_mn) and (config.depth == 128 or config.block_n % 64):
        raise Declined("hopper_grouped needs 16 bits and a block_n that 64 divides for an MN-major operand")
    descriptors, apart = {}, []
    sides = ("x", call.x, m, 64, config.x_is_mn), ("w", call.w, n, config.block_n, config.w_is_mn)
    for name, matrix, rows, height, is_mn in sides:
        stored = matrix.transposed if is_mn else matrix
        if not stored.has_aligned_rows(0 if problem.is_flat else rows if is_mn else k):
            raise Declined("hopper_grouped needs operands with dense rows or columns that start on 16 bytes")
        if problem.op == K_GROUPED:
            apart.append(0)
        elif is_mn and (name == "x" or k % config.block_k):  # A last step would read on into the next group.
            raise Declined("hopper_grouped needs a K-major A, and for an MN-major B a K that 64 divides")
        else:
            shape, height = ((k, rows), config.depth) if is_mn else ((rows, k), height)
            descriptors[name] = boxes(f"operands.{name}", stored, problem.batch, shape, height)
            apart.append(rows_apart(stored))
    return descriptors, apart

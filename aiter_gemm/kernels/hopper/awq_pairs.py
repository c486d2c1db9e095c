"""`awq`'s product on NVIDIA Hopper, in Gluon, with two weights unpacked by each instruction.

Half a word, a quad, holds every other one of its eight columns. Taken as 16-bit elements, the quads of two
neighbours in K share a register just as the matrix units want them. So the kernel makes four products, one for each
position in a quad, and no weight moves between threads. A warp takes 64 columns and its own slice of each step.

The weights come by TMA, because a warp that copies them itself stalls whenever memory is busy.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, mma_v2

from ...core.call import Call
from ...core.errors import Declined
from ..launching.launch import Descriptor, Launch
from ..portable.awq import awq_launch
from ..shared.epilogue import store_result
from ..shared.reduction import reduce_partials
from . import renamed


class _Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    quads: int
    slices: int
    depth: int  # of a slice
    warps: int
    stages: int
    group: int
    even_k: bool


@gluon.constexpr_function
def _shared_layout(width: int) -> gl.SwizzledSharedLayout:
    """For rows of `width` 16-bit elements, such that eight of them can be read at once. It is TMA's too."""
    return gl.SwizzledSharedLayout(8, max(1, 64 // width), min(8, width // 8), [2, 1, 0])


@gluon.constexpr_function
def _copy_layout(rows: int, width: int, warps: int) -> gl.BlockedLayout:
    across = width // 8
    down = min(warps, max(1, rows * across // 32))
    return gl.BlockedLayout([1, 1, 8], [1, 32 // across, across], [warps // down, down, 1], [2, 1, 0])


@gluon.constexpr_function
def _unpacking(shift: int, keep: int, exponent: int, is_fp16: bool) -> str:
    pair = "f16x2" if is_fp16 else "bf16x2"
    return (
        f"{{ .reg .b32 t; shr.b32 t, $1, {shift}; lop3.b32 t, t, {keep * 0x10001}, {exponent * 0x10001}, 0xea;"
        f" sub.rn.{pair} t, t, $2; mul.rn.{pair} $0, t, $3; }}"
    )


@gluon.jit
def _dequantized(
    quads: gl.tensor, zeros: gl.tensor, scale: gl.tensor, POSITION: gl.constexpr, IS_FP16: gl.constexpr
) -> gl.tensor:
    """Under the right exponent, four bits read as their value plus 128 in bf16, or plus 1024 in fp16.

    An fp16 also has room for the next four, as their value plus 64, which saves a shift.
    """
    IS_HIGH: gl.constexpr = POSITION % 2 if IS_FP16 else 0
    KEEP: gl.constexpr = 0x00F0 if IS_HIGH else 0x000F
    EXPONENT: gl.constexpr = 0x5400 if IS_HIGH else 0x6400 if IS_FP16 else 0x4300
    SHIFT: gl.constexpr = 4 * (POSITION - IS_HIGH)
    zero = (zeros >> SHIFT & KEEP | EXPONENT).to(gl.int16)
    return gl.inline_asm_elementwise(
        _unpacking(SHIFT, KEEP, EXPONENT, IS_FP16), "=r,r,r,r", [quads, zero, scale], gl.int16, is_pure=True, pack=2
    )


@gluon.jit
def _along(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """The indices along one of three axes."""
    FIRST: gl.constexpr = 1 if AXIS == 0 else 0
    LAST: gl.constexpr = 1 if AXIS == 2 else 2
    indices = gl.arange(0, SIZE, gl.SliceLayout(FIRST, gl.SliceLayout(LAST, LAYOUT)))
    return gl.expand_dims(gl.expand_dims(indices, FIRST), LAST)


@gluon.jit
def _fetch_weights(
    w: gl.tensor, buffers: gl.tuple, stage: gl.tensor, start: gl.tensor, first_quad: gl.tensor, C: gl.constexpr
) -> None:
    arrived = buffers[1].index(stage)
    mbarrier.expect(arrived, 2 * C.quads * C.block_k)
    renamed.load_by_tma(w, [start, first_quad], arrived, buffers[0].index(stage))


@gluon.jit
def _fetch_others(
    buffers: gl.tuple, sources: gl.tuple, stage: gl.tensor, start: gl.tensor, K: gl.tensor, C: gl.constexpr
) -> None:
    """One step's input, and for each quad the five words that hold its scales and zero points."""
    x_tiles, words = buffers[2], buffers[3]
    x, x_k, x_inside, scales, stride_scales, zeros, stride_zeros, slices = sources
    renamed.load_later(x_tiles.index(stage), x + start, x_inside if C.even_k else x_inside & (x_k < K - start))
    group = (gl.minimum(start + slices, K - 1) // C.group).to(gl.int64)
    for position in gl.static_range(4):
        renamed.load_later(words[position].index(stage), scales + group * stride_scales + position)
    renamed.load_later(words[4].index(stage), zeros + group * stride_zeros)


@gluon.jit
def _multiply_step(acc: gl.tuple, buffers: gl.tuple, stage: gl.tensor, C: gl.constexpr) -> gl.tuple:
    w_tiles, _, x_tiles, words = buffers
    MMA: gl.constexpr = acc[0].type.layout
    TALL: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    w_tile = renamed.reinterpret(w_tiles.index(stage), gl.int16, [C.slices, C.depth, C.quads], _shared_layout(C.quads))
    quads = w_tile.permute((0, 2, 1)).load(TALL)
    x_tile = x_tiles.index(stage).permute((0, 2, 1)).load(gl.DotOperandLayout(1, MMA, 2))
    half = gl.arange(0, C.quads, gl.SliceLayout(0, gl.SliceLayout(2, TALL)))[None, :] % 2 * 16
    zeros = (words[4].index(stage).load(gl.SliceLayout(2, TALL)) >> half)[:, :, None]
    updated = ()
    for position in gl.static_range(4):
        scale = (words[position].index(stage).load(gl.SliceLayout(2, TALL)) >> half).to(gl.int16)[:, :, None]
        values = _dequantized(quads, zeros, scale, position, x_tile.dtype.is_fp16()).to(x_tile.dtype, bitcast=True)
        updated += (mma_v2(values, x_tile, acc[position]),)  # type: ignore[assignment]
    return updated


@gluon.jit
def _add_slices(acc: gl.tuple, C: gl.constexpr) -> gl.tensor:
    """`[block_m, block_n]`. Each thread gathers all the slices of a few sums."""
    joined = gl.join(gl.join(acc[0], acc[1]), gl.join(acc[2], acc[3]))
    joined = joined.reshape([C.slices, C.block_n // 8, 2, C.block_m, 2, 2]).permute((0, 3, 1, 5, 4, 2))
    RUN: gl.constexpr = min(4, C.block_m * C.block_n // (32 * C.warps))
    ACROSS: gl.constexpr = min(32, C.block_n // RUN)
    SIDE_BY_SIDE: gl.constexpr = C.block_n // (RUN * ACROSS)
    GATHERED: gl.constexpr = gl.BlockedLayout(
        [C.slices, 1, RUN], [1, 32 // ACROSS, ACROSS], [1, C.warps // SIDE_BY_SIDE, SIDE_BY_SIDE], [2, 1, 0]
    )
    return gl.sum(gl.convert_layout(joined.reshape([C.slices, C.block_m, C.block_n]), GATHERED), 0)


@gluon.jit(do_not_specialize=["M", "split"])
def _awq_pairs(
    x: gl.tensor, w: gl.tensor, y: gl.tensor, epilogue: gl.tuple, scale_b: gl.tensor,
    workspace: gl.tensor, counters: gl.tensor, zeros: gl.tensor,
    M: gl.tensor, N: gl.tensor, K: gl.tensor, strides: gl.tuple, split: gl.tensor, awq_strides: gl.tuple,
    C: gl.constexpr, R: gl.constexpr,
) -> None:  # fmt: skip
    STAGES: gl.constexpr = C.stages
    m_tiles, steps = gl.cdiv(M, C.block_m), gl.cdiv(K, C.block_k)
    tile, part = gl.program_id(0), gl.program_id(1)
    m_start, first_quad = tile % m_tiles * C.block_m, tile // m_tiles * C.quads
    begin, end = steps * part // split * C.block_k, steps * (part + 1) // split * C.block_k

    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    words = ()  # Apart, because the compiler puts a barrier between two copies into one buffer.
    for _ in gl.static_range(5):
        words += (gl.allocate_shared_memory(gl.int32, [STAGES, C.slices, C.quads], PLAIN),)  # type: ignore[assignment]
    arrived = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    buffers = (
        gl.allocate_shared_memory(gl.int16, [STAGES, C.block_k, C.quads], w.layout),
        arrived,
        gl.allocate_shared_memory(x.dtype.element_ty, [STAGES, C.slices, C.block_m, C.depth], _shared_layout(C.depth)),
        words,
    )
    for ahead in gl.static_range(STAGES):
        mbarrier.init(arrived.index(ahead), count=1)
    fence_async_shared()
    _fetch_weights(w, buffers, 0, begin, first_quad, C)

    X_COPY: gl.constexpr = _copy_layout(C.block_m, C.depth, C.warps)
    WORD_COPY: gl.constexpr = gl.BlockedLayout([1, 1], [2, 16], [C.slices, C.quads // 16], [1, 0])
    x_m = m_start + _along(1, C.block_m, X_COPY)
    x_k = _along(0, C.slices, X_COPY) * C.depth + _along(2, C.depth, X_COPY)
    word = gl.minimum(first_quad + gl.arange(0, C.quads, gl.SliceLayout(0, WORD_COPY)), N // 4 - 1)[None, :] // 2
    sources = (
        x + x_m.to(gl.int64) * strides.x_m + x_k, x_k, x_m < M,
        scale_b.to(gl.pointer_type(gl.int32)) + 4 * word, awq_strides[2] // 2, zeros + word, awq_strides[4],
        gl.arange(0, C.slices, gl.SliceLayout(1, WORD_COPY))[:, None] * C.depth,
    )  # fmt: skip
    # In the order of use, which is the order of arrival. Unrolled, this would wait for its own instructions.
    for first in range(STAGES):
        if begin + first * C.block_k < end:
            _fetch_others(buffers, sources, first, begin + first * C.block_k, K, C)
            if first > 0:
                _fetch_weights(w, buffers, first, begin + first * C.block_k, first_quad, C)
        async_copy.commit_group()

    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [C.slices, C.quads // 16, 1], [1, 16, 8])
    nothing = gl.full([C.slices, C.quads, C.block_m], 0, gl.float32, MMA)
    acc = (nothing, nothing, nothing, nothing)
    for step in range((end - begin) // C.block_k):
        stage, refill = step % STAGES, begin + (step + STAGES) * C.block_k
        mbarrier.wait(arrived.index(stage), step // STAGES % 2)
        async_copy.wait_group(STAGES - 1)
        acc = _multiply_step(acc, buffers, stage, C)
        if refill < end:
            renamed.barrier()
            _fetch_weights(w, buffers, stage, refill, first_quad, C)
            _fetch_others(buffers, sources, stage, refill, K, C)
        async_copy.commit_group()
    renamed.barrier()
    for ahead in gl.static_range(STAGES):
        mbarrier.invalidate(arrived.index(ahead))  # Their memory is reused below.

    total = _add_slices(acc, C)
    rows = gl.arange(0, C.block_m, gl.SliceLayout(1, total.type.layout))[:, None]
    columns = gl.arange(0, C.block_n, gl.SliceLayout(0, total.type.layout))[None, :]
    m = m_start + rows
    is_last = True
    if workspace is not None:
        partials = workspace + (rows * C.block_n + columns)
        is_last, total = reduce_partials(total, partials, counters, tile, part, split, m < M, R)
    if is_last:
        store_result(total, 0, m, 4 * first_quad + columns, M, N, y, strides, epilogue)


def describe(
    call: Call, *, block_m: int = 16, block_n: int = 128, block_k: int = 256, split: int = 1, warps: int = 8,
    stages: int = 4,
) -> Launch:  # fmt: skip
    (n, k), group = call.problem[1:3], call.problem.group_size
    assert call.scale_b and call.zeros
    quads, slices = block_n // 4, warps * 64 // block_n
    depth = block_k // slices
    if call.device.generation != 90:
        raise Declined("awq_pairs needs an NVIDIA GPU of sm90")
    if not 16 <= depth <= 256 or (group % depth and group != k):
        raise Declined("a warp's slice must be 16 to 256 elements of K, within one group")
    is_aligned = call.w.has_aligned_rows(n // 8) and call.scale_b.has_aligned_rows(n) and call.x.is_row_major(k)
    # Wide copies of the input need what Triton can prove, and it knows of a number only whether 16 divides it.
    if not is_aligned or call.zeros.strides[1] != 1 or (k | call.x.strides[0]) % 16:
        raise Declined("awq_pairs needs row-major tensors with rows on 16 bytes, or for the input on 32")
    launch = awq_launch(_awq_pairs, call, (block_m, block_n, block_k), split, warps, stages, {})
    layout = gl.NVMMASharedLayout(2 * quads, 16, 2)
    weights = Descriptor("operands.w", torch.int16, (k, n // 4), 2 * call.w.strides[0], (block_k, quads), layout)
    config = _Config(block_m, block_n, block_k, quads, slices, depth, warps, stages, group, k % block_k == 0)
    launch.arguments.update(w=weights)
    launch.constants.update(C=config)
    return launch

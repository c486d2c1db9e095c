"""`awq`'s product for fp16 on NVIDIA, in Gluon, with two weights unpacked by each instruction.

Half a word, a quad, holds every other one of its eight columns. Taken as 16-bit elements, the quads of two
neighbours in K share a register just as the matrix units want them. So the kernel makes four products, one for each
position in a quad, and no weight moves between threads. A warp takes 64 columns and its own slice of each step.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ..core.call import Call
from ..core.errors import Declined
from .awq import awq_launch
from .launch import Launch
from .parts import add_parts, hand_in
from .result import store_result

PARAMETERS: dict[str, range | tuple[int, ...]] = {
    "block_m": (8, 16, 32),
    "block_n": (64, 128, 256),
    "block_k": (32, 64, 128, 256, 512, 1024, 2048),
    "split": range(1, 129),
    "warps": (4, 8, 16),
    "stages": range(1, 17),
}


@gluon.constexpr_function
def _shared_layout(width: int) -> gl.SwizzledSharedLayout:
    """For rows of `width` 16-bit elements, such that eight of them can be read at once."""
    return gl.SwizzledSharedLayout(8, max(1, 64 // width), min(8, width // 8), [2, 1, 0])


@gluon.constexpr_function
def _copy_layout(rows: int, width: int, warps: int) -> gl.BlockedLayout:
    across = width // 8
    down = min(warps, max(1, rows * across // 32))
    return gl.BlockedLayout([1, 1, 8], [1, 32 // across, across], [warps // down, down, 1], [2, 1, 0])


@gluon.jit
def _along(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """The indices along one of three axes."""
    FIRST: gl.constexpr = 1 if AXIS == 0 else 0
    LAST: gl.constexpr = 1 if AXIS == 2 else 2
    indices = gl.arange(0, SIZE, gl.SliceLayout(FIRST, gl.SliceLayout(LAST, LAYOUT)))
    return gl.expand_dims(gl.expand_dims(indices, FIRST), LAST)


@gluon.jit
def _fetch(
    target: gl.tensor, source: gl.tuple, start: gl.tensor, K: gl.tensor, EVEN_K: gl.constexpr
) -> None:  # fmt: skip
    pointers, stride_k, k, inside = source
    mask = inside if EVEN_K else inside & (k < K - start)
    async_copy.async_copy_global_to_shared(target, pointers + gl.cast(start, gl.int64) * stride_k, mask)


@gluon.jit
def _load_group(
    scales: gl.tensor, zeros: gl.tensor, strides: gl.tuple, k: gl.tensor, K: gl.tensor, GROUP: gl.constexpr
) -> gl.tuple:
    """The scales of a quad's four positions, and its word of zero points."""
    group = (gl.minimum(k, K - 1) // GROUP).to(gl.int64)
    scales += group * strides[2]
    zero = gl.load(zeros + group * strides[4])
    return gl.load(scales), gl.load(scales + 2), gl.load(scales + 4), gl.load(scales + 6), zero


@gluon.jit
def _dequantized(quads: gl.tensor, zeros: gl.tensor, scale: gl.tensor, POSITION: gl.constexpr) -> gl.tensor:
    """Under the right exponent, four bits of an fp16 read as their value plus 1024, or one place up, plus 64."""
    IS_HIGH: gl.constexpr = POSITION % 2
    KEEP: gl.constexpr = 0x00F0 if IS_HIGH else 0x000F
    EXPONENT: gl.constexpr = 0x5400 if IS_HIGH else 0x6400
    SHIFT: gl.constexpr = POSITION // 2 * 8
    zero = (zeros >> SHIFT & KEEP | EXPONENT).to(gl.int16)
    return gl.inline_asm_elementwise(
        _unpacking(SHIFT, KEEP, EXPONENT), "=r,r,r,r", [quads, zero, scale], gl.float16, is_pure=True, pack=2
    )


@gluon.constexpr_function
def _unpacking(shift: int, keep: int, exponent: int) -> str:
    return (
        f"{{ .reg .b32 t; shr.b32 t, $1, {shift}; lop3.b32 t, t, {keep * 0x10001}, {exponent * 0x10001}, 0xea;"
        " sub.rn.f16x2 t, t, $2; mul.rn.f16x2 $0, t, $3; }"
    )


@gluon.jit(do_not_specialize=["M", "split"])
def _awq_pairs(
    x: gl.tensor, w: gl.tensor, y: gl.tensor, added: gl.tensor, scale_a: gl.tensor, scales: gl.tensor,
    scale_c: gl.tensor, partials: gl.tensor, counters: gl.tensor, zeros: gl.tensor,
    M: gl.tensor, N: gl.tensor, K: gl.tensor, strides: gl.tuple, split: gl.tensor, awq_strides: gl.tuple,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr, EVEN_K: gl.constexpr,
    PRECISION: gl.constexpr, GROUP: gl.constexpr, GATHER: gl.constexpr, DRAIN_STORES: gl.constexpr,
    WARPS: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    QUADS: gl.constexpr = BLOCK_N // 4
    SLICES: gl.constexpr = WARPS * 64 // BLOCK_N
    DEPTH: gl.constexpr = BLOCK_K // SLICES
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [SLICES, BLOCK_N // 64, 1], [1, 16, 8])
    TALL: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    W_COPY: gl.constexpr = _copy_layout(DEPTH, QUADS, WARPS)
    X_COPY: gl.constexpr = _copy_layout(BLOCK_M, DEPTH, WARPS)
    m_tiles = gl.cdiv(M, BLOCK_M)
    tile, part = gl.program_id(0), gl.program_id(1)
    m_start, n_tile = tile % m_tiles * BLOCK_M, tile // m_tiles
    steps = gl.cdiv(K, BLOCK_K)
    begin, end = steps * part // split * BLOCK_K, steps * (part + 1) // split * BLOCK_K

    w_k = _along(0, SLICES, W_COPY) * DEPTH + _along(1, DEPTH, W_COPY)
    w_quad = n_tile * QUADS + _along(2, QUADS, W_COPY)
    w = w.to(gl.pointer_type(gl.int16)) + w_k.to(gl.int64) * (2 * awq_strides[0]) + w_quad
    w_source = (w, 2 * awq_strides[0], w_k, w_quad < N // 64 * 16)
    x_k = _along(0, SLICES, X_COPY) * DEPTH + _along(2, DEPTH, X_COPY)
    x_m = m_start + _along(1, BLOCK_M, X_COPY)
    x_source = (x + x_m.to(gl.int64) * strides.x_m + x_k, 1, x_k, x_m < M)
    w_tiles = gl.allocate_shared_memory(gl.int16, [STAGES, SLICES, DEPTH, QUADS], _shared_layout(QUADS))
    x_tiles = gl.allocate_shared_memory(gl.float16, [STAGES, SLICES, BLOCK_M, DEPTH], _shared_layout(DEPTH))

    quad = gl.minimum(n_tile * QUADS + _along(1, QUADS, TALL), N // 4 - 1)
    slices = _along(0, SLICES, TALL) * DEPTH
    scales += quad // 2 * 8 + quad % 2
    zeros += quad // 2
    group = _load_group(scales, zeros, awq_strides, begin + slices, K, GROUP)
    for ahead in gl.static_range(STAGES):
        if begin + ahead * BLOCK_K < end:
            _fetch(w_tiles.index(ahead), w_source, begin + ahead * BLOCK_K, K, EVEN_K)
            _fetch(x_tiles.index(ahead), x_source, begin + ahead * BLOCK_K, K, EVEN_K)
        async_copy.commit_group()

    nothing = gl.full([SLICES, QUADS, BLOCK_M], 0, gl.float32, MMA)
    sums = (nothing, nothing, nothing, nothing)
    stage = 0
    for start in range(begin, end, BLOCK_K):
        next_group = _load_group(scales, zeros, awq_strides, start + BLOCK_K + slices, K, GROUP)
        async_copy.wait_group(STAGES - 1)
        quads = w_tiles.index(stage).permute((0, 2, 1)).load(TALL)
        x_tile = x_tiles.index(stage).permute((0, 2, 1)).load(gl.DotOperandLayout(1, MMA, 2))
        if start + STAGES * BLOCK_K < end:
            gl.thread_barrier()
            _fetch(w_tiles.index(stage), w_source, start + STAGES * BLOCK_K, K, EVEN_K)
            _fetch(x_tiles.index(stage), x_source, start + STAGES * BLOCK_K, K, EVEN_K)
        async_copy.commit_group()
        zero = group[4] >> quad % 2 * 16
        updated = ()
        for position in gl.static_range(4):
            updated += (mma_v2(_dequantized(quads, zero, group[position], position), x_tile, sums[position]),)  # type: ignore[assignment]
        sums, group = updated, next_group  # type: ignore[assignment]
        stage = gl.where(stage == STAGES - 1, 0, stage + 1)

    # Each thread gathers all the slices of a few sums, and adds them in the order of K.
    joined = gl.join(gl.join(sums[0], sums[1]), gl.join(sums[2], sums[3]))
    joined = joined.reshape([SLICES, BLOCK_N // 8, 2, BLOCK_M, 2, 2]).permute((0, 3, 1, 5, 4, 2))
    RUN: gl.constexpr = min(4, BLOCK_M * BLOCK_N // (32 * WARPS))
    ACROSS: gl.constexpr = min(32, BLOCK_N // RUN)
    SIDE_BY_SIDE: gl.constexpr = BLOCK_N // (RUN * ACROSS)
    GATHERED: gl.constexpr = gl.BlockedLayout(
        [SLICES, 1, RUN], [1, 32 // ACROSS, ACROSS], [1, WARPS // SIDE_BY_SIDE, SIDE_BY_SIDE], [2, 1, 0]
    )
    total = gl.sum(gl.convert_layout(joined.reshape([SLICES, BLOCK_M, BLOCK_N]), GATHERED), 0)
    rows = gl.arange(0, BLOCK_M, gl.SliceLayout(1, total.type.layout))[:, None]
    columns = gl.arange(0, BLOCK_N, gl.SliceLayout(0, total.type.layout))[None, :]
    m = m_start + rows
    is_last = True
    if partials is not None:
        places = partials + (rows * BLOCK_N + columns)
        is_last = hand_in(total, places, counters, tile, part, split, m < M, DRAIN_STORES)
    if is_last:
        if partials is not None:
            total = add_parts(gl.zeros_like(total), places, counters, tile, split, m < M, GATHER)
        store_result(total, 0, m, n_tile * BLOCK_N + columns, M, N, y, added, None, strides, 1.0, 1.0, None)


def describe(
    call: Call, *, block_m: int = 16, block_n: int = 128, block_k: int = 256, split: int = 1, warps: int = 8,
    stages: int = 4,
) -> Launch:  # fmt: skip
    problem = call.problem
    assert call.scale_b and call.zeros
    depth = block_k * block_n // (64 * warps)
    if not 16 <= depth <= 256 or (problem.group_size % depth and problem.group_size != problem.k):
        raise Declined("a warp's slice must be 16 to 256 elements of K, within one group")
    # Wide copies need what Triton can prove, and it knows of a number only whether 16 divides it.
    is_dense = all(each.strides[1] == 1 for each in (call.x, call.w, call.scale_b, call.zeros))
    is_aligned = call.x.aligned and call.w.aligned and (problem.k | call.x.strides[0] | call.w.strides[0]) % 16 == 0
    if call.x.dtype != torch.float16 or problem.n % 64 or not (is_dense and is_aligned):
        raise Declined("awq_pairs needs fp16, N a multiple of 64, and rows that start on a multiple of 16 elements")
    launch = awq_launch(_awq_pairs, call, (block_m, block_n, block_k), split, warps, stages, {})
    return launch._replace(constants={**launch.constants, "WARPS": warps, "STAGES": stages})

"""Low-bit weights on any GPU: `y = x @ w.T`, dense or in groups, and the weights alone. It works as `split_k` does."""

import triton
import triton.language as tl

from ...core.call import Call
from ...core.elements import NAMES
from ...core.operands import Operand
from ...formats.lowbit.packing import STEP, Packing
from ..launching.launch import Launch, pass_launch
from ..shared import lowbit
from ..shared.epilogue import store_tile
from ..shared.reduction import partial_offsets, reduce_partials, reduction_for
from ..shared.tiles import load_k, multiply_add, weight_rows


@triton.jit
def _minifloat(codes: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Placed in an fp16, the bits read as their value over a power of two."""
    if KIND == "fp4":
        bits, factor = (codes & 8) << 12 | (codes & 7) << 9, 16384.0
    else:
        bits, factor = (codes & 128) << 8 | (codes & 127) << 7, 256.0 if KIND == "e4m3fn" else 128.0
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * factor


@triton.jit
def _scales(records: tl.tensor, index: tl.tensor, D: tl.constexpr) -> tl.tensor:
    records += D.scales_at
    if D.scales == "fp32":
        scales = tl.load(records.to(tl.pointer_type(tl.float32)) + index)
    elif D.scales == "fp16":
        scales = tl.load(records.to(tl.pointer_type(tl.float16)) + index).to(tl.float32)
    elif D.scales == "bf16":
        bits = tl.load(records.to(tl.pointer_type(tl.int16)) + index).to(tl.int32) << 16
        scales = bits.to(tl.float32, bitcast=True)
    elif D.scales == "e8m0":
        scales = tl.maximum(tl.load(records + index).to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        scales = _minifloat(tl.load(records + index).to(tl.int32), tl.constexpr(D.scales))
    return scales


@triton.jit
def _values(codes: tl.tensor, records: tl.tensor, index: tl.tensor, D: tl.constexpr) -> tl.tensor:
    if D.codes == "int4" or D.codes == "int8":
        zeros = tl.load(records + D.zeros_at + index).to(tl.int32) if D.has_zeros else 1 << D.bits - 1
        values = (codes - zeros).to(tl.float32)
    else:
        values = _minifloat(codes, tl.constexpr(D.codes))
    if D.scale_size:
        values *= _scales(records, index, D)
    return values


@triton.jit
def _decoded(records: tl.tensor, n: tl.tensor, DTYPE: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    """A step of the rows `n`, each of which has its own record. Both are columns.

    It is decoded in the order of memory, one field of every word at a time, so a thread needs few scales.
    """
    ROWS: tl.constexpr = n.shape[0]
    WORDS: tl.constexpr = 4 * D.bits
    FIELDS: tl.constexpr = 16 // D.bits
    word = tl.arange(0, WORDS)[None, :]
    words = tl.load(records.to(tl.pointer_type(tl.int32)) + ((n & 15) * 16 + word // 16 * 256 + word % 16))
    pairs = ()
    for field in tl.static_range(FIELDS):
        halves = ()
        for half in tl.static_range(2):
            index = (n & 7) * 2 * D.groups + (n >> 3 & 1)
            if D.groups > 1:
                k = (word // 16 * 4 + word % 4) * FIELDS * 8 + field * 8 // D.depth * D.depth
                index += (k if D.depth >= 8 else k + word % 16 // 4 * 2 + half) // D.depth * 2
            codes = words >> field * D.bits + 16 * half & (1 << D.bits) - 1
            halves += (_values(codes, records, index, D).to(DTYPE),)  # type: ignore[assignment]
        pairs += (tl.join(halves[0], halves[1]),)  # type: ignore[assignment, misc]
    if FIELDS == 4:
        pairs = tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3])  # type: ignore[assignment, misc]
    values = tl.join(pairs[0], pairs[1]).reshape(ROWS, WORDS // 16, 4, 4, 2, FIELDS)  # type: ignore[misc]
    return values.permute(0, 1, 3, 5, 2, 4).reshape(ROWS, 128)


@triton.jit
def _dequantize(
    w: tl.tensor, y: tl.tensor, N: tl.tensor, K: tl.tensor, strides: tl.tuple, ROWS: tl.constexpr, D: tl.constexpr
) -> None:
    steps, n_tiles = tl.cdiv(K, 128), tl.cdiv(N, ROWS)
    step, tile = tl.program_id(0) % steps, tl.program_id(0) // steps
    matrix, n = (tile // n_tiles).to(tl.int64), tile % n_tiles * ROWS + tl.arange(0, ROWS)[:, None]
    strips = w + matrix * strides[0] + (tl.minimum(n, N - 1) >> 4).to(tl.int64) * strides[1]
    values = _decoded(strips + step.to(tl.int64) * D.record_bytes, n, y.dtype.element_ty, D)
    k = step * 128 + tl.arange(0, 128)[None, :]
    tl.store(y + (matrix * N + n) * K + k, values, (n < N) & (k < K))


@triton.jit(do_not_specialize=lowbit.RUN_TIME)
def _lowbit(
    x: tl.tensor, w: tl.tensor, y: tl.tensor, epilogue: tl.tuple, workspace: tl.tensor, counters: tl.tensor,
    layout: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor, strides: tl.tuple, split: tl.tensor, steps: tl.tensor,
    groups: tl.tensor, alignment: tl.tensor, layout_stride: tl.tensor, group_m: tl.tensor,
    C: tl.constexpr, D: tl.constexpr, F: tl.constexpr, R: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK_M: tl.constexpr = C.block_m
    BLOCK_N: tl.constexpr = C.block_n
    tile, part = tl.program_id(0), tl.program_id(1)
    sizes = M, N, K, groups, alignment, 0, layout_stride, group_m
    lanes = 0 if F is None else tl.arange(0, F.lanes)
    across, down = tile, 0
    if F is None:
        across, down = tile % tl.cdiv(N, BLOCK_N), tile // tl.cdiv(N, BLOCK_N)
    group, m_start, m_end, n_start, steps = lowbit.place_tile(across, down, layout, lanes, sizes, steps, C, F)
    m = m_start + tl.arange(0, BLOCK_M)[None, :]
    n = weight_rows(n_start, tl.arange(0, BLOCK_N), N, BLOCK_N, C.is_gated)[:, None]
    strips = lowbit.strips_of(w, group, n, N, strides)
    x += m.to(tl.int64) * strides.x_m
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(steps * part // split, steps * (part + 1) // split):
        k = step * 128 + tl.arange(0, 128)[:, None]
        x_tile = load_k(x + k.to(tl.int64) * strides.x_k, m < m_end, k < K, C.even_k)
        acc = multiply_add(_decoded(strips + step * D.record_bytes, n, x_tile.dtype, D), x_tile, acc, 128, C)
    is_last = True
    if workspace is not None:
        partials = workspace + partial_offsets(BLOCK_N, BLOCK_M)
        is_last, acc = reduce_partials(acc, partials, counters, tile, part, split, m < m_end, R)
    if is_last:
        store_tile(acc, 0, m, n_start, m_end, N, y, strides, epilogue, 0, lowbit.row_scales(strips, n, K, D))


def describe(
    call: Call, *, block_m: int = 16, block_n: int = 64, split: int = 1, warps: int = 4, stages: int = 2, **amd: int
) -> Launch:
    split = min(split, triton.cdiv(call.sizes[2], STEP))
    launch = lowbit.lowbit_launch(_lowbit, call, (block_m, block_n, STEP), warps, stages, split, amd)
    launch.constants.update(R=reduction_for(call.device, block_m * block_n, warps, split))
    return launch


def dequantize(w: Operand, y: Operand, packing: Packing, count: int, n: int, k: int) -> Launch:
    rows, warps = 32, 4
    blocks = count * triton.cdiv(n, rows) * triton.cdiv(k, STEP)
    sizes = {"N": n, "K": k, "strides": (0, *w.strides)[-3:-1]}
    decoding = lowbit.Decoding.of(packing, NAMES[y.dtype])
    return pass_launch(_dequantize, blocks, warps, {"w": w, "y": y}, sizes, ROWS=rows, D=decoding)

"""Block-scaled fp8 as bf16, for a product with fp4 weights that lie as DeepGEMM's callers pack them.

A lane of that product gets 32 neighbouring weights, so within each 128 the columns are put in the order of its lanes.
bf16 holds the values exactly only if the scales are powers of two, so each block reports whether it saw another.
"""

import triton
import triton.language as tl

from ...core.call import Call
from ...core.operands import Operand
from ...core.problem import Blocks
from ..launching.launch import Launch, Varying, pass_launch
from ..shared import schedule
from ..shared.arguments import Scaling
from ..shared.block_scales import fp8_as_fp16, load_block_scales

_ROWS, _DEPTH = 8, 512


@triton.jit
def _mantissas(scales: tl.tensor) -> tl.tensor:
    return tl.max(scales.to(tl.int32, bitcast=True) & 0x7FFFFF)


@triton.jit
def _widen_tile(
    x: tl.tensor, scale_a: tl.tensor, y: tl.tensor, first: tl.tensor, end: tl.tensor, start: tl.tensor, K: tl.tensor,
    strides: tl.tuple, ROWS: tl.constexpr, DEPTH: tl.constexpr, A: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns its scales."""
    m, k = first + tl.arange(0, ROWS)[:, None], start + tl.arange(0, DEPTH)[None, :]
    codes = tl.load(x + m.to(tl.int64) * strides[0] + k, (m < end) & (k < K), 0)
    runs = start + 32 * tl.arange(0, DEPTH // 32)[None, :]
    scales = load_block_scales(scale_a, m, end, strides[1], runs, K, strides[2], A)
    values = fp8_as_fp16(codes, False).to(tl.float32).reshape(ROWS, DEPTH // 32, 32) * scales[:, :, None]
    values = values.to(y.dtype.element_ty).reshape(ROWS, DEPTH // 128, 4, 4, 2, 4).permute(0, 1, 3, 5, 2, 4)
    tl.store(y + m.to(tl.int64) * K + k, values.reshape(ROWS, DEPTH), (m < end) & (k < K))
    return scales


@triton.jit
def _widen_groups(
    x: tl.tensor, scale_a: tl.tensor, layout: tl.tensor, y: tl.tensor, M: tl.tensor, K: tl.tensor, strides: tl.tuple,
    of_layout: tl.tuple, A: tl.constexpr, F: tl.constexpr,
) -> None:  # fmt: skip
    """With counts or ends, only the rows that are used. `of_layout` is its length, alignment and stride."""
    sizes, lanes = (M, K, K, of_layout[0], of_layout[1], 0, of_layout[2], 1), tl.arange(0, F.lanes)
    jobs, table = schedule.read_groups(layout, lanes, sizes, F)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        located = schedule.locate(job, table, lanes, sizes, F)
        group = tl.cast(located[0] if F.is_masked else 0, tl.int64)
        _widen_tile(
            x + group * strides[3], scale_a + group * strides[4], y + group * M * K, located[1], located[2], located[4],
            K, strides, F.block_m, F.block_n, A,
        )  # fmt: skip


@triton.jit
def _widen(
    x: tl.tensor, scale_a: tl.tensor, scale_b: tl.tensor, ends: tl.tensor, y: tl.tensor,
    M: tl.tensor, K: tl.tensor, strides: tl.tuple, of_b: tl.tuple,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr, A: tl.constexpr,
) -> None:  # fmt: skip
    """`ends` gets M from a block that saw another scale, and else 0. `of_b` is `scale_b`'s lines, length and stride."""
    seen, across = 0, tl.cdiv(K, DEPTH)
    for job in range(tl.program_id(0), tl.cdiv(M, ROWS) * across, tl.num_programs(0)):
        first, start = job // across * ROWS, job % across * DEPTH
        seen |= _mantissas(_widen_tile(x, scale_a, y, first, M, start, K, strides, ROWS, DEPTH, A))
    if scale_b.dtype.element_ty.is_fp32():
        HEIGHT: tl.constexpr = 8192 // SPAN
        spans = tl.cdiv(of_b[1], SPAN)
        for piece in range(tl.program_id(0), tl.cdiv(of_b[0], HEIGHT) * spans, tl.num_programs(0)):
            line = piece // spans * HEIGHT + tl.arange(0, HEIGHT)[:, None]
            along = piece % spans * SPAN + tl.arange(0, SPAN)[None, :]
            inside = (line < of_b[0]) & (along < of_b[1])
            seen |= _mantissas(tl.load(scale_b + line.to(tl.int64) * of_b[2] + along, inside, 0.0))
    tl.store(ends + tl.program_id(0), tl.where(seen != 0, M, 0))


def widen(
    x: Operand, scale_a: Operand, scale_b: Operand, ends: Operand, y: Operand, sizes: tuple[int, int, int],
    blocks: Blocks, count: int,
) -> Launch:  # fmt: skip
    (m, n, k), (down, across) = sizes, scale_b.strides
    columns = triton.cdiv(k, blocks.b_depth)
    of_b = (n, columns, down) if across == 1 else (columns, n, across)
    tensors = {"x": x, "scale_a": scale_a, "scale_b": scale_b, "ends": ends, "y": y}
    strides = x.strides[0], *map(Varying, scale_a.strides)
    arguments = {"M": Varying(m), "K": k, "strides": strides, "of_b": of_b}
    return pass_launch(_widen, count, 8, tensors, arguments, ROWS=_ROWS, DEPTH=_DEPTH, SPAN=64, A=_scaling(blocks))


def widen_groups(x: Operand, scale_a: Operand, layout: Operand, y: Operand, call: Call) -> Launch:
    (m, _, k), grouping, blocks = call.sizes, call.grouping, call.problem.blocks
    assert grouping and blocks and call.scale_a
    form = schedule.form_of(call, _ROWS, _DEPTH)._replace(clears_rest=False)
    form = form._replace(lanes=_ROWS) if form.by_ids else form
    of_scales = *call.scale_a.strides, call.scale_a.batch_stride
    strides = call.x.strides[0], *map(Varying, of_scales[:2]), call.x.batch_stride, Varying(of_scales[2])
    of_layout = tuple(map(Varying, (call.problem.batch, grouping.alignment, grouping.layout.strides[0])))
    tensors = {"x": x, "scale_a": scale_a, "layout": layout, "y": y}
    arguments = {"M": Varying(m), "K": k, "strides": strides, "of_layout": of_layout}
    return pass_launch(_widen_groups, 8 * call.device.cu_num, 4, tensors, arguments, A=_scaling(blocks), F=form)


def _scaling(blocks: Blocks) -> Scaling:
    return Scaling(blocks.a_rows, blocks.a_depth, 32, "strided", None, 1)

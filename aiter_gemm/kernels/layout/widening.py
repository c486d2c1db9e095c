"""Block-scaled fp8 as bf16, for a product with fp4 weights that lie as DeepGEMM's callers pack them.

A lane of that product gets 32 neighbouring weights, so within each 128 the columns are put in the order of its lanes.
bf16 holds the values exactly only if the scales are powers of two, so each block reports whether it saw another.
"""

import triton
import triton.language as tl

from ...core.operands import Operand
from ...core.problem import Blocks
from ..launching.launch import Launch, Varying, pass_launch
from ..shared.arguments import Scaling
from ..shared.block_scales import fp8_as_fp16, load_block_scales


@triton.jit
def _mantissas(scales: tl.tensor) -> tl.tensor:
    return tl.max(scales.to(tl.int32, bitcast=True) & 0x7FFFFF)


@triton.jit
def _widen(
    x: tl.tensor, scale_a: tl.tensor, scale_b: tl.tensor, ends: tl.tensor, y: tl.tensor,
    M: tl.tensor, K: tl.tensor, strides: tl.tuple, of_b: tl.tuple,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr, A: tl.constexpr,
) -> None:  # fmt: skip
    """`ends` gets M from a block that saw another scale, and else 0. `of_b` is `scale_b`'s lines, length and stride."""
    seen, across = 0, tl.cdiv(K, DEPTH)
    for job in range(tl.program_id(0), tl.cdiv(M, ROWS) * across, tl.num_programs(0)):
        m, start = job // across * ROWS + tl.arange(0, ROWS)[:, None], job % across * DEPTH
        k = start + tl.arange(0, DEPTH)[None, :]
        codes = tl.load(x + m.to(tl.int64) * strides[0] + k, (m < M) & (k < K), 0)
        runs = start + 32 * tl.arange(0, DEPTH // 32)[None, :]
        scales = load_block_scales(scale_a, m, M, strides[1], runs, K, strides[2], A)
        seen |= _mantissas(scales)
        values = fp8_as_fp16(codes, False).to(tl.float32).reshape(ROWS, DEPTH // 32, 32) * scales[:, :, None]
        values = values.to(y.dtype.element_ty).reshape(ROWS, DEPTH // 128, 4, 4, 2, 4).permute(0, 1, 3, 5, 2, 4)
        tl.store(y + m.to(tl.int64) * K + k, values.reshape(ROWS, DEPTH), (m < M) & (k < K))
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
    scaling = Scaling(blocks.a_rows, blocks.a_depth, 32, "strided", None, 1)
    arguments = {"M": Varying(m), "K": k, "strides": strides, "of_b": of_b}
    return pass_launch(_widen, count, 8, tensors, arguments, ROWS=8, DEPTH=512, SPAN=64, A=scaling)

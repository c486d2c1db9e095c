"""With a scale for each column, the matrix units also multiply the scales of the rows by those of the columns.

Otherwise every thread would read a quarter of the columns' scales in each step, and shared memory is already the limit.
A scale is cut into two tf32 numbers, high and low, which hold 21 of its bits or more. A column's 16 bytes are those of
two steps, and the instruction reads them twice: once against the rows' high halves, and once against their low ones.
The rows are zero against the other step. `C` is a `config.Config`.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import ptx, wgmma


@gluon.jit
def _columns(slot: gl.tensor, block: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return ptx.own_memory(1024 + C.outer_bytes) + (slot * (C.chunk // 2) + (block >> 1)) * (C.outer_bytes // C.chunk)


@gluon.jit
def store_columns(scales: gl.tensor, slot: gl.tensor, blocks: gl.tensor, columns: gl.tensor, C: gl.constexpr) -> None:
    gl.inline_asm_elementwise(
        "{ .reg .b32 high, low; and.b32 high, $1, 0xffffe000; sub.f32 low, $1, high;"
        " st.shared.v2.b32 [$2], {high, low}; }",
        "=r,r,r,~{memory}", (scales, _columns(slot, blocks, C) + 16 * columns + 8 * (blocks & 1)), gl.int32, False, 1,
    )  # fmt: skip
    ptx.run("fence.proxy.async.shared::cta;", ())


@gluon.constexpr_function
def _multiplying(config: Any) -> str:
    count, per_strip = config.block_n // 2, config.strip // 2
    lines = [
        "{ .reg .b32 lane, a<4>; .reg .b64 b; .reg .pred p; mov.u32 lane, %laneid; shr.u32 lane, lane, 1;",
        f"xor.b32 lane, lane, ${count + 2 * per_strip}; and.b32 lane, lane, 1; setp.eq.u32 p, lane, 0;",
    ]
    for row in range(2):
        lines.append(f"selp.b32 a{row + 2}, ${count + 2 * row}, 0, p; and.b32 a{row}, a{row + 2}, 0xffffe000;")
        lines.append(f"sub.f32 a{row + 2}, a{row + 2}, a{row};")
    sums, shape = ", ".join(f"${each}" for each in range(count)), f"m64n{config.block_n}k8.f32.tf32.tf32"
    return "\n".join([
        *lines, f"mov.b64 b, {{${count + per_strip}, 8}}; wgmma.fence.sync.aligned;",
        f"wgmma.mma_async.sync.aligned.{shape} {{{sums}}}, {{a0, a1, a2, a3}}, b, 0, 1, 1;",
        "wgmma.commit_group.sync.aligned; }",
    ])  # fmt: skip


@gluon.jit
def start(of_rows: gl.tensor, slot: gl.tensor, block: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Each strip's factors, once `wgmma.finished` has waited for them."""
    shaped = gl.full([64, C.strip], 0, gl.int32, wgmma.strip_layout(C.strip)) + (_columns(slot, block, C) >> 4 & 0x3FFF)
    return gl.inline_asm_elementwise(
        _multiplying(C), wgmma.registers(C.block_n // 2, 0, 3 * C.strip // 2), (of_rows, shaped, block),
        wgmma.types(C.block_n // C.strip), False, C.strip // 2,
    )  # fmt: skip

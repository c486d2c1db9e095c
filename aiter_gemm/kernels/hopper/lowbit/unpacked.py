"""Records gathered from fp4 weights and block scales that lie as their caller has them, row by row.

Each lane copies what it will itself decode. Its 32 weights of a row are then neighbours, so x must come in that order.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def locate(
    w: gl.tensor, scales: gl.tensor, group: gl.tensor, first: gl.tensor, lane: gl.tensor, N: gl.tensor,
    strides: gl.tuple,
) -> gl.tuple:  # fmt: skip
    """Where the lane's two rows start, and their scales."""
    if strides.w_batch is not None:
        w += gl.cast(group, gl.int64) * strides.w_batch
        scales += gl.cast(group, gl.int64) * strides.b_batch
    upper, lower = gl.minimum(first + (lane >> 2), N - 1), gl.minimum(first + (lane >> 2) + 8, N - 1)
    upper, lower, w = upper.to(gl.int64), lower.to(gl.int64), w + 16 * (lane & 3)
    of_rows = scales + upper * strides.b_n, scales + lower * strides.b_n
    return (w + upper * strides.w_n, w + lower * strides.w_n), of_rows, strides.b_k, lane


@gluon.jit
def _column(step: gl.tensor, lane: gl.tensor, D: gl.constexpr) -> gl.tensor:
    return (4 * step + (lane & 3)).to(gl.uint32) // (D.lying_depth // 32)


@gluon.jit
def gather(
    lying: gl.tuple, first: gl.tensor, end: gl.tensor, records: gl.tensor, barrier: gl.tensor,
    C: gl.constexpr, D: gl.constexpr,
) -> None:  # fmt: skip
    """A stage's records. Each lane arrives at the barrier once its copies have."""
    codes, scales, stride, lane = lying
    for each in gl.static_range(C.block_k // 128):
        step, record = min(first + each, end - 1), records + each * D.record_bytes
        column = _column(step, lane, D) // (4 if scales[0].dtype.element_ty.is_int32() else 1)
        for row in gl.static_range(2):
            gl.inline_asm_elementwise(
                "cp.async.cg.shared.global.L2::128B [$1], [$2], 16; cp.async.ca.shared.global [$3], [$4], 4;",
                "=r,r,l,r,l,~{memory}",
                [
                    record + 512 * row + 16 * lane, (codes[row] + 64 * step).to(gl.int64),
                    record + D.scales_at + 4 * row + 8 * lane,
                    (scales[row] + column.to(gl.int64) * stride).to(gl.int64),
                ],
                gl.int32, False, 1,
            )  # fmt: skip
    gl.inline_asm_elementwise(
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1];", "=r,r,~{memory}", [barrier], gl.int32, False, 1
    )


@gluon.jit
def with_scales(record: gl.tuple, address: gl.tensor, lying: gl.tuple, step: gl.tensor, D: gl.constexpr) -> gl.tuple:
    """Of the two rows, in bf16. They are powers of two."""
    lane = lying[3]
    upper, lower = gl.inline_asm_elementwise(
        "ld.shared.v2.b32 {$0, $1}, [$2];", "=r,=r,r,~{memory}", [address + D.scales_at + 8 * lane],
        (gl.int32, gl.int32), False, 1,
    )  # fmt: skip
    if lying[1][0].dtype.element_ty.is_int32():
        byte = 8 * (_column(step, lane, D) & 3).to(gl.int32)
        upper, lower = (upper >> byte & 255) << 23, (lower >> byte & 255) << 23
    return record[0], record[1], (upper >> 16 & 0xFFFF | lower >> 16 << 16,), record[3]

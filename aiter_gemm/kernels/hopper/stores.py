"""How results leave a Hopper kernel: each warp lays its 16 rows out in shared memory, and TMA takes them from there.

No warp waits for another. `C` is a `config.Config`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..shared.epilogue import apply_epilogue, load_scale
from . import ptx


@gluon.constexpr_function
def _writing(width: int, size: int, offset: int) -> str:
    """A thread has pairs of columns from two rows, eight apart. TMA's swizzle mixes a line's number into its pieces."""
    words, row_bytes = width * size // 8, width * size
    lines = [
        "{ .reg .b32 lane, a, b; mov.u32 lane, %laneid;",
        f"and.b32 a, lane, 15; and.b32 b, lane, 16; mad.lo.u32 a, a, {row_bytes}, b;"
        if size == 2
        else f"shr.u32 a, lane, 2; and.b32 b, lane, 3; shl.b32 b, b, 3; mad.lo.u32 a, a, {row_bytes}, b;",
        f"shr.u32 b, a, 3; and.b32 b, b, {row_bytes - 16}; xor.b32 a, a, b;",
    ]
    for at in range(words // 4):
        first, second = (", ".join(f"${words + 4 * at + half + each}" for each in (0, 1)) for half in (0, 2))
        lines += [
            f"xor.b32 b, a, {32 * at}; add.u32 b, b, ${2 * words};",
            f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [b + {offset}], {{{first}, {second}}};"
            if size == 2
            else f"st.shared.v2.b32 [b + {offset}], {{{first}}};"
            f" st.shared.v2.b32 [b + {offset + 8 * row_bytes}], {{{second}}};",
        ]
    return "\n".join([*lines, "}"])


@gluon.constexpr_function
def _registers(width: int, size: int) -> str:
    words = width * size // 8
    return ",".join(["=r"] * words + ["r"] * (words + width // 2) + ["~{memory}"])


@gluon.constexpr_function
def _sending(adds: bool, count: int, width: int, size: int) -> str:
    verb, kind = ("cp.reduce.async", ".add") if adds else ("cp.async", "")
    copies = " ".join(
        f"add.s32 n, $2, {at * width};"
        f" {verb}.bulk.tensor.2d.global.shared::cta{kind}.bulk_group [$1, {{n, $3}}], [$4 + {at * size}];"
        for at in range(count)
    )
    return (
        "{ .reg .pred p; .reg .b32 n; fence.proxy.async.shared::cta; bar.warp.sync -1;"
        " elect.sync _|p, -1; @!p bra sent;"
        f" {copies} cp.async.bulk.commit_group; sent: bar.warp.sync -1; }}"
    )


@gluon.constexpr_function
def _waiting(unread: int) -> str:
    return f"cp.async.bulk.wait_group.read {unread}; bar.warp.sync -1;"


@gluon.constexpr_function
def _type(name: str) -> gl.dtype:
    return gl.dtype(name)


@gluon.jit
def wait_until_read(UNREAD: gl.constexpr = 0) -> None:
    """A warp calls this before it ends, and when it skips a slab, after which its buffers would be out of turn."""
    ptx.run(_waiting(UNREAD), ())


@gluon.jit
def strip_indices(strips: gl.tuple, m_start: gl.tensor, n_start: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """The first strip's rows and columns, in its layout."""
    m = m_start + gl.arange(0, 64, gl.SliceLayout(1, strips[0].type.layout))[:, None]
    return m, n_start + gl.arange(0, C.strip, gl.SliceLayout(0, strips[0].type.layout))[None, :]


@gluon.jit
def warp_numbers() -> gl.tensor:
    """Within the role. With `ptx.thread`, the assembler would no longer keep the loop over K to uniform registers."""
    return gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])) >> 5


@gluon.jit
def strip_scales(
    of_a: gl.tensor, scale_b: gl.tensor, n: gl.tensor, N: gl.tensor, stride: gl.tensor, B: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    """Each strip's product of the operands' scales. `n` is the first one's columns."""
    scales = ()
    for half in gl.static_range(C.block_n // C.width):
        for start in gl.static_range(0, gl.constexpr(C.width), gl.constexpr(C.strip)):
            scales += (of_a * load_scale(scale_b, half * N + n + start, (half + 1) * N, stride, B),)  # type: ignore[assignment]
    return scales


@gluon.jit
def of_result(values: gl.tuple, AT: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """From something for each strip of sums, what the epilogue takes for a strip of the result."""
    return (values[AT], values[AT + len(values) // 2]) if C.is_gated else values[AT]


@gluon.jit
def slab_results(
    strips: gl.tuple, batch: gl.tensor, m: gl.tensor, n: gl.tensor, M: gl.tensor, N: gl.tensor, epilogue: gl.tuple,
    C: gl.constexpr, scales: gl.tuple = None, preloaded: gl.tensor = None, residuals: gl.tuple = None,
) -> gl.tuple:  # fmt: skip
    """The epilogue of each strip. `m` and `n` are the first one's indices."""
    results = ()
    for at in gl.static_range(C.width // C.strip):
        sums, scale = of_result(strips, at, C), 1.0 if scales is None else of_result(scales, at, C)
        residual = residuals[at] if C.holds_residual else None
        results += (apply_epilogue(sums, batch, m, n + at * C.strip, M, N, epilogue, scale, preloaded, residual),)  # type: ignore[assignment]
    return results


@gluon.jit
def store_slab(
    strips: gl.tuple, descriptor: gl.tensor, m_start: gl.tensor, n_start: gl.tensor, SLAB: gl.constexpr,
    ADDS: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    """Rounds the strips, which leave all together if there are buffers enough, and else one by one."""
    SIZE: gl.constexpr = _type(C.result).primitive_bitwidth // 8
    BYTES: gl.constexpr = 16 * C.strip * SIZE
    BATCH: gl.constexpr = len(strips) if C.buffers % len(strips) == 0 else 1
    first_buffer = ptx.own_memory(C.own_bytes) + C.stages * C.stage_bytes
    first_buffer += SLAB * C.groups // C.slabs * 4 * C.buffers * BYTES
    of_rows, warps = strip_indices(strips, 0, 0, C)[0] >> 4, warp_numbers()
    for first in gl.static_range(0, len(strips), BATCH):
        wait_until_read(C.buffers // BATCH - 1)
        for at in gl.static_range(first, first + BATCH):
            arguments = strips[at].to(_type(C.result)), first_buffer + of_rows * (C.buffers * BYTES)
            gl.inline_asm_elementwise(
                _writing(C.strip, SIZE, (SLAB * len(strips) + at) % C.buffers * BYTES), _registers(C.strip, SIZE),
                arguments, arguments[0].dtype, False, C.strip // 2,
            )  # fmt: skip
        source = first_buffer + (warps * C.buffers + (SLAB * len(strips) + first) % C.buffers) * BYTES
        gl.inline_asm_elementwise(
            _sending(ADDS, BATCH, C.strip, BYTES), "=r,l,r,r,r,~{memory}",
            (descriptor, n_start + first * C.strip, m_start + 16 * warps, source), gl.int32, False, 1,
        )  # fmt: skip

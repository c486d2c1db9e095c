"""Hopper's matrix instruction as inline PTX, because Gluon's takes only widths that are powers of two.

The sums of a slab of 64 rows are a tuple of strips, each a tensor that is a power of two wide. Both operands lie in
shared memory as TMA leaves them, in swizzled rows of 128 bytes. Shuffled weights are not swizzled: the first 16 bytes
of all rows come first, then the next 16. `C` is a `config.Config`.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def strip_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def _multiplying(config: Any, has_acc: bool) -> str:
    count, per_strip = config.block_n // 2, config.strip // 2
    sums = ", ".join(f"${each}" for each in range(count))
    a = count * (1 + has_acc)  # Each argument comes once for every element of a strip.
    shape = f"m64n{config.block_n}k{config.depth // 4}.f32.{config.element}.{config.element}"
    majors = f", {config.x_is_mn:d}, {config.w_is_mn:d}" if config.depth == 64 else ""
    lines = [f"{{ .reg .b32 low; .reg .b64 a, b; .reg .pred p; setp.ne.u32 p, ${a + 2 * per_strip}, 0;"]
    lines.append("wgmma.fence.sync.aligned;")
    for quarter in range(4):
        for name, argument, is_mn in (("a", a, config.x_is_mn), ("b", a + per_strip, config.w_is_mn)):
            # In units of 16 bytes: the start, for MN-major the distance between runs of 64 rows, and that between
            # runs of 8 lines. The top bits name the swizzle.
            offset = 128 * quarter + (512 << 16) if is_mn else 2 * quarter
            high = 64 | 1 << 30
            if name == "b" and config.is_shuffled:  # The second number is then the distance between pieces of K.
                offset, high = 2 * quarter * config.block_n + (config.block_n << 16), 8
            lines.append(f"add.u32 low, ${argument}, {offset}; mov.b64 {name}, {{low, {high}}};")
        lines.append(f"wgmma.mma_async.sync.aligned.{shape} {{{sums}}}, a, b, {1 if quarter else 'p'}, 1, 1{majors};")
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])


@gluon.constexpr_function
def registers(results: int, tied: int, others: int) -> str:
    return ",".join(["=f"] * results + [str(each) for each in range(tied)] + ["r"] * others + ["~{memory}"])


@gluon.constexpr_function
def types(count: int) -> tuple[Any, ...]:
    return (gl.float32,) * count


@gluon.constexpr_function
def _waiting(in_flight: int | None) -> str:
    return "" if in_flight is None else f"wgmma.wait_group.sync.aligned {in_flight};"


@gluon.jit
def start(a: gl.tensor, b: gl.tensor, acc: gl.tuple, adds: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Starts to multiply 128 bytes of K, into the registers of any `acc`. Addresses are in units of 16 bytes."""
    COUNT: gl.constexpr = C.block_n // 2
    shaped = gl.full([64, C.strip], 0, gl.int32, strip_layout(C.strip)) + a
    return gl.inline_asm_elementwise(
        _multiplying(C, len(acc) > 0), registers(COUNT, COUNT * (len(acc) > 0), 3 * C.strip // 2),
        acc + (shaped, b, adds),  # noqa: RUF005
        types(C.block_n // C.strip), False, C.strip // 2,
    )  # fmt: skip


@gluon.jit
def finished(acc: gl.tuple, IN_FLIGHT: gl.constexpr) -> gl.tuple:
    """Waits until at most this many products are unfinished. With None, it only keeps `acc` from being made later."""
    PER_STRIP: gl.constexpr = acc[0].shape[1] // 2
    COUNT: gl.constexpr = len(acc) * PER_STRIP
    return gl.inline_asm_elementwise(
        _waiting(IN_FLIGHT), registers(COUNT, COUNT, 0), acc, types(len(acc)), False, PER_STRIP
    )

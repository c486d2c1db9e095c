"""From a strip's record to the matrix units' operand, two weights at a time. `D` is a `shared.lowbit.Decoding`.

Each pair works out its own scale and zero point from the record's words, and the assembler merges what is the same.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _loading(is_global: bool, size: int, offset: int) -> str:
    count = max(1, size // 4)
    words = ", ".join(f"${each}" for each in range(count))
    kind = "u16" if size == 2 else "b32" if size == 4 else f"v{count}.b32"
    access = f"{kind} {words if count == 1 else f'{{{words}}}'}, [${count} + {offset}]"
    if not is_global:
        return f"ld.shared.{access};"
    return (
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        f" ld.global.L1::no_allocate.L2::cache_hint.{access}, policy; }}"
    )


@gluon.constexpr_function
def registers(kind: str, count: int, inputs: str) -> str:
    return ",".join([f"={kind}"] * count + [inputs, "~{memory}"])


@gluon.constexpr_function
def types(dtype: Any, count: int) -> tuple[Any, ...]:
    return (dtype,) * count


@gluon.jit
def _load(address: gl.tensor, OFFSET: gl.constexpr, SIZE: gl.constexpr) -> gl.tuple:
    """As words. A 64-bit address is of global memory that is read once, and any other is of shared memory."""
    IS_GLOBAL: gl.constexpr = address.dtype.primitive_bitwidth == 64
    PIECE: gl.constexpr = min(SIZE, 16)
    COUNT: gl.constexpr = (PIECE + 3) // 4
    words = ()
    for piece in gl.static_range((SIZE + 15) // 16):
        words += gl.inline_asm_elementwise(
            _loading(IS_GLOBAL, PIECE, OFFSET + 16 * piece), registers("r", COUNT, "l" if IS_GLOBAL else "r"),
            [address], types(gl.int32, COUNT), False, 1,
        )  # fmt: skip
    return words


@gluon.jit
def load_record(record: gl.tensor, lane: gl.tensor, D: gl.constexpr) -> gl.tuple:
    """A lane's words: of its upper row, its lower row, the scales, and the zero points."""
    upper, lower = (), ()
    for chunk in gl.static_range(D.bits // 4):
        upper += _load(record + 16 * lane, 1024 * chunk, 16)
        lower += _load(record + 16 * lane, 1024 * chunk + 512, 16)
    scales, zeros = upper, upper
    if D.scale_size > 0 and D.lying_depth == 0:
        scales = _load(record + (lane >> 2) * (2 * D.groups * D.scale_size), D.scales_at, 2 * D.groups * D.scale_size)
    if D.has_zeros:
        zeros = _load(record + (lane >> 2) * (2 * D.groups), D.zeros_at, 2 * D.groups)
    return upper, lower, scales, zeros


@gluon.constexpr_function
def _decoding(decoding: Any, field: int, scale_byte: int, zero_byte: int) -> str:
    """$1 is the word of codes, $2 that of the scale, and $3 that of the zero point."""
    codes, scales, is_bf16 = decoding.codes, decoding.scales, decoding.element == "bf16"
    pair = "bf16x2" if is_bf16 else "f16x2"
    mantissa, bias = (7, 127) if is_bf16 else (10, 15)
    magic = (bias + mantissa) << mantissa  # Under this exponent an integer reads as itself plus a power of two.

    def both(half: int) -> str:
        return f"{half * 0x10001:#x}"

    def with_constant(operation: str, target: str, half: int) -> str:
        return f"mov.b32 c, {both(half)}; {operation}.rn.{pair} {target}, {target}, c;"

    def shifted(target: str, source: str, left: int) -> str:
        return f"{'shl' if left >= 0 else 'shr'}.b32 {target}, {source}, {abs(left)};"

    def minifloat(target: str, source: str, kind: str, field: int) -> str:
        """With its sign and its other bits in a 16-bit float's places, it reads as its value over a power of two."""
        bits, own_mantissa, own_bias = {"fp4": (4, 1, 1), "e4m3fn": (8, 3, 7), "e4m3fnuz": (8, 3, 8)}[kind]
        at, place = bits * field, mantissa - own_mantissa
        if kind == "e4m3fn" and not is_bf16:
            return (
                f"prmt.b32 t, {source}, 0, {0x20 + 0x11 * field}; mov.b32 {{l, h}}, t; cvt.rn.f16x2.e4m3x2 {target}, l;"
            )
        if kind == "fp4" and is_bf16:  # One product makes both copies of the field.
            placing = (
                f"shr.b32 t, {source}, {at & 8}; and.b32 t, t, {both(15 << at % 8)};"
                f" mul.lo.u32 t, t, {0x1040 >> at % 8}; and.b32 {target}, t, {both(0x81C0)};"
            )
        else:
            placing = (
                f"{shifted('t', source, place - at)} and.b32 t, t, {both((1 << bits - 1) - 1 << place)};"
                f" {shifted('u', source, 16 - bits - at)} lop3.b32 {target}, u, {both(0x8000)}, t, 0xea;"
            )
        return f"{placing} {with_constant('mul', target, 2 * bias - own_bias << mantissa)}"

    def integer() -> str:
        zero = "$3" if decoding.has_zeros else f"{0x01010101 << decoding.bits - 1:#x}"
        biased_zero = f"mov.b32 z, {zero}; prmt.b32 z, z, {magic >> 8}, {0x4040 + 0x101 * zero_byte};"
        if codes == "int8" and is_bf16:  # The top bit does not fit, and doubles a second 128.
            return (
                f"shr.b32 t, $1, {8 * field}; lop3.b32 v, t, {both(127)}, {both(magic)}, 0xea;"
                f" lop3.b32 u, t, {both(128)}, {both(magic)}, 0xea; {with_constant('sub', 'u', 0x4380)}"
                f" mov.b32 z, {zero}; prmt.b32 z, z, 0, {0x4440 + zero_byte}; cvt.rn.f32.u32 f, z;"
                " cvt.rn.bf16x2.f32 z, f, f; add.rn.bf16x2 v, v, u; sub.rn.bf16x2 v, v, z;"
            )
        if codes == "int8":
            biased = f"prmt.b32 v, $1, {magic >> 8}, {0x4240 + 0x101 * field};"
        elif field % 2 and not is_bf16:  # An fp16 has room for the next four bits too, as their value plus 64.
            biased = f"shr.b32 t, $1, {4 * field - 4}; lop3.b32 v, t, {both(0xF0)}, {both(0x5400)}, 0xea;"
            biased_zero += with_constant("sub", "z", 0x6380)  # 960
        else:
            biased = f"shr.b32 t, $1, {4 * field}; lop3.b32 v, t, {both(15)}, {both(magic)}, 0xea;"
        return f"{biased} {biased_zero} sub.rn.{pair} v, v, z;"

    def widened(low: str, high: str, source: str, kind: str) -> str:
        if kind == "bf16":
            return f"shl.b32 t, {source}, 16; mov.b32 {low}, t; and.b32 t, {source}, 0xffff0000; mov.b32 {high}, t;"
        return f"mov.b32 {{l, h}}, {source}; cvt.f32.f16 {low}, l; cvt.f32.f16 {high}, h;"

    def scaled() -> str:
        in_each_half = f"prmt.b32 s, $2, 0, {0x4040 + 0x101 * scale_byte};"
        if scales == "none":
            return "mov.b32 $0, v;"
        if scales == decoding.element:
            scale = f"prmt.b32 s, $2, 0, {0x1010 + 0x1111 * scale_byte};"
        elif scales == "e4m3fn":
            scale = f"{in_each_half} {minifloat('s', 's', scales, 0)}"
        elif scales == "e8m0" and is_bf16:  # The least of them is subnormal.
            scale = f"{in_each_half} shl.b32 s, s, 7; mov.b32 c, {both(64)}; max.bf16x2 s, s, c;"
        else:  # The 16-bit type cannot hold this scale.
            if scales == "e8m0":
                scale = f"prmt.b32 s, $2, 0, {0x4440 + scale_byte}; shl.b32 s, s, 23; max.u32 s, s, {1 << 22};"
                scale += " mov.b32 f, s;"
            else:
                names = ("a", "f") if scale_byte else ("f", "a")
                scale = "mov.b32 f, $2;" if scales == "fp32" else widened(*names, "$2", scales)
            return (
                f"{scale} {widened('a', 'b', 'v', decoding.element)} mul.rn.f32 a, a, f; mul.rn.f32 b, b, f;"
                f" cvt.rn.{pair}.f32 $0, b, a;"
            )
        return f"{scale} mul.rn.{pair} $0, v, s;"

    values = integer() if codes.startswith("int") else minifloat("v", "$1", codes, field)
    return f"{{ .reg .b32 v, s, z, t, u, c; .reg .b16 l, h; .reg .f32 a, b, f; {values} {scaled()} }}"


@gluon.jit
def fragment(record: gl.tuple, BLOCK: gl.constexpr, D: gl.constexpr) -> gl.tuple:
    """The four registers of a record's `BLOCK`-th 16 elements of K.

    It is not pure, so that it stays behind the wait for any product that still reads those registers.
    """
    FIELDS: gl.constexpr = 16 // D.bits
    pairs = ()
    for register in gl.static_range(4):
        pairs += (_pair(record, 2 * BLOCK + register // 2, register % 2, FIELDS, D),)  # type: ignore[assignment]
    return pairs


@gluon.jit
def _pair(record: gl.tuple, RUN: gl.constexpr, ROW: gl.constexpr, FIELDS: gl.constexpr, D: gl.constexpr) -> gl.tensor:
    FACTOR: gl.constexpr = 8 * RUN // D.depth * 2 + ROW
    SCALE: gl.constexpr = FACTOR * D.scale_size
    ZERO: gl.constexpr = FACTOR if D.has_zeros else 0
    words = record[ROW][RUN // FIELDS], record[2][SCALE // 4], record[3][ZERO // 4]
    return gl.inline_asm_elementwise(
        _decoding(D, RUN % FIELDS, SCALE % 4, ZERO % 4), "=r,r,r,r", words, gl.int32, False, 1
    )

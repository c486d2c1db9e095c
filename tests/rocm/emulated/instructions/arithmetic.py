"""Arithmetic with DPP or in 16 bits, which tinygrad gets wrong, and FMA, which it leaves to clang to fuse."""

import operator

import numpy as np

from .lanes import through_dpp
from .numbers import bf16_codes, decoded, fused
from .registry import implements

_TYPES = {
    "f32": np.float32, "i32": np.int32, "u32": np.uint32, "b32": np.uint32,
    "f16": np.float16, "i16": np.int16, "u16": np.uint16, "b16": np.uint16,
}  # fmt: skip
_OPERATIONS = {
    "mov": lambda a: a, "add": operator.add, "sub": operator.sub, "subrev": lambda a, b: b - a,
    "mul": operator.mul, "mul_lo": operator.mul, "max": np.fmax, "min": np.fmin,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "lshlrev": lambda a, b: b << a % (8 * b.itemsize), "lshrrev": lambda a, b: b >> a % (8 * b.itemsize),
    "ashrrev": lambda a, b: b >> a % (8 * b.itemsize),
    "add3": lambda *three: np.add.reduce(three, dtype=np.uint32), "or3": lambda *three: np.bitwise_or.reduce(three),
    "max3": lambda *three: np.fmax.reduce(three), "min3": lambda *three: np.fmin.reduce(three),
}  # fmt: skip
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ANY_OPERATION = "|".join(_OPERATIONS)


def source(wave, operand, kind, words=None):
    """An operand's value in each lane, after its modifiers."""
    dtype = np.dtype(_TYPES[kind])
    if operand.kind == "constant" and isinstance(operand.value, float) and dtype.itemsize == 2:
        values = np.full(wave.lanes, operand.value, np.float16).view(dtype)
    else:
        words = wave.word(operand) if words is None else words
        values = (words >> 16 * (operand.half == "h")).astype(f"u{dtype.itemsize}").view(dtype)
    values = np.abs(values) if operand.absolute else values
    return -values if operand.negated else values


def write_result(wave, instruction, values, lanes=None):
    """On gfx9, a result of 16 bits clears the upper half."""
    if instruction.modifiers.keys() & {"clamp", "mul", "div"}:
        raise NotImplementedError("output modifiers")
    wave.write(instruction.operands[0], values.view(f"u{values.itemsize}").astype(np.uint32), lanes)


@implements(rf"v_({_ANY_OPERATION})(?:_nc|_num)?_([fiub]32)_dpp")
def with_dpp(wave, instruction, operation, kind):
    first, *others = instruction.operands[1:]
    words, lanes = through_dpp(wave, instruction, wave.word(first))
    values = source(wave, first, kind, words), *(source(wave, each, kind) for each in others)
    write_result(wave, instruction, _OPERATIONS[operation](*values), lanes)


# tinygrad takes v128 and above for the upper halves of other registers here, as they are from gfx11 on.
@implements(rf"v_({_ANY_OPERATION})_([fiub]16)", "gfx9")
def in_16_bits(wave, instruction, operation, kind):
    write_result(
        wave, instruction, _OPERATIONS[operation](*(source(wave, each, kind) for each in instruction.operands[1:]))
    )


@implements(r"v_cmp_(eq|ne|lt|le|gt|ge)_([iu]16)", "gfx9")
def compare_16_bits(wave, instruction, relation, kind):
    target, *sources = instruction.operands
    wave.set_mask(target.first, _COMPARISONS[relation](*(source(wave, each, kind) for each in sources)) & wave.active)


@implements(r"v_cvt_(f16|f32)_(f32|f16|[iu]16)", "gfx9")
def convert_16_bits(wave, instruction, result, kind):
    write_result(wave, instruction, source(wave, instruction.operands[1], kind).astype(_TYPES[result]))


@implements(r"v_fma(c?)_f32")
def multiply_add(wave, instruction, accumulates):
    target, *sources = instruction.operands
    values = (source(wave, each, "f32") for each in sources + [target] * bool(accumulates))
    write_result(wave, instruction, fused(*values).astype(np.float32))


@implements(r"v_ma(c|d)_f32", "gfx90a")
def multiply_then_add(wave, instruction, last):
    """It rounds twice, and takes subnormal numbers for zero."""

    def flushed(values):
        return np.where(np.abs(values) < np.finfo(np.float32).tiny, values * 0, values)

    target, *sources = instruction.operands
    a, b, c = (flushed(source(wave, each, "f32")) for each in sources + [target] * (last == "c"))
    write_result(wave, instruction, flushed(flushed(a * b) + c))


@implements("v_dot2_bf16_bf16")
def dot_in_bf16(wave, instruction):
    """Two pairs, and half of the third source, give half of the result. Triton 3.8 and earlier multiply bf16 so."""
    if any(each.negated or each.absolute or isinstance(each.value, float) for each in instruction.operands):
        raise NotImplementedError("modifiers, and constants other than integers")
    target, *sources = instruction.operands
    a, b, c = (decoded(wave.bytes_of(each), "bf16", wave.arch) for each in sources)
    total = (a * b).sum(1) + c[:, int(instruction.bit("op_sel", 2) or sources[2].half == "h")]
    shift = 16 * (instruction.bit("op_sel", 3) or target.half == "h")
    wave.write(target, wave.word(target) & 0xFFFF0000 >> shift | bf16_codes(total.astype(np.float32)) << shift)

"""Conversions to and from fp8, fp4 and bf16. What "fp8" means depends on the card."""

import re

import numpy as np

from .arithmetic import source
from .numbers import FP4, bf16_codes, fp8_codes, fp8_of
from .registry import implements


@implements("s_setreg_imm32_b32")
def set_mode(wave, instruction):
    """Only FP16_OVFL, which makes conversions to fp8 saturate. How instructions are scheduled has no effect here."""
    if "SCHED_MODE" in instruction.text:
        return
    if not any(re.fullmatch(r"hwreg\(HW_REG_(WAVE_)?MODE, 23, 1\)", each) for each in instruction.modifiers):
        raise NotImplementedError("other modes")
    wave.saturates = bool(instruction.operands[0].value & 1)


def _scale(wave, instruction):
    """Only the exponent of the last operand counts."""
    exponents = wave.word(instruction.operands[-1]) >> 23 & 255
    return np.where(exponents == 255, np.nan, 2.0 ** (exponents - 127.0))


def _write_widened(wave, target, values, kind):
    words = values.astype(np.float32)
    if kind != "f32":
        low, high = bf16_codes(words) if kind == "bf16" else words.astype(np.float16).view(np.uint16).astype(np.uint32)
        words = low | high << 16
    wave.write(target, words)


@implements(r"v_cvt_(scalef32_)?(pk_)?(f32|f16|bf16)_fp8(?:_sdwa)?")
def from_fp8(wave, instruction, is_scaled, is_pair, result):
    """Of the source's four bytes it takes one, or the lower or upper two."""
    (target, data), modifiers, count = instruction.operands[:2], instruction.modifiers, 2 if is_pair else 1
    if selected := modifiers.get("src0_sel"):
        first = {"BYTE": 1, "WORD": 2}[selected[:4]] * int(selected[-1]) if selected != "DWORD" else 0
    elif is_pair:
        first = 2 * (instruction.bit("op_sel", 0) or data.half == "h")
    else:
        first = modifiers.get("byte_sel", instruction.bit("op_sel", 0) + 2 * instruction.bit("op_sel", 1))
    values = fp8_of(wave.arch)[wave.bytes_of(data)[:, first : first + count].T]
    _write_widened(wave, target, values * _scale(wave, instruction) if is_scaled else values, result)


@implements(r"v_cvt_scalef32_pk_(f32|f16|bf16)_fp4")
def from_fp4(wave, instruction, result):
    """The two values in the byte that op_sel names."""
    target, data, _ = instruction.operands
    pairs = wave.bytes_of(data)[:, instruction.bit("op_sel", 0) + 2 * instruction.bit("op_sel", 1)]
    _write_widened(wave, target, FP4[[pairs & 15, pairs >> 4]] * _scale(wave, instruction), result)


@implements(r"v_cvt_(scalef32_)?pk_fp8_f32")
def to_fp8(wave, instruction, is_scaled):
    """Two values, divided by the scale, go to one half of the register."""
    target, *sources = instruction.operands
    values = np.array([source(wave, each, "f32") for each in sources[:2]], np.float64)
    low, high = fp8_codes(
        values / _scale(wave, instruction) if is_scaled else values, fp8_of(wave.arch), wave.saturates
    )
    shift = 16 * (instruction.bit("op_sel", len(sources)) or target.half == "h")
    wave.write(target, wave.word(target) & 0xFFFF0000 >> shift | (low | high << 8) << shift)


@implements("v_cvt_pk_bf16_f32")
def to_bf16(wave, instruction):
    target, *sources = instruction.operands
    low, high = (bf16_codes(source(wave, each, "f32")) for each in sources)
    wave.write(target, low | high << 16)

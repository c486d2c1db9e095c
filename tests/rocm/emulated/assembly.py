"""One line of LLVM's assembly for AMD GPUs, as data."""

import functools
import re
from typing import NamedTuple

# Scalar registers by their numbers in an instruction. That of m0 is gfx9's, which alone uses it here.
VCC, M0, EXEC = 106, 124, 126
_NAMED = {
    "vcc": (VCC, 2), "vcc_lo": (VCC, 1), "vcc_hi": (VCC + 1, 1), "m0": (M0, 1),
    "exec": (EXEC, 2), "exec_lo": (EXEC, 1), "exec_hi": (EXEC + 1, 1),
}  # fmt: skip
TEMPORARIES, ACCUMULATORS = 108, 256  # where ttmp0 lies among the scalar registers, and a0 among the vector ones
_REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)|\[(\d+):(\d+)\])(?:\.([lh]))?")
_WORD = re.compile(r"(?:[^\s,\[(]|\[[^\]]*\]|\([^)]*\))+")


class Operand(NamedTuple):
    kind: str  # "vector", "scalar", "constant", or "off"
    first: int = 0
    count: int = 1
    value: int | float = 0
    half: str | None = None  # "l" or "h", for 16 bits of a register
    negated: bool = False
    absolute: bool = False
    extended: bool = False


class Instruction(NamedTuple):
    name: str  # without the suffix that names its encoding
    operands: tuple[Operand, ...]
    modifiers: dict  # "offset:16" is {"offset": 16}, and "glc" is {"glc": True}
    text: str

    def bit(self, modifier, position, default=0):
        """Of a modifier that is a list, such as `op_sel`."""
        bits = self.modifiers.get(modifier, ())
        return bits[position] if position < len(bits) else default


@functools.lru_cache(1 << 16)
def parse(text):
    name, *words = _WORD.findall(text)
    operands, modifiers = [], {}
    for word in words:
        if operand := _operand(word):
            operands.append(operand)
        else:
            key, _, value = word.partition(":")
            modifiers[key] = _setting(value)
    return Instruction(re.sub("_e(32|64)", "", name), tuple(operands), modifiers, text)


@functools.cache
def _operand(word):
    if word in ("off", "null"):
        return Operand("off")
    if word in _NAMED:
        return Operand("scalar", *_NAMED[word])
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", word):
        return Operand("constant", value=int(word, 0))
    if re.fullmatch(r"-?\d+\.\d+", word):
        return Operand("constant", value=float(word))
    for pattern, flag in ((r"-(.+)|neg\((.+)\)", "negated"), (r"\|(.+)\|", "absolute"), (r"sext\((.+)\)", "extended")):
        if found := re.fullmatch(pattern, word):
            return _operand(found[found.lastindex])._replace(**{flag: True})
    if found := _REGISTER.fullmatch(word):
        bank, only, first, last, half = found.groups()
        start = {"a": ACCUMULATORS, "ttmp": TEMPORARIES}.get(bank, 0) + int(only or first)
        return Operand(
            "vector" if bank in "va" else "scalar", start, 1 if only else int(last) - int(first) + 1, 0, half
        )
    return None


def _setting(value):
    if value.startswith("["):
        return tuple(int(each) for each in value[1:-1].split(","))
    return int(value, 0) if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", value) else value or True

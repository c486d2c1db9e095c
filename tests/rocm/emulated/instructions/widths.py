"""How the bytes of a load or store lie in registers, by the end of the instruction's name."""

import functools
import re
from typing import NamedTuple

import numpy as np

_OLDER_NAMES = {
    "byte": "b8", "ubyte": "u8", "sbyte": "i8", "short": "b16", "ushort": "u16", "sshort": "i16",
    "dword": "b32", "dwordx2": "b64", "dwordx3": "b96", "dwordx4": "b128", "dwordx8": "b256", "dwordx16": "b512",
}  # fmt: skip


class Width(NamedTuple):
    size: int  # in bytes
    is_signed: bool
    half: str | None  # "l" or "h", if it moves half a register

    def stored(self, wave, operand):
        start = 2 * (self.half == "h")
        return wave.bytes_of(operand)[:, start : start + self.size]

    def load(self, wave, operand, rows):
        """`rows` has the bytes of every lane."""
        if self.size >= 4:
            return wave.write(operand, rows.view(np.uint32).T)
        words = rows.view(f"{'i' if self.is_signed else 'u'}{self.size}").T.astype(np.uint32)
        if self.half:
            # With ECC, which CDNA's cards have, the other half is cleared.
            old = 0 if wave.arch.startswith("gfx9") else wave.read(operand)
            words = old & 0xFFFF | words << 16 if self.half == "h" else old & 0xFFFF0000 | words & 0xFFFF
        return wave.write(operand, words)


@functools.cache
def width_of(suffix):
    half = "h" if "d16_hi" in suffix else "l" if "d16" in suffix else None
    name = re.sub("_?d16(_hi)?_?", "", suffix)
    name = _OLDER_NAMES.get(name, name)
    return Width(int(name[1:]) // 8, name[0] == "i", half)


def gathered(memory, addresses, size, lanes):
    """A row of bytes for each lane, which is zero in all but `lanes`."""
    if np.count_nonzero(lanes) == len(lanes):
        return memory.read(addresses, size)
    rows = np.zeros((len(addresses), size), np.uint8)
    rows[lanes] = memory.read(addresses[lanes], size)
    return rows

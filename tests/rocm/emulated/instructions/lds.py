"""Reads and writes of LDS."""

import numpy as np

from .registry import implements
from .widths import gathered, width_of

_TWO = r"(?:2|_2addr)(st64|_stride64)?_(b32|b64)"


def _address(wave, instruction, operand, offset="offset", unit=1):
    return (wave.number(operand) + instruction.modifiers.get(offset, 0) * unit) % 2**32


def _two_addresses(wave, instruction, operand, is_strided, size):
    return [
        _address(wave, instruction, operand, name, size * (64 if is_strided else 1)) for name in ("offset0", "offset1")
    ]


@implements(r"ds_read_b64_tr_b(8|16)")
def read_transposed(wave, instruction, bits):
    """Every 16 lanes read a matrix of 16 columns, 8 bytes each and row after row. Each then gets a column."""
    target, place = instruction.operands
    if not wave.active.all():
        raise NotImplementedError("a transposing read with lanes turned off")
    elements = wave.lds.read(_address(wave, instruction, place), 8).view(f"u{int(bits) // 8}")
    columns = np.ascontiguousarray(elements.reshape(4, -1, 16).transpose(0, 2, 1))
    wave.write(target, columns.reshape(64, -1).view(np.uint32).T)


@implements(rf"ds_(?:read|load){_TWO}")
def read_two(wave, instruction, is_strided, suffix):
    (target, place), size = instruction.operands, width_of(suffix).size
    addresses = _two_addresses(wave, instruction, place, is_strided, size)
    wave.write(target, np.hstack([gathered(wave.lds, each, size, wave.active) for each in addresses]).view(np.uint32).T)


@implements(rf"ds_(?:write|store){_TWO}")
def write_two(wave, instruction, is_strided, suffix):
    (place, *data), width = instruction.operands, width_of(suffix)
    for addresses, each in zip(_two_addresses(wave, instruction, place, is_strided, width.size), data, strict=True):
        wave.lds.write(addresses[wave.active], width.stored(wave, each)[wave.active])


@implements(r"ds_(?:read|load)_([biu]\d+(?:_d16(?:_hi)?)?)")
def read(wave, instruction, suffix):
    (target, place), width = instruction.operands, width_of(suffix)
    width.load(wave, target, gathered(wave.lds, _address(wave, instruction, place), width.size, wave.active))


@implements(r"ds_(?:write|store)_(b\d+(?:_d16_hi)?)")
def write(wave, instruction, suffix):
    place, data = instruction.operands
    wave.lds.write(_address(wave, instruction, place)[wave.active], width_of(suffix).stored(wave, data)[wave.active])

"""Loads, stores and atomics in device memory and scratch. Each is complete when the next instruction starts."""

import numpy as np

from ..assembly import M0, Operand
from .registry import implements
from .widths import gathered, width_of


@implements(r"buffer_(inv|wbl2|wbinvl1\w*|gl[01]_inv)|global_(inv|wb)|s_dcache_\w+")
def cache_control(wave, instruction, *_):
    """There are no caches."""


@implements(r"s_load_(\w+)")
def scalar_load(wave, instruction, suffix):
    target, base, offset = instruction.operands
    width, address = width_of(suffix), wave.number(base)[:1] + instruction.modifiers.get("offset", 0)
    address += offset.value if offset.kind in ("constant", "off") else wave.number(offset)[:1]
    size = min(width.size, 4)
    data = wave.memory.read(address & -size, width.size)[0]
    wave.s[target.first : target.first + target.count] = data.view(f"{'i' if width.is_signed else 'u'}{size}")


def _in_buffer(wave, instruction, size):
    """Each lane's address, and for each of its words whether that is within the buffer's range."""
    *_, lane_offset, descriptor, wave_offset = instruction.operands
    low, high, records, _ = map(int, wave.s[descriptor.first : descriptor.first + 4])
    if high >> 30 or "idxen" in instruction.modifiers:
        raise NotImplementedError("swizzled and indexed buffers")
    offsets = np.full(wave.lanes, instruction.modifiers.get("offset", 0))
    if "offen" in instruction.modifiers:
        offsets = (offsets + wave.word(lane_offset)) % 2**32
    offsets = offsets + wave.number(wave_offset)  # It counts towards the range, and does not wrap.
    ends = offsets[:, None] + np.arange(min(size, 4), size + 1, 4)
    return (low | (high & 0xFFFF) << 32) + offsets, (ends <= records) & wave.active[:, None]


def _to_lds(wave, instruction, rows):
    """Lanes lie one after another from M0, whatever their addresses in memory."""
    if rows.shape[1] not in (4, 16):
        raise NotImplementedError("loading other than 4 or 16 bytes to LDS")
    start = int(wave.s[M0]) % 2**18 + instruction.modifiers.get("offset", 0)
    wave.lds.write((start + wave.lane * rows.shape[1])[wave.active], rows[wave.active])


@implements(r"buffer_(load|store)_(\w+)")
def buffer_access(wave, instruction, verb, suffix):
    """Words beyond the range read as zero, and are not written."""
    width = width_of(suffix)
    addresses, inside = _in_buffer(wave, instruction, width.size)
    piece = min(width.size, 4)
    addresses = (addresses[:, None] + np.arange(0, width.size, 4))[inside]
    if verb == "store":
        return wave.memory.write(
            addresses, width.stored(wave, instruction.operands[0]).reshape(*inside.shape, -1)[inside]
        )
    rows = np.zeros((wave.lanes, width.size), np.uint8)
    rows.reshape(*inside.shape, piece)[inside] = wave.memory.read(addresses, piece)
    if "lds" in instruction.modifiers:
        return _to_lds(wave, instruction, rows)
    return width.load(wave, instruction.operands[0], rows)


def _addresses(wave, instruction, *parts):
    return sum(map(wave.number, parts)) + instruction.modifiers.get("offset", 0)


@implements(r"global_load_lds_(\w+)")
def global_to_lds(wave, instruction, suffix):
    addresses = _addresses(wave, instruction, *instruction.operands)
    _to_lds(wave, instruction, gathered(wave.memory, addresses, width_of(suffix).size, wave.active))


@implements(r"(global|scratch)_(load|store)_(\w+)")
def plain_access(wave, instruction, space, verb, suffix):
    first, second, base = instruction.operands
    data, place = (first, second) if verb == "load" else (second, first)
    width, memory, addresses = width_of(suffix), wave.memory, _addresses(wave, instruction, place, base)
    if space == "scratch":
        memory, addresses = wave.scratch, addresses + wave.lane * (len(wave.scratch.bytes) // wave.lanes)
    if verb == "load":
        width.load(wave, data, gathered(memory, addresses, width.size, wave.active))
    else:
        memory.write(addresses[wave.active], width.stored(wave, data)[wave.active])


@implements(r"(global|buffer)_atomic_add(?:_u32)?")
def atomic_add(wave, instruction, space):
    """Lanes take their turns in order. The old value is returned only if the instruction asks for it."""
    if space == "buffer":
        result = data = instruction.operands[0]
        addresses, inside = _in_buffer(wave, instruction, 4)
    else:
        result, place, data, base = (Operand("off"), *instruction.operands)[-4:]
        addresses, inside = _addresses(wave, instruction, place, base), wave.active
    added, old = wave.word(data), np.zeros(wave.lanes, np.uint32)
    for lane in np.flatnonzero(inside):
        own = slice(lane, lane + 1)
        old[own] = wave.memory.read(addresses[own], 4).view(np.uint32)[0]
        wave.memory.write(addresses[own], (old[own] + added[own]).view(np.uint8)[None])
    if instruction.modifiers.keys() & {"sc0", "glc"} or "RETURN" in instruction.modifiers.get("th", ""):
        wave.write(result, old)

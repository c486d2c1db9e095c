"""Moves between a wave's lanes."""

import re

import numpy as np

from .registry import implements


def _fetched(wave, words, sources):
    """A lane that is turned off gives zero."""
    return np.where(wave.active[sources], words[sources], 0)


@implements("ds_bpermute_b32")
def backward_permute(wave, instruction):
    target, place, data = instruction.operands
    sources = (wave.number(place) + instruction.modifiers.get("offset", 0)) // 4 % wave.lanes
    wave.write(target, _fetched(wave, wave.word(data), sources))


@implements("ds_swizzle_b32")
def swizzle(wave, instruction):
    target, data = instruction.operands
    mode, *settings = re.findall(r"\w+", instruction.modifiers["offset"])[1:]
    lane = wave.lane
    if mode == "QUAD_PERM":
        sources = lane & ~3 | np.array(settings, int)[lane % 4]
    elif mode in ("SWAP", "REVERSE"):
        sources = lane ^ int(settings[0]) - (mode == "REVERSE")
    elif mode == "BROADCAST":
        sources = lane & -int(settings[0]) | int(settings[1])
    elif mode == "BITMASK_PERM":  # Each of five bits is cleared, set, preserved or inverted.
        kept, flipped = (int("".join(str(int(each in these)) for each in settings[0]), 2) for these in ("pi", "1i"))
        sources = (lane & (kept | 32)) ^ flipped
    else:
        raise NotImplementedError(mode)
    wave.write(target, _fetched(wave, wave.word(data), sources))


@implements(r"v_permlane(16|32)_swap_b32")
def swap_rows(wave, instruction, size):
    """The first register's odd runs of lanes change places with the second one's even runs."""
    first, second = (wave.word(each).reshape(-1, int(size)) for each in instruction.operands)
    first[1::2], second[0::2] = second[0::2].copy(), first[1::2].copy()
    for operand, words in zip(instruction.operands, (first, second), strict=True):
        wave.write(operand, words.reshape(-1))


@implements(r"v_permlane(x?)16_b32")
def permute_rows(wave, instruction, crosses):
    """Sixteen digits say which lane of its own row, or of the other row, each lane reads."""
    target, data, low, high = instruction.operands
    digits = (np.where(wave.lane % 16 < 8, wave.word(low), wave.word(high)) >> 4 * (wave.lane % 8)) % 16
    sources = (wave.lane & 16 ^ 16 * bool(crosses)) + digits
    is_valid = wave.active[sources] | bool(instruction.bit("op_sel", 0))
    written = wave.active & (is_valid | bool(instruction.bit("op_sel", 1)))
    wave.write(target, np.where(is_valid, wave.word(data)[sources], 0), written)


@implements("v_readfirstlane_b32")
def read_first_lane(wave, instruction):
    target, data = instruction.operands
    wave.s[target.first] = wave.word(data)[wave.active.argmax()]


def _dpp_sources(lane, control, setting):
    """The lane that each one reads, or -1."""
    row, place = lane & ~15, lane % 16
    if control == "quad_perm":
        return lane & ~3 | np.array(setting)[lane % 4]
    if control == "row_bcast":  # Lane 15 of each row goes to the next row, or lane 31 to the last two.
        return row - 1 if setting == 15 else np.where(lane < 32, -1, 31)
    within = {
        "row_shl": place + setting, "row_shr": place - setting, "row_ror": (place - setting) % 16,
        "row_mirror": place ^ 15, "row_half_mirror": place ^ 7, "row_xmask": place ^ setting,
        "row_share": 0 * place + setting, "row_newbcast": 0 * place + setting,
    }[control]  # fmt: skip
    return np.where((within >= 0) & (within < 16), row + within, -1)


def through_dpp(wave, instruction, words):
    """The first source as each lane sees it, and the lanes that write their result."""
    modifiers, lane = instruction.modifiers, wave.lane
    control = next(name for name in modifiers if name not in ("row_mask", "bank_mask", "bound_ctrl", "fi", "op_sel"))
    sources = _dpp_sources(lane, control, modifiers[control])
    is_valid = (sources >= 0) & (wave.active[sources] | ("fi" in modifiers))
    is_enabled = (modifiers["row_mask"] >> lane // 16) & (modifiers["bank_mask"] >> lane // 4 % 4) & 1 == 1
    return np.where(is_valid, words[sources], 0), wave.active & is_enabled & (is_valid | ("bound_ctrl" in modifiers))

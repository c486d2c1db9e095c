"""A wave on which the tests run single instructions. It needs no emulator."""

import numpy as np

from ..assembly import EXEC, parse
from ..memory import Memory
from ..wave import Wave
from . import implementation

SIZE = 4096


def bench(arch="gfx942"):
    """Its registers and memories hold random bits, and every lane is on."""
    random = np.random.default_rng(0)
    wave = Wave(
        arch, *(Memory(name, random.integers(256, size=SIZE, dtype=np.uint8)) for name in ("memory", "LDS", "scratch"))
    )
    wave.v[:] = random.integers(2**32, size=wave.v.shape)
    turn_on(wave, wave.lane >= 0)
    return wave


def turn_on(wave, lanes):
    wave.set_mask(EXEC, lanes)


def run(wave, text):
    """Returns the vector registers as they were."""
    before, instruction = wave.v.copy(), parse(text)
    with np.errstate(all="ignore"):
        implementation(instruction.name, wave.arch)(wave, instruction)
    return before


def bits(values, dtype=np.float32):
    return np.array(values, dtype).view(f"u{np.dtype(dtype).itemsize}")

"""A wave's registers, and the memories that it reaches."""

import functools

import numpy as np

from .assembly import ACCUMULATORS, EXEC

_SCALARS, _COUNTER = 260, 256  # tinygrad keeps the inline constants and the program counter behind the 128 real ones.
# What a register or LDS holds before it is written: NaN in fp32, bf16, fp16 and OCP's fp8, and no valid offset.
GARBAGE = 0xFFFFFFFF


def lanes_of(arch):
    return 64 if arch.startswith("gfx9") else 32


@functools.lru_cache(4096)
def _flags(mask):
    return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").astype(bool)


class Wave:
    def __init__(self, arch, memory=None, lds=None, scratch=None):
        self.arch, self.lanes = arch, lanes_of(arch)
        self.memory, self.lds, self.scratch = memory, lds, scratch
        self.lane = np.arange(self.lanes)
        self.saturates = False
        self.s = np.full(_SCALARS, GARBAGE, np.uint32)
        self.counter = memoryview(self.s[_COUNTER : _COUNTER + 2].view(np.uint64))  # the program's, as a list of one
        self.v = np.full((2 * ACCUMULATORS, self.lanes), GARBAGE, np.uint32)

    def mask(self, first):
        """Scalar registers as a flag for each lane."""
        return _flags(self.s[first : first + self.lanes // 32].tobytes())

    def set_mask(self, first, flags):
        self.s[first : first + self.lanes // 32] = np.packbits(flags, bitorder="little").view(np.uint32)

    @property
    def active(self):
        return self.mask(EXEC)

    def read(self, operand):
        """Words, by register and lane. They are a copy."""
        span = slice(operand.first, operand.first + operand.count)
        if operand.kind == "vector":
            return self.v[span].copy()
        if operand.kind == "scalar":
            return self.s[span, None].repeat(self.lanes, 1)
        is_float = isinstance(operand.value, float)
        return np.full(
            (1, self.lanes), np.float32(operand.value).view(np.uint32) if is_float else operand.value % 2**32, np.uint32
        )

    def word(self, operand):
        return self.read(operand)[0]

    def number(self, operand):
        """Of one register or a pair, for each lane, as an int64."""
        words = self.read(operand).astype(np.int64)
        return words[0] | words[1] << 32 if operand.count > 1 else words[0]

    def write(self, operand, words, lanes=None):
        """Only to active lanes, unless others are named."""
        target = self.v[operand.first : operand.first + operand.count]
        np.copyto(target, words.view(np.uint32), where=self.active if lanes is None else lanes)

    def bytes_of(self, operand):
        """A row for each lane."""
        return np.ascontiguousarray(self.read(operand).T).view(np.uint8)

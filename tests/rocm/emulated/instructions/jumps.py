"""Jumps to an address in registers. The program counter has already moved to the next instruction."""

from .registry import implements


@implements(r"s_(get|set|swap)pc_b64")
def jump(wave, instruction, verb):
    here = wave.counter[0]
    if verb != "get":
        wave.counter[0] = int(wave.number(instruction.operands[-1])[0])
    if verb != "set":
        wave.s[instruction.operands[0].first :][:2] = here % 2**32, here >> 32

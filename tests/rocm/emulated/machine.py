"""Runs a grid: one workgroup after another, and within it each wave in turn as far as its next barrier."""

import ctypes
import itertools
import struct

import numpy as np

from . import borrowed
from .assembly import EXEC, TEMPORARIES, parse
from .instructions import implementation
from .memory import Fault, HostMemory, Memory
from .wave import GARBAGE, Wave, lanes_of

_BARRIER, _END = object(), object()
_PAUSES = {"s_barrier": _BARRIER, "s_barrier_wait": _BARRIER, "s_endpgm": _END}
_MOST_STEPS = 2_000_000  # between two barriers
_USER_WORDS = 4, 2, 2, 2, 2, 2, 1  # of each thing that a kernel's properties can ask for, in order
_PACKET, _ARGUMENTS = 1, 3
_PRELOADING_BYTES = 256  # of code that loads the arguments where the firmware has not


def _with_hidden(kernel, given, grid, block, lds_bytes):
    """The arguments in memory, with those that the runtime adds."""
    hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": lds_bytes}
    for axis, count, size in zip("xyz", grid, block, strict=True):
        hidden |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
    # Scalar loads may round their size up.
    arguments = ctypes.create_string_buffer(given, max(len(given), kernel.argument_bytes) + 64)
    for offset, size, kind in kernel.arguments:
        if kind in hidden:
            arguments[offset : offset + size] = hidden[kind].to_bytes(size, "little")
    return arguments


class Program(dict):
    """A kernel's steps by address, each made when it is first reached."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __missing__(self, address):
        text, size = self.kernel.lines[address]
        if text.startswith(".long"):  # The disassembler may be older than Triton's compiler.
            text, size = borrowed.decoded(address, self.kernel.code.arch)
        instruction = parse(text)
        pause, own = _PAUSES.get(instruction.name), implementation(instruction.name, self.kernel.code.arch)

        def step(wave):
            wave.counter[0] += size
            if own:
                own(wave, instruction)
            return pause

        self[address] = step if pause or own else borrowed.step_for(instruction, address, size, self.kernel.code.arch)
        return self[address]

    @property
    def executed(self):
        """The names of the instructions that have run."""
        return {parse(self.kernel.lines[address][0]).name for address in self}

    def run(self, grid, block, lds_bytes, arguments, ranges, backwards=False):
        """`ranges` are the addresses that it may reach. With `backwards`, the last workgroup and wave go first."""
        kernel, order = self.kernel, -1 if backwards else 1
        arguments = _with_hidden(kernel, arguments, grid, block, lds_bytes)
        sizes = (count * size for count, size in zip(grid, block, strict=True))
        packet = ctypes.create_string_buffer(struct.pack("<6H3I", 0, 3, *block, 0, *sizes), 64)
        given = {_ARGUMENTS: arguments, _PACKET: packet}
        spans = [(ctypes.addressof(each), ctypes.addressof(each) + len(each)) for each in given.values()]
        memory = HostMemory([*ranges, *spans, kernel.code.span])
        user = []
        for bit, count in enumerate(_USER_WORDS):
            if kernel.properties >> bit & 1:
                user += divmod(ctypes.addressof(given[bit]), 2**32)[::-1] if bit in given else [0] * count
        user += [struct.unpack_from("<I", arguments, 4 * word)[0] for word in kernel.preloaded]
        x, y, z = np.indices(block[::-1]).reshape(3, -1)[::-1]
        threads = (x | y << 10 | z << 20).reshape(-1, lanes_of(kernel.code.arch))
        with np.errstate(all="ignore"):
            for group in list(itertools.product(*map(range, grid[::-1])))[::order]:
                lds = Memory("LDS", np.full(-(-(kernel.lds_bytes + lds_bytes) // 4), GARBAGE, np.uint32))
                waves = [self._wave(memory, lds, user, group[::-1], *each) for each in enumerate(threads)][::order]
                while waves:
                    waves = [wave for wave in waves if self._advance(wave) is _BARRIER]

    def _wave(self, memory, lds, user, group, number, threads):
        kernel = self.kernel
        scratch = np.full((len(threads), kernel.scratch_bytes // 4), GARBAGE, np.uint32)
        wave = Wave(kernel.code.arch, memory, lds, Memory("scratch", scratch))
        borrowed.prepare(wave)
        wave.counter[0] = kernel.entry + _PRELOADING_BYTES * bool(kernel.preloaded)
        wave.set_mask(EXEC, np.ones(wave.lanes, bool))
        wave.v[0], wave.s[: len(user)] = threads, user
        if wave.arch.startswith("gfx12"):
            wave.s[TEMPORARIES + 7 : TEMPORARIES + 10] = group[1] | group[2] << 16, number << 25, group[0]
        else:
            wanted = [index for axis, index in enumerate(group) if kernel.resources >> 7 + axis & 1]
            first = kernel.resources >> 1 & 31
            wave.s[first : first + len(wanted)] = wanted
        return wave

    def _advance(self, wave):
        counter = wave.counter
        try:
            for _ in range(_MOST_STEPS):
                if pause := self[address := counter[0]](wave):
                    return pause
            raise Fault("the wave does not end")
        except Exception as error:
            place = f"at `{self.kernel.lines[address][0]}` in {self.kernel.name}"
            raise (Fault if isinstance(error, Fault) else RuntimeError)(f"{error!r}, {place}") from error

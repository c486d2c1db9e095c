"""The one use of tinygrad: it compiles an instruction, from AMD's pseudocode, to a function of a wave's registers."""

import ctypes
import functools
import hashlib
import importlib
import operator
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np

from .assembly import ACCUMULATORS

VARIABLE = "TINYGRAD_DIR"
_FAMILIES = {"gfx9": "cdna", "gfx11": "rdna3", "gfx12": "rdna4"}
_TABLE = "aiter_gemm_instructions"
_ONLY_OURS = re.compile("mfma|wmma|dpp|permlane|_(fp|bf)[468]|^s_(buffer|store|atomic|setreg)")
_LIKE_NAMES = re.compile("_(e32|e64|sdwa|b32)|(fma|mad)(?=_mix)")
_CONDITION_CODE = 253
# By their operand numbers, from 128 and from 240.
_INTEGERS = np.array([*range(65), *range(-1, -17, -1)], np.int32)
_FLOATS = np.array([0.5, -0.5, 1, -1, 2, -2, 4, -4, 0.5 / np.pi], np.float32)


def why_absent():
    if not (folder := os.environ.get(VARIABLE)):
        return f"there is no emulator: set {VARIABLE} to a checkout of tinygrad"
    if not Path(folder, "test/mockgpu/amd/emu.py").exists():
        return f"there is no emulator: {VARIABLE} is {folder}, which has no test/mockgpu/amd/emu.py"
    missing = [tool for tool in ("clang", "llvm-objdump", "llvm-readelf") if not shutil.which(tool)]
    return f"the emulator needs {' and '.join(missing)} on PATH" if missing else None


@functools.cache
def _module(name="test.mockgpu.amd.emu"):
    os.environ["DEV"] = "CPU"
    sys.path.insert(0, os.environ[VARIABLE])
    return importlib.import_module(name)


@functools.cache
def _fingerprint():
    folder = Path(os.environ[VARIABLE], "test/mockgpu/amd")
    return hashlib.sha256(b"".join(each.read_bytes() for each in sorted(folder.glob("*.py")))).hexdigest()


def prepare(wave):
    """Lays out the wave as tinygrad's functions expect."""
    wave.s[128 : 128 + len(_INTEGERS)] = _INTEGERS
    wave.s[240 : 240 + len(_FLOATS)] = _FLOATS.view(np.uint32)
    wave.s[_CONDITION_CODE] = 0
    if wave.lanes == 32:
        wave.s[124] = 0  # null
    addresses = wave.s.ctypes.data, wave.v.ctypes.data, 0, 0, 0, wave.v[ACCUMULATORS:].ctypes.data
    wave.pointers = [ctypes.c_uint64(each) for each in addresses]


def _refusal(instruction, arch):
    """The forms that it would accept and get wrong, or that would reach memory unchecked."""
    name, operands = instruction.name, instruction.operands
    if not name.startswith(("s_", "v_")) or _ONLY_OURS.search(name):
        return "this kind of instruction"
    if instruction.modifiers.keys() & {"mul", "div"}:
        return "output modifiers"
    if "sdwa" in name and (any(each.negated or each.absolute for each in operands) or "_SEXT" in instruction.text):
        return "modifiers with SDWA"
    is_high = any(each.kind == "vector" and each.first >= 128 for each in operands)
    if arch.startswith("gfx9") and is_high and re.search(r"_[fiub]16\w*_e32", instruction.text):
        return "16 bits in v128 and above"
    return None


class _Forms:
    """What it has compiled for one mnemonic. A function serves all instructions that agree in the bits of its mask.

    They are kept in tinygrad's cache on disk, as compiling them all takes a minute.
    """

    def __init__(self, family, mnemonic, size):
        self._helpers = _module("tinygrad.helpers")
        self._family, self._key = family, f"{_fingerprint()} {family} {mnemonic} {size}"
        self._stored = self._helpers.diskcache_get(_TABLE, self._key) or []
        self._loaded = [self._load(*each) for each in self._stored]

    def step(self, address, bits):
        for base, mask, step in self._loaded:
            if bits & mask == base:
                return step
        runner, _ = _module()._decode_at(address, self._family)
        base, mask = next(
            each[1:3]
            for each in _module()._canonical_runner_cache
            if each[4][1] is runner[1] and bits & each[2] == each[1]
        )
        self._stored.append((base, mask, runner[0].to_elf(), runner[0].arg.globals))
        self._helpers.diskcache_put(_TABLE, self._key, self._stored)
        self._loaded.append(self._load(*self._stored[-1]))
        return self._loaded[-1][2]

    @staticmethod
    def _load(base, mask, binary, used):
        loaded = _module().Device["CPU"].runtime(binary)
        pick = operator.itemgetter(*used, 0)  # One too many, so that it always gives a tuple.
        return base, mask, lambda wave: loaded.fxn(*pick(wave.pointers))


_forms = functools.cache(_Forms)


def _family(arch):
    return next(name for start, name in _FAMILIES.items() if arch.startswith(start))


def decoded(address, arch):
    """An instruction's name and size, as tinygrad reads them."""
    found = _module().decode_inst(ctypes.string_at(address, 16), _family(arch))
    return found.op.name.lower(), found.size()


def step_for(instruction, address, size, arch):
    """`step(wave)`, which also moves the program counter on."""
    if reason := _refusal(instruction, arch):
        raise NotImplementedError(reason)
    # It decodes all of CDNA as gfx950, which gave some of gfx90a's numbers to other instructions.
    if arch == "gfx90a" and _LIKE_NAMES.sub("", decoded(address, arch)[0]) != _LIKE_NAMES.sub("", instruction.name):
        raise NotImplementedError(f"it would be taken for {decoded(address, arch)[0]}")
    bits = int.from_bytes(ctypes.string_at(address, size), "little")
    return _forms(_family(arch), instruction.text.partition(" ")[0], size).step(address, bits)

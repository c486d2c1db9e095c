"""Loads an AMD code object, as the HIP runtime would. LLVM's tools read its symbols, metadata and instructions."""

import ctypes
import re
import struct
import subprocess
import tempfile
from typing import NamedTuple

_LINE = re.compile(r"^\t(\S.*?) *// ([0-9A-F]{12}):((?: [0-9A-F]{8})+)", re.MULTILINE)
_ARGUMENT = re.compile(r"\.offset: +(\d+)\n(?:.*\n)*? +\.size: +(\d+)\n(?:.*\n)*? +\.value_kind: +(\w+)")
_LOADED_SEGMENT = 1


class Argument(NamedTuple):
    offset: int
    size: int
    kind: str


class Kernel(NamedTuple):
    name: str
    code: "CodeObject"
    entry: int  # an address in this process
    lines: dict  # by address, an instruction's text and size
    arguments: list[Argument]
    argument_bytes: int
    lds_bytes: int  # beyond those that a launch asks for
    scratch_bytes: int  # for each lane
    resources: int  # COMPUTE_PGM_RSRC2
    properties: int
    preloaded: range  # the words of the arguments that a wave finds in its registers
    most_threads: int


def image_at(address):
    """The ELF file that starts there. Its section headers come last."""
    headers, size, count = struct.unpack_from("<40xQ10xHH", ctypes.string_at(address, 64))
    return ctypes.string_at(address, headers + size * count)


class CodeObject:
    def __init__(self, image):
        self._image = image
        headers, size, count = struct.unpack_from("<32xQ14xHH", image)
        segments = [struct.unpack_from("<I4xQQ8xQQ", image, headers + size * each) for each in range(count)]
        segments = [each[1:] for each in segments if each[0] == _LOADED_SEGMENT]
        self._memory = ctypes.create_string_buffer(max(address + length for _, address, _, length in segments) + 64)
        for offset, address, stored, _ in segments:
            self._memory[address : address + stored] = image[offset : offset + stored]
        self.span = ctypes.addressof(self._memory), ctypes.addressof(self._memory) + len(self._memory)
        self._notes = self._read_by("llvm-readelf", "--file-header", "--dyn-syms", "--notes")
        self.arch = re.search(r"Flags:.*?(gfx\w+)", self._notes)[1]
        table = re.findall(r"^ *\d+: ([0-9a-f]{16}) .* (\S+)\.kd$", self._notes, re.MULTILINE)
        self._descriptors = {name: int(address, 16) for address, name in table}

    def __contains__(self, name):
        return name in self._descriptors

    def kernel(self, name):
        at, base = self._descriptors[name], self.span[0]
        lds, scratch, distance, resources, properties, preload = struct.unpack_from("<II8xq28xIHH", self._memory, at)
        entries = [each + struct.unpack_from("<16xq", self._memory, each)[0] for each in self._descriptors.values()]
        end = min((each for each in entries if each > at + distance), default=len(self._memory))
        listing = self._read_by("llvm-objdump", "-d", f"--start-address={at + distance}", f"--stop-address={end}")
        lines = {base + int(place, 16): (text, 4 * len(words.split())) for text, place, words in _LINE.findall(listing)}
        notes = next(
            each for each in self._notes.split("\n  - ") if re.search(rf"\.symbol: +'?{re.escape(name)}\.kd", each)
        )
        arguments = [Argument(int(offset), int(size), kind) for offset, size, kind in _ARGUMENT.findall(notes)]
        size, most = (
            int(re.search(rf"\.{key}_size: +(\d+)", notes)[1]) for key in ("kernarg_segment", "max_flat_workgroup")
        )
        preloaded = range(preload >> 7, (preload >> 7) + preload % 128)
        entry = base + at + distance
        return Kernel(name, self, entry, lines, arguments, size, lds, scratch, resources, properties, preloaded, most)

    def _read_by(self, *command):
        with tempfile.NamedTemporaryFile() as file:
            file.write(self._image)
            file.flush()
            return subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stdout

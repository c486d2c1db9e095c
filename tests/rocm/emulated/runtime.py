"""The part of HIP's C interface that our launcher calls, over the emulator. Device memory is host memory."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_void_p
from typing import NamedTuple

from aiter_gemm.kernels.launching.driver import HIP_MAX_SHARED

from .code_object import CodeObject, image_at
from .machine import Program
from .memory import Fault

_FAILED = 719  # hipErrorLaunchFailure
_SIGNATURES = {
    "ModuleLoadData": (POINTER(c_void_p), c_void_p),
    "ModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "ModuleUnload": (c_void_p,),
    "DeviceGetAttribute": (POINTER(c_int), c_int, c_void_p),  # The index of a CPU is None.
    "FuncGetAttribute": (POINTER(c_int), c_int, c_void_p),
    "ModuleLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p),
}


class Launched(NamedTuple):
    program: Program
    grid: tuple[int, int, int]


class Runtime:
    """Stands in for `ctypes.CDLL("libamdhip64.so")`. Its functions are C functions, and so get what HIP's would."""

    def __init__(self, arch):
        self.arch, self.lds_bytes = arch, (160 if arch == "gfx950" else 64) << 10
        self.allocations = {}  # for each pointer that a kernel may be given, the addresses that it may reach
        self.launches, self.backwards = [], False
        self._handles, self._complaint = [None], b""
        for name, types in _SIGNATURES.items():
            method = getattr(self, f"_{name}")
            setattr(
                self, f"hip{name}", CFUNCTYPE(c_int, *types)(lambda *given, method=method: self._status(method, given))
            )

    def __getitem__(self, name):
        return {"hipGetErrorString": lambda status: self._complaint}[name]

    def _status(self, method, given):
        try:
            method(*given)
        except Exception as error:  # It cannot pass through C.
            self._complaint = f"{type(error).__name__}: {error}".encode()
            return _FAILED
        return 0

    def _handle(self, thing):
        self._handles.append(thing)
        return len(self._handles) - 1

    def _ModuleLoadData(self, module, image):
        code = CodeObject(image_at(image))
        if code.arch != self.arch:
            raise Fault(f"the code is for {code.arch}")
        module[0] = self._handle(code)

    def _ModuleGetFunction(self, function, module, name):
        function[0] = self._handle(Program(self._handles[module].kernel(name.decode())))

    def _ModuleUnload(self, module):
        self._handles[module] = None

    def _DeviceGetAttribute(self, value, which, device):
        value[0] = {HIP_MAX_SHARED: self.lds_bytes}[which]

    def _FuncGetAttribute(self, value, which, function):
        value[0] = {0: self._handles[function].kernel.most_threads}[which]

    def _ModuleLaunchKernel(self, function, *rest):
        grid, block, (lds_bytes, _, parameters, _) = rest[:3], rest[3:6], rest[6:]
        program, ranges = self._handles[function], []
        kernel = program.kernel
        if 0 in grid or block[0] * block[1] * block[2] > kernel.most_threads or lds_bytes > self.lds_bytes:
            raise Fault(f"a grid of {grid} blocks of {block}, with {lds_bytes} bytes of LDS, is invalid")
        arguments = bytearray(kernel.argument_bytes)
        for position, (offset, size, kind) in enumerate(kernel.arguments):
            if not kind.startswith("hidden_"):
                arguments[offset : offset + size] = value = ctypes.string_at(parameters[position], size)
                if kind == "global_buffer" and any(value):
                    ranges.append(self.allocations[int.from_bytes(value, "little")])
        self.launches.append(Launched(program, grid))
        program.run(grid, block, lds_bytes, bytes(arguments), ranges, self.backwards)

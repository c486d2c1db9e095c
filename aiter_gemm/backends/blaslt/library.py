"""The ctypes binding to the functions that both BLASLt libraries have.

The libraries are column-major, so they compute `y.T = w @ x.T`: their A is our weights and their B our input.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any

import torch

from ...core.call import Call
from ...core.errors import Declined, NotDuringCapture
from ...core.scratch import WORKSPACE_BYTES

if TYPE_CHECKING:
    from .vendors import Vendor

Algorithm = ctypes.Array[c_uint64]
_P = c_void_p
_SIGNATURES: dict[str, list[Any]] = {
    "Create": [_P],
    "MatrixLayoutCreate": [_P, c_int, c_uint64, c_uint64, c_int64],
    "MatrixLayoutDestroy": [_P],
    "MatmulDescCreate": [_P, c_int, c_int],
    "MatmulDescDestroy": [_P],
    "MatmulDescSetAttribute": [_P, c_int, _P, c_size_t],
    "MatmulPreferenceCreate": [_P],
    "MatmulPreferenceDestroy": [_P],
    "MatmulPreferenceSetAttribute": [_P, c_int, _P, c_size_t],
    "MatmulAlgoGetHeuristic": [*[_P] * 7, c_int, _P, _P],
    "Matmul": [*[_P] * 14, c_size_t, _P],
}
_PREFERENCE_MAX_WORKSPACE = 1
_EPILOGUE_BIAS = 4
_ONE, _ZERO = c_float(1.0), c_float(0.0)
# Selection looks at whether a pointer is set and how it is aligned, and never follows it.
_STAND_IN_ADDRESS = 0x1010


class Library:
    def __init__(self, vendor: "Vendor", dll: ctypes.CDLL) -> None:
        self.vendor = vendor
        self.dll = dll
        self.functions: dict[str, Any] = {}
        for name, argtypes in {**_SIGNATURES, **vendor.signatures}.items():
            self.functions[name] = dll[vendor.prefix + name]
            self.functions[name].argtypes = argtypes
        # A descriptor holds the call's bias and scale pointers, and a product may be two kernels that share
        # the stream's workspace. So threads take turns.
        self.lock = threading.Lock()
        self._handles: dict[torch.device, c_void_p] = {}

    def check(self, name: str, *arguments: Any) -> None:
        """Calls a function that launches nothing."""
        if status := self.functions[name](*arguments):
            raise Declined(f"{self.vendor.prefix}{name} returned status {status}")

    def create(self, owner: object, kind: str, *arguments: Any) -> c_void_p:
        """A library object that lives as long as `owner`."""
        created = c_void_p()
        self.check(f"{kind}Create", byref(created), *arguments)
        weakref.finalize(owner, self.functions[f"{kind}Destroy"], created).atexit = False
        return created

    def handle(self, place: torch.device) -> c_void_p:
        with self.lock:
            if place not in self._handles:
                with torch.cuda.device(place):
                    if torch.cuda.is_current_stream_capturing():
                        raise NotDuringCapture(
                            f"{self.vendor.name} cannot start up during graph capture; call tgemm.warmup first"
                        )
                    handle = c_void_p()
                    self.check("Create", byref(handle))
                self._handles[place] = handle
            return self._handles[place]


class Product:
    """The library's description of one exact call."""

    def __init__(self, library: Library, call: Call) -> None:
        self.library = library
        self.handle = library.handle(call.place)
        vendor = library.vendor
        m, n, k = call.problem[:3]
        self.compute = vendor.compute_tf32 if call.problem.tf32 else vendor.compute_fp32
        self.types = [vendor.types[operand.dtype] for operand in (call.w, call.x, call.y, call.y)]
        w, x, y = (
            library.create(self, "MatrixLayout", vendor.types[operand.dtype], rows, columns, operand.strides[0])
            for operand, rows, columns in ((call.w, k, n), (call.x, k, m), (call.y, n, m))
        )
        self.layouts = w, x, y, y
        self.descriptor = library.create(self, "MatmulDesc", self.compute, vendor.types[torch.float32])
        self._set("transa", c_int(vendor.op_t))
        self._set("transb", c_int(vendor.op_n))
        if call.bias:
            self._set("epilogue", c_int(_EPILOGUE_BIAS))
            self._set("bias_type", c_int(vendor.types[call.bias.dtype]))
        # In the order of a launch's arguments: bias, scale_a, scale_b.
        given = {"bias_pointer": call.bias, "b_scale_pointer": call.scale_a, "a_scale_pointer": call.scale_b}
        self._pointers = [(slot, vendor.attributes[name]) for slot, name in enumerate(given) if given[name]]
        for name in filter(given.get, given):
            self._set(name, c_void_p(_STAND_IN_ADDRESS))

    def _set(self, attribute: str, value: Any) -> None:
        number = self.library.vendor.attributes[attribute]
        self.library.check("MatmulDescSetAttribute", self.descriptor, number, byref(value), ctypes.sizeof(value))

    def suggestions(self, wanted: int) -> list[Algorithm]:
        """The heuristic's algorithms, best first."""
        library, vendor = self.library, self.library.vendor
        preference = library.create(self, "MatmulPreference")
        for number, value in {
            _PREFERENCE_MAX_WORKSPACE: c_uint64(WORKSPACE_BYTES),
            **vendor.preferences(),
        }.items():
            library.check("MatmulPreferenceSetAttribute", preference, number, byref(value), ctypes.sizeof(value))
        results = (c_uint64 * (vendor.result_bytes // 8 * wanted))()
        found = c_int()
        library.check(
            "MatmulAlgoGetHeuristic", self.handle, self.descriptor, *self.layouts, preference, wanted, results,
            byref(found),
        )  # fmt: skip
        kind = c_uint64 * (vendor.algorithm_bytes // 8)
        return [kind.from_buffer_copy(results, position * vendor.result_bytes) for position in range(found.value)]

    def launcher(self, algorithm: Algorithm, workspace_bytes: int) -> Callable[..., None]:
        library, handle, descriptor, pointers = self.library, self.handle, self.descriptor, self._pointers
        matmul, set_attribute = library.functions["Matmul"], library.functions["MatmulDescSetAttribute"]
        w_layout, x_layout, y_layout, _ = self.layouts
        one, zero, address = byref(_ONE), byref(_ZERO), c_void_p()
        address_reference = byref(address)

        def launch(stream: int, x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, *others: Any) -> None:
            result = y.data_ptr()
            workspace = others[4].data_ptr() if workspace_bytes else None
            status = 0
            with self.library.lock:  # Through `self`, which keeps the descriptors alive.
                for slot, attribute in pointers:
                    address.value = others[slot].data_ptr()
                    status = status or set_attribute(descriptor, attribute, address_reference, 8)
                status = status or matmul(
                    handle, descriptor, one, w.data_ptr(), w_layout, x.data_ptr(), x_layout, zero,
                    result, y_layout, result, y_layout, algorithm, workspace, workspace_bytes, stream,
                )  # fmt: skip
            if status:
                raise RuntimeError(f"{library.vendor.prefix}Matmul failed with status {status}")

        return launch

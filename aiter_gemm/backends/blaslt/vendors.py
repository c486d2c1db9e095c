"""All that differs between the BLASLt libraries: numbers, struct sizes, and how an algorithm is named."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, ClassVar, Protocol

import torch

from ...core.call import ALIGNMENT
from ...core.device import Device
from ...core.errors import Declined
from .library import Algorithm, Library, Product


class Vendor(Protocol):
    name: ClassVar[str]
    stem: ClassVar[str]  # of the shared library's file name
    prefix: ClassVar[str]
    types: ClassVar[dict[torch.dtype, int]]
    op_n: ClassVar[int]
    op_t: ClassVar[int]
    compute_fp32: ClassVar[int]
    compute_tf32: ClassVar[int]
    attributes: ClassVar[dict[str, int]]
    algorithm_bytes: ClassVar[int]
    result_bytes: ClassVar[int]
    signatures: ClassVar[dict[str, list[Any]]]  # of the functions that only this library has
    parameters: ClassVar[dict[str, range | tuple[int, ...]]]

    def runs_on(self, device: Device) -> bool: ...

    def version(self, library: Library) -> int: ...

    def preferences(self) -> dict[int, Any]:
        """Limits for the heuristic, beyond the workspace size."""

    def name_algorithm(self, library: Library, algorithm: Algorithm) -> dict[str, int]:
        """Parameters from which `restore` rebuilds this algorithm in another process."""

    def restore(self, product: Product, params: dict[str, int]) -> tuple[Algorithm, int]:
        """The algorithm and its workspace size, once the library has accepted it for this exact product."""


class CublasLt(Vendor):
    name = "cublaslt"
    stem = "libcublasLt"
    prefix = "cublasLt"
    types: ClassVar = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14, torch.float8_e4m3fn: 28}
    op_n, op_t = 0, 1
    compute_fp32, compute_tf32 = 68, 77
    attributes: ClassVar = {
        "transa": 3, "transb": 4, "epilogue": 7, "bias_pointer": 8, "bias_type": 26,
        "a_scale_pointer": 17, "b_scale_pointer": 18,
    }  # fmt: skip
    algorithm_bytes, result_bytes = 64, 96
    signatures: ClassVar = {
        "MatmulAlgoInit": [c_void_p, *[c_int] * 7, c_void_p],
        "MatmulAlgoCheck": [c_void_p] * 8,
        "MatmulAlgoConfigGetAttribute": [c_void_p, c_int, c_void_p, c_size_t, c_void_p],
        "MatmulAlgoConfigSetAttribute": [c_void_p, c_int, c_void_p, c_size_t],
        "MatmulAlgoCapGetAttribute": [c_void_p, c_int, c_void_p, c_size_t, c_void_p],
    }
    # Reduction schemes 1 and 4 add partial sums in the output's type, which would change the answer.
    _FP32_REDUCTION = 2
    parameters: ClassVar = {
        "solidx": range(2**16), "tile": range(2**16), "split": range(-16, 2**12), "reduction": (0, _FP32_REDUCTION),
        "swizzle": (0, 1), "custom": range(2**31), "stages": range(2**16), "inner": range(2**16),
        "cluster": range(2**16),
    }  # fmt: skip
    # Each parameter's attribute number, C type and default.
    _CONFIG: ClassVar[dict[str, tuple[int, Any, int]]] = {
        "solidx": (0, c_int, -1), "tile": (1, c_uint32, 0), "split": (2, c_int, 1), "reduction": (3, c_uint32, 0),
        "swizzle": (4, c_uint32, 0), "custom": (5, c_uint32, 0), "stages": (6, c_uint32, 0),
        "inner": (7, c_uint16, 0), "cluster": (8, c_uint16, 0),
    }  # fmt: skip
    _ALIGNMENT_CAPABILITIES = (16, 17, 18, 19)

    def runs_on(self, device: Device) -> bool:
        return device.is_nvidia

    def version(self, library: Library) -> int:
        return int(library.dll.cublasLtGetVersion())

    def preferences(self) -> dict[int, Any]:
        reduction_mask, minimum_alignments = 3, (5, 6, 7, 8)
        return {reduction_mask: c_uint32(self._FP32_REDUCTION)} | dict.fromkeys(minimum_alignments, c_uint32(ALIGNMENT))

    def name_algorithm(self, library: Library, algorithm: Algorithm) -> dict[str, int]:
        params = {}
        for name, (number, kind, default) in self._CONFIG.items():
            value = _read(library, "MatmulAlgoConfigGetAttribute", algorithm, number, kind)
            if value != default:
                params[name] = value
        return params

    def restore(self, product: Product, params: dict[str, int]) -> tuple[Algorithm, int]:
        library = product.library
        if "solidx" not in params:
            raise Declined("the row has no solidx")
        algorithm = (c_uint64 * (self.algorithm_bytes // 8))()
        library.check(
            "MatmulAlgoInit", product.handle, product.compute, self.types[torch.float32], *product.types,
            params["solidx"], algorithm,
        )  # fmt: skip
        for name, (number, kind, default) in self._CONFIG.items():
            if name != "solidx":
                value = kind(params.get(name, default))
                library.check("MatmulAlgoConfigSetAttribute", algorithm, number, byref(value), ctypes.sizeof(value))
        result = (c_uint64 * (self.result_bytes // 8))()
        library.check("MatmulAlgoCheck", product.handle, product.descriptor, *product.layouts, algorithm, result)
        # The check above never sees a pointer.
        for number in self._ALIGNMENT_CAPABILITIES:
            if _read(library, "MatmulAlgoCapGetAttribute", algorithm, number, c_uint32) > ALIGNMENT:
                raise Declined("the algorithm needs addresses aligned to more than 16 bytes")
        return algorithm, result[self.algorithm_bytes // 8]


def _read(library: Library, function: str, algorithm: Algorithm, number: int, kind: Any) -> int:
    value, written = kind(), c_size_t()
    library.check(function, algorithm, number, byref(value), ctypes.sizeof(value), byref(written))
    return int(value.value)


CUBLASLT = CublasLt()

"""hipBLASLt's and rocBLAS's own kernels, as our back ends launch them.

The real libraries choose the kernels and pack their arguments. `stand_in_hip.c` writes each launch down, and the
emulator then runs it.
"""

import ctypes
import functools
import itertools
import struct
import subprocess
from pathlib import Path

import pytest

from aiter_gemm.backends import BACKENDS
from aiter_gemm.ops.describe import call_of, result_shape
from aiter_gemm.testing.accuracy import poisoned
from aiter_gemm.testing.reference import reference
from pretend import REAL_CARD, REAL_LIBRARIES, Gpu, kernels_of
from support import CPU, assert_close, operands_for

from .borrowed import why_absent
from .code_object import CodeObject, image_at
from .machine import Program

pytestmark = pytest.mark.skipif(
    bool(why_absent() or not REAL_LIBRARIES), reason=why_absent() or "needs the real libraries; run scripts/check-rocm"
)
_COMPRESSED_HEADER_BYTES = {2: 24, 3: 32}  # by version
KINDS = {
    "bf16": {},
    "fp16-to-fp32": {"dtype": "fp16", "outdtype": "fp32"},
    "fp32": {"dtype": "fp32"},
    "transposed-addend": {"outdtype": "bf16", "a_major": "mn", "b_major": "mn", "accumulate": True},
    "bias": {"bias": True},
    "batch": {"batch": 2, "b_major": "mn"},
    "fp8": {"dtype": "fp8", "scale": "tensor", "bias": True},
    "fp8-rows": {"dtype": "fp8", "scale": "row", "bias": True},
}
CASES = {
    "gfx90a": [*(("hipblaslt", kind) for kind in [*KINDS][:6]), *(("rocblas", kind) for kind in [*KINDS][:4])],
    "gfx1201": [("hipblaslt", kind) for kind in ("bf16", "bias", "fp8", "fp8-rows")],
}


class Geometry(ctypes.Structure):
    _fields_ = (("threads", ctypes.c_uint * 3), ("block", ctypes.c_uint * 3), ("shared", ctypes.c_uint))


@functools.cache
def code_in(file, address):
    """A file's code may be in a bundle, which may be compressed."""
    image = Path(ctypes.string_at(file).decode()).read_bytes() if file else image_at(address)
    if image.startswith(b"CCOB"):
        packed = image[_COMPRESSED_HEADER_BYTES[struct.unpack_from("<4xH", image)[0]] :]
        image = subprocess.run(["zstd", "-dc"], input=packed, capture_output=True, check=True).stdout
    return CodeObject(image[image.index(b"\x7fELF") :])


def execute(gpu, launches, allocations):
    blocks = (ctypes.c_size_t * 2 * 64).in_dll(gpu.hip, "stand_in_blocks")
    ranges = [*allocations.values(), *((start, start + size) for start, size in blocks if size)]
    modules = [each[:] for each in (ctypes.c_void_p * 2 * 256).in_dll(gpu.hip, "stand_in_modules") if any(each)]
    for launch, geometry in zip(launches, (Geometry * 8).in_dll(gpu.hip, "stand_in_geometries"), strict=False):
        name = launch.kernel.decode()
        kernel = next(code for code in itertools.starmap(code_in, reversed(modules)) if name in code).kernel(name)
        grid = [count // size for count, size in zip(geometry.threads, geometry.block, strict=True)]
        arguments = bytes(launch.arguments[: launch.size])
        Program(kernel).run(grid, geometry.block[:], geometry.shared, arguments, ranges)


@pytest.fixture
def gpu(monkeypatch):
    yield (pretended := Gpu(monkeypatch, *REAL_CARD))
    pretended.forget()


@pytest.mark.parametrize(("name", "kind"), CASES.get(REAL_CARD[0], CASES["gfx90a"]))
def test_the_librarys_kernels_give_our_product(gpu, allocations, name, kind):
    operands = operands_for(CPU, 24, 48, 272, **{"outdtype": "bf16" if "fp8" in kind else None, **KINDS[kind]})
    operands = operands._replace(out=poisoned(result_shape(operands), operands.otype, CPU))
    backend, call = BACKENDS[name], call_of(operands)
    listed = sorted(backend.candidates(call))
    for solution in (backend.default(call), listed[0], listed[-1]):
        plan = backend.prepare(call, solution)
        launches = kernels_of(gpu, lambda plan=plan: plan(operands))
        operands.out.fill_(float("nan"))  # The model that listens to the library has written the product.
        execute(gpu, launches, allocations)
        assert_close(operands.out, reference(operands), f"by {solution}")

"""Our numbers for hipBLASLt, against those in AMD's own Python bindings."""

import ctypes
import importlib
import re

import pytest
import torch

from aiter_gemm.backends.vendor import blaslt as library
from aiter_gemm.backends.vendor import hipblaslt, rocblas
from aiter_gemm.backends.vendor.hipblaslt import DIALECT

lt = pytest.importorskip("rocm.bindings.hipblaslt", reason="needs rocm-bindings-libraries")
blas, hip = (importlib.import_module(f"rocm.bindings.{name}") for name in ("hipblas", "hip"))


def test_types():
    names = {
        torch.float32: "32F", torch.float16: "16F", torch.bfloat16: "16BF", torch.float8_e4m3fn: "8F_E4M3",
        torch.float8_e4m3fnuz: "8F_E4M3_FNUZ",
    }  # fmt: skip
    assert DIALECT.types == {dtype: hip.hipDataType[f"HIP_R_{name}"] for dtype, name in names.items()}


def test_operations_and_compute_types():
    theirs = blas.hipblasOperation_t.HIPBLAS_OP_N, blas.hipblasOperation_t.HIPBLAS_OP_T
    assert (DIALECT.op_n, DIALECT.op_t) == (rocblas.OP_N, rocblas.OP_T) == theirs
    assert DIALECT.compute_fp32 == blas.hipblasComputeType_t.HIPBLAS_COMPUTE_32F
    assert DIALECT.compute_tf32 == blas.hipblasComputeType_t.HIPBLAS_COMPUTE_32F_FAST_TF32


def test_attributes():
    layouts = lt.hipblasLtMatrixLayoutAttribute_t
    of_products = dict(DIALECT.attributes)
    assert of_products.pop("batch_count") == layouts.HIPBLASLT_MATRIX_LAYOUT_BATCH_COUNT
    assert of_products.pop("batch_stride") == layouts.HIPBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET
    assert library.SCALE_BY_ROWS == lt.hipblasLtMatmulMatrixScale_t.HIPBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F
    for name, number in of_products.items():
        theirs = name.replace("bias_type", "bias_data_type").upper()
        assert number == lt.hipblasLtMatmulDescAttributes_t[f"HIPBLASLT_MATMUL_DESC_{theirs}"], name
    preferences = lt.hipblasLtMatmulPreferenceAttributes_t
    assert library.PREFERENCE_MAX_WORKSPACE == preferences.HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES
    assert library.EPILOGUE_BIAS == lt.hipblasLtEpilogue_t.HIPBLASLT_EPILOGUE_BIAS
    assert hipblaslt.LAYOUT_ORDER == layouts.HIPBLASLT_MATRIX_LAYOUT_ORDER
    orders = lt.hipblasLtOrder_t
    assert hipblaslt.SHUFFLED_ORDERS == {1: orders.HIPBLASLT_ORDER_COL16_4R16, 2: orders.HIPBLASLT_ORDER_COL16_4R8}


def test_structs():
    algorithm = lt.hipblasLtMatmulAlgo_t()
    assert (DIALECT.algorithm_bytes, DIALECT.result_bytes) == (
        algorithm.c_sizeof(),
        lt.hipblasLtMatmulHeuristicResult_t().c_sizeof(),
    )
    algorithm.max_workspace_bytes = 12345
    assert (ctypes.c_uint64 * 3).from_address(int(algorithm))[hipblaslt.MAX_WORKSPACE_WORD] == 12345


def test_functions_exist_and_take_as_many_arguments():
    for name, argtypes in {**library._SIGNATURES, **DIALECT.signatures}.items():
        declaration = re.search(rf"hipblasStatus_t hipblasLt{name}\((.*)\)", getattr(lt, f"hipblasLt{name}").__doc__)
        assert len(declaration[1].split(",")) == len(argtypes), name


def test_the_launchers_numbers_and_functions():
    driver = pytest.importorskip("aiter_gemm.kernels.launching.driver", reason="needs Triton")
    assert hip.hipDeviceAttribute_t.hipDeviceAttributeMaxSharedMemoryPerBlock == driver.HIP_MAX_SHARED
    assert driver._MAX_THREADS_OF_FUNCTION == hip.hipFunction_attribute.HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
    assert hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed == driver._RELAXED_CAPTURE
    assert hip.hipStreamNonBlocking == driver._NON_BLOCKING
    assert hip.hipError_t.hipErrorOutOfMemory == driver._OUT_OF_MEMORY
    counts = {
        "ModuleLoadData": 2, "ModuleGetFunction": 3, "ModuleUnload": 1, "FuncGetAttribute": 3, "DeviceGetAttribute": 3,
        "ModuleLaunchKernel": 11, driver.Hip.stream_creator: 2, "ThreadExchangeStreamCaptureMode": 1,
    }  # fmt: skip
    for name, count in counts.items():
        declaration = re.search(rf"hipError_t hip{name}\((.*)\)", getattr(hip, f"hip{name}").__doc__)
        assert len(declaration[1].split(",")) == count, name

"""As on an H200: warms each operation up, calls it at many M, and prints how many binaries each step would compile."""

import json

import torch

import aiter_gemm
from aiter_gemm import deep_gemm, tgemm
from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.passes import fused
from aiter_gemm.backends.triton import backend
from aiter_gemm.core.device import Device
from aiter_gemm.kernels.launching.compiler import binary_of
from aiter_gemm.ops import describe

N, K = 576, 7168  # The shipped table has rows for these.
SIZES = [*range(1, 601), *range(601, 20_000, 97), 70_000]
binaries = set()


def bound(launch, device, place):
    binaries.add(binary_of(launch, device))
    return lambda *arguments: None


describe.identify = fused.identify = lambda place: Device("sm90", 132, "NVIDIA H200")
backend.bound = fused.bound = bound
backend.launching_plan = lambda *arguments, **keywords: lambda operands: operands.x
for name in ("torch", "scaled_mm", "cublaslt"):
    BACKENDS[name].prepare = lambda call, solution: lambda operands: operands.x
BACKENDS["cublaslt"].confirm = lambda *arguments: None
BACKENDS["cublaslt"].version = lambda place: ""


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def quantized(m, prepare=lambda scales: scales):
    values, scales = deep_gemm.per_token_cast_to_fp8(empty(m, K), False)
    return values, prepare(scales)


W, EXPERTS = empty(N, K), (empty(4, N, K, dtype=torch.float8_e4m3fn), torch.empty(4, 5, 56))
BLOCKS, AWQ = (EXPERTS[0][0], EXPERTS[1][0]), (empty(K, 64).int(), empty(56, 512).half(), empty(56, 64).int())
SHUFFLED, MASKED = (
    aiter_gemm.shuffle_weight(BLOCKS[0]),
    (empty(4, 4096, K, dtype=BLOCKS[0].dtype), torch.empty(4, 4096, 56)),
)
INT8, ALIGNED = empty(N, K, dtype=torch.int8), deep_gemm.get_mn_major_tma_aligned_tensor


def shuffled(m):
    values, scales = quantized(m)
    return values, SHUFFLED, scales, BLOCKS[1]


CASES = {
    "mm": (tgemm.mm, lambda m: (empty(1, m, K), W)),
    "gemm": (aiter_gemm.gemm, lambda m: (empty(m, K), W.T, empty(m, N))),
    "rows": (aiter_gemm.gemm_a8w8, lambda m: (INT8.new_empty(m, K), INT8, torch.empty(m, 1), torch.empty(N))),
    "blocks": (deep_gemm.fp8_gemm_nt, lambda m: (quantized(m), BLOCKS, empty(m, N))),
    "aligned scales": (deep_gemm.fp8_gemm_nt, lambda m: (quantized(m, ALIGNED), BLOCKS, empty(m, N))),
    "row-major scales": (deep_gemm.fp8_gemm_nt, lambda m: (quantized(m, torch.Tensor.contiguous), BLOCKS, empty(m, N))),
    "shuffled": (aiter_gemm.gemm_a8w8_blockscale_bpreshuffle, shuffled),
    "awq": (aiter_gemm.awq_gemm, lambda m: (empty(m, K, dtype=torch.half), *AWQ)),
    "contiguous": (
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous,
        lambda m: (quantized(m), EXPERTS, empty(m, N), empty(m, dtype=torch.int32)),
    ),
    "masked": (
        deep_gemm.m_grouped_fp8_gemm_nt_masked,
        lambda m: (MASKED, EXPERTS, empty(4, 4096, N), empty(4, dtype=torch.int32), m),
    ),
}

for name, (function, arguments) in CASES.items():
    binaries.clear()
    aiter_gemm.dispatch.state.drop_plans()
    fused._runner.cache_clear()
    function.warmup(*arguments(7))
    warmed = len(binaries)
    for m in SIZES:
        function(*arguments(m))
    print(json.dumps({"name": name, "warmed": warmed, "later": len(binaries) - warmed}), flush=True)

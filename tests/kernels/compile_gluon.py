"""Compiles each form of the Gluon kernels for sm90, and prints the outcome as JSON."""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import torch
from triton.backends.nvidia.compiler import get_ptxas

from aiter_gemm.backends.triton import backend as triton_gemm
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import BY_ENDS, BY_IDS, K_GROUPED, MASKED, Problem, Solution
from aiter_gemm.kernels.launching.compiler import binary_of, compiled, shared_bytes
from aiter_gemm.ops.describe import call_of, result_shape
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing.products import make_operands

HOPPER = Device("sm90", 132, "any")
FP8 = {"dtype": "e4m3fn", "wdtype": "e4m3fn", "scale": "1x128/128x128", "s_major": "mn"}
FP4 = {"dtype": "e4m3fn", "wdtype": "fp4", "scale": "1x128/1x32/ue8m0"}
GRADIENT = {"outdtype": "fp32", "op": K_GROUPED, "batch": 4, "accumulate": True}
LARGE = 4096, 4096, 2048
ROW_SCALES = {"scale": "row", "s_major": "k"}
WIDEST = {"block_n": 256, "block_k": 64}
FEW_ROWS = {"block_m": 32, "block_k": 256}
CASES = [
    ("hopper", Problem(*LARGE, **FP8), {"block_m": 256}),
    ("hopper", Problem(*LARGE, **FP8), {"block_n": 192, "multicast": 1}),
    ("hopper", Problem(*LARGE, **FP8 | {"s_major": "k"}), {"block_m": 256}),
    ("hopper", Problem(128, 576, 7168, **FP8), {"block_m": 64, "block_n": 32, "split": 3}),
    ("hopper", Problem(128, 7168, 2048, bias=True), {"block_m": 64, "block_n": 112, "block_k": 64}),
    ("hopper", Problem(128, 1280, 8192), {"block_m": 64, "block_n": 48, "split": 4, "cluster": 1}),
    ("hopper", Problem(*LARGE, preshuffled=True), WIDEST | {"multicast": 1, "stream_k": 1}),
    ("hopper", Problem(*LARGE, bias=True), WIDEST, "swiglu"),
    ("hopper", Problem(64, 4096, 2048, **FP8 | ROW_SCALES), {"block_m": 64, "block_n": 48}, "swiglu"),
    ("hopper", Problem(*LARGE, **FP8 | {"scale": "1x128/1x128"}, outdtype="fp32", accumulate=True), {"stream_k": 1}),
    ("hopper_grouped", Problem(*LARGE, op=BY_IDS, batch=8, **FP8), {"block_n": 192}),
    ("hopper_grouped", Problem(20, 4096, 2048, op=MASKED, batch=32, **FP8), {"block_m": 64, "block_n": 64}),
    ("hopper_grouped", Problem(*LARGE, **FP8 | {"scale": "1x128/1x128"}, **GRADIENT), {}),
    ("hopper_grouped", Problem(*LARGE, a_major="mn", b_major="mn", **GRADIENT), {"block_n": 256}),
    ("awq_pairs", Problem(16, 4096, 4096, "fp16", "int4", "fp16", scale="none/1x128", op="awq"), {"split": 4}),
    ("lowbit_narrow", Problem(8, 4096, 4096, "fp16", "int4", "fp16", scale="none/1x128", op="lowbit"), {"ahead": 1}),
    ("lowbit_wide", Problem(*LARGE, wdtype="int4", scale="none/1x128", op="lowbit"), {"block_m": 256}),
    ("lowbit_wide", Problem(32, 4096, 4096, wdtype="fp4", scale="none/1x16", op="lowbit"), FEW_ROWS | {"split": 4}),
    ("lowbit_wide", Problem(20, 4096, 2048, wdtype="int8", scale="none/1x64", op=BY_ENDS, batch=32), FEW_ROWS),
    ("lowbit_wide", Problem(20, 4096, 2048, op=MASKED, batch=4, **FP4), FEW_ROWS | {"widened": 1}),
    ("lowbit_wide", Problem(512, 4096, 2048, op=BY_IDS, batch=4, **FP4), {"widened": 1}),
]


def assembler_remarks(ptx):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "kernel.ptx").write_text(ptx)
        command = get_ptxas(90).path, "-v", "-arch=sm_90a", "kernel.ptx"
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


def main():
    for kernel, problem, params, *activation in CASES:
        operands = make_operands(Shape(problem), torch.device("meta"))._replace(activation="".join(activation))
        if activation:
            operands = operands._replace(residual=torch.empty(result_shape(operands), dtype=torch.half, device="meta"))
        call = call_of(operands)._replace(device=HOPPER, place=torch.device("cpu"))
        launch = triton_gemm.describe(call, Solution.of("triton", kernel, **params))
        built = compiled(binary_of(launch, HOPPER))
        ptx = built.asm["ptx"]
        remarks = assembler_remarks(ptx)
        report = {
            "name": f"{problem}: {kernel} {params}",
            "default": triton_gemm.TritonGemm().default(call).kernel,
            "is_fused": not activation or launch.constants["C"].is_gated,
            "shared": shared_bytes(built, launch.own_bytes),
            "is_serialised": "serialized" in remarks,
            "spilled_bytes": [int(each) for each in re.findall(r"(\d+) bytes spill stores", remarks)],
            "descriptors": re.findall(r"\.b8 (\w+_param_\d+)\[128\]", ptx),
            "used_as_descriptors": re.findall(r"mov\.b64 a, (\w+_param_\d+);", ptx),
        }
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()

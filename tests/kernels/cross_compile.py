"""Compiles kernels for one architecture and prints what came out, as JSON. Needs no GPU."""

import json
import re
import sys

import torch

from aiter_gemm.backends import triton_gemm, triton_space
from aiter_gemm.core.device import Device
from aiter_gemm.core.elements import has_fp8_units, native_fp8
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.kernels.triton_internals import binary_of, cross_compile
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing.linear import call_for


def report(arch, problem, solution=None):
    call = call_for(Shape(problem), torch.device("cpu"))._replace(device=Device(arch, 132, "any"))
    solution = solution or triton_space.default(call)
    compiled = cross_compile(binary_of(triton_gemm.describe(call, solution)), arch)
    code = compiled.asm["ptx" if arch.startswith("sm") else "amdgcn"]
    spills = re.search(r"\.vgpr_spill_count:\s+(\d+)", code)
    return {
        "name": f"{problem}: {solution}",
        "kernel": solution.kernel,
        "params": dict(solution.params),
        "shared": compiled.metadata.shared,
        "spills": int(spills[1]) if spills else 0,
        "matrix": bool(re.search(r"wgmma|mma\.sync|v_mfma|v_wmma", code)),
        "tma": "cp.async.bulk.tensor" in code,
        "pdl": "griddepcontrol.wait" in code,
    }


def main(arch):
    cases = [(Problem(m, 2112, 7168, bias=True), None) for m in (16, 4096)]
    cases.append((Problem(1, 256, 7168), Solution.of("triton", "gemv")))
    cases.append((Problem(16, 32, 7168), Solution.of("triton", "split_k", block_n=16, block_k=256, split=8, warp_k=1)))
    if has_fp8_units(arch):
        fp8 = native_fp8(arch)
        cases += [
            (Problem(m, 2112, 7168, fp8, fp8, out, scale="tensor"), None) for m, out in ((16, fp8), (4096, "bf16"))
        ]
    if arch == "sm90":
        cases.append((Problem(16, 2112, 7168), Solution.of("triton", "split_k", split=4, tma=1, pdl=1)))
        cases.append((Problem(1, 256, 7168), Solution.of("triton", "gemv", pdl=1)))
        cases.append((Problem(4096, 2112, 7168), Solution.of("triton", "tiled", tma=1, pdl=1, persistent=1)))
    print(json.dumps([report(arch, *case) for case in cases]))


if __name__ == "__main__":
    main(sys.argv[1])

"""Compiles kernels for one architecture and prints what came out, as JSON. Needs no GPU.

With --all it compiles the whole search space for a few shapes, which takes minutes.
"""

import json
import re
import sys

import torch

from aiter_gemm.backends import triton_gemm, triton_space
from aiter_gemm.core.device import Device
from aiter_gemm.core.elements import native_fp8
from aiter_gemm.core.errors import Declined
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.kernels import launch
from aiter_gemm.kernels.triton_internals import binary_of, compile_for_amd, cross_compile
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing.products import call_for

UNITS = {"sm90": 132, "gfx90a": 110, "gfx942": 304, "gfx950": 256, "gfx1201": 64}


def compile_as_served(described, device):
    if device.is_nvidia:
        return cross_compile(binary_of(described), device)
    return compile_for_amd(described, device)


def report(call, solution):
    compiled = compile_as_served(triton_gemm.describe(call, solution), call.device)
    code = compiled.asm["ptx" if call.device.is_nvidia else "amdgcn"]
    spills = re.search(r"\.vgpr_spill_count:\s+(\d+)", code)
    return {
        "name": f"{call.problem}: {solution}",
        "dtype": call.problem.dtype,
        "kernel": solution.kernel,
        "params": dict(solution.params),
        "shared": compiled.metadata.shared,
        "spills": int(spills[1]) if spills else 0,
        "matrix": sorted(set(re.findall(r"wgmma|mma\.sync|v_mfma\w+|v_wmma\w+", code))),
        "wide_loads": bool(re.search(r"load_(dwordx4|b128)|ld\.global\S*\.v4|cp\.async", code)),
        "publishes": "buffer_wbl2" in code and "buffer_inv" in code,
        "tma": "cp.async.bulk.tensor" in code,
        "pdl": "griddepcontrol.wait" in code,
    }


def cases(device):
    """Each kernel's default in each type, and every option at least once. A solution of None is the default."""
    for m in (16, 64, 128, 4096):
        yield Problem(m, 2112, 7168, bias=True), None
    yield Problem(16, 2112, 7168, "fp16", "fp16", "fp32", preshuffled=True), None
    yield Problem(4096, 2112, 7168, preshuffled=True), None
    yield Problem(1, 256, 7168), Solution.of("triton", "gemv")
    yield Problem(16, 32, 7168), Solution.of("triton", "split_k", block_n=16, block_k=256, split=8, warp_k=1)
    if device.has_fp8_units:
        fp8 = native_fp8(device.arch)
        yield Problem(16, 2112, 7168, fp8, fp8, fp8, scale="tensor", preshuffled=True), None
        yield Problem(4096, 2112, 7168, fp8, fp8, scale="tensor"), None
    if device.is_nvidia:
        yield Problem(16, 2112, 7168), Solution.of("triton", "split_k", split=4, tma=1, pdl=1)
        yield Problem(1, 256, 7168), Solution.of("triton", "gemv", pdl=1)
        yield Problem(4096, 2112, 7168), Solution.of("triton", "tiled", tma=1, pdl=1, persistent=1)
    else:
        yield Problem(4096, 2112, 7168), [*triton_space.search_space(call_on(device, Problem(4096, 2112, 7168)))][-1]


def whole_spaces(device):
    seen = set()
    dtypes = ["bf16", *[native_fp8(device.arch)] * device.has_fp8_units]
    for problem in (Problem(m, 4096, 7168, dtype, dtype) for dtype in dtypes for m in (1, 16, 128, 4096)):
        call = call_on(device, problem)
        for solution in triton_space.search_space(call):
            try:
                options = triton_gemm.describe(call, solution).options
            except Declined:
                continue
            tile = (
                problem.dtype,
                *options.items(),
                *(value for name, value in solution.params if "block" in name),
            )
            if tile not in seen:
                seen.add(tile)
                yield problem, solution


def call_on(device, problem):
    return call_for(Shape(problem), torch.device("cpu"))._replace(device=device)


def main(arch, *flags):
    device = Device(arch, UNITS[arch], "any")
    for problem, solution in (whole_spaces if "--all" in flags else cases)(device):
        call = call_on(device, problem)
        print(json.dumps(report(call, solution or triton_space.default(call))), flush=True)
    # AMD's compiler uses other instructions for tensors in over 2 GiB of storage.
    launch._Placeholder.ptr_range = lambda self: 2**32
    for problem in (Problem(m, 2112, 7168, bias=True) for m in (16, 4096) if device.is_amd):
        print(json.dumps(report(call := call_on(device, problem), triton_space.default(call))))


if __name__ == "__main__":
    main(*sys.argv[1:])

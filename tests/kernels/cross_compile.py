"""Compiles kernels for one architecture and prints what came out, as JSON. Needs no GPU.

With --all it compiles the whole search space for a few shapes, which takes minutes.
"""

import json
import re
import struct
import sys

import amd_assembly
import torch

from aiter_gemm.backends.triton import backend as triton_gemm
from aiter_gemm.backends.triton import registry
from aiter_gemm.core.device import Device
from aiter_gemm.core.elements import native_fp8
from aiter_gemm.core.errors import Declined
from aiter_gemm.core.operands import Operand
from aiter_gemm.core.problem import BY_ENDS, BY_IDS, K_GROUPED, MASKED, Blocks, Problem, Solution
from aiter_gemm.formats.lowbit import problem_for
from aiter_gemm.formats.lowbit.packing import Packing
from aiter_gemm.kernels.launching.compiler import binary_of, compiled, shared_bytes
from aiter_gemm.kernels.launching.launcher import _parameters
from aiter_gemm.kernels.layout import (
    casts,
    experts,
    finishing,
    packed_scales,
    repacking,
    row_casts,
    transposes,
    widening,
)
from aiter_gemm.kernels.portable import awq, lowbit
from aiter_gemm.kernels.shared.arguments import must_decode
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing.products import call_for

UNITS = {"sm90": 132, "gfx90a": 110, "gfx942": 304, "gfx950": 256, "gfx1100": 96, "gfx1201": 64}


def report(call, solution, **changes):
    solution = solution or triton_gemm.TritonGemm().default(call)
    return {
        "name": f"{call.problem}: {solution}",
        "dtype": "mx" if call.is_microscaled else "fp16" if must_decode(call) else call.problem.dtype,
        "has_fp4": "fp4" in call.features and not call.problem.is_packed,
        "has_scales_in_loop": bool(call.problem.blocks or call.problem.is_packed),
        "is_default": solution == triton_gemm.TritonGemm().default(call),
        "is_gated": call.epilogue.is_gated,
        "kernel": solution.kernel,
        "params": dict(solution.params),
        **machine_code(triton_gemm.describe(call, solution)._replace(**changes), call.device),
    }


def fused(call, activation):
    y = call.y._replace(strides=(call.problem.n // (2 if activation == "swiglu" else 1), 1))
    epilogue = call.epilogue._replace(activation=activation, residual=y)
    return call._replace(epilogue=epilogue, y=y, shape=(call.problem.m, y.strides[0]))


def fused_cases(device):
    """Swiglu in every kernel that can pair gate and up, and the dearest of the other activations."""
    for problem in (Problem(m, 4096, 4096, bias=True) for m in (1, 16, 4096)):
        yield fused(call_on(device, problem), "swiglu")
    for m, *kind in ((1, "int4", 128), (128, "e4m3fn", None)):
        yield fused(call_on(device, problem_for(Problem(m, 28672, 4096), *kind)), "swiglu")
    yield fused(call_on(device, Problem(128, 4096, 4096)), "gelu")


def machine_code(described, device):
    kernel = compiled(binary_of(described, device))
    code = kernel.asm["ptx" if device.is_nvidia else "amdgcn"]
    spills = re.search(r"\.vgpr_spill_count:\s+(\d+)", code)
    return {
        "shared": shared_bytes(kernel, described.own_bytes),
        "spills": int(spills[1]) if spills else 0,
        "matrix": sorted(set(re.findall(r"wgmma|mma\.sync|v_mfma\w+|v_wmma\w+", code))),
        "wide_loads": bool(re.search(r"load_(dwordx4|b128)|ld\.global\S*\.v4|cp\.async", code)),
        "publishes": "buffer_wbl2" in code and "buffer_inv" in code,
        "tma": "cp.async.bulk.tensor" in code,
        "pdl": "griddepcontrol.wait" in code,
        "buffer_loads": "buffer_load" in code,
        "rounding": [getattr(kernel.metadata, name, False) for name in ("enable_fp_fusion", "allow_flush_denorm")],
        "packed": [struct.calcsize(each.code) for each in _parameters(described, binary_of(described, device))],
        "declared": declared_sizes(code, device),
        "warps": kernel.metadata.num_warps,
        **({} if device.is_nvidia else amd_assembly.facts(code)),
        "idle_barriers": idle_barriers(kernel.asm["ttgir"]),
    }


def declared_sizes(code, device):
    """Of the parameters, by the machine code's own account."""
    if device.is_amd:
        return [int(size) for size in re.findall(r"\.size:\s+(\d+)\s+\.value_kind:\s+(?:global_buffer|by_value)", code)]
    head = code.partition(".entry")[2].partition("{")[0]
    found = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+) [^,)\[]*(?:\[(\d+)\])?", head)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def idle_barriers(ir):
    """Those that no role of a kernel takes, so that the compiler may put data in their memory."""
    roles = re.search(r"ttg\.warp_specialize\((.*?)\)", ir)
    barriers = re.findall(r"(%\w+) = ttg\.local_alloc : \(\) -> !ttg\.memdesc<[\dx]+xi64", ir)
    assert barriers or "ttng.init_barrier" not in ir
    return sorted(set(barriers) - set(roles[1].split(", "))) if roles else []


def cases(device):
    """Each kernel's default in each type, and every option at least once. A solution of None is the default."""
    for m in (16, 64, 128, 4096):
        yield Problem(m, 2112, 7168, bias=True), None
    yield Problem(16, 2112, 7168, "fp16", "fp16", "fp32", preshuffled=True), None
    yield Problem(4096, 2112, 7168, preshuffled=True), None
    yield Problem(1, 64 if device.is_amd else 256, 7168), None if device.is_amd else Solution.of("triton", "gemv")
    yield Problem(16, 32, 7168), Solution.of("triton", "split_k", block_n=16, block_k=256, split=8, warp_k=1)
    if device.has_fp8_units:
        fp8 = native_fp8(device.arch)
        yield Problem(16, 2112, 7168, fp8, fp8, fp8, scale="tensor", preshuffled=True), None
        yield Problem(4096, 2112, 7168, fp8, fp8, scale="tensor"), None
    yield from quantized_cases(device)
    yield from low_bit_cases(device)
    yield from grouped_cases(device)
    if device.is_nvidia:
        yield from ((Problem(m, n, 7168), None) for m, n in ((1, 4096), (4, 256), (8, 2112)))
        yield Problem(16, 2112, 7168), Solution.of("triton", "split_k", split=4, tma=1)
        yield Problem(1, 256, 7168), Solution.of("triton", "gemv", pdl=1)
        yield Problem(1, 256, 7168), Solution.of("triton", "gemv", block_k=8192, warps=16, fixed=1)
        yield Problem(4096, 2112, 7168), Solution.of("triton", "tiled", tma=1, persistent=1)
    else:
        yield Problem(4096, 2112, 7168), [*registry.search_space(call_on(device, Problem(4096, 2112, 7168)))][-1]


def quantized_cases(device):
    fp8, blocks = native_fp8(device.arch), "1x128/128x128"
    yield Problem(48, 512, 512, outdtype="fp32", b_major="mn", batch=4, accumulate=True), None
    yield Problem(16, 2112, 7168, "int8", "int8", bias=True, scale="row"), None
    yield Problem(16, 2112, 7168, fp8, fp8, scale=blocks, preshuffled=True, s_major="mn"), None
    yield Problem(4096, 2112, 7168, fp8, fp8, scale=blocks), None
    yield Problem(16, 2112, 7168, "e4m3fn", "fp4", scale="1x128/1x32/ue8m0"), None
    if device.is_amd:
        yield Problem(4096, 4096, 4096, a_major="mn", b_major="mn"), None
        for m in (16, 128, 4096):
            yield Problem(m, 4096, 2880, "fp4", "fp4", scale="1x32/1x32/ue8m0", preshuffled=True), None
            yield Problem(m, 4096, 7168, "fp4", "fp4", scale="1x32/1x32/ue8m0"), None
            yield Problem(m, 4096, 7168, fp8, "fp4", scale="1x128/1x32"), None
    for dtype, solution in (("fp16", None), ("bf16", None), ("fp16", Solution.of("triton", "awq", split=4))):
        yield Problem(16, 4096, 4096, dtype, "int4", dtype, scale="none/1x128", op="awq"), solution
    if device.has_fp8_units:
        yield Problem(1, 2112, 7168, fp8, fp8, scale=blocks), Solution.of("triton", "gemv", block_k=4096)
        yield Problem(128, 2112, 7168, fp8, fp8, scale="row"), None
        yield Problem(2112, 4096, 7168, fp8, fp8, "fp32", scale="1x128/1x128", accumulate=True), None


def low_bit_cases(device):
    kinds = (1, "fp16", "int4", 128), (16, "bf16", "fp4", 32), (64, "bf16", "e4m3fn", None), (128, "bf16", "int8", 64)
    for m, dtype, *kind in kinds:
        yield problem_for(Problem(m, 4096, 4096, dtype, dtype, dtype), *kind), None
    yield problem_for(Problem(4, 2880, 2880, op=BY_ENDS, batch=32), "fp4", 16), None
    if device.is_nvidia:
        yield problem_for(Problem(16, 4096, 4096), "int4", 32), Solution.of("triton", "lowbit", split=4)


def grouped_cases(device):
    fp8 = native_fp8(device.arch)
    blocks = {"dtype": fp8, "wdtype": fp8, "scale": "1x128/128x128"}
    gradient = {"outdtype": "fp32", "op": K_GROUPED, "batch": 4, "accumulate": True}
    yield Problem(4096, 4096, 2048, b_major="mn", op=BY_IDS, batch=8), None
    yield Problem(1024, 4096, 2048, op=BY_ENDS, batch=8, **blocks), None
    yield Problem(20, 4096, 2048, op=MASKED, batch=256), None
    yield Problem(20, 4096, 2048, op=MASKED, batch=32, **blocks), Solution.of("triton", "grouped", block_m=32, swap=1)
    yield Problem(20, 4096, 2048, fp8, "fp4", scale="1x128/1x32/ue8m0", op=BY_ENDS, batch=32), None
    yield Problem(4096, 7168, 2048, a_major="mn", b_major="mn", **gradient), None
    yield Problem(4096, 7168, 2048, fp8, fp8, scale="1x128/1x128", s_major="mn", **gradient), None


def passes(device):
    def dense(dtype, *strides):
        return Operand(dtype, strides)

    rows, columns, byte, fp32, word = 4096, 7168, dense(torch.uint8), dense(torch.float32), dense(torch.int32, 896, 1)
    for dtype in (torch.int8, torch.int16, torch.int32):
        yield transposes.transpose(dense(dtype, 0, columns, 1), dense(dtype, 0, rows, 1), 1, rows, columns)
    yield transposes.transpose_scales(dense(torch.int32, 0, 56, 1), dense(torch.int32, 0, rows, 1), 1, rows, 56)
    yield transposes.transpose_pairs(dense(torch.uint8, columns, 1), dense(torch.uint8, rows // 2, 1), rows, columns)
    for scales, *how in ((fp32, 1, 128, False, False), (fp32, 128, 128, False, True), (fp32, 128, 1, False, False),
                         (byte, 1, 32, True, True)):  # fmt: skip
        yield casts.cast(dense(torch.bfloat16, columns, 1), byte, scales, rows, columns, *how, device, how[0] == 1)
    yield casts.from_fp4(dense(torch.uint8, columns, 1), word, fp32, rows, columns, 32)
    yield awq.dequantize(word, dense(torch.half, columns, 1), word, dense(torch.half), rows, columns, 128)
    half, stored, int4 = dense(torch.half, columns, 1), dense(torch.uint8, 60928, 1), Packing("int4", 128, "fp16", True)
    yield lowbit.dequantize(stored, half, int4, 1, rows, columns)
    yield repacking.repack(word, half, word, stored, rows, columns, 128, int4)
    index, blocks = dense(torch.int32, 1), dense(torch.float32, 224, 1)
    layouts = dense(torch.uint8, columns, 1), blocks, blocks, index, dense(torch.bfloat16, columns, 1)
    yield widening.widen(*layouts, (16, rows, columns), Blocks(1, 32, 1, 32), 396)
    masked = call_on(device, Problem(20, 4096, 2048, "e4m3fn", "fp4", scale="1x128/1x32/ue8m0", op=MASKED, batch=32))
    yield widening.widen_groups(layouts[0], masked.scale_a, index, layouts[-1], masked)
    yield finishing.finish(fused(call_on(device, Problem(16, rows, columns, bias=True)), "swiglu"))
    yield experts.sort(half, index, index, index, index, half, 64, 8, 128, columns)
    yield experts.clamped_gate(half, half, index, half, 64, columns // 2, 1.702, 7.0)
    yield experts.mix(half, index, index, half, half, half, 8, 8, 128, columns, True)
    yield row_casts.cast(half, blocks, dense(torch.uint8, columns, 1), blocks, rows, columns, "rows", 1e-12, device)
    yield packed_scales.pack(dense(torch.float32, 0, 56, 1), dense(torch.int32, 0, 1, rows), 1, rows, 56)
    yield packed_scales.pack_groups(
        dense(torch.float32, rows, 1), dense(torch.int32, 1), word, 56, rows, 4, 16, 128, 128
    )


def whole_spaces(device):
    seen = set()
    dtypes = ["bf16", *[native_fp8(device.arch)] * device.has_fp8_units]
    for problem in (Problem(m, 4096, 7168, dtype, dtype) for dtype in dtypes for m in (1, 16, 128, 4096)):
        call = call_on(device, problem)
        for solution in registry.search_space(call):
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
        print(json.dumps(report(call, solution)), flush=True)
    for call in fused_cases(device):
        assert triton_gemm.describe(call, triton_gemm.TritonGemm().default(call)).arguments["epilogue"].activation
        print(json.dumps(report(call, None)), flush=True)
    for described in passes(device):
        print(json.dumps({"pass": described.kernel.__name__, **machine_code(described._replace(is_near=True), device)}))
    # AMD's compiler uses other instructions for tensors of over 2 GiB.
    for problem in (Problem(m, 2112, 7168, bias=True) for m in (16, 4096) if device.is_amd):
        print(json.dumps(report(call_on(device, problem), None, is_near=False)))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Runs every kernel on small ragged cases, and prints their names. `test_sanitizer` starts it under compute-sanitizer.

Their results are checked elsewhere. `ragged.py PART PARTS` runs one share of the kernels.
"""

import faulthandler
import sys

import torch

from aiter_gemm import awq_dequantize, batched_transpose, deep_gemm, quantized
from aiter_gemm.backends.passes import experts
from aiter_gemm.core.problem import BY_ENDS, BY_IDS, MASKED, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from grouping import depth_groups, row_groups, with_layout
from support import GPU, TRITON_ROUTES, awq_operands, compute, fused, operands_for

WRONG = [2**31 - 1, 5, 2**31 - 1], [-(2**31), 300, -1], [250, 3, 129], [400, 400, 400]
BLOCKS = "1x128/128x128"
HUNG_SECONDS = 120


def triton(kernel, **params):
    return Solution.of("triton", kernel, **params)


def dense_cases():
    for route in TRITON_ROUTES:
        solution = route.values[0].target
        yield solution, operands_for(GPU, 3, 50, 312, bias=True)
        yield solution, operands_for(GPU, 67, 70, 400, "fp8", scale=BLOCKS)
        yield solution, operands_for(GPU, 5, 37, 301, outdtype="fp32", b_major="mn", batch=2, accumulate=True)
    for kernel in ("split_k", "tiled"):
        yield triton(kernel), operands_for(GPU, 19, 48, 352, preshuffled=True)
        yield (
            triton(kernel),
            operands_for(GPU, 19, 50, 290, "fp8", wdtype="fp4", scale="1x128/1x32/ue8m0", b_major="mn"),
        )
    for params in ({"block_m": 256}, {"block_m": 64, "block_n": 32, "split": 2}, {"block_n": 144, "multicast": 1}):
        yield triton("hopper", **params), operands_for(GPU, 67, 72, 400, "fp8", scale=BLOCKS)
        yield triton("hopper", **params), operands_for(GPU, 3, 72, 400, "fp8", scale="row", bias=True)
    yield triton("hopper", block_k=64, multicast=1), operands_for(GPU, 67, 72, 400, bias=True)
    in_cluster = triton("hopper", block_m=64, block_n=48, split=3, cluster=1)
    yield in_cluster, fused(operands_for(GPU, 67, 144, 400), "swiglu", torch.bfloat16)
    streamed = triton("hopper", block_n=256, block_k=64, stream_k=1)
    yield streamed, fused(operands_for(GPU, 67, 160, 1440, preshuffled=True), "swiglu", torch.bfloat16)
    yield streamed, fused(operands_for(GPU, 67, 72, 1424), "relu", torch.bfloat16)
    yield triton("hopper"), operands_for(GPU, 67, 72, 400, "fp8", "fp32", scale="1x128/1x128", accumulate=True)
    yield triton("awq", split=2), awq_operands(GPU, 3, 72, 384)
    yield triton("awq_pairs", block_n=64, block_k=256, split=2), awq_operands(GPU, 3, 192, 768)


def low_bit_cases():
    narrow, wide = triton("lowbit_narrow", block_m=4, ahead=1), triton("lowbit_wide", block_m=16, block_k=256)
    dense = operands_for(GPU, 19, 50, 392, wdtype="int4", scale="none/1x32", op="lowbit", bias=True)
    for solution in (triton("lowbit", split=2), triton("lowbit_narrow", split=2), narrow, wide):
        yield solution, dense
    yield triton("lowbit_wide", block_m=24, split=2, cluster=1), dense
    yield triton("lowbit_wide", block_m=72, repacked=1), awq_operands(GPU, 130, 48, 384)
    for recipe in ("1x128/1x32", "1x128/1x32/ue8m0"):
        widened = triton("lowbit_wide", block_m=16, block_k=256, widened=1)
        yield widened, operands_for(GPU, 19, 50, 384, "fp8", wdtype="fp4", scale=recipe)
    for op in (BY_IDS, BY_ENDS, MASKED):
        lying = row_groups(GPU, op, [3, 0, 21], 50, 384, "fp4", alignment=16)
        yield from (
            (widened, each) for each in (lying, *(with_layout(lying, values) for values in WRONG if op != BY_IDS))
        )
    groups = operands_for(GPU, 9, 40, 288, wdtype="fp4", scale="none/1x16", op=BY_ENDS, batch=3)
    for solution in (triton("lowbit"), narrow, wide):
        yield from ((solution, each) for each in (groups, *(with_layout(groups, values) for values in WRONG)))


def grouped_cases():
    def solutions(kind):
        yield triton("grouped")
        yield triton("grouped", block_m=32, block_k=128, swap=1, tma=1)
        yield triton("hopper_grouped")
        yield triton("hopper_grouped", block_m=64, block_n=64)

    for kind in ("bf16", "fp8", "fp4"):
        major = "mn" if kind == "fp4" else "k"
        forms = [
            row_groups(GPU, op, [3, 0, 130], 72, 336, kind, rows=263, b_major=major) for op in (BY_IDS, BY_ENDS, MASKED)
        ]
        if kind != "fp4":
            forms += [
                depth_groups(GPU, "tn", [33, 0, 190], 72, 40, kind),
                depth_groups(GPU, "nt", [128, 0, 256], 72, 40, kind),
            ]
            forms.append(with_layout(forms[-2], [33, 64, 223], alignment=32))
        for operands in forms:
            count = len(operands.layout)
            layouts = [operands, *(with_layout(operands, (values * count)[:count]) for values in WRONG)]
            if operands.addend is not None:
                layouts += [each._replace(out=each.addend) for each in layouts]
            yield from ((solution, each) for solution in solutions(kind) for each in layouts)


def passes():
    x = torch.randn(130, 262, device=GPU)
    batched_transpose(x.view(2, 65, 262))
    deep_gemm.per_block_cast_to_fp8(x, False)
    deep_gemm.per_channel_cast_to_fp8(x[:128], True)
    packed, scales = deep_gemm.per_token_cast_to_fp4(x, True, 32)
    deep_gemm.cast_back_from_fp4(packed, scales, 32)
    deep_gemm.transpose_packed_fp4(packed)
    deep_gemm.transpose_packed_fp4(packed.new_ones(288, 144))
    deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)
    for values in WRONG:
        layout = torch.tensor(values, dtype=torch.int32, device=GPU)
        deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(scales, layout, None, 32, 32, True)
    operands = awq_operands(GPU, 1, 72, 384)
    awq_dequantize(operands.w, operands.scale_b, operands.zeros)
    fp8 = torch.ones(2, 21, 200, device=GPU).to(torch.float8_e4m3fn)
    quantized.from_fp8(fp8, torch.ones(2, 1, 2, device=GPU)).dequantize()
    ids = torch.randint(-1, 7, (130, 3), device=GPU)
    by_expert = experts.sort(x, ids, 5, True)
    gated = experts.clamped_gate(by_expert.rows, x[:5], by_expert.owners, 1.702, 7.0, True)
    experts.mix(gated, by_expert.places, ids, x[:, :3], x[:5, :131], 5, True)


def starting(case):
    """Names the case, and ends the process if it hangs, so that the output's last line shows the culprit."""
    torch.cuda.synchronize()
    print("starting", case, flush=True)
    faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True)


def main(part=0, parts=1):
    served, numbers = set(), {}
    for solution, operands in (*dense_cases(), *low_bit_cases(), *grouped_cases()):
        call = call_of(operands)
        if numbers.setdefault((solution, call.problem), len(numbers)) % parts != part:
            continue
        starting(f"{solution} at {call.problem}")
        with state.forcing(solution):
            if state.select(call).solution == solution:
                compute(operands)
                served.add(solution.kernel)
    if part == 0:
        starting("the casts and transposes")
        passes()
    torch.cuda.synchronize()
    print("ran", *sorted(served))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

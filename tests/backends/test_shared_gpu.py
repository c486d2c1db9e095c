"""Another process makes the GPU interrupt a long kernel, save its state, and resume it."""

import subprocess
import sys

import pytest

from aiter_gemm.core.problem import BY_IDS, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.testing.accuracy import same_bits
from aiter_gemm.tuner.benchmark.baseline import for_timing
from grouping import checked_groups, depth_groups, row_groups
from support import GPU, checked, compute, operands_for

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.triton,
    pytest.mark.filterwarnings("ignore::aiter_gemm.core.errors.TableWarning"),
]
NEIGHBOUR = """
import select, sys, torch
x = torch.randn(4096, 4096, device="cuda").half()
print((x @ x).shape, flush=True)
while not select.select([sys.stdin], [], [], 0.0005)[0]:
    x @ x
    torch.cuda.synchronize()
"""
SIZE = 8192


def cases():
    for kind in ("bf16", "fp8"):
        solution = Solution.of("triton", "hopper_grouped")
        wide = Solution.of("triton", "hopper_grouped", block_n=192)
        yield wide, checked_groups, row_groups(GPU, BY_IDS, [SIZE] * 3, 4096, SIZE, kind)
        yield solution, checked_groups, depth_groups(GPU, "nt", [SIZE] * 4, 4096, SIZE, kind)
    for scale, params in (("row", {}), ("1x128/128x128", {"block_n": 192, "multicast": 1})):
        yield (
            Solution.of("triton", "hopper", **params),
            checked,
            operands_for(GPU, 3 * SIZE, 4096, 2 * SIZE, "fp8", scale=scale),
        )


def test_the_bits_do_not_change_when_a_kernel_is_interrupted():
    with subprocess.Popen(
        [sys.executable, "-c", NEIGHBOUR], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as neighbour:
        assert neighbour.stdout.readline()
        for solution, check, operands in cases():
            with state.forcing(solution):
                check(operands)
                first = compute(for_timing(operands)).clone()
                assert all(same_bits(compute(for_timing(operands)), first) for _ in range(40)), solution

"""A short compilation, which `scripts/check-triton` repeats with other releases of Triton."""

from pathlib import Path

import pytest

from support import run_python

PROGRAM = """
import sys
from cross_compile import UNITS, Device, call_on, cases, report, triton_gemm

device, seen = Device(sys.argv[1], UNITS[sys.argv[1]], ""), set()
for problem, solution in cases(device):
    call = call_on(device, problem)
    kernel = (solution or triton_gemm.TritonGemm().default(call)).kernel
    if (kind := (kernel, bool(problem.blocks), call.is_microscaled, problem.preshuffled)) not in seen:
        seen.add(kind)
        print(report(call, solution)["kernel"])
"""


@pytest.mark.triton
@pytest.mark.parametrize("arch", ["sm90", "gfx950"])
def test_each_loop_of_each_portable_kernel_compiles(arch):
    done = run_python("-c", PROGRAM, arch, cwd=Path(__file__).parent)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) >= {"gemv", "split_k", "tiled", "grouped", "awq", "lowbit"}

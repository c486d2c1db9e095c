"""A process whose first product is captured."""

import pytest

from support import LIBRARIES, ROOT, run_python

PROGRAM = """
import sys, threading, torch
from aiter_gemm import deep_gemm, stats, transpose
from aiter_gemm.core.problem import BY_IDS, MASKED
from aiter_gemm.testing.accuracy import same_bits
from aiter_gemm.tuner.benchmark.public import public_call
from kinds import KINDS, unchecked
from grouping import assert_written, depth_groups, row_groups
from support import GPU, operands_for, reference

cases = [unchecked(kind, GPU, m, 384, 1024) for m in (300, 4) for kind in KINDS]
cases += [operands_for(GPU, m, 2112, 7168, bias=bias) for m, bias in ((1000, True), (1000, False), (4096, False))]
cases += [operands_for(GPU, 64, 256, 512, "fp8", scale="tensor"), operands_for(GPU, 33, 100, 1001, bias=True)]
cases += [row_groups(GPU, op, [5, 130], 128, 256, kind) for op in (BY_IDS, MASKED) for kind in ("bf16", "fp8")]
cases += [depth_groups(GPU, "tn", [128, 256], 64, 64)]
for each in cases:
    if each.groups and each.addend is not each.out:
        each.out.fill_(torch.nan)
before = [each._replace(addend=None if each.addend is None else each.addend.clone()) for each in cases]
calls, results, graph = list(map(public_call, cases)), [], torch.cuda.CUDAGraph()
x = torch.randn(64, 256, device=GPU)
torch.cuda.synchronize()

def passes():
    return *deep_gemm.per_token_cast_to_fp8(x, False), transpose(x)

def capture():
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        results.extend([*(call() for call in calls), passes()])

thread = threading.Thread(target=capture)
thread.start()
thread.join()
assert len(results) == len(cases) + 1
graph.replay()
assert all(map(same_bits, results[-1], passes()))
for operands, original, call, result in zip(cases, before, calls, results):
    assert_written(operands.out if result is None else result, reference(original), str(call.func))
    if operands.addend is None and result is not None:
        assert same_bits(result, call()), call
print(*stats()["backends"])
"""


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["", "torch", LIBRARIES[0]])
def test_every_operation_on_a_new_stream_in_a_new_thread(backend):
    done = run_python("-c", PROGRAM, cwd=ROOT / "tests", AITER_GEMM_BACKEND=backend)
    assert done.returncode == 0, done.stderr
    assert (backend or "triton") in done.stdout.split()

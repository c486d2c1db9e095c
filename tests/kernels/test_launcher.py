"""Launches through the driver, and the trials that decide whether they and the Gluon kernels are used."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from aiter_gemm import tgemm
from aiter_gemm.backends import plans
from aiter_gemm.core import torch_internals, trials
from aiter_gemm.core.errors import TableWarning
from aiter_gemm.core.problem import Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from aiter_gemm.testing.accuracy import same_bits
from support import (
    GPU,
    HAS_GLUON,
    IS_HOPPER,
    ROOT,
    TRITON_ROUTES,
    assert_right,
    awq_operands,
    checked,
    checked_mm,
    inputs_for,
    operands_for,
    run_python,
)

pytestmark = [pytest.mark.triton, pytest.mark.gpu]
needs_gluon = pytest.mark.skipif(not (IS_HOPPER and HAS_GLUON), reason="needs a Hopper GPU and Triton 3.6 or later")
DIRECT = "launching through the driver"
SPLIT = Solution.of("triton", "split_k", block_k=64, split=2, tma=int(IS_HOPPER))


@pytest.fixture
def untried(monkeypatch):
    """The verdicts, as a new process has them."""
    monkeypatch.setattr(trials, "verdicts", {})
    return trials.verdicts


def test_launches_do_not_go_through_tritons_launcher(untried, monkeypatch):
    monkeypatch.setattr("aiter_gemm.kernels.launching.launcher.bind_publicly", None)
    with state.forcing(SPLIT):
        checked_mm(*inputs_for(GPU, 19, 80, 400, bias=True))
    assert untried[DIRECT, GPU] is None
    assert torch_internals.gpu_calls(GPU) is not torch_internals.PUBLIC_GPU_CALLS


def test_threads_that_share_a_plan_do_not_share_its_parameters():
    calls = [inputs_for(GPU, 16, 64, 256, seed=seed) for seed in range(8)]
    start = threading.Barrier(len(calls))

    def repeat(inputs):
        start.wait()
        return [tgemm.mm(*inputs) for _ in range(2000)]

    with state.forcing(SPLIT), ThreadPoolExecutor(len(calls)) as pool:
        expected = [checked_mm(*inputs) for inputs in calls]
        for wanted, results in zip(expected, pool.map(repeat, calls), strict=True):
            assert same_bits(torch.stack(results), wanted.expand(len(results), -1, -1))


def test_a_failed_launch_is_raised():
    from aiter_gemm.core.device import identify
    from aiter_gemm.kernels.launching import launcher, probe

    run = launcher.bind_directly(probe.describe(identify(GPU))._replace(grid=(1, 2**31)), identify(GPU), GPU.index)
    x = torch.zeros(48, 64, device=GPU)
    with pytest.raises(RuntimeError, match=r"launching the kernel _probe failed: .*status"):
        run(0, x, x, 1.0, 1.0)


@pytest.mark.parametrize("route", TRITON_ROUTES, ids=str, indirect=True)
def test_if_the_trials_fail_the_public_ways_serve(route, untried, monkeypatch):
    monkeypatch.setattr("aiter_gemm.kernels.launching.probe._FACTORS", (float("nan"), 1.0))
    monkeypatch.setattr(plans, "gpu_calls", lambda place: torch_internals.PUBLIC_GPU_CALLS)
    checked_mm(*inputs_for(GPU, 19, 80, 400, bias=True, scale="tensor"))
    checked(operands_for(GPU, 19, 80, 400, batch=2, accumulate=True)._replace(alpha=2.0))
    assert untried[DIRECT, GPU] == "3072 elements were wrong"


@pytest.mark.skipif(not IS_HOPPER, reason="needs a driver that knows its kernels' parameters")
def test_parameters_of_other_sizes_are_never_launched(untried, monkeypatch):
    monkeypatch.setattr("aiter_gemm.kernels.launching.launcher._INTEGER_CODES", {"i32": "q", "i64": "q"})
    with state.forcing(SPLIT), pytest.warns(TableWarning, match="driver is turned off"):
        checked_mm(*inputs_for(GPU, 19, 80, 400))
    assert "gave the kernel parameters of" in untried[DIRECT, GPU]


@needs_gluon
def test_the_gluon_kernels_pass_their_trials(untried):
    from aiter_gemm.backends.triton.registry import KERNELS
    from aiter_gemm.backends.triton.trials import why_off
    from aiter_gemm.core.device import identify

    assert {why_off(kernel, identify(GPU), GPU) for kernel in KERNELS.values() if kernel.trial} == {None}


@needs_gluon
@pytest.mark.falls_back
def test_a_gluon_kernel_that_gives_a_wrong_result_is_turned_off(untried, monkeypatch):
    from aiter_gemm.kernels.hopper import awq_pairs

    operands, describe = awq_operands(GPU, 16, 4096, 4096), awq_pairs.describe

    @functools.wraps(describe)
    def one_tile_short(call, **params):
        launch = describe(call, **params)
        return launch._replace(grid=(launch.grid[0] - 1, launch.grid[1]))

    monkeypatch.setattr(awq_pairs, "describe", one_tile_short)
    with pytest.warns(TableWarning, match="awq_pairs is turned off .* elements were wrong") as warned:
        checked(operands, served_by="triton")
    assert (len(warned), state.select(call_of(operands)).solution.kernel) == (1, "awq")
    others = operands_for(GPU, 128, 576, 7168, "fp8", scale="1x128/128x128")
    assert state.select(call_of(others)).solution.kernel == "hopper"


FIRST_CALLS = """
import sys, torch
from aiter_gemm.dispatch import state
from support import compute
from aiter_gemm.ops.describe import call_of
from aiter_gemm.testing.reference import reference
from support import GPU, awq_operands, operands_for
calls = awq_operands(GPU, 16, 4096, 4096), operands_for(GPU, 128, 4096, 1024, "fp8", scale="1x128/128x128")
if sys.argv[1] == "in a graph":
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [compute(each) for each in calls]
    for each in results:
        each.fill_(float("nan"))
    graph.replay()
else:
    torch.cuda.set_sync_debug_mode("error")
    results = [compute(each) for each in calls]
    torch.cuda.set_sync_debug_mode("default")
for each, result in zip(calls, results):
    print(state.select(call_of(each)).solution.kernel, reference(each).error(result) <= 1)
"""


@needs_gluon
@pytest.mark.parametrize("where", ["in a graph", "with waiting forbidden"])
def test_the_trials_can_run_wherever_the_first_call_is(where):
    done = run_python("-c", FIRST_CALLS, where, cwd=ROOT / "tests")
    assert "TableWarning" not in done.stderr
    assert done.stdout.split() == ["awq_pairs", "True", "hopper", "True"], done.stderr


def test_no_c_compiler_is_needed(tmp_path):
    program = """
from aiter_gemm import tgemm
from support import GPU, checked_mm, inputs_for
checked_mm(*(inputs := inputs_for(GPU, 1, 64, 1024)))
print(tgemm.explain(*inputs).backend)
"""
    hostile = {"CC": "/nowhere/cc", "TRITON_CACHE_DIR": str(tmp_path), "AITER_GEMM_BACKEND": "triton"}
    done = run_python("-W", "error::UserWarning", "-c", program, cwd=ROOT / "tests", **hostile)
    assert done.stdout.split() == ["triton"], done.stderr


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_each_device_loads_its_own_copy():
    with state.forcing(SPLIT):
        for place in (GPU, torch.device("cuda", 1), GPU):
            inputs = inputs_for(place, 16, 64, 256)
            assert_right(tgemm.mm(*inputs), inputs)

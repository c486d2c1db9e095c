"""Streams, threads and graph capture."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import aiter_gemm
from aiter_gemm import tgemm
from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.vendor import backend as vendor
from aiter_gemm.core import scratch
from aiter_gemm.core.operands import Operands
from aiter_gemm.core.problem import Solution
from aiter_gemm.dispatch import state
from aiter_gemm.testing.accuracy import same_bits
from support import GPU, IS_AMD, IS_NVIDIA, LIBRARIES, assert_right, checked_mm, inputs_for, mm_call

SPLIT = Solution.of("triton", "split_k", block_m=16, block_n=64, block_k=128, split=8, stages=2)


@pytest.fixture
def gpu_route(route):
    if route.place.type != "cuda":
        pytest.skip("a CPU route")
    return route


def captured(work, stream=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = work()
    return graph, result


def test_threads_that_share_a_stream(route):
    if route.is_interpreted:
        pytest.skip("Triton's interpreter is not thread-safe")
    cases = [inputs_for(route.place, 8, 64, 4096, "fp16", bias=True, seed=seed) for seed in range(4)]
    start = threading.Barrier(len(cases))

    def work(inputs):
        start.wait()
        return [tgemm.mm(*inputs) for _ in range(50)]

    with ThreadPoolExecutor(len(cases)) as pool:
        for inputs, results in zip(cases, pool.map(work, cases), strict=True):
            assert_right(results[0], inputs)
            assert all(same_bits(result, results[0]) for result in results)


@pytest.mark.parametrize("sizes", [(8, 64, 4096), (512, 4096, 256)], ids=["with a workspace", "without"])
def test_a_warm_call_as_a_threads_first_use_of_the_gpu(gpu_route, sizes):
    """Such a thread has no CUDA context, and with `out` it does not even allocate."""
    inputs = inputs_for(GPU, *sizes)
    out = tgemm.mm(*inputs, out=checked_mm(*inputs)).fill_(float("nan"))
    assert_right(scratch.in_new_thread(lambda: tgemm.mm(*inputs, out=out)), inputs)


@pytest.mark.skipif(not IS_NVIDIA, reason="needs an NVIDIA GPU")
def test_threads_on_different_back_ends_that_share_a_stream():
    inputs = inputs_for(GPU, 16, 256, 8192)
    call = mm_call(*inputs)
    library = BACKENDS["cublaslt"]
    two_kernels = next(each for each in library.candidates(call) if "reduction" in dict(each.params))

    def work(plan):
        return [plan(Operands(*inputs)) for _ in range(2000)]

    with ThreadPoolExecutor(2) as pool:
        for results in pool.map(work, [library.prepare(call, two_kernels), BACKENDS["triton"].prepare(call, SPLIT)]):
            assert_right(results[0], inputs)
            assert (torch.stack(results) == results[0]).all()


@pytest.mark.gpu
def test_work_goes_to_the_current_stream(gpu_route):
    inputs = inputs_for(GPU, 8, 384, 7168)
    x, busy, stream = torch.zeros_like(inputs.inp), torch.randn(4096, 4096, device=GPU), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        tgemm.mm(x, inputs.weights)
        busy @ busy
        y = tgemm.mm(x.copy_(inputs.inp), inputs.weights)
    torch.cuda.synchronize()
    assert_right(y, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_two_streams_at_once_share_no_scratch(gpu_route, graphs):
    cases = [inputs_for(GPU, 8, 384, 7168, seed=seed) for seed in (1, 2)]
    assert_right_at_once(cases, graphs)


@pytest.mark.gpu
@pytest.mark.parametrize("otype", ["bf16", "fp32", "fp16"])
@pytest.mark.parametrize("m", [8, 64])
def test_two_graphs_at_once_on_the_torch_route(m, otype, monkeypatch):
    """An fp16 result of bf16 operands has no twin in the library."""
    monkeypatch.setenv("AITER_GEMM_BACKEND", "torch")
    assert_right_at_once([inputs_for(GPU, m, 256, 32768, "bf16", otype, seed=seed) for seed in (1, 2)], True)


def assert_right_at_once(cases, graphs):
    first = [checked_mm(*inputs) for inputs in cases]
    runs = [lambda inputs=inputs: torch.stack([tgemm.mm(*inputs) for _ in range(20)]) for inputs in cases]
    if graphs:  # Both are captured on the same stream.
        runs = [lambda pair=pair: pair[0].replay() or pair[1] for pair in map(captured, runs)]
    streams = [torch.cuda.Stream() for _ in cases]
    allocated = []
    for turn in range(1, 101):
        for inputs in cases:
            inputs.inp.neg_()
        torch.cuda.synchronize()
        results = []
        for stream, run in zip(streams, runs, strict=True):
            with torch.cuda.stream(stream):
                results.append(run())
        torch.cuda.synchronize()
        assert all((result == wanted * (-1) ** turn).all() for result, wanted in zip(results, first, strict=True))
        allocated.append(torch.cuda.memory_allocated())
    assert allocated[-1] <= allocated[1]


@pytest.mark.gpu
def test_a_chain_of_dependent_products_in_a_graph(gpu_route):
    x, w, *_ = inputs_for(GPU, 8, 1024, 1024)
    w /= 32

    def chain():
        y = x
        for _ in range(12):
            y = tgemm.mm(y, w)
        return y

    chain()
    graph, y = captured(chain)
    for _ in range(10):
        x.normal_()
        graph.replay()
        step = x
        for _ in range(12):
            torch.cuda.synchronize()
            step = tgemm.mm(step, w)
        assert same_bits(y, step)


@pytest.mark.skipif(not IS_AMD, reason="needs an AMD GPU")
@pytest.mark.falls_back
def test_an_amd_library_never_starts_up_during_capture(monkeypatch):
    inputs = inputs_for(GPU, 24, 384, 512)
    captured(lambda: None)
    checked_mm(*inputs)
    monkeypatch.setattr(BACKENDS[name := LIBRARIES[0]].library, "_handles", {})
    monkeypatch.setattr(vendor, "_tested", {})
    monkeypatch.setenv("AITER_GEMM_BACKEND", name)
    state.reset()
    with pytest.warns(UserWarning, match="during graph capture"):
        graph, y = captured(lambda: tgemm.mm(*inputs))
    graph.replay()
    assert_right(y, inputs)
    checked_mm(*inputs)
    assert aiter_gemm.stats()["backends"] == {"torch": 1, name: 2}


@pytest.mark.gpu
@pytest.mark.triton
@pytest.mark.parametrize("reserve_spent", [False, True])
def test_captured_counters(monkeypatch, reserve_spent):
    inputs = inputs_for(GPU, 8, 384, 7168)
    with state.forcing(SPLIT):
        tgemm.mm(*inputs)
        memory = scratch.scratch_on(GPU, scratch.Pool("triton"))
        if reserve_spent:
            monkeypatch.setattr(memory, "_lent", len(memory._reserve))
        before = memory._lent
        graph, results = captured(lambda: [tgemm.mm(*inputs) for _ in range(3)])
    assert memory._lent - before == (0 if reserve_spent else 1)
    for _ in range(3):
        inputs.inp.normal_()
        graph.replay()
        assert_right(results[-1], inputs)


@pytest.mark.gpu
@pytest.mark.triton
def test_compile_with_its_own_graphs(monkeypatch):
    monkeypatch.setattr(scratch, "_devices", {})
    inputs = inputs_for(GPU, 8, 384, 7168)
    torch.compiler.reset()
    compiled = torch.compile(lambda x, w: tgemm.mm(x, w), mode="reduce-overhead", fullgraph=True)
    with state.forcing(SPLIT):
        for _ in range(4):
            assert_right(compiled(inputs.inp.normal_(), inputs.weights), inputs)
    torch.compiler.reset()


@pytest.mark.gpu
def test_memory_does_not_grow_with_the_number_of_shapes(gpu_route, monkeypatch):
    monkeypatch.setattr(scratch, "_devices", {})
    x, w, *_ = inputs_for(GPU, 300, 256, 4096)
    torch.mm(x, w.t())  # torch's own workspace
    before = torch.cuda.memory_allocated()
    for m in range(1, 301):
        tgemm.mm(x[:m], w)
    assert torch.cuda.memory_allocated() - before <= aiter_gemm.stats()["device_bytes"] <= 128 << 20


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("backend", ["torch", "triton", *LIBRARIES])
@pytest.mark.filterwarnings("ignore::aiter_gemm.core.errors.TableWarning")
def test_tensors_on_another_gpu_than_the_current_one(backend, monkeypatch):
    monkeypatch.setenv("AITER_GEMM_BACKEND", backend)
    for index in (0, 1):
        assert checked_mm(*inputs_for(torch.device("cuda", index), 8, 384, 7168)).device.index == index
    assert torch.cuda.current_device() == 0

"""Turning batch invariance on and off: what it reaches, and what it refuses."""

import sys
import threading

import pytest
import torch
from torch import nn

import aiter_gemm
from aiter_gemm import batch_invariant, tgemm
from aiter_gemm.backends.triton import backend
from aiter_gemm.core.errors import Declined
from aiter_gemm.core.problem import Solution
from aiter_gemm.dispatch import state
from aiter_gemm.testing.accuracy import same_bits
from invariance import WEIGHTS, assert_invariant, rows_of, sizes_for
from support import CPU, GPU, TRITON_PLACE, compute, operands_for, run_python


def as_product(function):
    return lambda operands: function(operands.x, operands.w, operands.bias)


def test_a_graph_that_was_compiled_outside_follows_the_switch(place):
    operands = operands_for(place, *sizes_for(place), "fp32", bias=True)
    compiled = as_product(
        torch.compile(lambda *given: tgemm.mm(*given), backend="aot_eager", dynamic=True, fullgraph=True)
    )
    compiled(operands)
    with batch_invariant():
        assert_invariant(operands, compiled)
        assert same_bits(compiled(operands), compute(operands))


def test_a_block_inside_compiled_code():
    def product(*given):
        with batch_invariant():
            return tgemm.mm(*given)

    assert_invariant(operands_for(CPU, 41, 80, 1024, "fp32"), as_product(torch.compile(product, backend="eager")))


@pytest.mark.gpu
def test_a_captured_graph_gives_the_eager_bits():
    operands = operands_for(GPU, *sizes_for(GPU), **WEIGHTS["fp32 sums"])
    few, graph = rows_of(operands, slice(0, 3)), torch.cuda.CUDAGraph()
    with batch_invariant():
        whole = compute(operands)
        with torch.cuda.graph(graph):
            y = compute(few)
    graph.replay()
    assert same_bits(y, whole[:3])


@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_patched_layer_that_has_learnt_to_call_torch(place, has_gradient):
    m, n, k = sizes_for(place)
    layer = nn.Linear(k, n, device=place)
    aiter_gemm.patch(layer)
    operands = operands_for(place, m, n, k, "fp32")._replace(w=layer.weight.detach(), bias=layer.bias.detach())
    with torch.set_grad_enabled(has_gradient):
        for _ in range(2):
            for rows in (1, 1, m, m):
                layer(operands.x[:rows])
            with batch_invariant():
                assert_invariant(operands, lambda each: layer(each.x).detach())
                assert same_bits(layer(operands.x).detach(), compute(operands))


def test_a_patched_layer_that_only_torch_takes_is_refused():
    layer = nn.Linear(8, 8)
    aiter_gemm.patch(layer)
    x = layer.double()(torch.ones(2, 8, dtype=torch.float64))
    with batch_invariant(), pytest.raises(RuntimeError, match=r"batch-invariant, as the weights are torch\.float64"):
        layer(x)


UNDER_RUN = """
import torch, aiter_gemm
layer, x = torch.nn.Linear(1024, 80).requires_grad_(False), torch.randn(41, 1024)
forms = layer, lambda x: torch.nn.functional.linear(x, layer.weight, layer.bias), torch.compile(layer, backend="eager")
for form in forms * 2:
    form(x), form(x[:1])
with aiter_gemm.batch_invariant():
    wanted = aiter_gemm.tgemm.mm(x, layer.weight, layer.bias)
    print([torch.equal(form(x[:rows]), wanted[:rows]) for form in forms for rows in (1, 41)])
"""


def test_under_run():
    done = run_python("-m", "aiter_gemm", "run", "--", sys.executable, "-c", UNDER_RUN)
    assert done.stdout.strip() == str([True] * 6), done.stderr


def test_the_environment_turns_it_on(monkeypatch):
    monkeypatch.setenv("AITER_GEMM_BATCH_INVARIANT", "1")
    with batch_invariant():
        pass
    assert_invariant(operands_for(CPU, 41, 80, 1024, "fp32"))


def test_it_holds_until_the_last_holder_lets_go():
    entered, may_leave = threading.Event(), threading.Event()

    def hold():
        with batch_invariant():
            entered.set()
            may_leave.wait()

    with pytest.raises(KeyError), batch_invariant():
        with batch_invariant():
            (thread := threading.Thread(target=hold)).start()
            entered.wait()
        raise KeyError
    is_held_by_the_thread = state.is_batch_invariant()
    state.set_batch_invariant(True)
    may_leave.set()
    thread.join()
    assert is_held_by_the_thread and state.is_batch_invariant()
    state.set_batch_invariant(False)
    assert not state.is_batch_invariant()


def test_entering_and_leaving_keeps_both_caches(monkeypatch):
    operands = operands_for(CPU, 3, 80, 1024, "fp32")

    def both():
        with batch_invariant():
            inside = compute(operands)
        return torch.stack((inside, compute(operands)))

    first = both()
    with monkeypatch.context() as patch:
        patch.delattr(state, "plan_for")
        assert same_bits(both(), first)
    with state.forcing(Solution("torch", "swap")), pytest.raises(RuntimeError, match="sums in another order"):
        both()


def test_a_forced_library_is_refused(monkeypatch):
    monkeypatch.setenv("AITER_GEMM_BACKEND", "cublaslt")
    with batch_invariant(), pytest.raises(RuntimeError, match="cannot be made batch-invariant: the forced back end"):
        compute(operands_for(CPU, 3, 8, 8))


@pytest.mark.triton
@pytest.mark.falls_back
def test_a_kernel_that_cannot_be_built_is_an_error(monkeypatch):
    def failing(*arguments):
        raise Declined("no compiler")

    monkeypatch.setenv("AITER_GEMM_BACKEND", "triton")
    monkeypatch.setattr(backend, "bound", failing)
    with batch_invariant(), pytest.raises(RuntimeError, match="cannot be made batch-invariant: no compiler"):
        compute(operands_for(TRITON_PLACE, 3, 64, 128, "fp16"))

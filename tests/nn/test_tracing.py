"""Patched layers under `torch.compile`, export and the transforms of `torch.func`."""

import copy

import pytest
import torch
from torch import nn

import aiter_gemm
from aiter_gemm import patch, unpatch
from aiter_gemm.core import torch_internals
from aiter_gemm.core.problem import Solution
from aiter_gemm.dispatch import state
from small_model import assert_same
from support import assert_right


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiling_makes_one_graph_that_is_routed(plain, model, tokens, routed, backend):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for each in (tokens, tokens.repeat(2, 3)):
        with torch.no_grad():
            result, calls = routed(compiled, each)
        assert_same(result, plain(each))
        assert calls == 3
    for each in (compiled, plain):
        each(tokens).square().mean().backward()
    assert_same([each.grad for each in model.parameters()], [each.grad for each in plain.parameters()])


def test_a_compiled_model_notices_patch_and_unpatch(plain, tokens, routed):
    torch.compiler.reset()
    compiled = torch.compile(plain, fullgraph=True, backend="aot_eager")
    assert [routed(change(compiled), tokens)[1] for change in (unpatch, patch, unpatch)] == [0, 3, 0]


def test_export_and_symbolic_tracing(plain, model, tokens):
    for traced in (torch.export.export(model, (tokens,)).module(), torch.fx.symbolic_trace(model)):
        assert_same(traced(tokens), plain(tokens))


@pytest.mark.parametrize("check", [torch_internals.is_transformed, torch_internals._public_transformed])
def test_what_only_torch_can_do_goes_to_torch(monkeypatch, check):
    monkeypatch.setattr("aiter_gemm.integrations.models.forward.is_transformed", check)
    plain, x = nn.Linear(16, 8), torch.randn(3, 16)
    layer = patch(copy.deepcopy(plain))

    def dual(each):
        with torch.autograd.forward_ad.dual_level():
            return torch.autograd.forward_ad.unpack_dual(each(torch.autograd.forward_ad.make_dual(x, x))).tangent

    def per_sample_gradients(each):
        loss = torch.func.grad(lambda values, row: torch.func.functional_call(each, values, row).square().sum())
        return torch.func.vmap(loss, (None, 0))(dict(each.named_parameters()), x)

    for use in (
        dual,
        per_sample_gradients,
        lambda each: torch.func.jvp(each, (x,), (x,)),
        lambda each: torch.autograd.functional.jacobian(each, x, vectorize=True),
        lambda each: each(x.to_sparse()),
        lambda each: each(torch.nested.nested_tensor([x, x[:1]])).unbind(),
        lambda each: each(torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)).unbind(),
    ):
        assert_same(use(layer), use(plain))


@torch.no_grad()
def test_a_warm_layer_still_leaves_to_torch_what_only_torch_can_do():
    plain, x = nn.Linear(16, 8).bfloat16(), torch.randn(4, 16).bfloat16()
    layer = patch(copy.deepcopy(plain))
    for _ in range(3):
        layer(x)
    assert state.known_layers
    for use in (
        lambda each: torch.func.vmap(each)(torch.stack([x, -x])),
        lambda each: torch.func.jvp(each, (x,), (x,)),
        lambda each: torch.func.grad(lambda x: each(x).sum())(x),
        lambda each: each(torch.nested.nested_tensor([x[:1], x[1:]])).unbind(),
        lambda each: each.double()(x.double()),
    ):
        assert_same(use(layer), use(plain))


def test_transforms_inside_a_compiled_function():
    torch.compiler.reset()
    layer, x = patch(nn.Linear(16, 8)), torch.randn(16)
    gradient = torch.compile(torch.func.grad(lambda x: layer(x).sum()), fullgraph=True, backend="aot_eager")
    assert_same(gradient(x), layer.weight.sum(0))
    slope = torch.compile(lambda x: torch.func.jvp(layer, (x,), (x,))[1], fullgraph=True, backend="aot_eager")
    assert_same(slope(x), layer.weight @ x)


@pytest.mark.parametrize("mishap", ["nested", "wrong K"])
@torch.no_grad()
def test_a_compiler_that_has_given_up_on_one_call_traces_no_plan_later(mishap):
    torch.compiler.reset()
    layer, x, graphs = patch(nn.Linear(16, 8).bfloat16()), torch.randn(4, 16).bfloat16(), []
    operands = x, layer.weight, layer.bias

    def compiled(function):
        return torch.compile(function, backend=lambda graph, inputs: graphs.append(graph.code) or graph)

    with state.forcing(Solution("torch", "swap")):
        for _ in range(3):
            layer(x)
        if mishap == "nested":
            compiled(layer)(torch.nested.nested_tensor([x, x]))
        else:
            with pytest.raises(Exception, match="inp has shape"):
                compiled(layer)(x[:, :8])
        graphs.clear()
        assert_right(compiled(layer)(x), operands)
        assert_right(compiled(aiter_gemm.tgemm.mm)(*operands), operands)
    torch.compiler.reset()
    assert not any("addmm" in code for code in graphs), graphs

"""transformers' fused experts and their routers, against their own code in fp64."""

import copy

import pytest
import torch
from tiny_models import assert_a_citizen, assert_near, choices, model_of, operations, transformers

from aiter_gemm import patch, unpatch
from aiter_gemm.core.errors import PatchWarning
from aiter_gemm.core.problem import BY_ENDS

FUSED = "qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss"


def experts_of(family, place, dtype=torch.float32):
    layer = model_of(family, dtype).model.layers[0].mlp.experts.to(place)
    return layer, torch.randn(9, 128, dtype=dtype, device=place), *choices(9, 2, len(layer.down_proj), place)


@pytest.mark.parametrize("family", FUSED)
def test_a_model_keeps_its_logits_and_gradients(family, place, tmp_path):
    model, tokens = model_of(family).to(place), torch.randint(64, (2, 7), device=place)
    exact = copy.deepcopy(model).double()
    result, problems = operations(patch(model), tokens, folder=tmp_path)  # It warns of any layer that it leaves.
    assert sum(each.op == BY_ENDS for each in problems) == 2
    assert len(problems) == repr(model).count("patched") + 1 and "patched" not in repr(exact)
    assert_near(result.logits, (expected := exact(tokens).logits), 1e-5)
    for each in (result.logits, expected):
        each.square().sum().backward()
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.double(), theirs.grad, rtol=0, atol=1e-4 * max(1, theirs.grad.abs().max()))


@pytest.mark.filterwarnings("ignore:.*\n.*Llama4Router has its own forward")
def test_experts_that_are_a_batched_product(place, tmp_path):
    model, tokens = model_of("llama4_text").to(place), torch.randint(64, (2, 7), device=place)
    expected = copy.deepcopy(model).double()(tokens).logits
    result, problems = operations(patch(model), tokens, folder=tmp_path)
    assert sum(each.batch == 4 for each in problems) == 2
    assert_near(result.logits, expected, 1e-5)
    assert_a_citizen(unpatch(model).model.layers[0].feed_forward.experts, torch.randn(8, 128, device=place))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_16_bit_experts(family, dtype, place):
    layer, x, ids, shares = experts_of(family, place, dtype)
    expected = copy.deepcopy(layer).double()(x.double(), ids, shares.double())
    result = patch(layer)(x, ids, shares)
    assert result.dtype == dtype and layer(x[:0], ids[:0], shares[:0]).shape == (0, 128)
    assert_near(result, expected, 3 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("has_gradient", [False, True])
def test_another_ranks_experts_add_nothing(family, has_gradient, place):
    layer, x, ids, shares = experts_of(family, place)
    is_away = torch.rand_like(shares) < 0.4
    expected = layer(x, ids, shares * ~is_away)
    with torch.set_grad_enabled(has_gradient):
        assert_near(patch(layer)(x, ids.masked_fill(is_away, len(layer.down_proj)), shares), expected, 1e-5)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_are_saved_copied_moved_and_compiled(family, place):
    assert_a_citizen(*experts_of(family, place, torch.bfloat16))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_torch_func_and_forward_mode_get_the_experts_own_code(family):
    layer, x, ids, shares = experts_of(family, "cpu")
    tangent = torch.randn_like(x)

    def derivatives():
        with torch.autograd.forward_ad.dual_level():
            y = layer(torch.autograd.forward_ad.make_dual(x, tangent), ids, shares)
            forwards = torch.autograd.forward_ad.unpack_dual(y).tangent
        return forwards, torch.func.grad(lambda x: layer(x, ids, shares).square().sum())(x)

    expected = derivatives()
    patch(layer)
    torch.testing.assert_close(derivatives(), expected)


@torch.no_grad()
def test_a_router_is_compiled_with_our_product():
    router, x, graphs = model_of("qwen3_moe").model.layers[0].mlp.gate, torch.randn(3, 128), []
    for change in (unpatch, patch, unpatch):
        compiled = torch.compile(change(router), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        assert_near(compiled(x)[0], x.double() @ router.weight.double().T, 1e-5)
    assert ["aiter_gemm" in each.code for each in graphs[:2]] == [False, True]


def test_the_experts_interface_has_our_implementation(tmp_path):
    model, tokens = model_of("mixtral"), torch.randint(64, (2, 7))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="aiter_gemm")
    result, problems = operations(loaded, tokens, folder=tmp_path)
    assert [each.op for each in problems] == [BY_ENDS] * 2
    assert_near(result.logits, model(tokens).logits, 1e-5)


def test_another_implementation_of_the_experts_stays():
    model = model_of("mixtral")
    model.config._experts_implementation = "sonicmoe"
    with pytest.warns(PatchWarning, match=r"mlp.experts \(8\d.\d%\): the model's experts_implementation is sonicmoe"):
        patch(model)
    assert "patched" not in repr(model.model.layers[0].mlp.experts).splitlines()[1]

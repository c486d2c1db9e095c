"""Tiny random models of transformers, and what must hold for a patched layer or model of any kind."""

import copy
import io

import pytest
import torch

import aiter_gemm
from aiter_gemm import patch, unpatch
from aiter_gemm.testing.timer import captured
from aiter_gemm.tuner.shapes import from_files

transformers = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4,
    "num_key_value_heads": 4, "vocab_size": 64, "initializer_range": 0.1, "pad_token_id": 0,
}  # fmt: skip
FAMILIES = {
    "llama": {"attention_bias": True},
    "phi3": {},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": {
        "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0,
        "moe_intermediate_size": 128, "q_lora_rank": 32, "kv_lora_rank": 32,
    },
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 3, "head_dim": 32, "swiglu_limit": 1.5},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 128, "head_dim": 32},
}  # fmt: skip


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)


def model_of(family, dtype=torch.float32, experts_implementation="eager", **changes):
    config, chosen = config_of(family, **changes), {"experts_implementation": experts_implementation}
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **chosen).eval()
    for name, each in model.named_parameters():
        if name.endswith(("bias", "gate.weight")):  # These may start at zero.
            torch.nn.init.normal_(each, std=0.2)
    return model


def choices(tokens, top_k, groups, place):
    """Each token's experts, and their shares."""
    shares, ids = torch.rand(tokens, groups, device=place).topk(top_k)
    return ids, shares


def assert_near(actual, expected, share):
    """Every element is within that share of the largest."""
    assert actual.shape == expected.shape and expected.abs().max() > 0
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=share * expected.abs().max().item())


def assert_same_tensors(actual, expected):
    assert list(actual) == list(expected)
    for name, each in expected.items():
        assert (type(actual[name]), actual[name].dtype, actual[name].shape) == (type(each), each.dtype, each.shape), (
            name
        )
        assert torch.equal(*(one.reshape(-1).view(torch.uint8) for one in (actual[name], each))), name


def operations(function, *arguments, folder):
    """The result, and the kinds of products that the dispatcher saw."""
    with aiter_gemm.record(folder):
        result = function(*arguments)
    return result, [each.problem for each in from_files(list(folder.glob("*.csv"))) for _ in range(each.calls)]


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@torch.no_grad()
def assert_a_citizen(layer, *inputs, clones=(copy.deepcopy, through_torch_save)):
    """Patches the layer, and then saves, copies, moves, compiles, captures and unpatches it."""
    kind, before = type(layer), copy.deepcopy(layer.state_dict())
    expected = patch(patch(layer, warmup=[1, 3]))(*inputs)
    assert_same_tensors(layer.state_dict(), before)
    for clone in clones:
        assert "patched" in repr(other := clone(layer)) and torch.equal(other(*inputs), expected)
    layer.to("cpu").to(inputs[0].device).load_state_dict(before)
    assert torch.equal(layer(*inputs), expected)
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        layer, fullgraph=True, backend=lambda graph, given: graphs.append(graph) or aot(graph, given)
    )
    assert_near(compiled(*inputs), expected, 0.02)
    assert any("aiter_gemm" in each.code for each in graphs[0].modules() if hasattr(each, "code"))
    if expected.is_cuda:
        graph, result = captured(lambda: layer(*inputs), lambda: layer(*inputs))
        result.zero_()
        graph.replay()
        assert_near(result, expected, 0.01)
    assert type(unpatch(layer)) is kind
    assert_same_tensors(layer.state_dict(), before)


def aot(graph, inputs):
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

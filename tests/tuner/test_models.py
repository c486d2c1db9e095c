"""Shapes from a model's config, against transformers' own models and against known figures."""

import json
from collections import Counter

import pytest
import torch

from aiter_gemm import grouped_mm
from aiter_gemm.core.problem import BY_ENDS, BY_IDS, MASKED, Problem
from model_configs import GPT_OSS, LLAMA, PARTICULAR, SIZES, recorded

transformers = pytest.importorskip("transformers")
pytest.importorskip("transformers.modeling_utils")  # So that it looks for its optional packages before any is hidden.


def products_run_by(model, monkeypatch):
    """Those of a real step of three tokens, with transformers' own calls of F.linear."""
    found, linear = Counter(), torch.nn.functional.linear

    def counting(x, weight, bias=None):
        found[str(Problem(x.numel() // x.shape[-1], *weight.shape, bias=bias is not None))] += 1
        return linear(x, weight, bias)

    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(torch.nn.functional, "linear", counting)
        model(torch.tensor([[3, 4, 5]]), use_cache=False)
    return dict(found)


@pytest.mark.parametrize("kind", PARTICULAR)
def test_the_dense_products_are_those_that_the_model_runs(derive, monkeypatch, kind):
    config = {"model_type": kind, **SIZES, "pad_token_id": 0, **PARTICULAR[kind]}
    built = transformers.AutoConfig.for_model(**config)
    model = transformers.AutoModelForCausalLM.from_config(built, experts_implementation="batched_mm")
    dense = {shape: calls for shape, calls in derive(config, forms=["separate"]).items() if BY_ENDS not in shape}
    run = products_run_by(model, monkeypatch)
    mlps = [each for each in model.modules() if isinstance(getattr(each, "up_proj", None), torch.nn.Linear)]
    for up in (each.up_proj for each in mlps if hasattr(each, "gate_proj")):  # which `patch` stacks
        stacked = str(Problem(3, 2 * up.out_features, up.in_features, bias=up.bias is not None))
        run[stacked] = run.get(stacked, 0) + 1
    assert dense == run


def test_separate_gate_and_up_are_also_stacked_at_every_size(derive):
    shapes = derive({"model_type": "llama", **SIZES}, [256, 2048], ["separate"])
    assert [shape for shape in shapes if "x1536x256" in shape] == ["256x1536x256 bf16", "2048x1536x256 bf16"]


@pytest.mark.parametrize(("kind", "is_transposed"), [("mixtral", False), ("gpt_oss", True), ("llama4_text", True)])
def test_transformers_experts_have_the_key_of_grouped_mm(derive, tmp_path, kind, is_transposed):
    config = {"model_type": kind, **SIZES, "num_local_experts": 4, "num_experts_per_tok": 2}
    ends = torch.tensor([3, 3, 9, 16], dtype=torch.int32)

    def run():
        for n, k in ((1536, 256), (256, 768)):
            weights = torch.ones(4, k, n) if is_transposed else torch.ones(4, n, k).mT
            grouped_mm(torch.ones(16, k).bfloat16(), weights.bfloat16(), ends)

    assert {shape for shape in derive(config, [8], ["separate"]) if BY_ENDS in shape} == recorded(tmp_path, run)


def test_gpt2_holds_its_weights_transposed_and_engines_do_not(derive):
    config = {"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 2, "vocab_size": 128}
    assert derive(config, forms=["separate"])["3x192x64 bf16 bias majors=k,mn"] == 2
    assert derive(config, tp=2).keys() == {
        f"3x{each}" for each in
        ("96x64 bf16 bias", "64x32 bf16 bias", "64x32 bf16", "128x64 bf16 bias", "64x128 bf16 bias", "64x128 bf16",
         "64x64 bf16")
    }  # fmt: skip


def test_a_hybrid_on_more_ranks_than_it_has_key_heads_or_groups(derive):
    config = {**SIZES, **PARTICULAR["nemotron_h"], "model_type": "nemotron_h", "n_groups": 1, "vocab_size": 1024}
    # Mamba: z and x of 2 heads of 16, B and C of one group of 8, and a dt for each head. Attention: 2 + 1 + 1 heads.
    assert derive(config, tp=4) == {
        "3x82x256 bf16": 1, "3x256x32 bf16": 1, "3x96x256 bf16": 1, "3x256x48 bf16": 1, "3x192x256 bf16": 1,
        "3x256x192 bf16": 1, "3x4x256 bf16": 1, f"{MASKED} 2x96x256 B=4 bf16": 1, f"{MASKED} 2x256x96 B=4 bf16": 1,
        "3x80x256 bf16": 1, "3x256x80 bf16": 1, "3x256x256 bf16": 1,
    }  # fmt: skip


def test_a_packed_qkv_repeats_its_key_heads(derive):
    assert derive({**SIZES, "model_type": "phi3", "pad_token_id": 0}, tp=8)["3x96x256 bf16"] == 4


def test_sizes_at_the_top_of_a_multimodal_config_are_its_language_models(derive):
    assert derive({**SIZES, "model_type": "qwen3_vl", "head_dim": 32})["3x384x256 bf16"] == 4


def test_a_model_type_of_the_checkpoints_own(derive):
    renamed = {**LLAMA, "model_type": "mine", "architectures": ["LlamaForCausalLM"], "auto_map": {"AutoModel": "a.B"}}
    assert derive(renamed) == derive({"model_type": "my_vision", "llm_config": LLAMA}) == derive(LLAMA)


def test_llama_70b_on_eight_ranks(derive):
    assert derive("llama-3-70b", tp=8) == {
        "3x1280x8192 bf16": 80, "3x8192x1024 bf16": 80, "3x7168x8192 bf16": 80, "3x8192x3584 bf16": 80,
        "3x16032x8192 bf16": 1,
    }  # fmt: skip


def test_deepseek_v3_on_eight_ranks(derive):
    fp8 = "fp8>bf16 scale=1x128/128x128"
    dense = {
        "2112x7168": 61, "3072x1536": 61, "4096x512": 61, "7168x2048": 61, "4608x7168": 3, "7168x2304": 3,
        "512x7168": 58, "7168x256": 58,
    }  # fmt: skip
    assert derive("deepseek-v3", [64], tp=8) == {
        **{f"64x{sizes} {fp8}": calls for sizes, calls in dense.items()},
        "64x256x7168 bf16": 58, "64x16160x7168 bf16": 1,
        f"{MASKED} 2x512x7168 B=256 {fp8}": 58, f"{MASKED} 2x7168x256 B=256 {fp8}": 58,
    }  # fmt: skip
    assert f"{BY_IDS} 320x4096x7168 B=32 {fp8}" in derive("deepseek-v3", [8192], tp=8, has_whole_experts=True)


def test_gpt_oss_keeps_whole_experts_where_a_slice_would_cut_a_block(derive, capsys):
    fp4 = "fp8*fp4>bf16 scale=1x128/1x32/ue8m0"
    assert derive(GPT_OSS, tp=8) == {
        "3x640x2880 bf16 bias": 36, "3x2880x512 bf16 bias": 36, "3x2880x512 bf16": 36, "3x128x2880 bf16 bias": 36,
        f"{MASKED} 1x5760x2880 B=16 {fp4}": 36, f"{MASKED} 1x2880x2880 B=16 {fp4}": 36, "3x25136x2880 bf16": 1,
    }  # fmt: skip
    assert "each rank has whole experts" in capsys.readouterr().err
    assert f"{MASKED} 1x2880x1440 B=128 {fp4}" in derive(GPT_OSS, tp=2)


def test_ranks_share_key_heads_and_engines_pad_the_vocabulary(derive):
    assert derive(LLAMA, tp=4).keys() == {
        f"3x{each} bf16" for each in ("128x256", "256x64", "384x256", "256x192", "256x256")
    }


def test_a_multimodal_config_gives_its_language_model(derive, capsys):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    found = derive({"model_type": "gemma3", "torch_dtype": "float16", "text_config": text})
    assert found["3x4096x2560 fp16"] == 34 and "only the language model" in capsys.readouterr().err


def test_a_config_that_transformers_saved_with_an_infinity(derive, tmp_path):
    config = {"model_type": "nemotron_h", **SIZES, **PARTICULAR["nemotron_h"]}
    built = transformers.AutoConfig.for_model(**config, time_step_limit=(0.0, float("inf")))
    assert "Infinity" in (text := built.to_json_string())
    assert derive(json.loads(text)) == derive(config)

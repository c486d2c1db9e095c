"""Shapes from a model's config, against transformers' own models and against known figures."""

import json
import os
import sys
from collections import Counter

import pytest
import torch

from aiter_gemm import grouped_mm, quantized, record, tgemm
from aiter_gemm.core.device import Device, identify
from aiter_gemm.core.problem import BY_ENDS, BY_IDS, MASKED, Problem
from aiter_gemm.tables.read import read_shapes, read_whole_table
from aiter_gemm.testing import products
from aiter_gemm.tuner.models import Serving, shapes_of
from aiter_gemm.tuner.shapes import for_device
from aiter_gemm.tuner.tuning import importance
from support import CPU, ROOT, run_python

transformers = pytest.importorskip("transformers")
pytest.importorskip("transformers.modeling_utils")  # So that it looks for its optional packages before any is hidden.

MODELS = ROOT / "scripts/models"
SIZES = {
    "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 8,
    "num_key_value_heads": 2, "vocab_size": 1000,
}  # fmt: skip
LLAMA = {"model_type": "llama", **SIZES}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 384}
DEEPSEEK = {
    **EXPERTS, "n_routed_experts": 16, "n_shared_experts": 3, "first_k_dense_replace": 1, "num_key_value_heads": 8,
    "kv_lora_rank": 40, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 20,
}  # fmt: skip
PARTICULAR = {
    "llama": {"head_dim": 48, "attention_bias": True, "mlp_bias": True},
    "qwen2": {},
    "gemma3_text": {"head_dim": 48},
    "phi3": {},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": {"num_experts": 6, "shared_expert_intermediate_size": 320, "mlp_only_layers": [2], **EXPERTS},
    "deepseek_v2": {**DEEPSEEK, "q_lora_rank": None},
    "deepseek_v3": {**DEEPSEEK, "q_lora_rank": 48, "n_group": 2, "topk_group": 1},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_next": {
        "num_experts": 6, "head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 8, **EXPERTS,
    },
    "nemotron_h": {
        "hybrid_override_pattern": "M*-E", "mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8,
        "n_groups": 2, "head_dim": 24, "n_routed_experts": 4, "moe_shared_expert_intermediate_size": 320, **EXPERTS,
    },
}  # fmt: skip
GPT_OSS = {
    "model_type": "gpt_oss", "num_local_experts": 128, "num_experts_per_tok": 4,
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
}  # fmt: skip


@pytest.fixture
def derive(tmp_path):
    """The problems in words, each with its calls."""

    def run(config, tokens=(3,), forms=("fused",), **serving):
        if isinstance(config, dict):
            (tmp_path / "config.json").write_text(json.dumps(config))
        model = tmp_path if isinstance(config, dict) else MODELS / f"{config}.json"
        shapes = shapes_of(str(model), Serving(tokens=tokens, forms=forms, **serving))
        for shape in for_device(shapes, identify(CPU).arch):
            assert products.unsupported(shape, CPU) is None
            assert products.call_for(shape, CPU).problem == shape.problem  # A real call finds the row.
        return {str(shape.problem): shape.calls for shape in shapes}

    return run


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
    assert dense == products_run_by(model, monkeypatch)


def recorded(tmp_path, run):
    with record(tmp_path / "recording"):
        run()
    return {str(shape.problem) for path in (tmp_path / "recording").glob("*.csv") for shape in read_shapes(path)}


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


def compressed(kind, weights, inputs, **more):
    group = {
        "targets": ["Linear"], "weights": {"type": kind, "num_bits": 8, "strategy": weights, **more},
        "input_activations": inputs and {"type": kind, "num_bits": 8, "strategy": inputs},
    }  # fmt: skip
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def quark(dtype, qscheme):
    each = {"dtype": dtype, "qscheme": qscheme}
    return {"quant_method": "quark", "global_quant_config": {"weight": each, "input_tensors": each}}


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static"}, "3x1536x256 fp8>fp16"),
        ({"quant_method": "fbgemm_fp8"}, "3x1536x256 fp8>fp16 scale=row"),
        (compressed("float", "channel", "token"), "3x1536x256 fp8>fp16 scale=row"),
        (compressed("int", "tensor", "tensor"), "3x1536x256 int8>fp16 scale=tensor"),
        (compressed("float", "block", "group", block_structure=[128, 128]), "3x1536x256 fp8>fp16 scale=1x128/128x128"),
        (quark("fp8_e4m3", "per_tensor"), "3x1536x256 fp8>fp16"),
        (quark("fp4", "per_group"), "3x1536x256 fp4>fp16 scale=1x32/1x32/ue8m0"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "3x1536x256 fp8>fp16"),
        ({"quant_method": "modelopt", "quant_algo": "INT8_SQ"}, None),
        ({"quant_method": "gptq", "bits": 3}, None),
        ({"load_in_8bit": True}, None),
    ],
)  # fmt: skip
def test_quantized_checkpoints(derive, capsys, quantization, expected):
    found = derive({**LLAMA, "torch_dtype": "float16", "quantization_config": quantization})
    assert found.pop("3x1024x256 fp16") == 1
    assert (found[expected], len(found)) == (4, 4) if expected else not found
    assert ("quantized layers are left out" in capsys.readouterr().err) == (expected is None)


@pytest.mark.parametrize(
    ("key", "pattern", "plain"),
    [
        ("ignored_layers", "model.layers.1.mlp.down_proj", 1), ("ignore", "re:.*[12].mlp.down", 2),
        ("modules_to_not_convert", "down_proj", 4), ("exclude", "*.layers.3.*", 1),
        ("ignore", "language_model.model.layers.0", 1), ("ignore", "down", 0),
    ],
)  # fmt: skip
def test_layers_that_a_checkpoint_leaves_unquantized(derive, key, pattern, plain):
    found = derive({**LLAMA, "quantization_config": {"quant_method": "fp8", key: [pattern]}})
    assert (found.get("3x256x768 bf16", 0), found.get("3x256x768 fp8>bf16", 0)) == (plain, 4 - plain)


def words(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def halves(*shape):
    return torch.ones(shape, dtype=torch.float16)


def as_bytes(*shape, dtype=torch.uint8):
    return torch.ones(shape).to(dtype)


E4M3 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("quantization", "load"),
    [
        ({"quant_method": "AWQ", "group_size": 64, "version": "GEMM"},
         lambda: quantized.from_awq(words(768, 32), halves(12, 256), words(12, 32))),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1},
         lambda: quantized.from_gptq(words(192, 256), halves(1, 256), words(1, 64))),
        (compressed("int", "group", None, num_bits=4, group_size=32),
         lambda: quantized.from_compressed_tensors(words(256, 96), halves(256, 24))),
        (compressed("float", "group", None, num_bits=4, group_size=32),
         lambda: quantized.from_mxfp4(as_bytes(256, 384), as_bytes(256, 24), dtype=torch.float16)),
        (compressed("float", "channel", None),
         lambda: quantized.from_fp8(as_bytes(256, 768, dtype=E4M3), halves(256, 1), dtype=torch.float16)),
        (compressed("float", "block", None, block_structure=[128, 128]),
         lambda: quantized.from_fp8(as_bytes(256, 768, dtype=E4M3), halves(2, 6), dtype=torch.float16)),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"},
         lambda: quantized.from_nvfp4(as_bytes(256, 384), as_bytes(256, 48, dtype=E4M3), dtype=torch.float16)),
    ],
)  # fmt: skip
def test_low_bit_weights_have_the_key_that_their_product_has(derive, tmp_path, quantization, load):
    (down,) = recorded(tmp_path, lambda: tgemm.mm(halves(3, 768), load()))
    assert down.startswith("lowbit")
    assert derive({**LLAMA, "dtype": "float16", "quantization_config": quantization})[down] == 4


def test_mxfp4_experts_in_transformers_are_low_bit_groups(derive, tmp_path):
    weights = quantized.from_mxfp4(as_bytes(4, 256, 384), as_bytes(4, 256, 24))
    ends = torch.tensor([3, 3, 4, 6], dtype=torch.int32)
    (down,) = recorded(tmp_path, lambda: grouped_mm(torch.ones(6, 768).bfloat16(), weights.mT, ends))
    assert derive({**GPT_OSS, **SIZES, "num_local_experts": 4, "num_experts_per_tok": 2}, forms=["separate"])[down] == 4


def test_model_optimizers_own_file(derive, tmp_path):
    """Its names are the checkpoint's, which transformers changes as it loads them."""

    def with_file(config, **quantization):
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
        return derive(config)

    found = with_file(LLAMA, quant_algo="FP8", exclude_modules=["model.layers.1*"])
    assert (found["3x256x768 fp8>bf16"], found["3x256x768 bf16"]) == (3, 1)
    assert with_file(LLAMA, quant_algo=None, kv_cache_quant_algo="FP8")["3x256x768 bf16"] == 4
    named = {"model.layers.2.block_sparse_moe.experts.0.w2": {"quant_algo": "NVFP4"}, "lm_head": {"quant_algo": "FP8"}}
    mixtral = {**SIZES, **PARTICULAR["mixtral"], "model_type": "mixtral"}
    found = with_file(mixtral, quant_algo="MIXED_PRECISION", quantized_layers=named)
    assert found[f"{BY_ENDS} 2x256x768 B=4 bf16*fp4 scale=none/1x16"] == found["3x1024x256 fp8>bf16"] == 1
    assert found[f"{MASKED} 2x256x768 B=4 bf16"] == 3


def test_model_optimizers_file_is_not_passed_over_in_silence(tmp_path, capsys):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    (path := tmp_path / "llama.json").write_text(json.dumps(LLAMA))
    assert {shape.problem.dtype for shape in shapes_of(str(path), Serving(tokens=[1]))} == {"bf16"}
    assert "hf_quant_config.json is not read" in capsys.readouterr().err


def test_a_config_that_transformers_saved_with_an_infinity(derive, tmp_path):
    config = {"model_type": "nemotron_h", **SIZES, **PARTICULAR["nemotron_h"]}
    built = transformers.AutoConfig.for_model(**config, time_step_limit=(0.0, float("inf")))
    assert "Infinity" in (text := built.to_json_string())
    assert derive(json.loads(text)) == derive(config)


def test_block_sizes_with_a_decimal_point(derive):
    whole, pointed = ({"quant_method": "fp8", "weight_block_size": [size, size]} for size in (128, 128.0))
    assert derive(LLAMA | {"quantization_config": pointed}) == derive(LLAMA | {"quantization_config": whole})


def test_the_older_key_of_compressed_tensors(derive):
    assert "3x256x768 int8>bf16 scale=row" in derive(
        {**LLAMA, "compression_config": compressed("int", "channel", "token")}
    )


def test_experts_in_a_format_that_groups_lack_are_dense_products(derive):
    config = {**SIZES, **PARTICULAR["mixtral"], "model_type": "mixtral", "quantization_config": {"quant_method": "fp8"}}
    found = derive(config, [1, 8])
    assert (found["1x1536x256 fp8>bf16"], found["4x1536x256 fp8>bf16"]) == (2 * 4, 4 * 4)


def test_a_multimodal_config_gives_its_language_model(derive, capsys):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    found = derive({"model_type": "gemma3", "torch_dtype": "float16", "text_config": text})
    assert found["3x4096x2560 fp16"] == 34 and "only the language model" in capsys.readouterr().err


def test_the_command_lists_engines_sizes_and_few_rows_cover_them(command, tmp_path):
    status, out, _ = command("shapes", "--model", MODELS / "llama-3-8b.json")
    (tmp_path / "shapes.csv").write_text(out)
    shapes = read_shapes(tmp_path / "shapes.csv")
    sizes = Counter(shape.problem.n for shape in shapes if shape.problem.k == 4096)
    assert (status, sizes) == (0, {4096: 55, 1024: 55, 6144: 55, 14336: 55, 28672: 55, 128256: 51})
    assert len({row for row, _ in importance.rows_for(shapes, [], [], Device("sm90", 132, ""))}) <= 7 * 19


def test_a_report_says_that_a_configs_calls_are_notional(command, tmp_path):
    command("report", "--card", "H200", "--model", MODELS / "llama-3-8b.json", "--tokens", "1")
    page = (tmp_path / "report.html").read_text()
    assert "its calls are notional" in page and "captured graph was counted" not in page


def test_tuning_a_model_begins_with_decoding(command, tmp_path):
    small = {**LLAMA, "hidden_size": 32, "intermediate_size": 32, "num_key_value_heads": 8, "vocab_size": 32}
    (tmp_path / "config.json").write_text(json.dumps(small))
    options = "--projections separate --dtype fp32 --device cpu -o t.csv --model_dir . --tokens 1,64"
    status, _, err = command("tune", *options.split())
    assert status == 0 and "[1/2] 1x32x32 fp32" in err
    assert [row.problem.m for row in read_whole_table(tmp_path / "t.csv").rows] == [1, 64]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}, "", "--trust-remote-code"),
        ({**LLAMA, "model_type": "mine", "architectures": ["LlamaForCausalLM"], "auto_map": {}, "latent_dim": 8}, "",
         "would ignore latent_dim"),
        ({"name": "a package"}, "", "has no model_type"),
        ([], "", "expected a JSON object"),
        ("{\n'a': 1}", "", "not JSON (Expecting property name enclosed in double quotes: line 2"),
        ("[" * 100_000, "", "not JSON"),
        ({**LLAMA, "hidden_size": "wide"}, "", 'hidden_size is "wide"; expected an integer'),
        ({**LLAMA, "num_hidden_layers": 10**9}, "", "num_hidden_layers is 1000000000; expected an integer from"),
        ({**LLAMA, "num_attention_heads": True}, "", "num_attention_heads is true"),
        ({**LLAMA, "torch_dtype": "int8"}, "", "or give --dtype"),
        ({**LLAMA, "intermediate_size": "wide"}, "", "intermediate_size"),
        ({**LLAMA, "quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}}, "", "valid patterns"),
        ({**LLAMA, "quantization_config": {"quant_method": "awq"}}, "--dtype fp32", "an fp16 or bf16 input"),
        (LLAMA, "--tp 3", "--tp 3 does not divide num_attention_heads, which is 8"),
        (LLAMA, "--tokens 1,x", "--tokens is '1,x'"),
        (LLAMA, "--dtype fp8", "--dtype is 'fp8'"),
        (None, "", "config.json: cannot read the model's config"),
    ],
    ids=lambda value: str(value)[-24:],
)  # fmt: skip
def test_bad_input_names_its_cause(command, tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "config.json").write_text(content if isinstance(content, str) else json.dumps(content))
    status, out, err = command("shapes", "--model", ".", *options.split())
    assert (status, out) == (2, "") and message in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_windows_saved(command, tmp_path, encoding):
    (tmp_path / "a.json").write_text(json.dumps(LLAMA))
    (tmp_path / "b.json").write_text(json.dumps({**LLAMA, "hidden_size": 256.0}, indent=1), encoding, newline="\r\n")
    assert command("shapes", "--model", "b.json") == command("shapes", "--model", "a.json")


def test_a_name_fetches_the_configs_alone(command, tmp_path, monkeypatch):
    hub, asked = pytest.importorskip("huggingface_hub"), []
    files = {"config.json": MODELS / "qwen2.5-7b.json"}

    def download(name, file):
        asked.append((name, file))
        if file not in files:
            raise hub.errors.EntryNotFoundError(file)
        return files[file]

    monkeypatch.setattr(hub, "hf_hub_download", download)
    _, out, err = command("shapes", "--model", "Qwen/Qwen2.5-7B")
    assert "1,4608,3584,True,torch.bfloat16" in out and not err
    assert asked == [("Qwen/Qwen2.5-7B", "config.json"), ("Qwen/Qwen2.5-7B", "hf_quant_config.json")]
    files["hf_quant_config.json"] = tmp_path / "q.json"
    files["hf_quant_config.json"].write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert "1,4608,3584,True,fp8" in command("shapes", "--model", "Qwen/Qwen2.5-7B")[1]
    files.clear()
    assert "set HF_TOKEN" in command("shapes", "--model", "a/gated")[2]
    assert "needs --model" in command("shapes", "--suite", "demo", "--tp", "2")[2]


def test_without_transformers_the_message_has_the_cure(command, monkeypatch):
    for name in ("transformers", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, name, None)
    for model in ("a/b", MODELS / "llama-3-8b.json"):
        status, _, err = command("shapes", "--model", model)
        assert status == 2 and 'pip install "transformers>=5"' in err


OWN_CODE = """
import pathlib
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

pathlib.Path("ran").touch()

class Config(PreTrainedConfig):
    model_type = "mine"

class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.experts = nn.ModuleList(
            nn.ModuleDict({"w1": nn.Linear(32, 48, False), "w3": nn.Linear(32, 48, False)}) for _ in range(4)
        )
"""


def test_a_models_own_code_runs_only_if_asked(command, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own.py").write_text(OWN_CODE)
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}, "num_experts_per_tok": 2}
    for config, status in (
        ({**LLAMA, **code, "attn_implementation": "someone/kernel", "_attn_implementation_internal": "a/b"}, 0),
        ({"model_type": "llava", **code, "text_config": {**LLAMA, **code}}, 0),
        ({"model_type": "mine", **code}, 2),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert command("shapes", "--model", ".")[0] == status and not (tmp_path / "ran").exists()
    status, out, err = command("shapes", "--model", ".", "--trust-remote-code", "--tokens", "8")
    assert status == 0 and (tmp_path / "ran").exists(), err
    (tmp_path / "shapes.csv").write_text(out)
    assert {str(shape.problem): (shape.calls, shape.layers) for shape in read_shapes(tmp_path / "shapes.csv")} == {
        "4x48x32 bf16": (8, ("w1", "w3")), f"{MASKED} 4x96x32 B=4 bf16": (1, ("gate_up_proj",)),
    }  # fmt: skip


def test_building_a_model_loads_no_kernel_from_the_hub(tmp_path):
    (tmp_path / "kernels.py").write_text("raise SystemExit('kernels was imported')")
    (tmp_path / "config.json").write_text('{"model_type": "gpt_neo"}')
    search = os.pathsep.join([str(tmp_path), str(ROOT)])
    shown = run_python("-m", "aiter_gemm", "shapes", "--model", tmp_path, "--tokens", "1", PYTHONPATH=search).stdout
    assert "1,6144,2048" in shown

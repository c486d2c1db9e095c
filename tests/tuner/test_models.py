"""Shapes from a model's config, against transformers' own models and against known figures."""

import json
import sys
from collections import Counter

import pytest
import torch

from aiter_gemm.core.device import Device, identify
from aiter_gemm.core.problem import BY_IDS, MASKED, Problem
from aiter_gemm.tables.read import read_shapes, read_whole_table
from aiter_gemm.testing import products
from aiter_gemm.tuner.models import Serving, shapes_of
from aiter_gemm.tuner.models.architectures import ARCHITECTURES
from aiter_gemm.tuner.shapes import for_device
from aiter_gemm.tuner.tuning import importance
from support import CPU, ROOT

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
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 640, "interleave_moe_layer_step": 2, **EXPERTS},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": {"num_experts": 6, "shared_expert_intermediate_size": 320, "mlp_only_layers": [2], **EXPERTS},
    "qwen3_moe": {"num_experts": 6, "decoder_sparse_step": 2, **EXPERTS},
    "deepseek_v2": {**DEEPSEEK, "q_lora_rank": None},
    "deepseek_v3": {**DEEPSEEK, "q_lora_rank": 48},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
}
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


def matrices_in(model):
    """Those of transformers' own modules, as problems with three tokens."""
    found = Counter()
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            for matrix in (module.gate_up_proj, module.down_proj):
                is_transposed = model.config.model_type in ("gpt_oss", "llama4_text")
                count, n, k = (matrix.mT if is_transposed else matrix).shape
                found[str(Problem(-(-3 * 2 // count), n, k, op=MASKED, batch=count))] += 1
        elif not isinstance(module, torch.nn.Embedding) and getattr(module, "weight", torch.empty(0)).dim() == 2:
            found[str(Problem(3, *module.weight.shape, bias=getattr(module, "bias", None) is not None))] += 1
    return dict(found)


@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.parametrize("given", [{}, SIZES, {**SIZES, "head_dim": 48, "attention_bias": True}], ids=len)
def test_the_weights_are_those_that_transformers_builds(derive, kind, given):
    """With no sizes given, this compares the defaults."""
    transformers = pytest.importorskip("transformers")
    config = {"model_type": kind, **given, **PARTICULAR.get(kind, {})}
    if kind == "ministral":
        config.setdefault("head_dim", 128)  # transformers cannot build it without.
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    expected = matrices_in(model)
    assert derive(config, forms=["separate"]) == expected
    assert derive(json.loads(model.config.to_json_string()), forms=["separate"]) == expected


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
        ({"quant_method": "AWQ", "group_size": 64, "version": "GEMM"}, "awq 3x1536x256 fp16*int4 scale=none/1x64"),
        (compressed("float", "channel", "token"), "3x1536x256 fp8>fp16 scale=row"),
        (compressed("int", "tensor", "tensor"), "3x1536x256 int8>fp16 scale=tensor"),
        (compressed("float", "block", "group", block_structure=[128, 128]), "3x1536x256 fp8>fp16 scale=1x128/128x128"),
        (quark("fp8_e4m3", "per_tensor"), "3x1536x256 fp8>fp16"),
        (quark("fp4", "per_group"), "3x1536x256 fp4>fp16 scale=1x32/1x32/ue8m0"),
        (compressed("int", "channel", None), None),
        ({"quant_method": "gptq", "bits": 4}, None),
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
        ({"model_type": "mamba", "auto_map": {"AutoConfig": "code.Config"}}, "", "AITER_GEMM_RECORD=shapes"),
        ({"name": "a package"}, "", "has no model_type"),
        ([], "", "expected a JSON object"),
        ("{\n'a': 1}", "", "not JSON (Expecting property name enclosed in double quotes: line 2"),
        ("[" * 100_000, "", "not JSON"),
        ({**LLAMA, "hidden_size": "wide"}, "", 'hidden_size is "wide"; expected an integer'),
        ({**LLAMA, "num_hidden_layers": 10**9}, "", "num_hidden_layers is 1000000000; expected an integer from 1 to"),
        ({**LLAMA, "num_attention_heads": True}, "", "num_attention_heads is true"),
        ({**LLAMA, "torch_dtype": "int8"}, "", "or give --dtype"),
        ({**LLAMA, "model_type": "mixtral"}, "", "num_local_experts is missing"),
        ({**LLAMA, "quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}}, "", "valid patterns"),
        ({**LLAMA, "quantization_config": {"quant_method": "awq"}}, "--tp 4", "whose group divides K"),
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


def test_a_name_fetches_the_config_alone(command, tmp_path, monkeypatch):
    hub, asked = pytest.importorskip("huggingface_hub"), []
    monkeypatch.setattr(hub, "hf_hub_download", lambda *what: asked.append(what) or MODELS / "qwen2.5-7b.json")
    assert "1,4608,3584,True," in command("shapes", "--model", "Qwen/Qwen2.5-7B")[1]
    assert asked == [("Qwen/Qwen2.5-7B", "config.json")]
    monkeypatch.setattr(hub, "hf_hub_download", lambda *what: 1 / 0)
    assert "set HF_TOKEN" in command("shapes", "--model", "a/gated")[2]
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install huggingface_hub" in command("shapes", "--model", "a/b")[2]
    assert "needs --model" in command("shapes", "--suite", "demo", "--tp", "2")[2]

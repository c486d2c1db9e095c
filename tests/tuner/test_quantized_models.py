"""Shapes from the config of a quantized checkpoint."""

import json

import pytest
import torch

from aiter_gemm import grouped_mm, quantized, tgemm
from aiter_gemm.core.problem import BY_ENDS, MASKED
from aiter_gemm.tuner.models import Serving, shapes_of
from model_configs import GPT_OSS, LLAMA, PARTICULAR, SIZES, recorded

transformers = pytest.importorskip("transformers")
pytest.importorskip("transformers.modeling_utils")  # So that it looks for its optional packages before any is hidden.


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

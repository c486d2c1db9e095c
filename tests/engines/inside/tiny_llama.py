"""A tiny Llama with random weights, written as each kind of checkpoint, and the matrices that it stands for."""

import json
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from stand_ins import FP8, words

WIDTH, INNER, WORDS = 256, 512, 384
SHAPES = {
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    "mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH), "mlp.down_proj": (WIDTH, INNER),
}  # fmt: skip
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
INPUT_SCALE = 2**-6
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _scales(*shape, dtype=torch.float32):
    return ((1 + torch.rand(shape)) / 128).to(dtype)


def _plain(n, k):
    weight = (torch.randn(n, k) / 16).bfloat16()
    return {"weight": weight}, weight.double()


def _fp8(height, depth, name, **more):
    def make(n, k):
        weight, scale = (4 * torch.randn(n, k)).to(FP8), _scales(n // (height or n), k // (depth or k))
        if height is None:  # With unequal scales, the engines would quantize the parts of a fused layer again.
            scale = torch.full((1, 1), 0.011)
        matrix = weight.double() * torch.kron(scale, torch.ones(height or n, depth or k))
        return {"weight": weight, name: scale if height else scale.view(())} | {
            key: torch.tensor(value) for key, value in more.items()
        }, matrix

    return make


def _integers(n, k, bits, is_symmetric):
    codes, scales = torch.randint(2**bits, (n, k)), _scales(n, k // 128, dtype=torch.bfloat16) / 2 ** (bits - 4)
    zeros = torch.full_like(scales, 2 ** (bits - 1)).long() if is_symmetric else torch.randint(2**bits, scales.shape)
    matrix = (codes - zeros.repeat_interleave(128, 1)) * scales.double().repeat_interleave(128, 1)
    return codes, scales, zeros, matrix


def _awq(n, k):
    codes, scales, zeros, matrix = _integers(n, k, 4, False)
    columns = torch.arange(n).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    return {"qweight": words(codes[columns].T), "qzeros": words(zeros[columns].T), "scales": scales.T}, matrix


def _gptq(bits):
    def make(n, k):
        codes, scales, zeros, matrix = _integers(n, k, bits, True)
        tensors = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - 1, bits), "scales": scales.T}
        return tensors | {"g_idx": torch.arange(k).int() // 128}, matrix

    return make


def _packed(n, k):
    codes, scales, zeros, matrix = _integers(n, k, 4, False)
    tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_zero_point": words(zeros.T).T}
    return tensors | {"weight_shape": torch.tensor([n, k])}, matrix


def _fp4(group):
    def make(n, k):
        codes = torch.randint(16, (n, k), dtype=torch.uint8)
        tensors = {"weight_packed": codes[:, ::2] | codes[:, 1::2] << 4}
        if group == 32:
            tensors["weight_scale"] = torch.randint(120, 123, (n, k // 32), dtype=torch.uint8)
            scales = (tensors["weight_scale"] - 127.0).exp2()
        else:
            tensors |= {
                "weight_scale": (1 + torch.rand(n, k // 16)).to(FP8),
                "weight_global_scale": torch.tensor([50.0]),
            }
            scales = tensors["weight_scale"].double() / 50
        return tensors, _FP4[codes.long()].double() * scales.repeat_interleave(group, 1)

    return make


def _compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs, "format": format}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"all": group},
        "ignore": ["lm_head"],
    }


_BYTES, _NIBBLES = (
    {"num_bits": 8, "type": "float", "symmetric": True},
    {"num_bits": 4, "type": "float", "symmetric": True},
)
_GPTQ = {"quant_method": "gptq", "group_size": 128, "desc_act": False, "sym": True}
_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
_GROUPS = {"strategy": "group", "group_size": 128}
KINDS = {
    "bf16": (_plain, None),
    "fp8 per tensor": (_fp8(None, None, "weight_scale", input_scale=INPUT_SCALE), _FP8),
    "fp8 per channel": (
        _fp8(1, None, "weight_scale"),
        _compressed(
            "float-quantized", _BYTES | {"strategy": "channel"}, _BYTES | {"strategy": "token", "dynamic": True}
        ),
    ),
    "fp8 per block": (
        _fp8(128, 128, "weight_scale_inv"),
        _FP8 | {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    ),
    "awq": (_awq, {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}),
    "gptq": (_gptq(4), _GPTQ | {"bits": 4}),
    "gptq in 8 bits": (_gptq(8), _GPTQ | {"bits": 8}),
    "compressed int4": (
        _packed,
        _compressed("pack-quantized", _GROUPS | {"num_bits": 4, "type": "int", "symmetric": False}),
    ),
    "mxfp4": (
        _fp4(32),
        _compressed("mxfp4-pack-quantized", _NIBBLES | _GROUPS | {"group_size": 32, "scale_dtype": "torch.uint8"}),
    ),
    "nvfp4": (_fp4(16), _compressed("nvfp4-pack-quantized", _NIBBLES | {"strategy": "tensor_group", "group_size": 16})),
}


class Checkpoint(NamedTuple):
    path: str
    tensors: dict
    matrices: dict

    def of(self, name):
        """The matrix and the bias of an engine's layer, whose parts may be fused."""
        parent, _, last = name.rpartition(".")
        parts = [f"{parent}.{part}" for part in FUSED[last]] if last in FUSED else [name]
        biases = [self.tensors[f"{part}.bias"].double() for part in parts if f"{part}.bias" in self.tensors]
        return torch.cat([self.matrices[part] for part in parts]), torch.cat(biases) if biases else 0


def write(folder, kind, seed=0, is_qwen=False):
    torch.manual_seed(seed)
    (make, quantization), tensors, matrices = KINDS[kind], {}, {}
    for name, shape in SHAPES.items():
        parts, matrices[f"model.layers.0.{name}"] = make(*shape)
        parts |= {"bias": torch.randn(shape[0]).bfloat16()} if name.startswith("self_attn") else {}
        tensors |= {f"model.layers.0.{name}.{part}": each.contiguous() for part, each in parts.items()}
    for name in ("lm_head", "model.embed_tokens"):
        parts, matrices[name] = _plain(WORDS, WIDTH)
        tensors[f"{name}.weight"] = parts["weight"]
    for name in ("model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"):
        tensors[f"{name}.weight"] = torch.ones(WIDTH, dtype=torch.bfloat16)
    config = {
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "hidden_size": WIDTH,
        "intermediate_size": INNER, "vocab_size": WORDS, "num_hidden_layers": 1, "num_attention_heads": 4,
        "num_key_value_heads": 4, "attention_bias": True, "max_position_embeddings": 128,
    } | ({"quantization_config": quantization} if quantization else {})  # fmt: skip
    if is_qwen:
        config |= {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 64}
        tensors |= {f"model.layers.0.self_attn.{name}_norm.weight": torch.ones(64) for name in "qk"}
    (folder := folder / f"{kind.replace(' ', '_')}_{seed}").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return Checkpoint(str(folder), tensors, matrices)


def inputs(rows, k):
    """Values that fp8 holds exactly, by any of the recipes, so that one reference serves for all."""
    x = (128 * torch.randn(rows, k)).clamp(-448, 448).to(FP8).float()
    x[:, ::128] = 448
    return (x * INPUT_SCALE).bfloat16()

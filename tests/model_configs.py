"""Small configs for the tests of `--model`."""

from aiter_gemm import record
from aiter_gemm.tables.read import read_shapes
from support import ROOT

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


def recorded(tmp_path, run):
    with record(tmp_path / "recording"):
        run()
    return {str(shape.problem) for path in (tmp_path / "recording").glob("*.csv") for shape in read_shapes(path)}

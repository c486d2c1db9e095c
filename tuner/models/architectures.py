"""The weight matrices of each known architecture, as one rank of a tensor-parallel group holds them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from aiter_gemm.core.elements import cdiv
from aiter_gemm.core.errors import InputError

from .config import Config

SEPARATE, FUSED = "separate", "fused"
_MAX_LAYERS = 1024
_VOCABULARY_MULTIPLE = 64  # Engines pad to this before they split.


class Weight(NamedTuple):
    name: str  # its module in the checkpoint; of a fused weight, the first part's
    n: int
    k: int
    bias: bool = False
    form: str = ""  # SEPARATE or FUSED, if it exists only where projections are so
    role: str = ""  # "router" or "head"


class Experts(NamedTuple):
    """Not yet split, because how they can be depends on their quantization."""

    name: str
    total: int
    per_token: int
    width: int
    hidden: int


Part = Weight | Experts


def share(config: Config, what: str, size: int, tp: int) -> int:
    if size % tp:
        raise InputError(f"{config.origin}: --tp {tp} does not divide {what}, which is {size}")
    return size // tp


def _fusible(prefix: str, rows: dict[str, int], k: int, bias: bool) -> Iterator[Weight]:
    yield from (Weight(f"{prefix}.{name}", n, k, bias, SEPARATE) for name, n in rows.items())
    yield Weight(f"{prefix}.{next(iter(rows))}", sum(rows.values()), k, bias, FUSED)


def _summed_over_ranks(name: str, n: int, k: int, bias: bool, tp: int) -> Iterator[Weight]:
    """Only one rank adds the bias."""
    yield from (Weight(name, n, k, each) for each in dict.fromkeys((bias, bias and tp == 1)))


def _attention(config: Config, prefix: str, tp: int) -> Iterator[Weight]:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    width, kv_heads = config.size("head_dim", hidden // heads), config.size("num_key_value_heads", heads)
    q = share(config, "num_attention_heads", heads, tp) * width
    # With more ranks than heads, several hold each head.
    kv = width if tp % kv_heads == 0 else share(config, "num_key_value_heads", kv_heads, tp) * width
    bias = config.flag("attention_bias")
    yield from _fusible(prefix, {"q_proj": q, "k_proj": kv, "v_proj": kv}, hidden, bias or config.flag("qkv_bias"))
    yield from _summed_over_ranks(f"{prefix}.o_proj", hidden, q, bias, tp)


def _latent_attention(config: Config, prefix: str, tp: int) -> Iterator[Weight]:
    hidden, bias = config.size("hidden_size"), config.flag("attention_bias")
    heads = share(config, "num_attention_heads", config.size("num_attention_heads"), tp)
    plain, rotary, value = map(config.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    kv_rank = config.size("kv_lora_rank")
    if q_rank := config.size("q_lora_rank", 0, low=0):
        yield from _fusible(prefix, {"q_a_proj": q_rank, "kv_a_proj_with_mqa": kv_rank + rotary}, hidden, bias)
        yield Weight(f"{prefix}.q_b_proj", heads * (plain + rotary), q_rank)
    else:
        yield Weight(f"{prefix}.q_proj", heads * (plain + rotary), hidden)
        yield Weight(f"{prefix}.kv_a_proj_with_mqa", kv_rank + rotary, hidden, bias)
    yield Weight(f"{prefix}.kv_b_proj", heads * (plain + value), kv_rank)
    yield from _summed_over_ranks(f"{prefix}.o_proj", hidden, heads * value, bias, tp)


def _mlp(config: Config, prefix: str, tp: int, key: str = "intermediate_size", times: int = 1) -> Iterator[Weight]:
    hidden, bias = config.size("hidden_size"), config.flag("mlp_bias")
    width = share(config, key, config.size(key) * times, tp)
    yield from _fusible(prefix, {"gate_proj": width, "up_proj": width}, hidden, bias)
    yield from _summed_over_ranks(f"{prefix}.down_proj", hidden, width, bias, tp)


def _routed(config: Config, router: str, width_key: str, bias: bool = False) -> Iterator[Part]:
    hidden = config.size("hidden_size")
    total = config.size(next(filter(config.has, ("n_routed_experts", "num_experts")), "num_local_experts"), high=2**16)
    yield Weight(router, total, hidden, bias, role="router")
    per_token = config.size("num_experts_per_tok", high=total)
    yield Experts(f"{router.rpartition('.')[0]}.experts", total, per_token, config.size(width_key), hidden)


def _dense(config: Config, prefix: str, layer: int, tp: int) -> Iterator[Part]:
    return _mlp(config, f"{prefix}.mlp", tp)


def _mixtral(config: Config, prefix: str, layer: int, tp: int) -> Iterator[Part]:
    return _routed(config, f"{prefix}.block_sparse_moe.gate", "intermediate_size")


def _gpt_oss(config: Config, prefix: str, layer: int, tp: int) -> Iterator[Part]:
    return _routed(config, f"{prefix}.mlp.router", "intermediate_size", bias=True)


def _qwen_moe(config: Config, prefix: str, layer: int, tp: int) -> Iterator[Part]:
    if layer in config.items("mlp_only_layers", int) or (layer + 1) % config.size("decoder_sparse_step", 1):
        yield from _dense(config, prefix, layer, tp)
        return
    yield from _routed(config, f"{prefix}.mlp.gate", "moe_intermediate_size")
    if config.size("shared_expert_intermediate_size", 0, low=0):
        yield from _mlp(config, f"{prefix}.mlp.shared_expert", tp, "shared_expert_intermediate_size")
        yield Weight(f"{prefix}.mlp.shared_expert_gate", 1, config.size("hidden_size"), role="router")


def _deepseek(config: Config, prefix: str, layer: int, tp: int) -> Iterator[Part]:
    if layer < config.size("first_k_dense_replace", 0, low=0) or layer % config.size("moe_layer_freq", 1):
        yield from _dense(config, prefix, layer, tp)
        return
    yield from _routed(config, f"{prefix}.mlp.gate", "moe_intermediate_size")
    if shared := config.size("n_shared_experts", 0, low=0, high=2**6):
        yield from _mlp(config, f"{prefix}.mlp.shared_experts", tp, "moe_intermediate_size", shared)


def _llama4(config: Config, prefix: str, layer: int, tp: int) -> Iterator[Part]:
    is_regular = (layer + 1) % config.size("interleave_moe_layer_step", 1) == 0
    if layer in config.items("moe_layers", int) if config.has("moe_layers") else is_regular:
        yield from _routed(config, f"{prefix}.feed_forward.router", "intermediate_size")
        yield from _mlp(config, f"{prefix}.feed_forward.shared_expert", tp)
    else:
        yield from _mlp(config, f"{prefix}.feed_forward", tp, "intermediate_size_mlp")


class Architecture(NamedTuple):
    # transformers leaves these out of a nested config wherever they have its defaults.
    sizes: Sequence[int | None]
    feed_forward: Callable[[Config, str, int, int], Iterator[Part]] = _dense
    attention: Callable[[Config, str, int], Iterator[Weight]] = _attention
    usual: tuple[tuple[str, Any], ...] = ()
    ignores: tuple[str, ...] = ()  # keys that checkpoints may carry, but that its code does not read


_SIZES = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim",
    "vocab_size",
)  # fmt: skip
_BIASES = "attention_bias", "mlp_bias"
_QKV_BIAS = (("qkv_bias", True),)
_MISTRAL = 4096, 14336, 32, 32, 8, None, 32000
ARCHITECTURES = {
    "llama": Architecture((4096, 11008, 32, 32, None, None, 32000)),
    "llama4_text": Architecture((5120, 8192, 48, 40, 8, 128, 202048), _llama4),
    "mistral": Architecture(_MISTRAL, ignores=_BIASES),
    "ministral": Architecture(_MISTRAL, ignores=_BIASES),
    "ministral3": Architecture((4096, 14336, 34, 32, 8, 128, 131072), ignores=_BIASES),
    "mixtral": Architecture(_MISTRAL, _mixtral, ignores=_BIASES),
    "qwen2": Architecture((4096, 22016, 32, 32, 32, None, 151936), usual=_QKV_BIAS, ignores=_BIASES),
    "qwen2_moe": Architecture((2048, 5632, 24, 16, 16, None, 151936), _qwen_moe, usual=_QKV_BIAS, ignores=_BIASES),
    "qwen3": Architecture((4096, 22016, 32, 32, 32, 128, 151936)),
    "qwen3_moe": Architecture((2048, 6144, 24, 32, 4, None, 151936), _qwen_moe),
    "gemma": Architecture((3072, 24576, 28, 16, 16, 256, 256000)),
    "gemma2": Architecture((2304, 9216, 26, 8, 4, 256, 256000)),
    "gemma3_text": Architecture((2304, 9216, 26, 8, 4, 256, 262208)),
    "deepseek_v2": Architecture((4096, 11008, 32, 32, None, None, 102400), _deepseek, _latent_attention),
    "deepseek_v3": Architecture((7168, 18432, 61, 128, None, None, 129280), _deepseek, _latent_attention),
    "gpt_oss": Architecture((2880, 2880, 36, 64, 8, 64, 201088), _gpt_oss, usual=(("attention_bias", True),)),
}


def parts_of(config: Config, tp: int) -> Iterator[Part]:
    """Everything that one step multiplies by, for a config whose `model_type` is known."""
    kind = ARCHITECTURES[config.text("model_type")]
    config = config.with_defaults(dict(zip(_SIZES, kind.sizes, strict=True)) | dict(kind.usual))
    config.values.update(dict.fromkeys(kind.ignores))
    for layer in range(config.size("num_hidden_layers", high=_MAX_LAYERS)):
        yield from kind.attention(config, f"model.layers.{layer}.self_attn", tp)
        yield from kind.feed_forward(config, f"model.layers.{layer}", layer, tp)
    hidden, words = config.size("hidden_size"), config.size("vocab_size")
    padded = cdiv(words, _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
    yield Weight("lm_head", cdiv(words, tp), hidden, form="" if padded == words else SEPARATE, role="head")
    if padded != words:
        yield Weight("lm_head", cdiv(padded, tp), hidden, form=FUSED, role="head")

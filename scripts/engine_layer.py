"""Times the linear layers and the MLP of vLLM's own Llama, in bf16 with random weights, with and without the plugin.

python scripts/engine_layer.py [scripts/models/llama-3-8b.json]
"""

import argparse
import functools
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm import ModelRegistry, __version__, distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models.llama import LlamaDecoderLayer, LlamaForCausalLM
from vllm.utils.torch_utils import set_default_torch_dtype

from aiter_gemm.core.device import identify
from aiter_gemm.integrations.engines.loading import Loading
from aiter_gemm.integrations.engines.vllm import engine_of
from aiter_gemm.testing import timer
from aiter_gemm.tuner import machine

NAMES = "self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"
PLACE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ROUNDS = 9


def decoder_layer(config: Any, prefix: str) -> torch.nn.Module:
    with PLACE, set_default_torch_dtype(torch.bfloat16):
        made = LlamaDecoderLayer(config, prefix)
    for layer in map(made.get_submodule, NAMES):
        layer.weight.data.normal_(std=0.02)
        layer.quant_method.process_weights_after_loading(layer)
    if PLACE.type == "cuda":  # SwiGLU is then one launch, as in a server.
        made.mlp.act_fn._forward_method = torch.compile(made.mlp.act_fn.forward_native, dynamic=True)
    return made


def linear_layers(module: torch.nn.Module) -> list[Any]:
    return [each for each in module.modules() if hasattr(each, "quant_method")]


def microseconds(sides: list[Any], m: int) -> list[float]:
    """Of a linear layer's or an MLP's `forward`, without and with the plugin."""
    weights = tuple(each.weight.detach() for each in linear_layers(sides[0]))
    x = torch.randn(m, weights[0].shape[1], dtype=weights[0].dtype, device=PLACE)

    def product(module: Any, *given: Tensor) -> Tensor:
        for layer, weight in zip(linear_layers(module), given, strict=True):
            layer._parameters["weight"] = weight
        y = module(x)
        return y[0] if isinstance(y, tuple) else y

    products = [functools.partial(product, module) for module in sides]
    torch.testing.assert_close(*(each(*weights) for each in products), rtol=2**-6, atol=2**-3)  # torch may round twice
    clock = timer.timer_for(weights, 2 * m * sum(each.numel() for each in weights))
    without, routed = clock.race([clock.load(each) for each in products], ROUNDS)
    baseline = statistics.median(without)
    return [baseline, baseline / statistics.median(timer.ratios(without, routed))]


@torch.no_grad()
def measure(config: Any, sizes: list[int]) -> None:
    sides, began = [decoder_layer(config, f"layers.{number}") for number in range(2)], time.monotonic()
    (loading := Loading(engine_of(config))).finish(sides[1])
    routed = [name for name, _ in loading.routed]
    print(f"The plugin took {time.monotonic() - began:.1f} s to start, and routed: {', '.join(routed) or 'nothing'}")
    print(f"\n{'M':>5}", *(f"{name.partition('.')[2]:>22}" for name in NAMES), f"{'all four':>22}", f"{'mlp':>22}")
    gains = {}
    for m in sizes:
        times = [microseconds([side.get_submodule(name) for side in sides], m) for name in NAMES]
        times.append([sum(side) for side in zip(*times, strict=True)])
        gains[m] = times[-1][0] / times[-1][1]
        times.append(microseconds([side.mlp for side in sides], m))
        print(f"{m:5}", *(f"{theirs:8.1f}{ours:8.1f}{theirs / ours:6.2f}" for theirs, ours in times), flush=True)
    worst = min(gains, key=gains.__getitem__)
    print("\nEach column has microseconds without the plugin, microseconds with it, and their ratio.")
    mean = statistics.geometric_mean(gains.values())
    print(f"All four have a geometric mean of {mean:.3f}; the worst is {gains[worst]:.3f}, at M = {worst}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", nargs="?", type=Path, default=Path(__file__).parent / "models/llama-3-8b.json")
    parser.add_argument("-m", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64])
    arguments = parser.parse_args()
    versions = ", ".join([f"vLLM {__version__}", *machine.library_versions(PLACE).values()])
    print(f"{arguments.config.stem} on {identify(PLACE)}: {versions}")
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    with tempfile.TemporaryDirectory() as folder:
        model = json.loads(arguments.config.read_text()) | {"architectures": ["LlamaForCausalLM"]}
        Path(folder, "config.json").write_text(json.dumps(model))
        config = EngineArgs(
            folder, dtype="bfloat16", skip_tokenizer_init=True, load_format="dummy", max_model_len=128,
            attention_backend="TRITON_ATTN", compilation_config={"mode": 0, "custom_ops": ["none"]},
        ).create_engine_config()  # fmt: skip
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            distributed.initialize_model_parallel()
            measure(config, arguments.m)
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


if __name__ == "__main__":
    main()

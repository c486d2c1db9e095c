"""Gated MLPs, whose SwiGLU moves into the product before it.

No layer is changed, as other code may call it. The MLP's own `forward` runs on a stand-in for the MLP, in which the
projection gives the gated result, and the activation lets that pass.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ...core.errors import Declined
from . import layers
from .layers import Changes

# A trial takes one way through a `forward`. With no names but these and its layers', the others treat the projection's
# result alike. Some MLPs clamp it, or have kernels of their own for some sizes.
_HARMLESS = frozenset((
    "F", "activation_quant", "bfloat16", "can_run", "can_run_silu_fp4_quant_fusion", "cat", "deterministic",
    "dual_gemm", "expert_gate", "forward_decode", "forward_mode", "gate_proj", "get_exec", "is_decode", "is_replicated",
    "maybe_fused_act_quant", "numel", "rl_on_policy_target", "shape", "sigmoid", "silu_and_mul_fp4_quant", "torch",
    "up_proj",
))  # fmt: skip


class _StandIn:
    """An object with some attributes replaced. The others are read from it as they are then."""

    def __init__(self, original: Any, changes: Changes) -> None:
        vars(self).update(changes, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.run(self, *arguments, **keywords)


class Mlp(NamedTuple):
    module: Any
    names: tuple[str, str]  # of the next two in it
    projection: Any
    activation: Module

    def gated(self, layer: Module, x: Tensor) -> Tensor:
        """Up to the input of the last layer, with a copy of the projection that is fused or not."""
        swiglu = getattr(self.activation, "act", self.activation)
        return _activate(swiglu, self.projection.output_partition_sizes[0], layers.apply(layer, x))

    def fuse(self, changes: Changes) -> None:
        """`changes` make the projection's product a gated one."""
        projection = _StandIn(self.projection, changes | {"run": type(self.projection).forward})
        activation = functools.partial(_activate, self.activation, self.projection.output_partition_sizes[0])
        fused = _StandIn(self.module, dict(zip(self.names, (projection, activation), strict=True)))
        own, parts = (
            self.module.forward.__func__,
            tuple(zip(self.names, (self.projection, self.activation), strict=True)),
        )

        def forward(mlp: Any, *arguments: Any, **keywords: Any) -> Any:
            for name, part in parts:
                if mlp._modules[name] is not part or part._forward_hooks or part._forward_pre_hooks:
                    return own(mlp, *arguments, **keywords)
            return own(fused, *arguments, **keywords)

        self.module.forward = MethodType(forward, self.module)


def _activate(activation: Callable[..., Tensor], width: int, y: Tensor, *others: Any) -> Tensor:
    """An engine has ways around a layer's product, as for an input that is already fp8."""
    return y if y.shape[-1] == width else activation(y, *others)


def mlps(model: Module, swiglu: type[Module], routed: Collection[Module]) -> Iterator[tuple[str, Mlp]]:
    """Modules that hold the engine's SwiGLU, and a routed layer with two equal parts. LoRA's wrapper is none."""
    for name, module in model.named_modules():
        parts = dict(module.named_children())
        # vLLM wraps the activation of a model that it builds from transformers' code.
        activations = [each for each, part in parts.items() if type(getattr(part, "act", part)) is swiglu]
        projections = [each for each, part in parts.items() if part in routed and _has_halves(part)]
        if len(activations) == len(projections) == 1:
            names = projections[0], activations[0]
            yield name, Mlp(module, names, parts[projections[0]], parts[activations[0]])


def _has_halves(layer: Any) -> bool:
    sizes: list[int] = getattr(layer, "output_partition_sizes", [])
    is_whole = getattr(layer, "gather_output", True) or (layer.skip_bias_add and layer.bias is not None)
    return len(sizes) == 2 and sizes[0] == sizes[1] and not is_whole and "forward" not in vars(layer)


@torch.no_grad()
def require_plain(mlp: Mlp, linear: type[Module], dtype: torch.dtype) -> None:
    """Raises `Declined` unless the projection's result goes to the activation as it is. No layer runs."""
    module, own = mlp.module, mlp.module.forward.__func__
    if unknown := set(own.__code__.co_names) - _HARMLESS - module._modules.keys():
        raise Declined(f"its forward uses {min(unknown)}")
    casts = getattr(module, "activation_quant", None)
    if getattr(module, "_enable_silu_fp4_quant_fusion", False) or (casts and (casts.enabled or casts.aiter)):
        raise Declined("the engine fuses SwiGLU with the next layer's cast")
    like, seen = next(mlp.projection.parameters()), []
    sums = like.new_ones((2, sum(mlp.projection.output_partition_sizes)), dtype=dtype)

    def product(layer: Any, x: Tensor, *unused: Any, **keywords: Any) -> Any:
        y = sums if layer._original is mlp.projection else x
        return (y, None) if getattr(layer, "return_bias", True) else y

    def activation(y: Tensor, *unused: Any) -> Tensor:
        seen.append(y is sums and bool((y == 1).all()))
        return y.chunk(2, -1)[0]

    probes: Changes = {
        name: _StandIn(each, {"run": product}) for name, each in module.named_children() if isinstance(each, linear)
    }
    if len(probes) + 1 < len(list(module.children())):
        raise Declined("it has layers that we do not know")
    x = like.new_ones((2, layers.depth_of(mlp.projection)), dtype=dtype)
    own(_StandIn(module, probes | {mlp.names[1]: activation}), x)
    if seen != [True]:
        raise Declined("it does more than SwiGLU to the projection's result")

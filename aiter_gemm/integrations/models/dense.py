"""`nn.Linear`, and GPT-2's `Conv1D`, whose weights are `[K, N]`."""

from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from ...ops import linear
from ...ops.warmup import Weight
from . import weights
from .forward import conv1d_forward, linear_forward, why_not_routed
from .kind import Kind, method_from


class Dense(Kind):
    name = "dense"
    classes = "torch.nn.Linear", "transformers.pytorch_utils.Conv1D"

    def forward_on_instance(self, layer: nn.Module) -> Any:
        """It rounds the input, and then calls the class's `forward`."""
        return method_from("compressed_tensors.quantization.lifecycle.forward", layer)

    def refusals(self, model: nn.Module) -> dict[nn.Module, str]:
        bypassed = (each.out_proj for each in model.modules() if isinstance(each, nn.MultiheadAttention))
        return dict.fromkeys(bypassed, "MultiheadAttention uses the weights without calling the layer")

    def why_left(self, layer: Any) -> str | None:
        if any(map(is_lazy, layer.parameters(recurse=False))):
            return "the layer is lazy; run the model once, and patch it again"
        return None

    def why_waiting(self, layer: Any) -> str | None:
        # Computing parametrized weights may change the layer's state.
        return None if parametrize.is_parametrized(layer, "weight") else why_not_routed(layer.weight)

    def members(self, base: Any) -> dict[str, Any]:
        return {"forward": linear_forward if issubclass(base, nn.Linear) else conv1d_forward, **weights.overrides(base)}

    def samples(self, layer: Any, dtype: torch.dtype) -> list[Weight]:
        return [linear.weight_of(layer.weight if isinstance(layer, nn.Linear) else layer.weight.t(), layer.bias)]

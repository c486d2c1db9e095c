"""gpt-oss's experts in MXFP4, and the block that routes tokens to them.

transformers holds their weights in objects of its Triton kernels, which are neither parameters nor buffers. While the
layer is patched, those objects' storages give way to views of our repacked weights, through which it saves them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...backends.passes.experts import Sorted
from ...ops.grouped import grouped_mm
from ...ops.warmup import Weight
from ...quantized import QuantizedTensor, from_mxfp4
from .experts import grouped_sample, projections, rehearse, through_experts
from .kind import Kind, class_before_patch, imported, method_from, put_back, set_aside

_IN = "transformers.integrations.mxfp4"


class Storage:
    """It is its own layout. Users' pickles name this class."""

    def __init__(self, original: Any, weights: dict[str, QuantizedTensor], name: str, part: str) -> None:
        self.original, self.weights, self.name, self.part = original, weights, name, part
        self.data = original.data = None

    @property
    def layout(self) -> "Storage":
        return self

    def unswizzle_data(self, data: None) -> Tensor:
        return self.weights[self.name].to_checkpoint()[self.part].mT

    def restored(self) -> Any:
        self.original.data = self.original.layout.swizzle_data(self.unswizzle_data(None))
        return self.original


def _holders(layer: Any, name: str) -> dict[str, Any]:
    scales = getattr(getattr(layer, f"{name}_precision_config"), "weight_scale", None)
    return {"blocks": getattr(layer, name), "scales": scales}


def _read(layer: Any, name: str, place: str | None = None) -> QuantizedTensor:
    storages = (each.storage for each in _holders(layer, name).values())
    return from_mxfp4(*(each.layout.unswizzle_data(each.data).mT.to(place) for each in storages))


def _product(layer: Any, name: str, rows: Tensor, order: Sorted) -> Tensor:
    weights = layer._packed[name]
    is_narrow = rows.dtype in QuantizedTensor.input_types
    return grouped_mm(rows, (weights if is_narrow else weights.dequantize(rows.dtype)).transpose(-2, -1), order.ends)


class Mxfp4Experts(Kind):
    name = "mxfp4_experts"
    classes = (f"{_IN}.Mxfp4GptOssExperts",)

    def refusals(self, model: nn.Module) -> dict[nn.Module, str]:
        """The block prepares the experts' arguments, so neither is patched without the other."""
        blocks = {each.experts: each for each in model.modules() if Mxfp4Block().owns(each)}
        refused: dict[nn.Module, str] = {}
        for experts in (each for each in model.modules() if self.owns(each) and class_before_patch(each) is type(each)):
            if (block := blocks.get(experts)) is None:
                refused[experts] = "the block that calls these experts must be patched with them"
            elif reason := Mxfp4Block().obstacle(block) or self.obstacle(experts):
                refused |= {experts: reason, block: reason}
        return refused

    def why_left(self, layer: Any) -> str | None:
        if getattr(layer, "_is_hooked", False):
            return "the experts are spread over several ranks"
        hidden, inner = layer.hidden_size, layer.intermediate_size
        for name, shape in zip(projections(layer), ((2 * inner, hidden), (hidden, inner)), strict=True):
            if not all(hasattr(getattr(each, "storage", None), "layout") for each in _holders(layer, name).values()):
                return "the weights are not loaded yet"
            try:
                if _read(layer, name, "meta").shape != (len(layer.down_proj_bias), *shape):
                    return "its tensors are in an unknown layout"
            except (TypeError, ValueError, NotImplementedError) as error:
                return f"its tensors are in an unknown layout: {error}"
        return None

    def members(self, base: Any) -> dict[str, Any]:
        def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            groups = self.down_proj_bias.shape[0]
            return through_experts(self, hidden_states, top_k_index, top_k_weights, groups, _product)

        def apply(self: Any, function: Callable[[Tensor], Tensor], *arguments: Any, **keywords: Any) -> Any:
            for name, weights in self._packed.items():
                self._packed[name] = weights.to(
                    function(torch.empty(0, dtype=torch.uint8, device=weights.device)).device
                )
            return base._apply(self, function, *arguments, **keywords)

        return {"forward": forward, "_apply": apply}

    def take(self, layer: Any) -> None:
        if "_packed" not in vars(layer):
            with torch.inference_mode(False):
                weights = vars(layer)["_packed"] = {name: _read(layer, name) for name in projections(layer)}
            for name in weights:
                for part, holder in _holders(layer, name).items():
                    holder.storage = Storage(holder.storage, weights, name, part)

    def give_back(self, layer: Any) -> None:
        for name in projections(layer):
            for holder in _holders(layer, name).values():
                holder.storage = holder.storage.restored()
        del vars(layer)["_packed"]

    def other_weights(self, layer: Any) -> list[Tensor]:
        storages = (
            getattr(each, "storage", None) for name in projections(layer) for each in _holders(layer, name).values()
        )
        stored = [each.data for each in storages if isinstance(getattr(each, "data", None), Tensor)]  # type: ignore[union-attr]
        return [*vars(layer).get("_packed", {}).values(), *stored]

    def samples(self, layer: Any, dtype: torch.dtype) -> list[Weight]:
        rehearse(layer, layer.hidden_size, layer.down_proj_bias.device, dtype)
        is_narrow = dtype in QuantizedTensor.input_types
        return [grouped_sample(each.transpose(-2, -1), dtype) for each in layer._packed.values() if is_narrow]


class Mxfp4Block(Kind):
    """transformers 5.27 has a class for it. 5.17 gives the usual block another `forward`."""

    name = "mxfp4_block"
    classes = f"{_IN}.Mxfp4GptOssMLP", "transformers.models.gpt_oss.modeling_gpt_oss.GptOssMLP"

    def owns(self, layer: nn.Module) -> bool:
        experts = imported(Mxfp4Experts.classes[0])
        return experts is not None and isinstance(layer._modules.get("experts"), experts) and super().owns(layer)

    def forward_on_instance(self, layer: nn.Module) -> Any:
        return method_from(_IN, layer)

    def why_left(self, layer: Any) -> str | None:
        return "the experts are spread over several ranks" if getattr(layer, "_is_hooked", False) else None

    def members(self, base: Any) -> dict[str, Any]:
        def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
            rows = hidden_states.reshape(-1, hidden_states.shape[-1])
            logits, shares, ids = self.router(rows)
            return self.experts(rows, ids, shares).view(hidden_states.shape[0], -1, rows.shape[1]), logits

        return {"forward": forward}

    def take(self, layer: Any) -> None:
        set_aside(self.forward_on_instance(layer), layer)

    def give_back(self, layer: Any) -> None:
        put_back(layer)

"""The layers of compressed-tensors, for as long as they are compressed.

That library decompresses the whole model in a hook at its first call. The hook is held back while layers are patched,
so either every compressed layer is patched, or none. A model's own code may count on that hook, so a patched layer's
`weight` is the decompressed matrix.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...ops.warmup import Weight
from ...quantized import QuantizedTensor, from_compressed_tensors, from_fp8, from_mxfp4, from_nvfp4
from . import fp8_products
from .dense import Dense
from .fp8_products import Fp8
from .kind import Kind, class_before_patch, put_back, set_aside
from .packed import Packed

_E4M3 = torch.float8_e4m3fn


def _is_compressed(layer: nn.Module) -> bool:
    scheme = getattr(layer, "quantization_scheme", None)
    return getattr(scheme, "weights", None) is not None and getattr(layer, "quantization_status", None) == "compressed"


def _type_of(arguments: Any) -> tuple[str, int]:
    return getattr(arguments.type, "value", arguments.type), arguments.num_bits


def _block(layer: Any) -> tuple[int, int] | None:
    weights = layer.quantization_scheme.weights
    if weights.strategy == "block":
        return weights.block_structure[0], weights.block_structure[1]
    return (1, weights.group_size) if weights.strategy == "group" else None


class _Compressed(Kind):
    classes = Dense.classes[:1]

    def forward_on_instance(self, layer: nn.Module) -> Any:
        return Dense().forward_on_instance(layer)

    def is_known(self, layer: Any) -> bool:
        """Whether the scheme is one that we compute."""
        raise NotImplementedError

    def obstacle(self, layer: Any) -> str | None:
        if class_before_patch(layer) is not type(layer):
            return None
        is_usual = layer.quantization_scheme.output_activations is None and getattr(layer, "quantization_enabled", True)
        if not (is_usual and self.is_known(layer)) or hasattr(layer, "weight_g_idx"):
            return "its scheme is not among those that patch knows"
        return super().obstacle(layer) or self.why_waiting(layer)

    def take(self, layer: Any) -> None:
        set_aside(self.forward_on_instance(layer), layer)
        super().take(layer)

    def give_back(self, layer: Any) -> None:
        super().give_back(layer)
        put_back(layer)


class WeightsOnly(_Compressed, Packed):
    name = "compressed_weights"

    def owns(self, layer: Any) -> bool:
        return super().owns(layer) and _is_compressed(layer) and layer.quantization_scheme.input_activations is None

    def is_known(self, layer: Any) -> bool:
        is_typed = _type_of(layer.quantization_scheme.weights) in (("int", 4), ("int", 8), ("float", 4), ("float", 8))
        return is_typed and all(hasattr(layer, slot) for slot in self.slots(layer).values())

    def slots(self, layer: Any) -> dict[str, str]:
        weights = layer.quantization_scheme.weights
        if _type_of(weights) == ("float", 8):
            return {"weight": "weight", "scale": "weight_scale"}
        if _type_of(weights) == ("float", 4):
            names = ("blocks", "scales") if weights.group_size == 32 else ("weight", "weight_scale")
            return dict(zip(names, ("weight_packed", "weight_scale"), strict=True))
        return {
            name: name for name in ("weight_packed", "weight_scale", *["weight_zero_point"] * (not weights.symmetric))
        }

    def read(self, layer: Any, tensors: dict[str, Tensor]) -> QuantizedTensor:
        """A cast of the model takes fp8 tensors with it, and loses nothing."""
        kind, bits = _type_of(layer.quantization_scheme.weights)
        if kind == "int":
            return from_compressed_tensors(**tensors, bits=bits)
        if bits == 8:
            return from_fp8(tensors["weight"].to(_E4M3), tensors["scale"], block=_block(layer))
        if "blocks" in tensors:
            return from_mxfp4(**tensors)  # type: ignore[arg-type]
        overall = layer.weight_global_scale.detach().to(tensors["weight"].device, torch.float32).reciprocal()
        return from_nvfp4(tensors["weight"], tensors["weight_scale"].to(_E4M3), overall)

    def refusals(self, model: nn.Module) -> dict[nn.Module, str]:
        """Of both kinds."""
        layers = dict.fromkeys(filter(_is_compressed, model.modules()), "")
        refused = dict.fromkeys(layers, "patch the whole model, as compressed-tensors will decompress all of it")
        for owner in _owners(model):
            kinds = {each: _kind_of(each) for each in owner.modules() if each in layers}
            reasons = {each: kind.obstacle(each) if kind else "it is no linear layer" for each, kind in kinds.items()}
            for each, reason in reasons.items():
                refused[each] = reason or "another compressed layer cannot be patched"
                if not any(reasons.values()):
                    del refused[each]
        return {each: reason for each, reason in refused.items() if class_before_patch(each) is type(each)}

    def settle(self, model: nn.Module) -> None:
        for owner in _owners(model):
            key, hooks = owner.ct_decompress_hook.id, owner._forward_pre_hooks
            is_held = any(
                class_before_patch(each) is not type(each) for each in filter(_is_compressed, owner.modules())
            )
            if is_held and key in hooks:
                vars(owner)["_decompression_set_aside"] = hooks.pop(key)
            elif not is_held and "_decompression_set_aside" in vars(owner):
                hooks[key] = vars(owner).pop("_decompression_set_aside")


class BothInFp8(_Compressed):
    name = "compressed_fp8"

    def owns(self, layer: Any) -> bool:
        return super().owns(layer) and _is_compressed(layer)

    def is_known(self, layer: Any) -> bool:
        sides = layer.quantization_scheme.weights, layer.quantization_scheme.input_activations
        return all(_type_of(each) == ("float", 8) and each.symmetric for each in sides) and bool(_rule(layer))

    def why_left(self, layer: Any) -> str | None:
        return fp8_products.why_unknown(_held(layer))

    def why_waiting(self, layer: Any) -> str | None:
        return fp8_products.why_not_here(_held(layer).weights)

    def members(self, base: Any) -> dict[str, Any]:
        def forward(self: Any, input: Tensor) -> Tensor:
            return fp8_products.linear(input, _held(self), self.bias)

        def weight(self: Any) -> Tensor:
            held = _held(self)
            return fp8_products.decoded(held.weights, held.scales, held.block, held.scales.dtype).detach()

        return {"forward": forward, "weight": property(weight)}

    def samples(self, layer: Any, dtype: torch.dtype) -> list[Weight]:
        return [fp8_products.sample(_held(layer), layer.bias, dtype)]


def _rule(layer: Any) -> str | None:
    inputs, block = layer.quantization_scheme.input_activations, _block(layer)
    if inputs.dynamic is not True:
        return "fixed" if inputs.strategy == "tensor" and not inputs.dynamic else None
    if inputs.strategy == "group":
        is_plain = inputs.scale_dtype != torch.uint8  # which stands for powers of two
        return "blocks" if is_plain and block is not None and block[1] == inputs.group_size else None
    return "rows" if inputs.strategy == "token" else None


def _held(layer: Any) -> Fp8:
    rule, weights = _rule(layer) or "", layer._parameters["weight"]
    weights = weights if weights.dtype == _E4M3 else weights.to(_E4M3)  # A cast of the model loses nothing.
    return Fp8(weights, layer.weight_scale, _block(layer), rule, layer.input_scale if rule == "fixed" else None)


def _kind_of(layer: nn.Module) -> Kind | None:
    return next((kind for kind in (WeightsOnly(), BothInFp8()) if kind.owns(layer)), None)


def _owners(model: nn.Module) -> list[Any]:
    return [each for each in model.modules() if "ct_decompress_hook" in vars(each)]

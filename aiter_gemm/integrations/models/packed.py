"""Layers with 4- or 8-bit weights, which a patched layer holds repacked for our kernels, and in no other form.

That is its `weight`, and the parameters or buffers that it came from are empty meanwhile. Whatever moves, casts,
saves or loads the layer gets them back for as long as it runs, and so does just what it would without us.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...core.checks import autocast_type
from ...ops.entry import PLAIN
from ...ops.linear import mm
from ...ops.operation import checked_operands
from ...ops.warmup import Weight
from ...quantized import QuantizedTensor
from .forward import linear
from .kind import Kind


class Packed(Kind):
    def slots(self, layer: Any) -> dict[str, str]:
        """For each tensor that the reader takes, the name that it has in the layer."""
        raise NotImplementedError

    def read(self, layer: Any, tensors: dict[str, Tensor]) -> QuantizedTensor:
        raise NotImplementedError

    def written(self, weight: QuantizedTensor) -> dict[str, Tensor]:
        """What `read` was given."""
        return weight.to_checkpoint()

    def why_left(self, layer: Any) -> str | None:
        try:
            shape = self.read(layer, {name: each.to("meta") for name, each in self._tensors(layer).items()}).shape
        except (TypeError, ValueError) as error:
            return f"its tensors are in an unknown layout: {error}"
        return None if shape == (layer.out_features, layer.in_features) else "its tensors are in an unknown layout"

    def why_waiting(self, layer: Any) -> str | None:
        if getattr(layer, "_packed", None) is not None:
            return None
        return self._why_not_here(layer) or getattr(layer, "_refusal", None)

    def members(self, base: Any) -> dict[str, Any]:
        own, kind = base.forward, self

        def forward(self: Any, x: Tensor) -> Tensor:
            if (weight := self._packed) is None:
                return own(self, x)  # type: ignore[no-any-return]
            if x.dtype in QuantizedTensor.input_types or autocast_type(x):
                return mm(x, weight, self.bias)
            return linear(x, weight.dequantize(x.dtype), None if self.bias is None else self.bias.to(x.dtype))

        def unpacked(name: str, is_needed: Callable[..., bool], may_change: bool = True) -> Callable[..., Any]:
            def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
                is_spared = self._packed is not None and not is_needed(self, *arguments, **keywords)
                with contextlib.nullcontext() if is_spared else kind._as_checkpoint(self, may_change):
                    return getattr(base, name)(self, *arguments, **keywords)

            return method

        def set_attribute(self: Any, name: str, value: Any) -> None:
            if self._packed is None or name not in kind.slots(self).values():
                base.__setattr__(self, name, value)
            elif value is not getattr(self, name):  # PEFT assigns one to itself.
                if not isinstance(value, Tensor) or not value.numel():
                    raise ValueError(f"{name} of a patched layer would lose its weights; unpatch the layer first")
                with kind._as_checkpoint(self, True):
                    base.__setattr__(self, name, value)

        def weight(self: Any) -> Any:
            if self._packed is not None:
                return self._packed
            return base.weight.__get__(self) if hasattr(base, "weight") else base.__getattr__(self, "weight")

        members = {
            "_packed": None, "weight": property(weight), "forward": forward, "__setattr__": set_attribute,
            "_apply": unpacked("_apply", _changes),
            "_save_to_state_dict": unpacked("_save_to_state_dict", lambda *given, **named: True, may_change=False),
            "_load_from_state_dict": unpacked("_load_from_state_dict", lambda *given, **named: True),
        }  # fmt: skip
        if base.train is not nn.Module.train:
            members["train"] = unpacked("train", lambda layer, mode=True: mode != layer.training)
        return members

    def take(self, layer: Any) -> None:
        self._pack(layer)

    def give_back(self, layer: Any) -> None:
        self._unpack(layer)
        vars(layer).pop("_refusal", None)

    def other_weights(self, layer: Any) -> list[Tensor]:
        return [weight] if (weight := getattr(layer, "_packed", None)) is not None else []

    def samples(self, layer: Any, dtype: torch.dtype) -> list[Weight]:
        if dtype not in QuantizedTensor.input_types:
            return []
        x = torch.zeros((2, layer.in_features), dtype=dtype, device=layer._packed.device)
        return [Weight.of(checked_operands(mm, x, layer._packed, layer.bias))]

    def _tensors(self, layer: Any) -> dict[str, Tensor]:
        return {name: getattr(layer, slot).detach() for name, slot in self.slots(layer).items()}

    def _why_not_here(self, layer: Any) -> str | None:
        for each in (getattr(layer, slot) for slot in self.slots(layer).values()):
            if type(each) not in PLAIN:
                return f"for as long as the weights are of type {type(each).__name__}"
            if not (each.is_cuda or each.is_cpu):
                return f"for as long as the weights are on {each.device.type}"
        return None

    def _pack(self, layer: Any) -> None:
        if layer._packed is not None or self._why_not_here(layer):
            return
        try:
            with torch.inference_mode(False):
                self._hold(layer, self.read(layer, self._tensors(layer)))
        except (TypeError, ValueError) as error:
            vars(layer)["_refusal"] = f"its tensors are in an unknown layout: {error}"

    def _hold(self, layer: Any, weight: QuantizedTensor) -> None:
        """Empty tensors still say where the layer is, which PEFT asks of them."""
        with torch.inference_mode(False):
            held = layer._parameters | layer._buffers
            self._fill(layer, {name: held[slot].new_empty(0) for name, slot in self.slots(layer).items()})
        vars(layer)["_packed"] = weight

    def _unpack(self, layer: Any) -> None:
        if layer._packed is None:
            return
        with torch.inference_mode(False):
            self._fill(layer, self.written(vars(layer)["_packed"]))
        del vars(layer)["_packed"]

    def _fill(self, layer: Any, tensors: dict[str, Tensor]) -> None:
        for name, slot in self.slots(layer).items():
            if slot in layer._parameters:
                layer._parameters[slot] = nn.Parameter(tensors[name], requires_grad=False)
            else:
                layer._buffers[slot] = tensors[name]

    @contextlib.contextmanager
    def _as_checkpoint(self, layer: Any, may_change: bool) -> Iterator[None]:
        """New values go into the old memory if they fit, so that a captured graph sees them."""
        old = layer._packed
        self._unpack(layer)
        try:
            yield
        finally:
            if may_change:
                self._pack(layer)
                if old is not None and (new := layer._packed) is not None and _form(new) == _form(old):
                    for target, source in zip(old.parts(), new.parts(), strict=True):
                        target.copy_(source)
                    self._hold(layer, old)
            elif old is not None:
                self._hold(layer, old)


def _form(weight: QuantizedTensor) -> tuple[Any, ...]:
    return weight.device, weight.__tensor_flatten__()


def _changes(layer: Any, function: Callable[[Tensor], Tensor], *others: Any, **keywords: Any) -> bool:
    """Whether `function` moves or casts the weights. Most calls of `to` do neither."""
    weight = layer._packed
    probes = (torch.empty(0, dtype=dtype, device=weight.device) for _, _, dtype in weight.origin.arguments)
    return any(function(each) is not each for each in probes)

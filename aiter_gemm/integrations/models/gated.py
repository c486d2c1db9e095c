"""Gated MLPs, whose `forward` first tries the fused product, and whose weights are kept ready for it."""

import contextlib
import functools
from typing import Any

import torch
from torch import nn

from ...ops.warmup import Weight
from . import gains, stacks
from .gated_product import fused, is_bare, joined, sample, tensors_of
from .gating import Gating, gating_of
from .kind import Kind, class_before_patch, imported

_SIZES = 1, 16, 64, 256  # An MLP is readied if fusing pays at any of these.
_FUSES, _CHECKSUMS = "_fuses", "_checksums_if_stacked"


class Gated(Kind):
    """It owns no layer before `patch` has reached the layer's projections. Then `suits` is asked."""

    name = "gated"

    def suits(self, layer: nn.Module) -> bool:
        parts = layer._modules
        if not any(hasattr(each, "_patched_as") for each in parts.values()):
            return False
        gating = _gating(layer)
        if gating is None or not all(hasattr(parts.get(name), "_patched_as") for name in gating.projections):
            return False
        has_silu = gating.activation is None or type(parts.get(gating.activation)) in _silus()
        return has_silu and not self.is_forward_replaced(layer)

    def members(self, base: Any) -> dict[str, Any]:
        own, silus = base.forward, _silus()
        gating: Any = gating_of(own)
        if gating is None:  # A pickle is loaded with another version of the model's code.
            return {}
        names, activation, later = gating

        @functools.wraps(own, ("__name__", "__doc__"))
        def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
            parts, y = self._modules, None
            if self._fuses and len(arguments) == 1 and not keywords and (tensors := tensors_of(parts, names)):
                is_silu = activation is None or (type(parts.get(activation)) in silus and is_bare(parts[activation]))
                y = fused(arguments[0], tensors) if is_silu else None
            if y is None:
                return own(self, *arguments, **keywords)
            for name in later:
                y = getattr(self, name)(y)
            return y

        def apply(self: Any, *arguments: Any, **keywords: Any) -> Any:
            before, result = _addresses(self), base._apply(self, *arguments, **keywords)
            ready(self, may_move=_addresses(self) != before)  # A captured graph may rely on old addresses.
            return result

        def get_state(self: Any) -> Any:
            return base.__getstate__(self) | {_CHECKSUMS: _checksums(self) if _is_fused(self) else None}

        def set_state(self: Any, held: Any) -> None:
            """In torch's old file format the values are read later, into the memory that the tensors have now."""
            base.__setstate__(self, held)
            if (checksums := vars(self).pop(_CHECKSUMS, None)) is not None:
                ready(self, may_move=checksums == _checksums(self), are_new=True)

        def extra_repr(self: Any) -> str:
            return ", ".join(filter(None, (base.extra_repr(self), "fused" if _is_fused(self) else "")))

        return {
            "forward": forward, "_apply": apply, "__getstate__": get_state, "__setstate__": set_state,
            "extra_repr": extra_repr, _FUSES: False,
        }  # fmt: skip

    def give_back(self, layer: Any) -> None:
        vars(layer).pop(_FUSES, None)

    def samples(self, layer: Any, dtype: torch.dtype) -> list[Weight]:
        """On a GPU where fusing does not pay yet, tuning may find that it does."""
        tensors = _tensors(layer)
        weight = tensors and (layer._fuses or tensors[0].is_cuda) and sample(tensors, dtype)
        return [weight] if weight else []


def ready(layer: Any, may_move: bool, are_new: bool = False) -> None:
    """Where no kernel would fuse, the weights stay in place and a compiled graph keeps the model's own code."""
    vars(layer)[_FUSES] = False
    with contextlib.suppress(torch.OutOfMemoryError):  # The separate layers need no more memory.
        if not ((tensors := _tensors(layer)) and (weight := sample(tensors, torch.bfloat16))):
            return
        if any(gains.fusing_pays(weight.call_at(size)) for size in _SIZES):
            del weight  # It may hold as much memory as the move needs.
            for gate, up in zip(tensors[:2], tensors[2:], strict=False) if may_move else ():
                stacks.stack(gate, up, are_new)
            vars(layer)[_FUSES] = joined(*tensors) is not None


def _gating(layer: nn.Module) -> Gating | None:
    return gating_of(class_before_patch(layer).forward)


def _silus() -> tuple[type, ...]:
    return nn.SiLU, imported("transformers.activations.SiLUActivation") or nn.SiLU


def _tensors(layer: nn.Module) -> list[Any] | None:
    gating = _gating(layer)
    return tensors_of(layer._modules, gating.projections) if gating else None


def _is_fused(layer: Any) -> bool:
    return bool(layer._fuses and (tensors := _tensors(layer)) and joined(*tensors))


def _separate(layer: nn.Module) -> list[Any]:
    tensors = _tensors(layer) or []
    return [each.detach() for each in tensors if len(tensors) == 4 and stacks.is_ordinary(each)]


def _addresses(layer: nn.Module) -> list[int]:
    return [each.data_ptr() for each in _separate(layer)]


def _checksums(layer: nn.Module) -> list[Any]:
    return [each.contiguous().view(torch.int16).sum(0, dtype=torch.int16).tolist() for each in _separate(layer)]

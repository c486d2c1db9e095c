"""`patch` and `unpatch`: a model's linear layers, routed through the dispatcher."""

import re
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from ...core.errors import PatchWarning
from ...ops import linear
from ...ops.warmup import Weight, budget_of, sizes_of, warm
from . import classes
from .forward import why_not_routed

Model = TypeVar("Model", bound=nn.Module)
_NAMES_SHOWN = 3
# Modules that are not `nn.Linear`, but that a user would count among the model's products.
_MULTIPLIES = re.compile("Linear|Experts|Router")


def patch(
    model: Model, *, warmup: int | Iterable[int] | None = None, tune: bool = False, budget: float | None = None
) -> Model:
    """Routes the linear layers of `model` through `tgemm.mm`, in place, and returns it. No weight is copied.

    One warning names the layers that stay with torch, and why. Patching again is harmless.

    Args:
        warmup: Also readies each layer's kernels for every M if True, for each up to a number, or for each in a list.
        tune: First tunes those shapes that have no row, as `tgemm.warmup` does. Alone, it implies `warmup=True`.
        budget: The most seconds that tuning may take for the whole model. The default is 60.
    """
    _require_module(model)
    sizes, seconds = None if isinstance(warmup, bool) else sizes_of("warmup", warmup), budget_of(tune, budget)
    bypassed = {each.out_proj for each in model.modules() if isinstance(each, nn.MultiheadAttention)}
    left: dict[str, list[str]] = {}
    routed = []
    for name, layer in model.named_modules():
        if classes.kind_of(layer) is None:
            reason = _why_not_a_layer(layer)
        elif layer in bypassed:
            reason = "MultiheadAttention uses the weights without calling the layer"
        elif not (reason := _why_left_alone(layer)):
            classes.change_class(layer, classes.patched(type(layer)))
            # The layer looks at its weights on every call, so it is routed once they are moved, cast or gathered.
            if not (reason := why_not_routed(classes.stored_weights(layer))):
                routed.append(layer)
        if reason:
            left.setdefault(reason, []).append(name or type(layer).__name__)
    if left or not routed:
        warnings.warn(_summary(len(routed), left), PatchWarning, stacklevel=2)
    if tune or not (warmup is None or warmup is False):
        warm(_kinds(layer for layer in routed if not parametrize.is_parametrized(layer)), sizes, seconds)
    return model


def unpatch(model: Model) -> Model:
    """Gives each patched layer of `model` its own class back, in place, and returns it."""
    _require_module(model)
    for layer in model.modules():
        classes.change_class(layer, classes.unpatched(type(layer)))
    return model


def _require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; expected a torch.nn.Module")


def _why_not_a_layer(module: nn.Module) -> str | None:
    name = type(module).__name__
    holds_tensors = any(True for each in (module.parameters, module.buffers) for _ in each(recurse=False))
    return f"{name} is not an nn.Linear" if holds_tensors and _MULTIPLIES.search(name) else None


def _why_left_alone(layer: nn.Module) -> str | None:
    if classes.is_forward_replaced(layer):
        return "the layer's forward has been replaced"
    if classes.has_own_forward(layer):
        return f"{type(layer).__name__} has its own forward"
    if any(map(is_lazy, layer.parameters(recurse=False))):
        return "the layer is lazy; run the model once, and patch it again"
    return None


def _summary(routed: int, left: dict[str, list[str]]) -> str:
    if not left:
        return "patch found no linear layer in the model"
    lines = [f"patch routes {routed} layers, and leaves {sum(map(len, left.values()))} to their own code:"]
    for reason, names in left.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"  {', '.join(names[:_NAMES_SHOWN])}{more}: {reason}")
    return "\n".join(lines)


def _kinds(layers: Iterable[nn.Module]) -> list[Weight]:
    """A model has many layers, but few kinds of them."""
    kinds: dict[tuple[Any, ...], Weight] = {}
    for layer in layers:
        weights, bias = classes.operands_of(layer)
        kind = (
            type(weights),
            weights.shape,
            weights.stride(),
            weights.dtype,
            weights.device,
            weights.data_ptr() & 15,
            bias is None,
        )
        known = kinds.get(kind)
        kinds[kind] = known._replace(layers=known.layers + 1) if known else linear.weight_of(weights, bias)
    return list(kinds.values())

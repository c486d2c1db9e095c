"""A patched layer's shuffled weights. Its owner may have assigned them as bytes, which torch would take for values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...core.torch_internals import is_transformed
from ...formats import marks
from ...formats.shuffled import K_MULTIPLE, USUAL, unshuffled
from ...formats.shuffled_tensor import ShuffledTensor


def wrap_in_place(weights: Any) -> nn.Parameter | None:
    """Turns a parameter that holds shuffled bytes into a `ShuffledTensor` on the same memory.

    If something in torch still refers to the parameter, it stays as it is, and its replacement is returned.
    """
    if type(weights) is not nn.Parameter or torch.compiler.is_dynamo_compiling() or is_transformed():
        return None
    if weights.dim() != 2 or weights.shape[0] % USUAL.rows or weights.shape[1] % K_MULTIPLE:
        return None
    if not weights.is_contiguous() or marks.order_held(weights) != USUAL:
        return None
    with torch.inference_mode(weights.is_inference()):
        wrapped = nn.Parameter(ShuffledTensor.around(weights.data), weights.requires_grad)
        wrapped.grad = None if weights.grad is None else unshuffled(weights.grad)
    vars(wrapped).update({name: value for name, value in vars(weights).items() if name != "is_shuffled"})
    try:
        torch.utils.swap_tensors(weights, wrapped)
    except RuntimeError:
        return wrapped
    return None


def overrides(base: Any) -> dict[str, Callable[..., Any]]:
    """The methods by which torch moves, loads, saves, copies and exports a layer's weights."""

    def wrapping_first(name: str) -> Callable[..., Any]:
        def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
            wrap(self)
            return getattr(base, name)(self, *arguments, **keywords)

        return method

    def save(self: Any, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        wrap(self)
        base._save_to_state_dict(self, destination, prefix, keep_vars)
        if isinstance(weights := destination.get(prefix + "weight"), ShuffledTensor) and not keep_vars:
            destination[prefix + "weight"] = weights.dequantize()

    names = "_apply", "_load_from_state_dict", "named_modules"
    return {**{name: wrapping_first(name) for name in names}, "_save_to_state_dict": save}


def wrap(layer: nn.Module) -> None:
    if (replacement := wrap_in_place(layer._parameters.get("weight"))) is not None:
        layer._parameters["weight"] = replacement

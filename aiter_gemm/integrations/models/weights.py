"""A patched layer's shuffled weights. Its owner may have assigned them as bytes, which torch would take for values."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...core.torch_internals import is_transformed
from ...formats import marks
from ...formats.shuffled import K_MULTIPLE, USUAL, is_marked, shuffled, unshuffled
from ...formats.shuffled_tensor import ShuffledTensor

_STAYS = "stays_bytes"


def wrap_in_place(weights: Any) -> None:
    """Turns a parameter that holds shuffled bytes into a `ShuffledTensor` on the same memory.

    One that has hooks, or that something in torch refers to, stays as it is for good, and gets the attribute.
    """
    if type(weights) is not nn.Parameter or torch.compiler.is_dynamo_compiling() or is_transformed():
        return
    if weights.dim() != 2 or weights.shape[0] % USUAL.rows or weights.shape[1] % K_MULTIPLE:
        return
    if not (is_marked(weights) or marks.is_all_marked(weights)) or _STAYS in vars(weights):
        return
    if not weights.is_contiguous() or marks.order_held(weights) != USUAL:
        return
    if not (weights._backward_hooks or weights._post_accumulate_grad_hooks):
        with torch.inference_mode(weights.is_inference()):
            wrapped = nn.Parameter(ShuffledTensor.around(weights.data), weights.requires_grad)
            wrapped.grad = None if weights.grad is None else unshuffled(weights.grad)
        vars(wrapped).update({name: value for name, value in vars(weights).items() if name != "is_shuffled"})
        with contextlib.suppress(RuntimeError):
            return torch.utils.swap_tensors(weights, wrapped)
    vars(weights).update({_STAYS: True, "is_shuffled": True})


def overrides(base: Any) -> dict[str, Callable[..., Any]]:
    """The methods by which torch moves, loads, saves, copies and exports a layer's weights."""

    def named_modules(self: Any, *arguments: Any, **keywords: Any) -> Any:
        wrap(self)
        return base.named_modules(self, *arguments, **keywords)

    def in_plain_order(name: str) -> Callable[..., Any]:
        """Bytes that could not be wrapped are plain for as long as the method runs."""

        def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
            if not wrap(self):
                return getattr(base, name)(self, *arguments, **keywords)
            memory = self.weight.data
            self.weight.data, self.weight.is_shuffled = unshuffled(memory), False
            try:
                return getattr(base, name)(self, *arguments, **keywords)
            finally:
                values = shuffled(self.weight.data)
                is_alike = (values.shape, values.dtype, values.device) == (memory.shape, memory.dtype, memory.device)
                self.weight.data, self.weight.is_shuffled = memory.copy_(values) if is_alike else values, True

        return method

    names = "_apply", "_load_from_state_dict", "_save_to_state_dict"
    return {**{name: in_plain_order(name) for name in names}, "named_modules": named_modules}


def wrap(layer: nn.Module) -> bool:
    """Whether its weights are still a plain tensor of shuffled bytes."""
    wrap_in_place(weights := layer._parameters.get("weight"))
    return weights is not None and _STAYS in vars(weights) and is_marked(weights)

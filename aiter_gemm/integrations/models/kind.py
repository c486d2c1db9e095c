"""What `patch` needs to know of one kind of layer."""

import sys
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...ops.warmup import Weight


class Kind:
    """`patch` asks `owns`, `refusals` and `obstacle`, gives the layer a subclass with `members`, and calls `take`."""

    name: ClassVar[str]  # Users' pickles have it.
    classes: ClassVar[tuple[str, ...]] = ()  # by their full names. A model that has one has imported its module.

    def known_class(self, layer: nn.Module) -> Any:
        """The nearest of `classes` among the layer's own and its bases."""
        known = [imported(name) for name in self.classes]
        return next((each for each in type(layer).__mro__ if each in known), None)

    def owns(self, layer: nn.Module) -> bool:
        return self.known_class(layer) is not None

    def obstacle(self, layer: nn.Module) -> str | None:
        """Why the layer cannot be patched."""
        if self.is_forward_replaced(layer):
            return "the layer's forward has been replaced"
        if self.has_own_forward(layer):
            return f"{type(layer).__name__} has its own forward"
        try:
            return self.why_left(layer) if class_before_patch(layer) is type(layer) else None
        except AttributeError as error:
            return f"{type(layer).__name__} is of a version that patch does not know: {error}"

    def has_own_forward(self, layer: nn.Module) -> bool:
        return class_before_patch(layer).forward is not self.known_class(layer).forward

    def is_forward_replaced(self, layer: nn.Module) -> bool:
        """A wrapper that keeps the method that it wraps on the layer, as accelerate's hooks do, is no obstacle."""
        expected = type(layer).forward, self.forward_on_instance(layer)
        return "forward" in vars(layer) and not any(each and holders_of(each, layer) for each in expected)

    def forward_on_instance(self, layer: nn.Module) -> Any:
        """The function that a library is known to have put in place of the class's `forward`, if any."""
        return None

    def refusals(self, model: nn.Module) -> dict[nn.Module, str]:
        """Layers that cannot be patched because of what is around them."""
        return {}

    def why_left(self, layer: Any) -> str | None:
        """What this kind adds to `obstacle`, for a layer that is not patched yet."""
        return None

    def why_waiting(self, layer: Any) -> str | None:
        """Why the patched layer runs its own code for now. It is routed once its weights are moved, cast or loaded."""
        return None

    def members(self, base: Any) -> dict[str, Any]:
        """`forward`, and whatever else the subclass of `base` overrides."""
        raise NotImplementedError

    def take(self, layer: Any) -> None:
        """Changes what the layer holds, if it must. A second call is harmless."""

    def give_back(self, layer: Any) -> None:
        """Undoes `take`."""

    def settle(self, model: nn.Module) -> None:
        """Fits the rest of the model to its layers, once they are patched or unpatched."""

    def other_weights(self, layer: Any) -> list[Tensor]:
        """Those that are neither parameters nor buffers."""
        return []

    def samples(self, layer: Any, dtype: torch.dtype) -> list[Weight]:
        """The layer's products, for a warm-up. Its input is in `dtype`, unless its weights say otherwise."""
        return []


def imported(name: str) -> Any:
    module, _, member = name.rpartition(".")
    return getattr(sys.modules.get(module), member, None)


def class_before_patch(layer: nn.Module) -> Any:
    return getattr(type(layer), "_class_before_patch", type(layer))


def holders_of(function: Any, layer: nn.Module) -> list[str]:
    """The layer's attributes that are this function as a method of it."""
    bound = MethodType(function, layer)
    return [name for name, value in vars(layer).items() if type(value) is MethodType and value == bound]


def method_from(module: str, layer: nn.Module) -> Any:
    """The function of that module's that the layer has as an attribute, bound to it."""
    functions = (each.__func__ for each in vars(layer).values() if type(each) is MethodType)
    return next((each for each in functions if getattr(each, "__globals__", {}).get("__name__") == module), None)


def set_aside(function: Any, layer: nn.Module) -> None:
    """Lets the class's `forward` run in place of one on the instance, inside whatever has wrapped that."""
    for name in holders_of(function, layer) if function else ():
        vars(layer).update({"_forward_set_aside": function, name: MethodType(type(layer).forward, layer)})
        if name == "forward":
            del vars(layer)[name]


def put_back(layer: nn.Module) -> None:
    if function := vars(layer).pop("_forward_set_aside", None):
        names = holders_of(type(layer).forward, layer) or ["forward"]
        vars(layer).update(dict.fromkeys(names, MethodType(function, layer)))

"""A layer is patched by a change of class, to a subclass of the same name with another `forward`.

Its parameters, hooks and place in the model stay as they are. A `forward` set on the instance would not do: it
keeps the layer alive in a cycle, and a shallow copy, such as DataParallel's, would call the original's weights.
"""

import copyreg
import functools
import sys
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from . import weights
from .forward import conv1d_forward, linear_forward


def _conv1d() -> type | None:
    """GPT-2's linear layer, whose weights are `[K, N]`. A model that has one has imported its module."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def kind_of(layer: nn.Module) -> type | None:
    return next((kind for kind in (nn.Linear, _conv1d()) if kind and isinstance(layer, kind)), None)


def has_own_forward(layer: nn.Module) -> bool:
    return type(layer).forward not in (kind_of(layer).forward, linear_forward, conv1d_forward)  # type: ignore[union-attr]


def stored_weights(layer: nn.Module) -> Any:
    """None if they are parametrized, because computing those may change the layer's state."""
    return None if parametrize.is_parametrized(layer, "weight") else layer.weight


def operands_of(layer: Any) -> tuple[Tensor, Tensor | None]:
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.t(), layer.bias


def is_forward_replaced(layer: nn.Module) -> bool:
    """A wrapper that keeps the method that it wraps on the layer, as accelerate's hooks do, is no obstacle."""
    return "forward" in vars(layer) and not _holders_of_forward(layer)


def _holders_of_forward(layer: nn.Module) -> list[str]:
    bound = MethodType(type(layer).forward, layer)
    return [name for name, value in vars(layer).items() if type(value) is MethodType and value == bound]


def change_class(layer: nn.Module, cls: Any) -> None:
    if cls is not type(layer):
        holders = _holders_of_forward(layer)
        layer.__class__ = cls
        vars(layer).update(dict.fromkeys(holders, MethodType(cls.forward, layer)))
        # A compiled graph may skip its checks on a module until that module's attributes change.
        vars(layer)["training"] = vars(layer).pop("training")


def patched(cls: Any) -> Any:
    if hasattr(cls, "_class_before_patch"):
        return cls
    # Removing a parametrization takes the class's first base, so that is the one to patch.
    if cls.__module__ == parametrize.__name__:
        return _with_bases(cls, tuple(map(_subclass, cls.__bases__)))
    return _subclass(cls)


def unpatched(cls: Any) -> Any:
    if not hasattr(cls, "_class_before_patch"):
        return cls
    # Since `patch`, a parametrization or FSDP may have put a class of its own on top.
    return vars(cls).get("_class_before_patch") or _with_bases(cls, tuple(map(unpatched, cls.__bases__)))


def _with_bases(cls: type, bases: tuple[type, ...]) -> type:
    return type(cls.__name__, bases, dict(vars(cls)))


@functools.cache
def _subclass(base: Any) -> type:
    def reduce(self: Any, protocol: int) -> Any:
        """Pickle finds a class by its name, which this one shares with its base."""
        weights.wrap(self)
        make, arguments, *state = base.__reduce_ex__(self, max(protocol, 2))
        is_usual = make is copyreg.__newobj__ and arguments == (cls,)  # type: ignore[attr-defined]
        return (new_layer, (base,), *state) if is_usual else (make, arguments, *state)

    members = {
        "forward": linear_forward if issubclass(base, nn.Linear) else conv1d_forward,
        "extra_repr": lambda self: ", ".join(filter(None, (base.extra_repr(self), "patched"))),
        "__reduce_ex__": reduce,
        "_class_before_patch": base,
        **weights.overrides(base),
    }
    cls = type(base)(base.__name__, (base,), members)
    return cls


def new_layer(base: type) -> Any:
    return object.__new__(_subclass(base))


new_layer.__module__ = "aiter_gemm.nn.classes"  # Users' pickles name it, so that path stays wherever this file goes.

"""A layer is patched by a change of class, to a subclass of the same name with another `forward`.

Its parameters, hooks and place in the model stay as they are. A `forward` set on the instance would not do: it
keeps the layer alive in a cycle, and a shallow copy, such as DataParallel's, would call the original's weights.
"""

import copyreg
import functools
from types import MethodType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from . import weights
from .kind import holders_of
from .registry import KINDS


def change_class(layer: nn.Module, cls: Any) -> None:
    if cls is not type(layer):
        holders = holders_of(type(layer).forward, layer)
        layer.__class__ = cls
        vars(layer).update(dict.fromkeys(holders, MethodType(cls.forward, layer)))
        # A compiled graph may skip its checks on a module until that module's attributes change.
        vars(layer)["training"] = vars(layer).pop("training")


def patched(cls: Any, kind: str) -> Any:
    if hasattr(cls, "_class_before_patch"):
        return cls
    # Removing a parametrization takes the class's first base, so that is the one to patch.
    if cls.__module__ == parametrize.__name__:
        return _with_bases(cls, tuple(_subclass(base, kind) for base in cls.__bases__))
    return _subclass(cls, kind)


def unpatched(cls: Any) -> Any:
    if not hasattr(cls, "_class_before_patch"):
        return cls
    # Since `patch`, a parametrization or FSDP may have put a class of its own on top.
    return vars(cls).get("_class_before_patch") or _with_bases(cls, tuple(map(unpatched, cls.__bases__)))


def _with_bases(cls: type, bases: tuple[type, ...]) -> type:
    return type(cls.__name__, bases, dict(vars(cls)))


@functools.cache
def _subclass(base: Any, kind: str) -> type:
    def reduce(self: Any, protocol: int) -> Any:
        """Pickle finds a class by its name, which this one shares with its base."""
        weights.wrap(self)
        make, arguments, *state = base.__reduce_ex__(self, max(protocol, 2))
        is_usual = make is copyreg.__newobj__ and arguments == (cls,)  # type: ignore[attr-defined]
        return (new_layer, (base, kind), *state) if is_usual else (make, arguments, *state)

    members = {
        "extra_repr": lambda self: ", ".join(filter(None, (base.extra_repr(self), "patched"))),
        "__reduce_ex__": reduce,
        "_class_before_patch": base,
        "_patched_as": kind,
        **KINDS[kind].members(base),
    }
    cls = type(base)(base.__name__, (base,), members)
    return cls


def new_layer(base: type, kind: str = "dense") -> Any:
    return object.__new__(_subclass(base, kind))


new_layer.__module__ = "aiter_gemm.nn.classes"  # Users' pickles name it, so that path stays wherever this file goes.

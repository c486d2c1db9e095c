"""Routers, and experts such as Llama 4's, whose own `forward` calls `F.linear` or `torch.bmm` on their weights.

They keep their code. It runs as a copy of the function, in whose globals those two names lead to our products.
"""

import re
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ...core.torch_internals import is_transformed
from ...ops.general import gemm
from ...ops.linear import weight_of
from ...ops.operation import checked_operands
from ...ops.warmup import Weight
from . import forward
from .kind import Kind, class_before_patch

_NAMED = re.compile("(Router|Gate|Gating|Experts)$")
_OTHER_PRODUCTS = {"matmul", "einsum", "mm", "addmm", "baddbmm"}


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return forward.linear(input, weight, bias)


def _bmm(input: Tensor, mat2: Tensor, *others: Any, **keywords: Any) -> Tensor:
    is_other = others or keywords or forward.why_not_routed(input) or forward.why_not_routed(mat2)
    if is_other or is_transformed(input, mat2) or input.dim() != 3 or input.shape[:-2] != mat2.shape[:-2]:
        return torch.bmm(input, mat2, *others, **keywords)
    return gemm(input, mat2)


_OURS: dict[Any, dict[str, Any]] = {torch: {"bmm": _bmm}, nn: {}, nn.functional: {"linear": _linear}}


class Functional(Kind):
    name = "functional"

    def owns(self, layer: nn.Module) -> bool:
        function, names = type(layer).forward, _names(getattr(type(layer).forward, "__code__", None))
        if not (_NAMED.search(type(layer).__name__) and _matrices(layer)) or names & _OTHER_PRODUCTS:
            return False
        # A layer that is called `linear` is no function of torch's.
        calls = names & {"linear", "bmm"} - layer._modules.keys()
        return bool(calls) and any(_is_torch(function.__globals__.get(name)) for name in names)

    def has_own_forward(self, layer: nn.Module) -> bool:
        return False

    def why_waiting(self, layer: Any) -> str | None:
        return next(filter(None, map(forward.why_not_routed, _matrices(layer))), None)

    def members(self, base: Any) -> dict[str, Any]:
        own, names = base.forward, _names(base.forward.__code__)
        # Given the module's name, torch's compiler would look the others up in that module.
        scope = {name: _seen(value, names) for name, value in own.__globals__.items() if name != "__name__"}
        # The compiler keeps its graphs on the code, and `replace` makes another.
        copy = FunctionType(own.__code__.replace(), scope, "forward", own.__defaults__, own.__closure__)
        copy.__kwdefaults__ = own.__kwdefaults__
        return {"forward": copy}

    def samples(self, layer: Any, dtype: torch.dtype) -> list[Weight]:
        is_batched = "bmm" in _names(class_before_patch(layer).forward.__code__)
        if is_batched:
            stacks = (each for each in _matrices(layer) if each.dim() == 3)
            return [Weight.of(checked_operands(gemm, w.new_zeros((len(w), 2, w.shape[1])), w)) for w in stacks]
        weights, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
        return [] if weights is None or weights.dim() != 2 else [weight_of(weights, bias)]


def _matrices(layer: nn.Module) -> list[Tensor]:
    return [each for each in layer.parameters(recurse=False) if each.dim() > 1]


def _names(code: Any) -> set[str]:
    """The globals and attributes that it uses."""
    return set(code.co_names).union(*map(_names, code.co_consts)) if isinstance(code, CodeType) else set()


def _is_torch(value: Any) -> bool:
    return any(value is module for module in _OURS)


def _seen(value: Any, names: set[str]) -> Any:
    """A module of torch's, as code that uses only these names is to see it."""
    if not _is_torch(value):
        return value
    inner = {name: getattr(value, name) for name in names if hasattr(value, name)}
    members = {name: each if each is torch else _seen(each, names) for name, each in inner.items()}
    return SimpleNamespace(**members | _OURS[value])

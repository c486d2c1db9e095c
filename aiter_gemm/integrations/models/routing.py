"""The walk over a model that patches its layers, and what it has to say of those that it leaves."""

import math
import re
from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from ...core.wording import counted
from ...formats.tensor import FormattedTensor
from . import classes, gated, stacks
from .kind import Kind
from .registry import GATED, KINDS, kind_of, patched_as

_NAMES_SHOWN = 3
# Modules of no kind of ours, but that a user would count among the model's products.
_MULTIPLIES = re.compile("Linear|Experts|Router|Gate$")


class Finding(NamedTuple):
    name: str
    layer: nn.Module
    size: int  # of its weights, in bytes
    reason: str | None  # why it keeps its own code


def route(model: nn.Module, kinds: Collection[str] = KINDS) -> list[Finding]:
    """Patches the layers of these kinds. The findings are of those, and of products of no known kind."""
    refusals = {layer: reason for kind in kinds for layer, reason in KINDS[kind].refusals(model).items()}
    findings = []
    for name, layer in model.named_modules():
        kind = kind_of(layer)
        size = _size(layer, kind)
        if kind is None and size and _MULTIPLIES.search(type(layer).__name__):
            reason: str | None = f"{type(layer).__name__} is of no kind that patch knows"
        elif kind is None or kind is GATED or kind.name not in kinds:
            continue
        elif not (reason := refusals.get(layer) or kind.obstacle(layer)):
            classes.change_class(layer, classes.patched(type(layer), kind.name))
            kind.take(layer)
            reason = kind.why_waiting(layer)
        findings.append(Finding(name or type(layer).__name__, layer, size, reason))
    for each in kinds:
        KINDS[each].settle(model)
    fuse(model)
    return findings


def fuse(model: nn.Module) -> None:
    """Readies the gated MLPs whose projections are patched, for the tables now in force."""
    mlps = [layer for layer in model.modules() if kind_of(layer) in (None, GATED) and GATED.suits(layer)]
    may_move = bool(mlps) and not stacks.any_graph_lives()
    for layer in mlps:
        classes.change_class(layer, classes.patched(type(layer), GATED.name))
        gated.ready(layer, may_move)


def restore(model: nn.Module) -> None:
    for layer in model.modules():
        if kind := patched_as(layer):
            kind.give_back(layer)
            classes.change_class(layer, classes.unpatched(type(layer)))
    for each in KINDS.values():
        each.settle(model)


def _size(layer: nn.Module, kind: Kind | None) -> int:
    """Of its matrices and their scales, as they are stored."""
    tensors = [
        *layer.parameters(recurse=False),
        *layer.buffers(recurse=False),
        *(kind.other_weights(layer) if kind else ()),
    ]
    if parametrize.is_parametrized(layer):
        tensors += layer.parametrizations.parameters()  # type: ignore[union-attr]
    return sum(_bytes(each) for each in tensors if not is_lazy(each) and each.dim() > 1)


def _bytes(tensor: Tensor) -> int:
    return sum(map(_bytes, tensor.parts())) if isinstance(tensor, FormattedTensor) else tensor.numel() * tensor.itemsize


def summary(findings: list[Finding]) -> str | None:
    """None if every layer is routed."""
    if not findings:
        return "patch found no linear layer in the model"
    left: dict[str | None, list[Finding]] = {}
    for each in findings:
        left.setdefault(each.reason, []).append(each)
    routed, total = left.pop(None, []), sum(each.size for each in findings)

    def share(some: list[Finding]) -> str:
        tenths = 1000 * sum(each.size for each in some) / max(total, 1)
        return f"{(math.floor(tenths) if some is routed else math.ceil(tenths)) / 10:g}%"  # Neither flatters us.

    lines = [
        f"patch routes {len(routed)} of {counted(len(findings), 'layer')}, with {share(routed)} of the weights' bytes. "
        "These keep their own code:"
    ]
    for reason, some in left.items():
        more = f" and {len(some) - _NAMES_SHOWN} more" if len(some) > _NAMES_SHOWN else ""
        lines.append(f"  {', '.join(each.name for each in some[:_NAMES_SHOWN])}{more} ({share(some)}): {reason}")
    return "\n".join(lines) if left else None

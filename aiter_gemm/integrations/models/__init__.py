"""`patch` and `unpatch`: a model's linear layers and experts, routed through the dispatcher."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from ...core.call import Call
from ...core.errors import PatchWarning
from ...ops.warmup import Weight, budget_of, sizes_of, warm
from . import registry
from .routing import Finding, fuse, restore, route, summary

Model = TypeVar("Model", bound=nn.Module)


def patch(
    model: Model, *, warmup: int | Iterable[int] | None = None, tune: bool = False, budget: float | None = None
) -> Model:
    """Routes the linear layers and experts of `model` through our products, in place, and returns it.

    No weight is held twice, but on a GPU a gated MLP's gate and up may move side by side. One warning names the layers
    that keep their own code, with the reasons and their share of the weights' bytes. Patching again is harmless.

    Args:
        warmup: Also readies each layer's kernels for every M if True, for each up to a number, or for each in a list.
        tune: First tunes those shapes that have no row, as `tgemm.warmup` does. Alone, it implies `warmup=True`.
        budget: The most seconds that tuning may take for the whole model. The default is 60.
    """
    _require_module(model)
    sizes, seconds = None if isinstance(warmup, bool) else sizes_of("warmup", warmup), budget_of(tune, budget)
    findings = route(model)
    if text := summary(findings):
        warnings.warn(text, PatchWarning, stacklevel=2)
    if tune or not (warmup is None or warmup is False):
        samples = _samples(model, findings)
        warm(samples, sizes, seconds)
        if sizes and (grouped := [each for each in samples if each.sample.grouping]):
            warm(grouped, range(1, max(sizes) + 1), None)  # An expert gets any part of the tokens.
    if tune:
        fuse(model)
    return model


def unpatch(model: Model) -> Model:
    """Gives each patched layer of `model` its own class back, in place, and returns it."""
    _require_module(model)
    restore(model)
    return model


def _require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; expected a torch.nn.Module")


@torch.no_grad()
def _samples(model: nn.Module, findings: list[Finding]) -> list[Weight]:
    """A model has many layers, but few kinds of products."""
    embeddings = (each.weight.dtype for each in model.modules() if isinstance(each, nn.Embedding))
    dtype = next((each for each in embeddings if each.itemsize > 1), torch.bfloat16)
    samples: dict[Call, Weight] = {}
    layers = [each.layer for each in findings if not (each.reason or parametrize.is_parametrized(each.layer))]
    for layer in (*layers, *(each for each in model.modules() if registry.patched_as(each) is registry.GATED)):
        for each in registry.kind_of(layer).samples(layer, dtype):  # type: ignore[union-attr]
            known = samples.get(each.sample)
            samples[each.sample] = known._replace(layers=known.layers + 1) if known else each
    return list(samples.values())

"""An engine's layers: finding them, and making changed copies that share their weights.

A layer is routed by giving it a copy of its method with one function replaced. Its class and its method's class, which
the engines test for, stay as they are.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from .products import Run

Changes = dict[str, Any]  # a layer's attributes, by name


def apply(layer: Any, x: Tensor) -> Tensor:
    """What a layer's `forward` computes on this rank, before any collective."""
    rank = getattr(layer, "tp_rank", None) or getattr(getattr(layer, "tp_group", None), "rank_in_group", 0)
    is_added_elsewhere = getattr(layer, "skip_bias_add", False) or (rank and hasattr(layer, "input_is_parallel"))
    y: Tensor = layer.quant_method.apply(layer, x, None if is_added_elsewhere else getattr(layer, "bias", None))
    return y


class Route(NamedTuple):
    """How one layer would go through us."""

    kernel: str  # the engine's, which it would replace
    changes: Callable[[Run], Changes]
    call: Callable[[Any, Tensor], Tensor] = apply
    gated_changes: Callable[[Run], Changes] | None = None  # if `changes` cannot take a product of half the width


def rewired(holder: Any, path: str, value: Any) -> Any:
    """A copy with `value` at a dotted path. Only the objects along that path are copied."""
    name, _, rest = path.partition(".")
    made = copy.copy(holder)
    setattr(made, name, rewired(getattr(holder, name), rest, value) if rest else value)
    return made


def with_product(layer: Any, product: Callable[..., Tensor]) -> Changes:
    """`product(layer, x, bias)` in place of the layer's own. A method that has a scheme leaves all work to that."""
    if getattr(layer, "scheme", None) is not None:
        return {"scheme": rewired(layer.scheme, "apply_weights", product)}
    return {"quant_method": rewired(layer.quant_method, "apply", product)}


def twin(layer: Module, changes: Changes) -> Any:
    """A layer whose attributes and parameters can be replaced without touching the original."""
    made = object.__new__(type(layer))
    vars(made).update(
        {name: copy.copy(each) if isinstance(each, dict | set) else each for name, each in vars(layer).items()}
    )
    vars(made).update(changes)
    return made


def parameters_of(layer: Module) -> dict[str, Tensor]:
    """Largest first, so that the first is the weight."""
    return dict(sorted(layer.named_parameters(recurse=False), key=lambda named: -named[1].nbytes))


def depth_of(layer: Any) -> int:
    """K, on this rank."""
    names = "embedding_dim", "input_size_per_partition", "input_size"
    return next(getattr(layer, name) for name in names if hasattr(layer, name))  # type: ignore[no-any-return]


def is_replicated(layer: Module) -> bool:
    """Whether each rank computes all of it."""
    parts = getattr(layer, "tp_size", None) or getattr(getattr(layer, "tp_group", None), "world_size", 1)
    return parts == 1 or any(each.__name__ == "ReplicatedLinear" for each in type(layer).__mro__)


def multiplying(model: Module, linear: type[Module], embedding: type[Module]) -> Iterator[tuple[str, Module]]:
    """The linear layers and the LM head, each once. A model with no head of its own multiplies by its embeddings."""
    # LoRA wraps a layer in one that calls its method.
    named = [(name.removesuffix(".base_layer"), each) for name, each in model.named_modules(remove_duplicate=False)]
    tables = [(name, each) for name, each in named if isinstance(each, embedding)]
    heads = [each for each in tables if each[0].endswith("head")] or [
        each for each in tables if each[0].endswith("embed_tokens")
    ]
    seen = set()
    for name, layer in [*(each for each in named if isinstance(each[1], linear)), *heads]:
        if layer not in seen:
            seen.add(layer)
            yield name, layer

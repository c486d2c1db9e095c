"""Fused experts that follow transformers' experts interface, and the course of a call that all fused experts share."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...backends.passes import experts as steps
from ...backends.passes.experts import Sorted
from ...core.imports import after_import
from ...core.torch_internals import is_transformed
from ...ops.entry import is_plain
from ...ops.grouped import grouped_mm
from ...ops.operation import checked_operands
from ...ops.warmup import Weight
from .forward import why_not_routed
from .kind import Kind, class_before_patch, imported

INTERFACE = "transformers.integrations.moe"
# The others may have changed the weights' layout, or send tokens to other ranks.
_REPLACEABLE = None, "auto", "eager", "grouped_mm", "batched_mm", "deepgemm", "aiter_gemm"
# product(layer, "down_proj", rows, sorted) multiplies each row by its expert's matrix of that name.
Product = Callable[[Any, str, Tensor, Sorted], Tensor]


def through_experts(layer: Any, x: Tensor, ids: Tensor, shares: Tensor, groups: int, product: Product) -> Tensor:
    """With the usual gate it makes six launches: the sort, two products, two steps of the gate and the mix."""
    name = projections(layer)[0]
    has_bias = getattr(layer, "has_bias", True)
    bias, last_bias = (getattr(layer, f"{name}_bias"), layer.down_proj_bias) if has_bias else (None, None)
    order = steps.sort(x, ids, groups, is_plain((x, ids)))
    rows = product(layer, name, order.rows, order)
    if bias is not None and _has_clamped_gate(layer):
        rows = steps.clamped_gate(rows, bias, order.owners, layer.alpha, layer.limit, is_plain((rows, bias)))
    else:
        rows = rows if bias is None else rows.add_(bias[order.owners])
        rows = layer._apply_gate(rows) if name == "gate_up_proj" else layer.act_fn(rows)
    rows = product(layer, "down_proj", rows, order)
    if getattr(layer, "has_post_expert_norm", False):
        rows = rows if last_bias is None else rows.add_(last_bias[order.owners])
        rows, last_bias = layer._apply_post_expert_norm(rows, order.owners.long()), None
    read = (rows, ids, shares) if last_bias is None else (rows, ids, shares, last_bias)
    return steps.mix(rows, order.places, ids, shares, last_bias, groups, is_plain(read)).to(x.dtype)


def projections(layer: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(layer, "has_gate", True) else "up_proj", "down_proj"


def _has_clamped_gate(layer: Any) -> bool:
    """gpt-oss's experts in MXFP4 have no method for it."""
    gate = getattr(type(layer), "_apply_gate", None)
    return gate is None or gate.__qualname__ == "GptOssExperts._apply_gate"


def why_not_replaceable(layer: Any) -> str | None:
    chosen = getattr(layer.config, "_experts_implementation", None)
    return None if chosen in _REPLACEABLE else f"the model's experts_implementation is {chosen}"


def rehearse(layer: Any, width: int, place: torch.device, dtype: torch.dtype) -> None:
    """Compiles the steps around the products. Routers give their shares in the model's type or in fp32."""
    x, ids = torch.zeros((2, width), dtype=dtype, device=place), torch.zeros((2, 1), dtype=torch.int64, device=place)
    for shares in (ids.to(dtype), ids.float()):
        type(layer).forward(layer, x, ids, shares)


def grouped_sample(b: Tensor, dtype: torch.dtype) -> Weight:
    ends = torch.zeros(len(b), dtype=torch.int32, device=b.device)
    return Weight.of(checked_operands(grouped_mm, torch.zeros((2, b.shape[1]), dtype=dtype, device=b.device), b, ends))


def _matrices(layer: Any, name: str) -> Tensor:
    """`[G, K, N]`."""
    weights: Tensor = getattr(layer, name)
    return weights if layer.is_transposed else weights.mT


def _product(layer: Any, name: str, rows: Tensor, order: Sorted) -> Tensor:
    b = _matrices(layer, name)
    return grouped_mm(rows.to(b.dtype), b, order.ends)


def _is_for_torch(layer: Any, x: Tensor, shares: Tensor) -> bool:
    """Our products have no rules for torch.func or forward-mode AD."""
    first, last = (getattr(layer, name) for name in projections(layer))
    return bool(why_not_routed(last)) or is_transformed(x, shares, first, last)


def experts_forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """An implementation of transformers' experts interface."""
    if _is_for_torch(self, hidden_states, top_k_weights):
        return imported(f"{INTERFACE}.grouped_mm_experts_forward")(self, hidden_states, top_k_index, top_k_weights)  # type: ignore[no-any-return]
    return through_experts(self, hidden_states, top_k_index, top_k_weights, self.down_proj.shape[0], _product)


def _register(module: ModuleType) -> None:
    module.ALL_EXPERTS_FUNCTIONS.register("aiter_gemm", experts_forward)


after_import(INTERFACE, _register)


class Experts(Kind):
    """The choice of implementation is in the config, which models may share, so a patched layer makes its own."""

    name = "experts"

    def owns(self, layer: nn.Module) -> bool:
        return hasattr(layer, "is_transposed") and hasattr(layer, "has_gate") and hasattr(type(layer), "_apply_gate")

    def has_own_forward(self, layer: nn.Module) -> bool:
        return getattr(class_before_patch(layer).forward, "__globals__", {}).get("__name__") != INTERFACE

    def why_left(self, layer: Any) -> str | None:
        held = [getattr(layer, name, None) for name in projections(layer)]
        if not all(isinstance(each, Tensor) and each.dim() == 3 and each.element_size() > 1 for each in held):
            return f"the weights of {type(layer).__name__} are in an unknown layout"
        return why_not_replaceable(layer)

    def why_waiting(self, layer: Any) -> str | None:
        return why_not_routed(layer.down_proj)

    def members(self, base: Any) -> dict[str, Any]:
        own = base.forward

        def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            if _is_for_torch(self, hidden_states, top_k_weights):
                return own(self, hidden_states, top_k_index, top_k_weights)  # type: ignore[no-any-return]
            return through_experts(self, hidden_states, top_k_index, top_k_weights, self.down_proj.shape[0], _product)

        return {"forward": forward}

    def samples(self, layer: Any, dtype: torch.dtype) -> list[Weight]:
        first, last = (_matrices(layer, name) for name in projections(layer))
        rehearse(layer, first.shape[1], first.device, first.dtype)
        return [grouped_sample(first, first.dtype), grouped_sample(last, last.dtype)]

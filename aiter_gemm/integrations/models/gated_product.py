"""Gate, up and SwiGLU as one product, wherever that is faster and nothing could see the steps between them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F
from torch.nn.modules import module as modules

from ...core.activations import SWIGLU
from ...core.checks import autocast_type
from ...core.torch_internals import is_exporting, is_transformed
from ...dispatch import state
from ...formats import marks
from ...formats.lowbit.tensor import QuantizedTensor
from ...ops.entry import is_plain
from ...ops.linear import mm
from ...ops.operation import checked_operands
from ...ops.warmup import Weight
from . import gains, stacks
from .forward import why_not_routed


def is_bare(layer: nn.Module) -> bool:
    """Whether calling it would run its class's `forward`, and no more."""
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks
    has_global_hooks = modules._global_forward_hooks or modules._global_forward_pre_hooks
    return not (has_hooks or has_global_hooks or "forward" in layer.__dict__)


def tensors_of(parts: dict[str, Any], names: tuple[str, ...]) -> list[Any] | None:
    """Each projection's weights and bias, if it is ours and computes no more than their product."""
    tensors: list[Any] = []
    for name in names:
        layer = parts.get(name)
        if layer is None or "_patched_as" not in type(layer).__dict__ or not is_bare(layer):
            return None
        if len(names) == 1 and hasattr(type(layer), "_packed") and layer._packed is not None:
            return None if why_not_routed(layer._packed) else [layer._packed, layer.bias]
        held = layer._parameters
        if layer._patched_as != "dense" or not isinstance(layer, nn.Linear) or "bias" not in held:
            return None
        weights, bias = held.get("weight"), held["bias"]
        if type(weights) is not nn.Parameter or not (bias is None or type(bias) is nn.Parameter):
            return None
        if why_not_routed(weights) or getattr(weights, "is_shuffled", False) or marks.any_made:
            return None
        tensors += [weights, bias]
    return tensors


def joined(*tensors: Any) -> tuple[Tensor, Tensor | None] | None:
    if len(tensors) == 2:
        return tensors
    gate, gate_bias, up, up_bias = tensors
    if (weights := stacks.whole_of(gate, up)) is None:
        return None
    if gate_bias is None or up_bias is None:
        return (weights, None) if gate_bias is up_bias else None
    return None if (bias := stacks.whole_of(gate_bias, up_bias)) is None else (weights, bias)


@torch.no_grad()
def sample(tensors: list[Any], dtype: torch.dtype) -> Weight | None:
    """The product, whether or not its halves are joined yet. `dtype` is that of the input of low-bit weights."""
    weights, bias = joined(*tensors) or (
        None if each is None else each.new_empty(2 * len(each), *each.shape[1:]) for each in tensors[:2]
    )
    assert weights is not None
    x = torch.empty(
        (2, weights.shape[-1]), dtype=dtype if _is_packed(weights) else weights.dtype, device=weights.device
    )
    try:
        return Weight.of(checked_operands(mm, x, weights, bias, activation=SWIGLU))
    except (TypeError, ValueError):  # The layers themselves take such tensors, or say what is wrong.
        return None


def _is_packed(weights: Tensor) -> bool:
    return isinstance(weights, QuantizedTensor)


def fused(x: Any, tensors: list[Any]) -> Tensor | None:
    """With gradients it would have to make the product twice. A batch-invariant pass must have their bits too."""
    weights, is_packed = tensors[0], _is_packed(tensors[0])
    if type(x) is not Tensor or x.is_nested or state.is_batch_invariant():
        return None
    if x.dtype not in (QuantizedTensor.input_types if is_packed else (weights.dtype,)):
        return None
    others = [x] + [each for each in tensors[is_packed:] if each is not None]
    if not is_dynamo_compiling():
        return _if_faster(x, tensors) if is_plain(others) else None
    if is_exporting() or autocast_type(x) or is_transformed(*others):
        return None
    if torch.is_grad_enabled() and any(each.requires_grad for each in others):
        return None
    return mm(x, weights, tensors[1], activation=SWIGLU) if is_packed else _operator(x, tensors)  # type: ignore[no-any-return]


def _if_faster(x: Tensor, tensors: list[Any]) -> Tensor | None:
    if (both := joined(*tensors)) is None:
        return None
    began, (weights, bias) = state.epoch, both
    key = SWIGLU, x.numel(), x.dtype, weights.shape, weights.device, getattr(weights, "form", None), bias is None
    if (is_faster := state.shortcuts.get(key)) is None:
        weight = sample(tensors, x.dtype) if x.numel() and weights.numel() else None
        is_faster = weight is not None and gains.fusing_pays(weight.call_at(x.numel() // weights.shape[1]))
        state.keep_shortcut(key, is_faster, began)
    return mm(x, weights, bias, activation=SWIGLU) if is_faster else None


@torch.library.custom_op("aiter_gemm::gated", mutates_args=())
def _operator(x: Tensor, tensors: list[Tensor | None]) -> Tensor:
    """A graph knows neither where its weights lie nor what the tables will give for its M."""
    if (y := _if_faster(x, tensors)) is not None:
        return y.detach()
    products = [mm(x, *tensors[at : at + 2]) for at in range(0, len(tensors), 2)]  # type: ignore[arg-type]
    gate, up = products if len(products) == 2 else products[0].chunk(2, -1)
    return (F.silu(gate) * up).contiguous()


_operator.register_fake(lambda x, tensors: x.new_empty((*x.shape[:-1], tensors[0].shape[0] * len(tensors) // 4)))

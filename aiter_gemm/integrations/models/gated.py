"""Gated MLPs, whose gate, up and SwiGLU become one product wherever nothing could see the steps between them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F
from torch.nn.modules import module as modules

from ...core.activations import SWIGLU
from ...core.checks import autocast_type
from ...core.torch_internals import is_transformed
from ...dispatch import state
from ...formats import marks
from ...formats.lowbit.tensor import QuantizedTensor
from ...ops.entry import is_plain
from ...ops.linear import mm
from ...ops.operation import checked_operands
from ...ops.warmup import Weight
from . import stacks
from .forward import why_not_routed
from .gating import Gating, gating_of
from .kind import Kind, class_before_patch, imported

MOST_ROWS = 256  # Above that the vendor's kernels win, and they cannot fuse.
_CHECKSUMS = "_checksums_if_stacked"


class Gated(Kind):
    """It owns no layer before `patch` has reached the layer's projections. Then `suits` is asked."""

    name = "gated"

    def suits(self, layer: nn.Module) -> bool:
        parts = layer._modules
        if not any(hasattr(each, "_patched_as") for each in parts.values()):
            return False
        gating = _gating(layer)
        if gating is None or not all(hasattr(parts.get(name), "_patched_as") for name in gating.projections):
            return False
        has_silu = gating.activation is None or type(parts.get(gating.activation)) in _silus()
        return has_silu and not self.is_forward_replaced(layer)

    def members(self, base: Any) -> dict[str, Any]:
        own, silus = base.forward, _silus()
        gating: Any = gating_of(own)
        if gating is None:  # A pickle is loaded with another version of the model's code.
            return {}
        names, activation, later = gating

        @functools.wraps(own, ("__name__", "__doc__"))
        def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
            parts, y = self._modules, None
            is_silu = activation is None or (type(parts.get(activation)) in silus and _is_bare(parts[activation]))
            if is_silu and len(arguments) == 1 and not keywords and (tensors := _tensors(parts, names)):
                y = _fused(arguments[0], tensors)
            if y is None:
                return own(self, *arguments, **keywords)
            for name in later:
                y = getattr(self, name)(y)
            return y

        def apply(self: Any, *arguments: Any, **keywords: Any) -> Any:
            before, result = _addresses(self), base._apply(self, *arguments, **keywords)
            if _addresses(self) != before:  # Otherwise a captured graph may rely on them.
                _stack(self)
            return result

        def get_state(self: Any) -> Any:
            return base.__getstate__(self) | {_CHECKSUMS: _checksums(self) if _is_stacked(self) else None}

        def set_state(self: Any, held: Any) -> None:
            """In torch's old file format the values are read later, into the memory that the tensors have now."""
            base.__setstate__(self, held)
            if (checksums := vars(self).pop(_CHECKSUMS, None)) and checksums == _checksums(self):
                _stack(self, are_new=True)

        def extra_repr(self: Any) -> str:
            is_fused = (tensors := _tensors(self._modules, names)) and _joined(*tensors)
            return ", ".join(filter(None, (base.extra_repr(self), "fused" if is_fused else "")))

        return {
            "forward": forward, "_apply": apply, "__getstate__": get_state, "__setstate__": set_state,
            "extra_repr": extra_repr,
        }  # fmt: skip

    def take(self, layer: Any) -> None:
        _stack(layer)

    def samples(self, layer: Any, dtype: torch.dtype) -> list[Weight]:
        gating: Any = _gating(layer)
        if not ((tensors := _tensors(layer._modules, gating.projections)) and (joined := _joined(*tensors))):
            return []
        weights, bias = joined
        is_packed = isinstance(weights, QuantizedTensor)
        if dtype not in QuantizedTensor.input_types if is_packed else why_not_routed(weights):
            return []
        x = torch.zeros((2, weights.shape[1]), dtype=dtype if is_packed else weights.dtype, device=weights.device)
        return [Weight.of(checked_operands(mm, x, weights, bias, activation=SWIGLU))]


def _gating(layer: nn.Module) -> Gating | None:
    return gating_of(class_before_patch(layer).forward)


def _pays(weights: Tensor) -> bool:
    """For the fp32 sums of 16-bit weights, a CPU must first widen all of them."""
    return weights.is_cuda or (weights.dtype is torch.float32 and not isinstance(weights, QuantizedTensor))


def _silus() -> tuple[type, ...]:
    return nn.SiLU, imported("transformers.activations.SiLUActivation") or nn.SiLU


def _pairs(layer: Any) -> list[tuple[Any, Any]]:
    """The weights of gate and up, and their biases."""
    gating: Any = _gating(layer)
    held = [getattr(layer._modules.get(name), "_parameters", {}) for name in gating.projections]
    return [(held[0].get(name), held[1].get(name)) for name in ("weight", "bias") if len(held) == 2]


def _addresses(layer: Any) -> list[int]:
    return [each.data_ptr() for pair in _pairs(layer) for each in pair if stacks.is_plain(each)]


def _checksums(layer: Any) -> list[Any]:
    tensors = (each.detach() for pair in _pairs(layer) for each in pair if stacks.is_plain(each))
    return [each.contiguous().view(torch.int16).sum(0, dtype=torch.int16).tolist() for each in tensors]


def _is_stacked(layer: Any) -> bool:
    return any(all(map(stacks.is_plain, pair)) and stacks.whole_of(*pair) is not None for pair in _pairs(layer))


def _stack(layer: Any, are_new: bool = False) -> None:
    for gate, up in _pairs(layer):
        if stacks.is_plain(gate) and _pays(gate):
            stacks.stack(gate, up, are_new)


def _is_bare(layer: nn.Module) -> bool:
    """Whether calling it would run its class's `forward`, and no more."""
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks
    has_global_hooks = modules._global_forward_hooks or modules._global_forward_pre_hooks
    return not (has_hooks or has_global_hooks or "forward" in layer.__dict__)


def _tensors(parts: dict[str, Any], names: tuple[str, ...]) -> list[Any] | None:
    """Each projection's weights and bias, if it is ours, computes no more than their product, and is worth fusing."""
    tensors: list[Any] = []
    for name in names:
        layer = parts.get(name)
        if layer is None or "_patched_as" not in type(layer).__dict__ or not _is_bare(layer):
            return None
        if len(names) == 1 and hasattr(type(layer), "_packed") and layer._packed is not None:
            return [layer._packed, layer.bias] if _pays(layer._packed) else None
        held = layer._parameters
        if layer._patched_as != "dense" or not isinstance(layer, nn.Linear) or "bias" not in held:
            return None
        weights, bias = held.get("weight"), held["bias"]
        if type(weights) is not nn.Parameter or not (bias is None or type(bias) is nn.Parameter):
            return None
        if weights.layout is not torch.strided or getattr(weights, "is_shuffled", False) or marks.any_made:
            return None
        tensors += [weights, bias]
    return tensors if _pays(tensors[0]) else None


def _joined(*tensors: Any) -> tuple[Tensor, Tensor | None] | None:
    if len(tensors) == 2:
        return tensors
    gate, gate_bias, up, up_bias = tensors
    if (weights := stacks.whole_of(gate, up)) is None:
        return None
    if gate_bias is None or up_bias is None:
        return (weights, None) if gate_bias is up_bias else None
    return None if (bias := stacks.whole_of(gate_bias, up_bias)) is None else (weights, bias)


def _fused(x: Any, tensors: list[Any]) -> Tensor | None:
    """With gradients it would have to make the product twice. A batch-invariant pass must have their bits too."""
    weights = tensors[0]
    is_packed = isinstance(weights, QuantizedTensor)
    if type(x) is not Tensor or x.is_nested or state.is_batch_invariant() or why_not_routed(weights):
        return None
    if x.dtype not in (QuantizedTensor.input_types if is_packed else (weights.dtype,)):
        return None
    others = [x] + [each for each in tensors[is_packed:] if each is not None]
    if not is_dynamo_compiling():
        return _by_rows(x, *tensors) if is_plain(others) else None
    if torch.compiler.is_exporting() or autocast_type(x) or is_transformed(*others):
        return None
    if torch.is_grad_enabled() and any(each.requires_grad for each in others):
        return None
    # The compiler makes one kernel of what follows the products. A test of a symbolic size would cost a graph.
    if torch.fx.experimental.symbolic_shapes.statically_known_true(x.numel() > MOST_ROWS * weights.shape[1]):
        return None
    return mm(x, weights, tensors[1], activation=SWIGLU) if is_packed else _operator(x, tensors)  # type: ignore[no-any-return]


def _by_rows(x: Tensor, *tensors: Any) -> Tensor | None:
    if x.numel() > MOST_ROWS * tensors[0].shape[1] or (joined := _joined(*tensors)) is None:
        return None
    return mm(x, *joined, activation=SWIGLU)


@torch.library.custom_op("aiter_gemm::gated", mutates_args=())
def _operator(x: Tensor, tensors: list[Tensor | None]) -> Tensor:
    """A graph knows neither where its weights lie nor, in general, its M."""
    if (y := _by_rows(x, *tensors)) is not None:
        return y.detach()
    product: Callable[..., Tensor] = functools.partial(mm, x)
    gate, up = product(*tensors).chunk(2, -1) if len(tensors) == 2 else (product(*tensors[:2]), product(*tensors[2:]))
    return (F.silu(gate) * up).contiguous()


_operator.register_fake(lambda x, tensors: x.new_empty((*x.shape[:-1], tensors[0].shape[0] * len(tensors) // 4)))

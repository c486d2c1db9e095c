"""Casts and transposes as opaque operators, and the refusal of gradients that do not exist."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from ..backends.passes import weights
from ..core.torch_internals import has_tangent
from ..formats.lowbit.tensor import QuantizedTensor
from .entry import is_plain

P = ParamSpec("P")
T = TypeVar("T")


def refuse_tangents(tensors: Iterable[Tensor]) -> None:
    if any(has_tangent(each) for each in tensors):
        raise RuntimeError("aiter_gemm has no forward-mode derivative")


@torch.library.custom_op("aiter_gemm::no_gradient", mutates_args=())
def no_gradient(grad: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Stands for a gradient that does not exist. A compiler traces the backward pass even if it is never run."""
    raise RuntimeError(
        "there is no gradient for quantized values, their scales, a cast to them or a grouped product; detach those"
    )


no_gradient.register_fake(lambda grad, shape, dtype: grad.new_empty(shape, dtype=dtype))


def _note_inputs(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.input_forms = [(each.shape, each.dtype) if isinstance(each, Tensor) else None for each in inputs]


def _refuse_gradients(ctx: Any, grad: Tensor, *more: Any) -> tuple[Any, ...]:
    wanted = zip(ctx.input_forms, ctx.needs_input_grad, strict=True)
    return tuple(no_gradient(grad, *form) if form and is_needed else None for form, is_needed in wanted)


def as_operator(
    name: str, function: Callable[P, T], backward: Callable[..., Any] = _refuse_gradients
) -> Callable[P, T]:
    """One of `backends.passes`, as an opaque operator where torch needs one."""
    operator = torch.library.custom_op(f"aiter_gemm::{name}", function, mutates_args=())
    operator.register_fake(function)
    operator.register_autograd(backward, setup_context=_note_inputs)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if is_plain(tensors):
            return function(*arguments)  # type: ignore[call-arg]
        refuse_tangents(tensors)
        return operator(*arguments)

    return call  # type: ignore[return-value]


awq_weights = as_operator("awq_dequantize", weights.of_awq)
lowbit_weights = as_operator("lowbit_dequantize", weights.of_lowbit)
QuantizedTensor.expand_stored = lowbit_weights
DEQUANTIZERS = weights.dequantizers(awq_weights, lowbit_weights)

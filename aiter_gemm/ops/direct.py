"""Tells the calls that can go straight to a kernel from those that torch needs to see."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..core.elements import FLOATS
from ..core.torch_internals import has_tangent, intercepted

PLAIN = (Tensor, torch.nn.Parameter)
P = ParamSpec("P")
T = TypeVar("T")


def is_plain(tensor: Any) -> bool:
    return type(tensor) in PLAIN and not (tensor.requires_grad and is_grad_enabled()) and not tensor.is_neg()


def is_direct(tensors: list[Tensor]) -> bool:
    """Whether the tensors' values are simply those at their addresses, and nothing traces or changes the call."""
    if is_dynamo_compiling() or intercepted(*tensors):
        return False
    try:
        for tensor in tensors:
            if not is_plain(tensor):
                return False
            tensor.data_ptr()  # Inside `vmap` there is none.
    except RuntimeError:
        return False
    return True


def refuse_tangents(tensors: list[Tensor]) -> None:
    if any(has_tangent(each) for each in tensors):
        raise RuntimeError("aiter_gemm has no forward-mode derivative")


def autocast_type(tensor: Tensor) -> torch.dtype | None:
    """What autocast would make of an operand of torch's own products, if it is on."""
    kind = tensor.device.type
    is_cast = kind in ("cuda", "cpu") and tensor.dtype in FLOATS and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else None


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """Autocast would reach only the routes that are made of torch operations."""
    kind = tensor.device.type
    is_on = kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()


@torch.library.custom_op("aiter_gemm::no_gradient", mutates_args=())
def no_gradient(grad: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Stands for a gradient that does not exist. A compiler traces the backward pass even if it is never run."""
    raise RuntimeError(
        "there is no gradient for quantized values, their scales, a cast to them or a grouped product; detach those"
    )


@no_gradient.register_fake
def _gradient_like(grad: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return grad.new_empty(shape, dtype=dtype)


def note_inputs(ctx: Any, inputs: Any, output: Any = None) -> None:
    ctx.input_forms = [(each.shape, each.dtype) if isinstance(each, Tensor) else None for each in inputs]


def refuse_gradients(ctx: Any, grad: Tensor, *more: Any) -> tuple[Any, ...]:
    """A backward pass, after `note_inputs`."""
    wanted = zip(ctx.input_forms, ctx.needs_input_grad, strict=True)
    return tuple(no_gradient(grad, *form) if form and is_needed else None for form, is_needed in wanted)


def as_operator(name: str, function: Callable[P, T], backward: Callable[..., Any] = refuse_gradients) -> Callable[P, T]:
    """One of `backends.passes`, as an opaque operator where torch needs one."""
    operator = torch.library.custom_op(f"aiter_gemm::{name}", function, mutates_args=())
    operator.register_fake(function)
    operator.register_autograd(backward, setup_context=note_inputs)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if is_direct(tensors):
            return function(*arguments)  # type: ignore[call-arg]
        refuse_tangents(tensors)
        return operator(*arguments)

    return call  # type: ignore[return-value]

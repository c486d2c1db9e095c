"""Runs any product from its `Operands`: straight through a plan, or as `torch.ops.aiter_gemm.product`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from ..backends.passes.awq import dequantize
from ..core.elements import FLOATS
from ..core.operands import Operands
from ..dispatch import state
from ..dispatch.select import Explanation
from ..formats.shuffled import shuffled, unshuffled
from . import grouped
from .describe import call_of, may_overlap
from .direct import as_operator, is_direct, no_gradient, note_inputs, refuse_tangents, without_autocast
from .eager import fitted, fp32_key, key_of
from .shuffle import refuse_lost_mark

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
dequantize_awq = as_operator("awq_dequantize", dequantize)


class Operation(Protocol[P, R]):
    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R: ...

    def explain(self, *arguments: P.args, **keywords: P.kwargs) -> Explanation:
        """How the call would be served, as `tgemm.explain` says it."""


def operation(arrange: Callable[P, Operands]) -> Operation[P, Tensor]:
    """Makes a public product of a function that checks its arguments."""

    def call(*arguments: Any, **keywords: Any) -> Tensor:
        return run(arrange(*arguments, **keywords))

    return _explained(call, arrange)  # type: ignore[no-any-return]


def procedure(arrange: Callable[P, Operands]) -> Operation[P, None]:
    """As `operation`, for one that writes into an argument and returns nothing."""

    def call(*arguments: Any, **keywords: Any) -> None:
        run(arrange(*arguments, **keywords))

    return _explained(call, arrange)  # type: ignore[no-any-return]


def _explained(call: Any, arrange: Callable[..., Operands]) -> Any:
    def explain(*arguments: Any, **keywords: Any) -> Explanation:
        return state.select(call_of(_by_rows(arrange(*arguments, **keywords)))).explanation()

    returns = call.__annotations__["return"]
    functools.update_wrapper(call, arrange)
    call.__signature__ = inspect.signature(arrange).replace(return_annotation=returns)
    call.explain = explain
    return call


def run(operands: Operands) -> Tensor:
    if operands.groups is not None and operands.out is not None:
        return grouped.run(operands, operands.groups, operands.out)
    tensors = [each for each in operands[:10] if isinstance(each, Tensor)]
    if is_direct(tensors):
        return _through_plan(operands)
    refuse_tangents(tensors)
    y = product_op(*operands[:6], *operands[8:-1])
    return y if operands.out is None else operands.out.copy_(y)  # type: ignore[no-any-return]


def _by_rows(operands: Operands) -> Operands:
    """The vendors' libraries write only rows, so a column-major result is computed as its transpose."""
    x, w, _, _, _, _, _, out, addend = operands[:9]
    if (
        out is None
        or operands.recipe
        or operands.shuffled
        or operands.groups
        or out.stride(-2) != 1
        or out.stride(-1) == 1
    ):
        return operands
    if 1 in out.shape[-2:]:
        return operands
    return operands._replace(x=w, w=x, out=out.mT, addend=None if addend is None else addend.mT)


def _through_plan(operands: Operands) -> Tensor:
    x, w, bias, otype, scale_a, scale_b, _, out, addend, zeros = operands[:10]
    if out is not None and (by_rows := _by_rows(operands)) is not operands:
        refuse_lost_mark(w)
        _through_plan(by_rows)
        return out
    key = (
        *map(key_of, (x, w, bias, scale_a, scale_b, out, addend, zeros)),
        otype, operands.has_factors, operands[12:], x.dtype is torch.float32 and fp32_key(x, w),
    )  # fmt: skip
    plan = state.plans.get(key)
    if plan is None:
        call = call_of(operands)
        plan = state.make_plan(key, call, functools.partial(fitted, call, operands))
    if out is not None:
        # Each element of the addend is read before that of the result is written, so the two may be one.
        is_in_place = addend is not None and addend.data_ptr() == out.data_ptr() and key[5] == key[6]
        if may_overlap(out, x, w, scale_a, scale_b, None if is_in_place else addend):
            return out.copy_(_through_plan(operands._replace(out=None)))
        # Kernels write behind torch's back, and autograd must learn that a tensor it saved has changed.
        torch.autograd.graph.increment_version(out)
    return plan(*operands.for_plan)


@torch.library.custom_op("aiter_gemm::product", mutates_args=())
def product_op(
    x: Tensor, w: Tensor, bias: Tensor | None, otype: torch.dtype,
    scale_a: Tensor | None, scale_b: Tensor | None, addend: Tensor | None, zeros: Tensor | None,
    alpha: float, beta: float, recipe: str, x_pairs: int | None, w_pairs: int | None, is_shuffled: bool,
) -> Tensor:  # fmt: skip
    w = w.contiguous() if is_shuffled else w
    operands = _operands_of(
        (x, w, bias, otype, scale_a, scale_b, addend, zeros, alpha, beta, recipe, x_pairs, w_pairs, is_shuffled)
    )
    with without_autocast(x):
        return _through_plan(operands).detach()  # Autograd would not let the caller change a view in place.


def _operands_of(arguments: Any) -> Operands:
    return Operands(*arguments[:6], None, None, *arguments[6:])  # type: ignore[call-arg]


@product_op.register_fake
def _result_like(*arguments: Any) -> Any:
    operands = _operands_of(arguments)
    return operands.x.new_empty(operands.shape, dtype=operands.otype)


def matmul(a: Tensor, b: Tensor, dtype: torch.dtype, alpha: float = 1.0) -> Tensor:
    """`gemm`, for backward passes, whose operands may differ in type."""
    if a.dtype != b.dtype:
        a, b = a.float(), b.float()
    return run(Operands(a, b.mT, None, dtype, alpha=alpha))


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    operands = _operands_of(inputs)
    note_inputs(ctx, inputs)
    ctx.settings = operands.alpha, operands.beta, operands.shuffled
    ctx.is_narrow = operands.x.dtype not in FLOATS
    if not ctx.is_narrow:
        ctx.save_for_backward(operands.x, operands.w, operands.scale_b, operands.zeros)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    alpha, beta, is_shuffled = ctx.settings

    def gradient(name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        if name == "bias":
            return grad.reshape(-1, shape[0]).sum(0, dtype=torch.float32).to(dtype)
        if name == "addend":
            return (grad.float() * beta).to(dtype)
        if ctx.is_narrow or name not in ("x", "w"):
            return no_gradient(grad, shape, dtype)  # type: ignore[no-any-return]
        x, w, scales, zeros = ctx.saved_tensors
        if name == "w":
            in_order = matmul(grad.mT, x, dtype, alpha)
            return shuffled(in_order) if is_shuffled else in_order
        plain = unshuffled(w) if is_shuffled else w if zeros is None else dequantize_awq(w, scales, zeros).t()
        return matmul(grad, plain, dtype, alpha)

    inputs = zip(Operands._fields[:6] + Operands._fields[8:-1], ctx.input_forms, ctx.needs_input_grad, strict=True)
    return tuple(gradient(name, *form) if is_needed else None for name, form, is_needed in inputs)


product_op.register_autograd(_backward, setup_context=_save)

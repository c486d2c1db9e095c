"""`torch.ops.aiter_gemm.mm`: the product as torch's compiler, autograd and tensor subclasses see it.

The operator is opaque, so a graph that is compiled once still chooses its kernel by the real M.
"""

import math
from typing import Any

import torch

from ..core.elements import FLOATS
from ..formats.shuffled import shuffled, unshuffled
from . import eager
from .arguments import check, check_kinds
from .checks import reads_as_shuffled
from .direct import autocast_type, refuse_tangents, without_autocast
from .product import matmul


@torch.library.custom_op("aiter_gemm::mm", mutates_args=())
def mm_op(
    inp: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None, otype: torch.dtype,
    scale_a: torch.Tensor | None, scale_b: torch.Tensor | None, scale_c: torch.Tensor | None,
    is_shuffled: bool = False,
) -> torch.Tensor:  # fmt: skip
    # The attribute does not survive tracing, so it comes as an argument.
    if is_shuffled:
        weights = weights.contiguous().detach()
        weights.is_shuffled = True  # type: ignore[attr-defined]
    with without_autocast(inp):
        y = eager.run(inp, weights, bias, otype, scale_a, scale_b, scale_c, None)
    # `F.linear` may return a view, which autograd would not let the caller change in place.
    return y if y.dim() == 2 else y.detach()


@mm_op.register_fake
def _result_like(
    inp: Any, weights: Any, bias: Any, otype: Any, scale_a: Any, scale_b: Any, scale_c: Any, is_shuffled: bool = False
) -> Any:
    check(inp, weights, bias, otype, scale_a, scale_b, scale_c, None)
    return inp.new_empty((*inp.shape[:-1], weights.shape[0]), dtype=otype)


def _save(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
    inp, weights, bias, _, *scales, ctx.is_shuffled = inputs
    if inp.dtype.itemsize == 1 or output.dtype.itemsize == 1:
        raise RuntimeError("tgemm.mm has no gradient for 8-bit inputs or outputs; detach them or use torch.no_grad()")
    # As in torch, frozen weights do not keep their input alive, nor forbid changing it in place.
    for_scales = any(each is not None and each.requires_grad for each in scales)
    kept = (each if for_scales or other.requires_grad else None for each, other in ((inp, weights), (weights, inp)))
    ctx.save_for_backward(*kept, bias, *scales)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    inp, weights, bias, *given = ctx.saved_tensors
    need_inp, need_weights, need_bias, _, *need_scales = (*ctx.needs_input_grad, False, False, False)[:7]
    rows = math.prod(grad.shape[:-1])
    x: Any = None if inp is None else inp.reshape(rows, inp.shape[-1])
    g = grad.reshape(rows, grad.shape[-1])
    # In shapes that broadcast to the result.
    scales = [
        None if each is None else each.reshape((1, each.numel()) if position == 1 else (each.numel(), 1))
        for position, each in enumerate(given)
    ]
    grads: list[torch.Tensor | None] = [None] * 8
    if ctx.is_shuffled and weights is not None:
        weights = unshuffled(weights)

    def times(value: torch.Tensor, *factors: torch.Tensor | None) -> torch.Tensor:
        for factor in factors:
            value = value if factor is None else value * factor
        return value

    # A scale that varies along a sum must come before it. The others can wait, and leave the operands narrow.
    before = [each for each in scales if each is not None and each.numel() != 1]
    after = [each for each in scales if each is not None and each.numel() == 1]
    scaled = times(g, *before)

    def product(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return times(matmul(a, b, torch.float32 if after else dtype), *after).to(dtype)

    if need_inp:
        grads[0] = product(scaled, weights, weights.dtype).reshape(*grad.shape[:-1], weights.shape[1])
    if need_weights:
        plain = product(scaled.t(), x, inp.dtype)
        grads[1] = shuffled(plain) if ctx.is_shuffled else plain
    if need_bias:
        grads[2] = times(g.sum(0, keepdim=True, dtype=torch.float32), scales[2])[0].to(bias.dtype)
    if any(need_scales):
        along_sums = g.float() * matmul(x, weights.t(), torch.float32)
        along_bias = 0.0 if bias is None else g.float() * bias.float()
        for position in (position for position, is_needed in enumerate(need_scales) if is_needed):
            slope = times(along_sums, *scales[:position], *scales[position + 1 :]) + (
                along_bias if position == 2 else 0
            )
            grads[4 + position] = slope.sum_to_size(scales[position].shape).reshape(given[position].shape)  # type: ignore[union-attr]
    return tuple(grads)


mm_op.register_autograd(_backward, setup_context=_save)


def autocast(inp: Any, weights: Any, bias: Any) -> tuple[Any, Any, Any]:
    """The operands as autocast would hand them to `F.linear`."""
    dtype = autocast_type(inp)
    if dtype is None:
        return inp, weights, bias
    if weights.dtype != dtype and weights.dtype in FLOATS and reads_as_shuffled("weights", weights):
        weights = unshuffled(weights)  # The order depends on the size of an element, and the cast copies anyway.
    inp, weights, bias = [
        each.to(dtype) if each is not None and each.dtype in FLOATS else each for each in (inp, weights, bias)
    ]
    return inp, weights, bias


def run(
    inp: Any, weights: Any, bias: Any, otype: Any, scale_a: Any, scale_b: Any, scale_c: Any, out: Any
) -> torch.Tensor:
    """The product through torch's dispatcher, for every call that torch needs to see."""
    check_kinds(inp, weights, bias, otype, scale_a, scale_b, scale_c, out)
    inp, weights, bias = autocast(inp, weights, bias)
    otype = check(inp, weights, bias, otype, scale_a, scale_b, scale_c, out)
    tensors = [each for each in (inp, weights, bias, scale_a, scale_b, scale_c, out) if each is not None]
    if out is not None and torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        raise RuntimeError("out= cannot be used when an argument requires grad; drop it or use torch.no_grad()")
    refuse_tangents(tensors)
    y = mm_op(inp, weights, bias, otype, scale_a, scale_b, scale_c, bool(getattr(weights, "is_shuffled", False)))
    return y if out is None else out.copy_(y)  # type: ignore[no-any-return]

"""`torch.ops.aiter_gemm.mm`: the product as torch's compiler, autograd and tensor subclasses see it.

The operator is opaque, so a graph that is compiled once still chooses its kernel by the real M.
"""

from contextlib import nullcontext
from typing import Any, Optional

import torch

from ..core.shuffle import shuffled, unshuffled
from ..core.torch_internals import has_tangent
from . import eager
from .arguments import check, check_kinds, check_shuffled

_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@torch.library.custom_op("aiter_gemm::mm", mutates_args=())
def mm_op(
    inp: torch.Tensor, weights: torch.Tensor, bias: Optional[torch.Tensor], otype: torch.dtype,  # noqa: UP045
    scale_a: Optional[torch.Tensor], scale_b: Optional[torch.Tensor], scale_c: Optional[torch.Tensor],  # noqa: UP045
    is_shuffled: bool = False,
) -> torch.Tensor:  # fmt: skip
    # The attribute does not survive tracing, so it comes as an argument.
    if is_shuffled:
        weights = weights.contiguous().detach()
        weights.is_shuffled = True  # type: ignore[attr-defined]
    # Autocast would reach only the routes that are made of torch operations.
    with torch.autocast(inp.device.type, enabled=False) if _autocasting(inp) else nullcontext():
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
        raise RuntimeError("tgemm.mm has no gradient for fp8 inputs or outputs; detach them or use torch.no_grad()")
    ctx.save_for_backward(inp, weights, bias, *scales)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    inp, weights, bias, scale_a, scale_b, scale_c = ctx.saved_tensors
    need_inp, need_weights, need_bias, _, *need_scales = (*ctx.needs_input_grad, False, False, False)[:7]
    x, g = (each.flatten(0, -2) if each.dim() > 1 else each[None] for each in (inp, grad))
    grads: list[torch.Tensor | None] = [None] * 8
    if ctx.is_shuffled:
        weights = unshuffled(weights)

    def product(a: torch.Tensor, b: torch.Tensor, otype: torch.dtype, *scales: Any) -> torch.Tensor:
        if a.dtype != b.dtype:
            a, b = a.float(), b.float()
        return mm_op(a, b, None, otype, *scales)  # type: ignore[no-any-return]

    def times(value: torch.Tensor, *scales: torch.Tensor | None) -> torch.Tensor:
        for scale in scales:
            value = value if scale is None else value * scale.reshape(())
        return value

    if need_inp:
        grads[0] = product(g, weights.t(), inp.dtype, scale_a, scale_b, scale_c).reshape(inp.shape)
    if need_weights:
        plain = product(g.t(), x.t(), weights.dtype, scale_a, scale_b, scale_c)
        grads[1] = shuffled(plain) if ctx.is_shuffled else plain
    if need_bias:
        grads[2] = times(g.sum(0, dtype=torch.float32), scale_c).to(bias.dtype)
    if any(need_scales):
        along_sums = (g.float() * product(x, weights, torch.float32, None, None, None)).sum()
        along_bias = 0.0 if bias is None else (g.float() * bias.float()).sum()
        slopes = (
            times(along_sums, scale_b, scale_c),
            times(along_sums, scale_a, scale_c),
            times(along_sums, scale_a, scale_b) + along_bias,
        )
        for position, scale in enumerate((scale_a, scale_b, scale_c)):
            if need_scales[position]:
                grads[4 + position] = slopes[position].reshape(scale.shape)
    return tuple(grads)


mm_op.register_autograd(_backward, setup_context=_save)


def _autocasting(inp: torch.Tensor) -> bool:
    return inp.device.type in ("cuda", "cpu") and torch.is_autocast_enabled(inp.device.type)


def autocast(inp: Any, weights: Any, bias: Any) -> tuple[Any, Any, Any]:
    """The operands as autocast would hand them to `F.linear`."""
    if not (_autocasting(inp) and inp.dtype in _AUTOCAST_TYPES):
        return inp, weights, bias
    dtype = torch.get_autocast_dtype(inp.device.type)
    if getattr(weights, "is_shuffled", False) and weights.dtype != dtype and weights.dtype in _AUTOCAST_TYPES:
        check_shuffled(weights)
        weights = unshuffled(weights)  # The order depends on the size of an element, and the cast copies anyway.
    inp, weights, bias = [
        each.to(dtype) if each is not None and each.dtype in _AUTOCAST_TYPES else each for each in (inp, weights, bias)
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
    if out is not None and torch.is_grad_enabled() and any([each.requires_grad for each in tensors]):  # noqa: C419
        raise RuntimeError("out= cannot be used when an argument requires grad; drop it or use torch.no_grad()")
    if any([has_tangent(each) for each in tensors]):  # noqa: C419
        raise RuntimeError("tgemm.mm has no forward-mode derivative")
    y = mm_op(inp, weights, bias, otype, scale_a, scale_b, scale_c, bool(getattr(weights, "is_shuffled", False)))
    return y if out is None else out.copy_(y)  # type: ignore[no-any-return]

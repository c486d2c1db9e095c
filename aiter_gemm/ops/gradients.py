"""The gradients of every product that is not grouped. Their own products take the call path too."""

import math
from typing import Any

import torch
from torch import Tensor

from ..core.activations import activated, pulled_back
from ..core.elements import FLOATS
from ..core.operands import Operands, tensors_of
from ..formats import dequantized
from ..formats.lowbit.tensor import QuantizedTensor
from ..formats.shuffled import shuffled
from . import path
from .passes import DEQUANTIZERS, no_gradient

_SCALES = "scale_a", "scale_b", "scale_c"


def save(ctx: Any, operands: Operands) -> None:
    if operands.otype not in FLOATS:
        raise RuntimeError("there is no gradient for 8-bit outputs; detach the arguments or use torch.no_grad()")
    tensors = tensors_of(operands)
    ctx.forms = {name: (each.shape, each.dtype) for name, each in tensors.items()}
    ctx.settings = operands._replace(**dict.fromkeys(tensors))  # type: ignore[arg-type]
    is_wide = operands.x.dtype in FLOATS
    ctx.differentiable = {
        "bias",
        "addend",
        "residual",
        *["x"] * is_wide,
        *["w", *_SCALES] * (is_wide and operands.w.dtype in FLOATS),
    }
    wanted = {name for name, each in tensors.items() if each.requires_grad} & ctx.differentiable
    # As in torch, frozen weights do not keep their input alive, nor forbid changing it in place.
    needed = {*_SCALES, "zeros", *["w"] * ("x" in wanted), *["x"] * ("w" in wanted)}
    if wanted & {*_SCALES} or (operands.activation and wanted - {"residual"}):
        needed = {*tensors} if "scale_c" in wanted else {*tensors} - {"residual"}
    ctx.saved = [name for name in tensors if name in needed - {"out"}]
    # A patched layer may have called `F.linear` in a checkpoint's other pass. With a first tensor like no other,
    # torch notices that, and does not hand us what that saved.
    ctx.save_for_backward(operands.x.new_empty((0, 0, 0), dtype=torch.uint8), *map(tensors.get, ctx.saved))


def backward(ctx: Any, grad: Tensor, wanted: list[str]) -> dict[str, Tensor]:
    saved: Any = ctx.settings._replace(**dict(zip(ctx.saved, ctx.saved_tensors[1:], strict=True)))
    is_shuffled, is_batched = saved.format == "shuffled", len(ctx.forms["w"][0]) == 3
    of_result, sums = grad, None
    if saved.activation and ctx.differentiable.intersection(wanted) - {"residual"}:
        # The sums are made again, as keeping them would take twice the memory of a 16-bit result.
        bare = saved._replace(otype=torch.float32, scale_c=None, residual=None, activation="")
        sums = path.run(path.as_checked, bare)
        grad = pulled_back(saved.activation, sums, grad.float())
    if isinstance(saved.w, QuantizedTensor):  # The product rounded the weights to the input's type, not their own.
        saved = saved._replace(w=saved.w.dequantize(ctx.forms["x"][1]))
    if saved.w is not None:
        saved = dequantized(saved, DEQUANTIZERS)
    g, x = (each if each is None or is_batched else _as_rows(each) for each in (grad, saved.x))
    # In shapes that broadcast to the result.
    scales = {
        name: each.float().reshape((1, each.numel()) if name == "scale_b" else (each.numel(), 1))
        for name in _SCALES
        if (each := getattr(saved, name)) is not None
    }

    def times(value: Tensor, *names: str) -> Tensor:
        return math.prod((scales[name] for name in names if name in scales), start=value)

    # A scale that varies along a sum must come before it. The others can wait, and leave the operands narrow.
    after = [name for name, each in scales.items() if each.numel() == 1]

    def through_sums(other: Tensor, dtype: torch.dtype, is_transposed: bool) -> Tensor:
        scaled = times(g, *(name for name in scales if name not in after))
        scaled = scaled if scales else scaled.to(of_result.dtype)  # With scales, 16 bits might lack the range.
        sums = _matmul(scaled.mT if is_transposed else scaled, other, torch.float32 if after else dtype, saved.alpha)
        return times(sums, *after).to(dtype)

    def gradient(name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        if name not in ctx.differentiable:
            return no_gradient(grad, shape, dtype)
        if name == "x":
            return through_sums(saved.w, dtype, False).reshape(shape)
        if name == "w":
            in_order = through_sums(x, dtype, True)
            return shuffled(in_order) if is_shuffled else in_order
        if name == "bias":
            return times(g.sum(-2, keepdim=True, dtype=torch.float32), "scale_c").reshape(shape).to(dtype)
        if name == "addend":
            return (grad.float() * saved.beta).to(dtype)
        if name == "residual":
            # Autograd would keep a view of the result's gradient, and later add into it.
            return (of_result if saved.scale_c is None else of_result.float() * scales["scale_c"][0, 0]).to(dtype)
        if name == "scale_c":
            return (of_result.float() * _before_scale_c(saved, sums)).sum().reshape(shape).to(dtype)
        slope = times(g.float() * _matmul(x, saved.w.mT, torch.float32), *(each for each in scales if each != name))
        return slope.sum_to_size(scales[name].shape).reshape(shape).to(dtype)

    return {name: gradient(name, *ctx.forms[name]) for name in wanted}


def _before_scale_c(saved: Operands, sums: Tensor | None) -> Tensor:
    if sums is None:
        return path.run(path.as_checked, saved._replace(otype=torch.float32, scale_c=None))
    return activated(saved.activation, sums) + (0 if saved.residual is None else saved.residual)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _matmul(a: Tensor, b: Tensor, dtype: torch.dtype, alpha: float = 1.0) -> Tensor:
    if a.dtype != b.dtype:
        a, b = a.float(), b.float()
    return path.run(path.as_checked, Operands(a, b.mT, None, dtype, alpha=alpha))

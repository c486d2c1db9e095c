"""The products of an fp8 layer, which casts its input to fp8 too. The input's gradient passes over that cast."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends.passes import row_casts
from ...core import checks
from ...core.elements import FLOATS, cdiv
from ...core.operands import Operands
from ...formats import blocks
from ...ops.entry import PLAIN
from ...ops.grouped import grouped_mm, scaled_grouped_mm
from ...ops.linear import mm
from ...ops.operation import checked_operands
from ...ops.passes import as_operator
from ...ops.path import run
from ...ops.warmup import Weight
from ..deep_gemm.casts import per_token_cast_to_fp8

_cast_rows = as_operator("cast_rows", row_casts.cast)
_MOST_DECODED = 2**28  # elements of experts' weights that a backward pass holds in fp32 at once


class Fp8(NamedTuple):
    weights: Tensor  # [N, K], or [G, N, K]
    scales: Tensor
    block: tuple[int, int] | None  # None for one scale, or one for each of N
    rule: str  # for the input: "blocks", "exponents" for blocks with powers of two, or one of `row_casts`
    given: Tensor | None = None  # what that rule reads


def linear(x: Tensor, held: Fp8, bias: Tensor | None) -> Tensor:
    n, k = held.weights.shape
    if x.dim() == 0 or x.shape[-1] != k:
        raise ValueError(f"the input has shape {list(x.shape)}; expected [..., {k}]")
    rows, is_seen = x.reshape(-1, k), torch.is_grad_enabled()
    is_fused = held.block is None and not is_seen
    y = _Product.apply(rows, None, *held) if is_seen else _product(rows, None, held, bias if is_fused else None)
    y = y if bias is None or is_fused else (y + bias).to(y.dtype)
    return y.view(*x.shape[:-1], n)


def grouped(x: Tensor, ends: Tensor, held: Fp8) -> Tensor:
    return _Product.apply(x, ends, *held) if torch.is_grad_enabled() else _product(x, ends, held, None)  # type: ignore[no-any-return]


def sample(held: Fp8, bias: Tensor | None, dtype: torch.dtype) -> Weight:
    w = held.weights
    x = torch.zeros((2, w.shape[-1]), dtype=dtype, device=w.device)
    ends = torch.zeros(len(w), dtype=torch.int32, device=w.device) if w.dim() == 3 else None
    function, arguments = _call(x, ends, held, bias)
    return Weight.of(checked_operands(function, *arguments))


def why_not_here(weights: Tensor) -> str | None:
    """A cast of the whole model, as by `half()`, takes the weights out of fp8."""
    if type(weights) not in PLAIN:
        return f"for as long as the weights are of type {type(weights).__name__}"
    if weights.dtype != torch.float8_e4m3fn:
        return f"for as long as the weights are {weights.dtype}"
    return None if weights.is_cuda or weights.is_cpu else f"for as long as the weights are on {weights.device.type}"


def why_unknown(held: Fp8) -> str | None:
    w, scales, block = held[:3]
    if w.dtype != torch.float8_e4m3fn or scales.dtype not in checks.SCALE_TYPES:
        return f"its weights are {w.dtype}, with scales in {scales.dtype}"
    *groups, n, k = w.shape
    fits = scales.shape == (*groups, cdiv(n, block[0]), cdiv(k, block[1])) if block else scales.numel() in (1, n)
    return None if fits else "its scales are in an unknown layout"


def _product(x: Tensor, ends: Tensor | None, held: Fp8, bias: Tensor | None) -> Tensor:
    function, arguments = _call(x, ends, held, bias)
    return function(*arguments)  # type: ignore[no-any-return]


def _call(x: Tensor, ends: Tensor | None, held: Fp8, bias: Tensor | None) -> tuple[Any, tuple[Any, ...]]:
    """Casts `x`, and gives the product that is to take it, with its arguments."""
    w, scales, block, rule, given = held
    if block is not None and rule in ("blocks", "exponents"):
        values, of_x = per_token_cast_to_fp8(x, rule == "exponents", block[1])
    else:
        checks.require_dtype("the input", x, FLOATS)
        values, of_x = _cast_rows(x, rule, given)
        if block is not None:
            of_x = of_x.expand(-1, scales.shape[-1])
    if block is None:
        return mm, (values, w, bias, x.dtype, of_x, scales.float().reshape(-1))
    if ends is None:
        return _by_blocks, (values, w, x.dtype, of_x, scales, block)
    return scaled_grouped_mm, (values, w.mT, ends, of_x, scales.mT, x.dtype, block)


def _by_blocks(x: Tensor, w: Tensor, otype: torch.dtype, of_x: Tensor, of_w: Tensor, block: tuple[int, int]) -> Tensor:
    return run(_check_blocks, (x, w, None, otype, of_x, of_w), block)


def _check_blocks(given: Any, height: int, depth: int) -> Operands:
    checks.require_tensors({"the input": given.x, "the weights": given.w, "their scales": given.scale_b})
    checks.require_linear("the input", given.x, "the weights", given.w)
    blocks.require_scales("the weights' scales", given.scale_b, *given.w.shape, (height, depth))  # type: ignore[call-arg]
    return given._replace(recipe=f"1x{depth}/{height}x{depth}")  # type: ignore[no-any-return]


class _Product(torch.autograd.Function):
    """transformers marks fp8 weights and scales as wanting gradients, but gives them none."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, ends: Tensor | None, w: Tensor, scales: Tensor, block: Any, rule: str, given: Any
    ) -> Tensor:
        ctx.save_for_backward(w, scales, ends)
        ctx.block = block
        return _product(x, ends, Fp8(w, scales, block, rule, given), None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        w, scales, ends = ctx.saved_tensors
        of_x = _input_gradient(grad, w, scales, ends, ctx.block) if ctx.needs_input_grad[0] else None
        return of_x, None, None, None, None, None, None


def decoded(w: Tensor, scales: Tensor, block: Sequence[int] | None, dtype: torch.dtype) -> Tensor:
    if block is None:
        return (w.float() * scales.float().reshape(-1, 1)).to(dtype)
    return blocks.dequantize(w, scales.float(), slice(0, w.shape[-2]), w.shape[-1], block[0], block[1], None).to(dtype)


def _through_weights(
    grad: Tensor, w: Tensor, scales: Tensor, ends: Tensor | None, block: Sequence[int] | None
) -> Tensor:
    """Experts go a few at a time. Their rows are rolled to the top, as only the device knows where they start."""
    w, scales = w.detach(), scales.detach()
    if ends is None:
        return mm(grad, decoded(w, scales, block, grad.dtype).t())
    step = max(1, _MOST_DECODED // (w.shape[1] * w.shape[2]))
    total = grouped_mm(grad, decoded(w[:step], scales[:step], block, grad.dtype), ends[:step])
    for first in range(step, w.shape[0], step):
        part, start = slice(first, first + step), ends[first - 1]
        rows = (torch.arange(grad.shape[0], device=grad.device) + start) % grad.shape[0]
        some = grouped_mm(grad[rows], decoded(w[part], scales[part], block, grad.dtype), ends[part] - start)
        total = total.index_add(0, rows, some)
    return total


_input_gradient = as_operator("fp8_input_gradient", _through_weights)

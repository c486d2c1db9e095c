"""What a product's result should be, in fp64, and how far from that it may lie.

It decodes fp4 and block scales by itself, so that it shares no fault with the torch back end.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from ..core.activations import SWIGLU
from ..core.elements import cdiv
from ..core.operands import Groups, Operands
from ..core.problem import BY_IDS, K_GROUPED, MASKED, blocks_of
from ..formats import dequantized, shuffled
from ..formats.exponents import are_shuffled
from ..ops.describe import result_shape, sums_shape
from .accuracy import Expected, rounded_once, summing_error

CHUNK = 2**27  # elements of the weights that are multiplied at a time
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
_SHARES = {  # of its argument, that each activation keeps
    "relu": lambda x: x > 0,
    "silu": torch.sigmoid,
    "gelu": torch.special.ndtr,
    "gelu_tanh": lambda x: (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}


def decoded(values: Tensor, pairs: int | None) -> Tensor:
    """fp4 values as fp16. Any others are left as they are."""
    if pairs is None:
        return values
    codes = torch.stack((values & 15, values >> 4 & 15), pairs - 2).flatten(pairs - 3, pairs - 2)
    return torch.tensor(_FP4, device=values.device, dtype=torch.float16)[codes.int()]


def _scaled(values: Tensor, scales: Tensor | None, block: tuple[int, ...] | None, rows: slice) -> Tensor:
    """Some rows of an operand, in fp64."""
    part = values[..., rows, :].double()
    if scales is None:
        return part
    if block is None:
        column = scales.double().reshape(*values.shape[:-2], -1, 1)
        return part * column.expand(*values.shape[:-1], 1)[..., rows, :]
    if scales.dtype == torch.int32:
        exponents = scales.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)
        scales = exponents.view(*scales.shape[:-1], 4 * scales.shape[-1])
    if scales.dtype == torch.uint8:
        scales = torch.exp2((_unshuffled(scales) if are_shuffled(scales) else scales).double() - 127)
    by_row = scales.double().repeat_interleave(block[0], -2)[..., : values.shape[-2], :][..., rows, :]
    return part * by_row.repeat_interleave(block[1], -1)[..., : part.shape[-1]]


def _unshuffled(tiles: Tensor) -> Tensor:
    row = torch.arange(32 * tiles.shape[0], device=tiles.device)[:, None]
    column = torch.arange(8 * tiles.shape[1], device=tiles.device)
    return tiles[row // 32, column // 8, column % 4, row % 16, column % 8 // 4, row % 32 // 16]


@torch.no_grad()
def reference(operands: Operands, tf32: bool = False) -> Expected:
    if (groups := operands.groups) is not None:
        if groups.alignment and _has_no_gaps(operands.layout, groups.alignment):
            groups = groups._replace(alignment=1)
        return (_by_depth if groups.op == K_GROUPED else _by_rows)(operands, groups)
    shape = sums_shape(operands)
    operands = dequantized(shuffled.checked("w", operands))
    x, w = decoded(operands.x, operands.x_pairs), decoded(operands.w, operands.w_pairs)
    scale_b, blocks = operands.scale_b, blocks_of(operands.recipe)
    units = x.dtype if x.dtype == w.dtype else torch.float16  # in which the matrix units get them
    n, k = w.shape[-2:]
    x = x if w.dim() == 3 else x.flatten(0, -2) if x.dim() > 1 else x[None]
    x = _scaled(x, operands.scale_a, blocks and blocks[:2], slice(None)) * operands.alpha
    sums, spread = (x.new_empty((*x.shape[:-1], n)) for _ in range(2))
    rows = max(1, CHUNK // max(w[..., :1, :].numel(), 1))
    for start in range(0, n, rows):
        part = _scaled(w, scale_b, blocks and blocks[2:], slice(start, start + rows))
        sums[..., start : start + rows] = x @ part.mT
        spread[..., start : start + rows] = x.square() @ part.square().mT
    # A running total wanders from the straight line to its end by about the root of its terms' squares.
    slack = spread.sqrt_().mul_(2).add_(sums.abs()).mul_(summing_error(k, units, tf32))
    sums, slack = sums.view(shape), slack.view(shape)
    bias = operands.bias
    _add(sums, slack, bias.reshape(-1) if bias is not None and bias.dim() < 3 else bias)
    _add(sums, slack, operands.addend, operands.beta)
    if operands.activation:
        sums, slack = _activated(operands.activation, sums, slack)
    _add(sums, slack, operands.residual)
    c = 1.0 if operands.scale_c is None else float(operands.scale_c)
    return rounded_once(sums.mul_(c), slack.mul_(abs(c)), operands.otype or operands.x.dtype)


def _add(sums: Tensor, slack: Tensor, added: Tensor | None, factor: float = 1.0) -> None:
    if added is not None:
        sums += added.double() * factor
        slack += added.double().abs() * (abs(factor) * 2.0**-22)


def _activated(name: str, sums: Tensor, slack: Tensor) -> tuple[Tensor, Tensor]:
    """No activation is steeper than 1.13, and fp32 gives each to within a few steps of its argument."""
    if name == SWIGLU:
        half = sums.shape[-1] // 2
        gate, of_gate = _activated("silu", sums[..., :half], slack[..., :half])
        up, of_up = sums[..., half:], slack[..., half:]
        return gate * up, of_gate * (up.abs() + of_up) + gate.abs() * of_up
    return sums * _SHARES[name](sums), 1.13 * slack + sums.abs() * 2.0**-21


def _has_no_gaps(layout: Any, alignment: int) -> bool:
    ends = layout.tolist()
    before = itertools.accumulate(ends, max, initial=0)
    return any(last < end < cdiv(last, alignment) * alignment for last, end in zip(before, ends, strict=False))


def _spans(layout: Any, groups: Groups) -> list[range]:
    """Of a layout that holds ends or lengths."""
    spans, start = [], 0
    for value in layout.tolist():
        spans.append(range(start, max(value, start) if groups.alignment else start + value))
        start = cdiv(max(value, start), groups.alignment) * groups.alignment if groups.alignment else start + value
    return spans


def _by_rows(operands: Any, groups: Groups) -> Expected:
    """Each group as a dense product. Padding must be exactly zero."""
    x, w, _, _, scale_a, scale_b = operands[:6]
    ids = torch.full(
        result_shape(operands)[:-1], -2, device=x.device
    )  # -1 for padding, and -2 for a row that is left alone
    if groups.op == BY_IDS:
        ids = operands.layout.where((operands.layout >= 0) & (operands.layout < len(w)), -1)
    elif groups.op == MASKED:
        for g, count in enumerate(operands.layout.tolist()):
            ids[g, : max(count, 0)] = g
    else:
        for g, span in enumerate(_spans(operands.layout, groups)):
            ids[span.start : cdiv(span.stop, groups.alignment) * groups.alignment] = -1
            ids[span.start : span.stop] = g
    recipe, is_written = operands.recipe, ids > -2
    if scale_a is not None and (blocks := blocks_of(recipe)):
        scale_a = scale_a.repeat_interleave(blocks.a_rows, -2)[..., : x.shape[-2], :]
        recipe = "1x" + recipe.partition("x")[2]
    value = x.new_zeros((int(is_written.sum()), result_shape(operands)[-1]), dtype=torch.float64)
    bound = torch.full_like(value, 1e-300)
    for g in ids[ids >= 0].unique().tolist():
        own = ids == g
        rows = x.view(torch.int8)[own].view(x.dtype) if x.element_size() == 1 else x[own]
        scales = (None, None) if scale_a is None or scale_b is None else (scale_a[own], scale_b[g])
        dense = operands._replace(x=rows, w=w[g], scale_a=scales[0], scale_b=scales[1], recipe=recipe, groups=None)
        value[own[is_written]], bound[own[is_written]], _ = reference(dense)
    return Expected(value, bound, is_written)


def _by_depth(operands: Operands, groups: Groups) -> Expected:
    x, w, _, _, scale_a, scale_b, _, _, addend = operands[:9]
    value, bound = (x.new_empty(result_shape(operands), dtype=torch.float64) for _ in range(2))
    column = 0
    for g, span in enumerate(_spans(operands.layout, groups)):
        a, b = (
            each[span.start * rows : span.stop * rows].view(rows, len(span))
            if each.dim() == 1
            else each[:, span.start : span.stop]
            for each, rows in zip((x, w), result_shape(operands)[1:], strict=True)
        )
        dense = operands._replace(x=a, w=b, addend=None if addend is None else addend[g], groups=None)
        if scale_a is not None and scale_b is not None and (blocks := blocks_of(operands.recipe)):
            first = column
            column += cdiv(len(span), blocks.a_depth * (4 if scale_a.dtype == torch.int32 else 1))
            dense = dense._replace(scale_a=scale_a[:, first:column], scale_b=scale_b[:, first:column])
        value[g], bound[g], _ = reference(dense)
    return Expected(value, bound)

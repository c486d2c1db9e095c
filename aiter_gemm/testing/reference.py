"""What a product's result should be, in fp64, and how far from that it may lie.

It decodes every format by itself, so that it shares no fault with the torch back end.
"""

import torch
from torch import Tensor

from ..core.operands import AWQ, Operands
from ..core.problem import blocks_of
from ..core.shuffle import unshuffled
from .accuracy import Expected, rounded_once, summing_error

CHUNK = 2**27  # elements of the weights that are multiplied at a time
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


def awq_weights(qweight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """`[K, N]`, rounded as the contract says."""
    shifts = 4 * torch.tensor(_AWQ_NIBBLES, device=qweight.device, dtype=torch.int32)
    values, points = ((words[..., None] >> shifts & 15).flatten(1) for words in (qweight, zeros))
    group = len(qweight) // max(len(scales), 1)
    return ((values - points.repeat_interleave(group, 0)) * scales.float().repeat_interleave(group, 0)).to(scales.dtype)


def decoded(values: Tensor, pairs: int | None) -> Tensor:
    """fp4 values as fp16. Any others are left as they are."""
    if pairs is None:
        return values
    codes = torch.stack((values & 15, values >> 4 & 15), pairs + 1).flatten(pairs, pairs + 1)
    return torch.tensor(_FP4, device=values.device, dtype=torch.float16)[codes.int()]


def _scaled(values: Tensor, scales: Tensor | None, block: tuple[int, ...] | None, rows: slice) -> Tensor:
    """Some rows of an operand, in fp64."""
    part = values[..., rows, :].double()
    if scales is None:
        return part
    if block is None:
        return part * scales.double().reshape(-1, 1).expand(values.shape[-2], 1)[rows]
    if scales.dtype == torch.int32:
        exponents = scales.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)
        scales = torch.exp2(exponents.view(len(scales), 4 * scales.shape[1]).double() - 127)
    by_row = scales.double().repeat_interleave(block[0], 0)[: len(values)][rows]
    return part * by_row.repeat_interleave(block[1], 1)[:, : part.shape[1]]


@torch.no_grad()
def reference(operands: Operands, tf32: bool = False) -> Expected:
    x, w = decoded(operands.x, operands.x_pairs), decoded(operands.w, operands.w_pairs)
    scale_b, blocks = operands.scale_b, blocks_of(operands.recipe)
    units = x.dtype if x.dtype == w.dtype else torch.float16  # in which the matrix units get them
    if operands.recipe == AWQ:
        assert scale_b is not None and operands.zeros is not None
        w, scale_b = awq_weights(w, scale_b, operands.zeros).t(), None
    elif operands.shuffled or getattr(w, "is_shuffled", False):
        w = unshuffled(w)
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
    sums, slack = sums.view(operands.shape), slack.view(operands.shape)
    for added, factor in ((operands.bias, 1.0), (operands.addend, operands.beta)):
        if added is not None:
            sums += added.double() * factor
            slack += added.double().abs() * (abs(factor) * 2.0**-22)
    c = 1.0 if operands.scale_c is None else float(operands.scale_c)
    return rounded_once(sums.mul_(c), slack.mul_(abs(c)), operands.otype or operands.x.dtype)

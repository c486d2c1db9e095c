"""The steps around the products of a layer of experts: sorting its rows, gpt-oss's gate, and mixing the results.

`ids` is `[T, top_k]`, the experts that each token has chosen. One that is not from 0 to G - 1 is another rank's, and
adds nothing. With `is_plain`, which says that nothing needs to see them, each step is one launch. Otherwise it is
made of torch operations, which have gradients.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .fused import is_done_without_data, launched


class Sorted(NamedTuple):
    rows: Tensor  # [T * top_k, K], by expert and then by token. Those for other ranks come last.
    ends: Tensor  # [G], of each expert's rows
    owners: Tensor  # the expert of each row, or G - 1 if it is another rank's
    places: Tensor  # the row of each choice


def sort(x: Tensor, ids: Tensor, groups: int, is_plain: bool) -> Sorted:
    count, top_k, width, flat = ids.numel(), ids.shape[1], x.shape[1], ids.reshape(-1)
    if is_plain:
        rows, ends = x.new_empty((count, width)), x.new_empty(groups, dtype=torch.int32)
        owners, places = x.new_empty(count, dtype=torch.int32), x.new_empty(count, dtype=torch.int32)
        tensors = x, _as_pairs(flat), places, owners, ends, rows
        if not is_done_without_data(rows) and launched("layout.experts.sort", tensors, count, top_k, groups, width):
            return Sorted(rows, ends, owners, places)
    owners, order = torch.where((flat >= 0) & (flat < groups), flat, groups).int().sort(stable=True)
    every = torch.arange(groups, dtype=torch.int32, device=x.device)
    ends = torch.searchsorted(owners, every, right=True, out_int32=True)
    places = torch.empty_like(owners).scatter(0, order, torch.arange(count, dtype=torch.int32, device=x.device))
    return Sorted(x[order // top_k], ends, owners.clamp(max=groups - 1), places)


def clamped_gate(x: Tensor, bias: Tensor, owners: Tensor, alpha: float, limit: float, is_plain: bool) -> Tensor:
    """`(up + 1) * gate * sigmoid(alpha * gate)`. With its expert's bias, a row of `x` is a gate and an up in turns."""
    rows, width = x.shape[0], x.shape[1] // 2
    if is_plain:
        y = x.new_empty((rows, width))
        tensors, settings = (x.contiguous(), bias.contiguous(), owners, y), (float(alpha), float(limit))
        if is_done_without_data(y) or launched("layout.experts.clamped_gate", tensors, rows, width, *settings):
            return y
    both = x + bias[owners]
    gate, up = both[:, 0::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
    return ((up + 1) * gate * torch.sigmoid(gate * alpha)).to(x.dtype)


def mix(
    x: Tensor, places: Tensor, ids: Tensor, shares: Tensor, bias: Tensor | None, groups: int, is_plain: bool
) -> Tensor:
    """For each token, the sum of its rows of `x`, each with its expert's bias and then times its share."""
    (tokens, top_k), width = ids.shape, x.shape[1]
    if is_plain:
        y = x.new_empty((tokens, width))
        tensors = *(each.contiguous() for each in (x, places, _as_pairs(ids), shares, x if bias is None else bias)), y
        sizes = tokens, top_k, groups, width
        if is_done_without_data(y) or launched("layout.experts.mix", tensors, *sizes, bias is not None):
            return y
    rows = x.index_select(0, places).view(tokens, top_k, width)
    if bias is not None:
        rows = rows + bias[ids.clamp(0, groups - 1)]
    return (rows * torch.where((ids >= 0) & (ids < groups), shares, 0)[..., None]).sum(1).to(x.dtype)


def _as_pairs(ids: Tensor) -> Tensor:
    """Routers give int64, to which our launcher has no pointers."""
    return ids.long().contiguous().view(-1).view(torch.int32)

"""The layouts of block scales in which neighbours along M or N are adjacent."""

import torch
from torch import Tensor

from ...core.elements import cdiv
from ...formats.blocks import mn_major_strides, packed_ue8m0, require_powers_of_two
from ..pytorch.spans import spans
from ..triton.modules import MAX_SIZE
from .fused import is_done_without_data, launched
from .transposes import transpose_into


def mn_major(scales: Tensor) -> Tensor:
    y = scales.new_empty_strided(scales.shape, mn_major_strides(scales.shape))
    transpose_into(y.mT, scales, "transpose_scales")
    return y


def packed(scales: Tensor) -> Tensor:
    y = scales.new_empty((*scales.shape[:-1], scales.shape[-1] // 4), dtype=torch.int32)
    if not is_done_without_data(y):
        require_powers_of_two("x", scales)
        y.copy_(packed_ue8m0(scales))
    return y


def mn_major_packed(scales: Tensor, has_unused_rows: bool = False) -> Tensor:
    shape = *scales.shape[:-1], cdiv(scales.shape[-1], 4)
    result = scales.new_empty_strided(shape, mn_major_strides(shape), dtype=torch.int32)
    if not is_done_without_data(result):
        if not has_unused_rows:
            require_powers_of_two("sf", scales)
        x, y = (each if each.dim() == 3 else each[None] for each in (scales, result))
        if not launched("layout.packed_scales.pack", (x, y), *x.shape):
            y.copy_(packed_ue8m0(x))
    return result


def k_grouped_packed(scales: Tensor, layout: Tensor, words: int, depth: int, alignment: int) -> Tensor:
    """With an alignment the layout holds ends, and otherwise lengths."""
    y = scales.new_empty((words, scales.shape[1]), dtype=torch.int32)
    if is_done_without_data(y):
        return y
    if not alignment:  # With ends, rows beyond the last group may hold anything.
        require_powers_of_two("sf", scales)
    if launched(
        "layout.packed_scales.pack_groups", (scales, layout, y), *scales.shape, len(layout), words, depth, alignment
    ):
        return y
    if not (len(scales) and len(layout)):
        return y.zero_()
    counts = (spans(layout, MAX_SIZE, alignment)[1] + depth - 1) // depth
    ends, word_counts = counts.cumsum(0), (counts + 3) // 4
    word_ends, word = word_counts.cumsum(0), torch.arange(words, device=y.device)
    group = torch.searchsorted(word_ends, word, right=True).clamp_(max=len(layout) - 1)
    first = (ends - counts - 4 * (word_ends - word_counts))[group] + 4 * word
    rows = first[:, None] + torch.arange(4, device=y.device)
    inside = rows < ends[group, None].clamp(max=len(scales))
    return y.copy_(packed_ue8m0(scales[rows * inside].where(inside[..., None], 0).mT)[..., 0])

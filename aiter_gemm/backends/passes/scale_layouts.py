"""The layouts of block scales in which neighbours along M or N are adjacent."""

from typing import Sequence  # noqa: UP035  (torch 2.6's schemas need this Sequence)

import torch
from torch import Tensor

from ...core.elements import cdiv
from ...core.encodings import packed_ue8m0
from .fused import is_done_without_data, launched
from .transposes import transpose_into


def mn_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Each column of 4-byte elements starts on 16 bytes."""
    height = 4 * cdiv(shape[-2], 4)
    return (height * shape[-1], 1, height)[-len(shape) :]


def mn_major(scales: Tensor) -> Tensor:
    y = scales.new_empty_strided(scales.shape, mn_major_strides(scales.shape))
    transpose_into(y.mT, scales)
    return y


def mn_major_packed(scales: Tensor) -> Tensor:
    shape = *scales.shape[:-1], cdiv(scales.shape[-1], 4)
    result = scales.new_empty_strided(shape, mn_major_strides(shape), dtype=torch.int32)
    if not is_done_without_data(result):
        x, y = (each if each.dim() == 3 else each[None] for each in (scales, result))
        if not launched("packed_scales.pack", (x, y), *x.shape):
            y.copy_(packed_ue8m0(x))
    return result


def k_grouped_packed(scales: Tensor, ks_tensor: Tensor, ks: Sequence[int], depth: int) -> Tensor:
    words = sum([cdiv(k, 4 * depth) for k in ks])
    y = scales.new_empty((words, scales.shape[1]), dtype=torch.int32)
    if not is_done_without_data(y) and not launched(
        "packed_scales.pack_groups", (scales, ks_tensor, y), *scales.shape, len(ks), words, depth
    ):
        torch.cat([packed_ue8m0(group.T).T for group in scales.split([k // depth for k in ks]) if len(group)], out=y)
    return y

"""Packed weights as a plain matrix."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...formats import awq
from ...formats.lowbit import format as lowbit
from .fused import is_done_without_data, launched


def of_awq(qweight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    k, (groups, n) = len(qweight), scales.shape
    y = scales.new_empty((k, n))
    tensors = qweight, scales, zeros, y
    if is_done_without_data(y) or launched("portable.awq.dequantize", tensors, k, n, k // groups):
        return y
    return y.copy_(awq.weights(qweight, scales, zeros))


def of_lowbit(stored: Tensor, name: str, k: int, dtype: torch.dtype) -> Tensor:
    packing, n = lowbit.parsed(name)
    y = stored.new_empty((*stored.shape[:-2], n, k), dtype=dtype)
    count = stored.shape[:-2].numel()
    if is_done_without_data(y) or launched("portable.lowbit.dequantize", (stored, y), packing, count, n, k):
        return y
    return lowbit.weights(stored, name, k, dtype)


def dequantizers(for_awq: Any = of_awq, for_lowbit: Any = of_lowbit) -> dict[str, Callable[[Any], Tensor]]:
    """The functions above, or operators around them, as `formats.dequantized` takes them."""
    return {
        "awq": lambda given: for_awq(given.w, given.scale_b, given.zeros).t(),
        "lowbit": lambda given: for_lowbit(given.w, given.format, given.x.shape[-1], given.x.dtype),
    }

"""Transposes, which move bits and never read a value."""

import torch
from torch import Tensor

from ...core.elements import AS_INTEGERS
from .fused import is_done_without_data, launched


def transpose(x: Tensor) -> Tensor:
    """A contiguous copy of a matrix, or a batch of them, with the last two dimensions swapped."""
    y = x.new_empty((*x.shape[:-2], x.shape[-1], x.shape[-2]))
    transpose_into(y, x)
    return y


def transpose_into(y: Tensor, x: Tensor, kernel: str = "transpose") -> None:
    """The last stride of `y` is 1."""
    if is_done_without_data(y):
        return
    if integers := AS_INTEGERS.get(x.element_size()):
        x, y = (each.view(integers) if each.dim() == 3 else each.view(integers)[None] for each in (x, y))
    if not (integers and launched(f"layout.transposes.{kernel}", (x, y), *x.shape)):
        y.copy_(x.mT)


def transpose_packed_fp4(a: Tensor) -> Tensor:
    rows, pairs = a.shape
    result = a.new_empty((2 * pairs, rows // 2))
    if not is_done_without_data(result):
        x, y = a.view(torch.uint8), result.view(torch.uint8)
        if not launched("layout.transposes.transpose_pairs", (x, y), rows, pairs):
            even, odd = x[0::2].T, x[1::2].T
            y[0::2], y[1::2] = even & 15 | odd << 4, even >> 4 | odd & 240
    return result

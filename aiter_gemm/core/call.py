"""An exact call: everything about the tensors but their addresses and values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .device import Device
from .problem import Problem

# Wide loads, TMA and the vendor libraries all want addresses and rows on this boundary.
ALIGNMENT = 16

# plan(x, w, bias, scale_a, scale_b, scale_c, out) -> y. Any argument after `w` may be None.
# `x` and `out` may have any rank, but their leading dimensions always collapse into rows without a copy.
Plan = Callable[[torch.Tensor, torch.Tensor, Any, Any, Any, Any, Any], torch.Tensor]


class Operand(NamedTuple):
    dtype: torch.dtype
    strides: tuple[int, ...]  # (row, column) for a matrix, one for the bias, none for a scale
    aligned: bool = True

    def is_row_major(self, width: int) -> bool:
        """Whether this matrix starts on `ALIGNMENT`, and its rows are dense and apart."""
        row, column = self.strides
        return self.aligned and column == 1 and row >= width

    def has_aligned_rows(self, width: int) -> bool:
        return self.is_row_major(width) and self.strides[0] * self.dtype.itemsize % ALIGNMENT == 0


class Call(NamedTuple):
    problem: Problem
    device: Device
    place: torch.device
    shape: tuple[int, ...]  # of the result
    x: Operand
    w: Operand
    y: Operand
    bias: Operand | None = None
    scale_a: Operand | None = None
    scale_b: Operand | None = None
    scale_c: Operand | None = None
    has_out: bool = False

    @property
    def scales(self) -> tuple[Operand | None, ...]:
        return self.scale_a, self.scale_b, self.scale_c

    @property
    def has_aligned_operands(self) -> bool:
        return self.x.has_aligned_rows(self.problem.k) and self.w.has_aligned_rows(self.problem.k)

    @property
    def matrices(self) -> tuple[tuple[Operand, int, int], ...]:
        """The weights, the input and the result, each with its numbers of rows and columns."""
        m, n, k = self.problem[:3]
        return (self.w, n, k), (self.x, m, k), (self.y, m, n)

    @property
    def fits_blas(self) -> bool:
        """Vendor libraries take 32-bit sizes, and their kernels may use 32-bit offsets within a tile."""
        return max(self.problem[:3]) < 2**31 and max(*self.x.strides, *self.w.strides, *self.y.strides) <= 2**24

"""The arguments of any product by name, and how one tensor lies in memory."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# Wide loads, TMA and the vendor libraries all want addresses and rows on this boundary.
ALIGNMENT = 16


class Groups(NamedTuple):
    op: str  # one of `problem.GROUPED`
    expected_m: int = 0  # rows in a group, if the caller has said
    alignment: int = 0  # of each group's start, if the layout holds ends


class Operands(NamedTuple):
    """`out = otype(scale_c * (activation(sums) + residual))`, where
    `sums = alpha * (scale_a * x) @ (scale_b * w).mT + bias + beta * addend`.

    The first eight are the arguments of `tgemm.mm`. A plan reads only the tensors, `alpha` and `beta`.
    """

    x: Tensor  # [..., K]
    w: Tensor  # [N, K]. With [B, N, K] it is a batch, and x, addend, out and block scales have that dimension too.
    bias: Tensor | None = None  # A batch has [B, 1, N], and row scales of [B, M, 1] and [B, 1, N].
    otype: torch.dtype | None = None
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None
    scale_c: Tensor | None = None
    out: Tensor | None = None
    addend: Tensor | None = None  # in the result's shape; it may be `out`
    zeros: Tensor | None = None  # of a format that has zero points
    layout: Tensor | None = None  # of the groups
    alpha: float = 1.0
    beta: float = 1.0
    format: str = ""  # of w, as `formats` names it; empty for a plain matrix
    recipe: str = ""  # Blocks, as in "1x128/128x128". Otherwise the scales' sizes say if they are per tensor or row.
    x_pairs: int | None = None  # for fp4: the dimension along which two values share a byte
    w_pairs: int | None = None
    # Without `out`, a product by ends makes its result, and clears the rows beyond the last group.
    # Groups of M have w as [G, N, K], and x as [M, K] or, if masked, [G, M, K].
    # Groups of K have x as [M, K] and w as [N, K], or both flat. The dimensions of pairs do not count that of groups.
    groups: Groups | None = None
    # Only a linear layer has the last two. So they never come with a batch, groups, an addend or factors.
    residual: Tensor | None = None  # in the result's shape; it may be `out`
    activation: str = ""  # one of `activations.ACTIVATIONS`


def tensors_of(operands: Operands) -> dict[str, Tensor]:
    """It is no property, because torch 2.9's compiler cannot trace those of a named tuple."""
    named = zip(Operands._fields, operands, strict=True)
    return {name: each for name, each in named if each is not None and isinstance(each, Tensor)}


class Operand(NamedTuple):
    dtype: torch.dtype
    strides: tuple[int, ...]  # (row, column) as stored for a matrix, one for a vector, none for a single scale
    aligned: bool = True
    batch_stride: int = 0
    is_shuffled: bool = False  # of block scales, as `formats.exponents` says; the strides are those before shuffling

    @property
    def transposed(self) -> "Operand":
        return self._replace(strides=self.strides[::-1])

    def is_row_major(self, width: int) -> bool:
        """Whether this matrix starts on `ALIGNMENT`, and its rows are dense and apart."""
        row, column = self.strides
        return self.aligned and column == 1 and row >= width

    def has_aligned_rows(self, width: int) -> bool:
        steps = self.strides[0] | self.batch_stride
        return self.is_row_major(width) and steps * self.dtype.itemsize % ALIGNMENT == 0


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def span(tensor: Tensor) -> int:
    """Elements from the first to the last, gaps included."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0

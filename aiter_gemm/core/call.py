"""An exact call: everything about the tensors but their addresses and values."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from .device import Device
from .problem import Problem

# Wide loads, TMA and the vendor libraries all want addresses and rows on this boundary.
ALIGNMENT = 16
# Up to this M, a GPU reads encoded weights as they lie. Beyond it, a copy in a faster form may repay itself.
NO_COPY_UP_TO_M = 128

BATCHES, ADDEND, FACTORS, SHUFFLED = "batches", "an addend", "alpha or beta", "shuffled weights"
ROW_SCALES, BLOCK_SCALES, GROUPS = "row scales", "block scales", "groups"
FLAT_MULTIPLE = 128  # of the length of each group of K, where each is a matrix of its own

# plan(x, w, added, scale_a, scale_b, scale_c, out, extra=None) -> y. Any argument after `w` may be None.
# `added` is the bias or the addend. `extra` is AWQ's zero points, the layout of groups, or `(alpha, beta)`.
# The tensors may have any shapes, but their memory is always as the call describes it.
Plan = Callable[..., torch.Tensor]


class Operand(NamedTuple):
    dtype: torch.dtype
    strides: tuple[int, ...]  # (row, column) as stored for a matrix, one for a vector, none for a single scale
    aligned: bool = True
    batch_stride: int = 0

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


class Grouping(NamedTuple):
    """What the host knows of a grouped call, beyond the sizes that it expects."""

    layout: Operand  # int32 on the device: ids, ends, counts or lengths. Nothing has checked its values.
    m: int  # of the tensors
    k: int
    alignment: int  # of each group's start, if the layout holds ends, and otherwise 0
    scale_columns: int  # how many scales, or words of them, lie along K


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
    addend: Operand | None = None  # the matrix C, which may be the result itself; never together with a bias
    has_factors: bool = False  # whether alpha, or the addend's beta, differs from 1
    zeros: Operand | None = None
    grouping: Grouping | None = None  # With one, an operand's `batch_stride` leads from group to group, or is 0.

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K of the tensors."""
        return (self.grouping.m, self.problem.n, self.grouping.k) if self.grouping else self.problem[:3]

    @property
    def added(self) -> Operand | None:
        return self.bias or self.addend

    @property
    def features(self) -> set[str]:
        """What the call asks for beyond a linear layer with per-tensor scales, in words for a refusal."""
        problem = self.problem
        asked = {
            BATCHES: problem.batch > 1 and not self.grouping, GROUPS: self.grouping,
            ADDEND: self.addend, FACTORS: self.has_factors,
            ROW_SCALES: problem.scale == "row", BLOCK_SCALES: problem.blocks, SHUFFLED: problem.preshuffled,
            "int8": problem.dtype == "int8", "fp4": "fp4" in (problem.dtype, problem.wdtype),
            "AWQ weights": problem.op == "awq",
        }  # fmt: skip
        return {feature for feature, is_asked in asked.items() if is_asked}

    def beyond(self, name: str, *features: str) -> str | None:
        """The refusal of a back end that has just these features. One that is added later is refused too."""
        lacking = sorted(self.features.difference(features))
        return f"{name} does not take {' or '.join(lacking)}" if lacking else None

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
    def stored_matrices(self) -> tuple[tuple[Operand, int, int], ...]:
        """`matrices` and any addend, with an MN-major operand as its transpose."""
        w, x, y = self.matrices
        operands = (
            (each.transposed, columns, rows) if major == "mn" else (each, rows, columns)
            for (each, rows, columns), major in ((w, self.problem.b_major), (x, self.problem.a_major))
        )
        return *operands, y, *([(self.addend, *y[1:])] if self.addend else [])

    @property
    def fits_blas(self) -> bool:
        """Vendor libraries take 32-bit sizes, and their kernels may use 32-bit offsets within a tile."""
        strides = (stride for matrix, _, _ in self.stored_matrices for stride in matrix.strides)
        return max(*self.problem[:3], self.problem.batch) < 2**31 and max(strides) <= 2**24

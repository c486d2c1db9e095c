"""The arguments of any product, once a public function has checked them and put them in one form."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

AWQ = "awq"


class Groups(NamedTuple):
    op: str  # one of `problem.GROUPED`
    layout: Tensor
    expected_m: int = 0  # rows in a group, if the caller has said
    alignment: int = 0  # of each group's start, if the layout holds ends


class Operands(NamedTuple):
    """`out = otype(scale_c * (alpha * (scale_a * x) @ (scale_b * w).mT + bias + beta * addend))`.

    The first eight are the arguments of `tgemm.mm`.
    """

    x: Tensor  # [..., K]
    w: Tensor  # [N, K]. With [B, N, K] it is a batch, and x, addend and out have that dimension too.
    bias: Tensor | None = None
    otype: torch.dtype | None = None
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None
    scale_c: Tensor | None = None
    out: Tensor | None = None
    addend: Tensor | None = None  # in the result's shape
    zeros: Tensor | None = None
    alpha: float = 1.0
    beta: float = 1.0
    # Blocks, as in "1x128/128x128"; or `AWQ`, for which w, scale_b and zeros are as in a checkpoint.
    # Otherwise the scales' sizes say whether they are per tensor or per row.
    recipe: str = ""
    x_pairs: int | None = None  # for fp4: the dimension along which two values share a byte
    w_pairs: int | None = None
    shuffled: bool = False
    # A grouped product always has `out`. Groups of M have w as [G, N, K], and x as [M, K] or, if masked, [G, M, K].
    # Groups of K have x as [M, K] and w as [N, K], or both flat. The dimensions of pairs do not count that of groups.
    groups: Groups | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result."""
        if self.groups is not None and self.out is not None:
            return tuple(self.out.shape)
        if self.recipe == AWQ:
            return *self.x.shape[:-1], 8 * self.w.shape[1]
        rows = (2 * self.x.shape[0],) if self.x_pairs == 0 else self.x.shape[:-1]
        return *rows, self.w.shape[-2] * (2 if self.w_pairs == 0 else 1)

    @property
    def has_factors(self) -> bool:
        return self.alpha != 1 or self.beta != 1

    @property
    def for_plan(self) -> tuple[Any, ...]:
        x, w, bias, _, scale_a, scale_b, scale_c, out, addend, zeros, alpha, beta = self[:12]
        extra = (alpha, beta) if alpha != 1 or beta != 1 else zeros if self.groups is None else self.groups.layout
        return x, w, addend if bias is None else bias, scale_a, scale_b, scale_c, out, extra

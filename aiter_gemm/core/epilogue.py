"""What happens to a product's accumulator. `kernels.shared.epilogue` is the twin of `apply`."""

from typing import NamedTuple

import torch
from torch import Tensor

from .operands import Operand, Operands

ADDEND, FACTORS = "an addend", "alpha or beta"


class Epilogue(NamedTuple):
    """The steps that follow the operands' own scales, in order. They work in fp32, and end in the one rounding."""

    has_factors: bool = False  # whether alpha, or the addend's beta, differs from 1
    bias: Operand | None = None
    addend: Operand | None = None  # the matrix C, which may be the result itself; never together with a bias
    scale_c: Operand | None = None

    @classmethod
    def of(cls, operands: Operands, laid_out: dict[str, Operand | None]) -> "Epilogue":
        """`laid_out` describes each of the tensors."""
        return cls(operands.alpha != 1 or operands.beta != 1, *map(laid_out.get, ("bias", "addend", "scale_c")))

    @property
    def features(self) -> dict[str, object]:
        """The steps that a back end must name to be given the call; see `Call.beyond`."""
        return {ADDEND: self.addend, FACTORS: self.has_factors}


def apply(sums: Tensor, operands: Operands, dtype: torch.dtype) -> Tensor:
    """From the accumulator, which this overwrites, to the result. The tensors come in shapes that broadcast to it."""
    scales = [each.view(()) if each.numel() == 1 else each for each in operands[4:6] if isinstance(each, Tensor)]
    if scales:
        sums *= scales[0] * scales[1] if len(scales) == 2 else scales[0]
    if operands.alpha != 1:
        sums *= operands.alpha
    if operands.bias is not None:
        sums += operands.bias
    if operands.addend is not None:
        sums.add_(operands.addend, alpha=operands.beta)
    if operands.scale_c is not None:
        sums *= operands.scale_c.view(())
    if dtype.itemsize == 1:
        sums.clamp_(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return sums.to(dtype)

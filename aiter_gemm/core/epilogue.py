"""What happens to a product's accumulator. `kernels.shared.epilogue` is the twin of `apply`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .activations import SWIGLU, activated
from .operands import Operand, Operands

ADDEND, FACTORS, ACTIVATION, RESIDUAL = "an addend", "alpha or beta", "an activation", "a residual"


class Epilogue(NamedTuple):
    """The steps that follow the operands' own scales, in order. They work in fp32, and end in the one rounding."""

    has_factors: bool = False  # whether alpha, or the addend's beta, differs from 1
    bias: Operand | None = None
    addend: Operand | None = None  # the matrix C, which may be the result itself; never together with a bias
    activation: str = ""
    residual: Operand | None = None
    scale_c: Operand | None = None

    @classmethod
    def of(cls, operands: Operands, laid_out: dict[str, Operand | None]) -> "Epilogue":
        """`laid_out` describes each of the tensors."""
        return cls(operands.alpha != 1 or operands.beta != 1, activation=operands.activation, **laid_out)

    @property
    def has_tail(self) -> bool:
        """Whether there is an activation or a residual. Neither is part of a table's key."""
        return bool(self.activation or self.residual)

    @property
    def added(self) -> Operand | None:
        """The matrix that a BLAS would call C. No call has both an addend and a residual."""
        return self.addend or self.residual

    @property
    def is_gated(self) -> bool:
        return self.activation == SWIGLU

    @property
    def features(self) -> dict[str, object]:
        """The steps that a back end must name to be given the call; see `Call.beyond`."""
        return {ADDEND: self.addend, FACTORS: self.has_factors, ACTIVATION: self.activation, RESIDUAL: self.residual}

    def apply(self, sums: Tensor, operands: Any, dtype: torch.dtype) -> Tensor:
        """From the accumulator, which this overwrites, to the result. The tensors must broadcast to it."""
        scales = [
            each.view(()) if each.numel() == 1 else each
            for each in (operands.scale_a, operands.scale_b)
            if each is not None
        ]
        if scales:
            sums *= scales[0] * scales[1] if len(scales) == 2 else scales[0]
        if self.has_factors:
            sums *= operands.alpha
        if self.bias:
            sums += operands.bias
        if self.addend:
            sums.add_(operands.addend, alpha=operands.beta)
        if self.activation:
            sums = activated(self.activation, sums)
        if self.residual:
            sums += operands.residual
        if self.scale_c:
            sums *= operands.scale_c.view(())
        if dtype.itemsize == 1:
            sums.clamp_(-torch.finfo(dtype).max, torch.finfo(dtype).max)
        return sums.to(dtype)

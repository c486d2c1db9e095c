"""`tgemm` and `gemm_a16w16`, under the names and module that aiter's users know."""

import torch
from torch import Tensor

from .ops.linear import check, mm, warmup
from .ops.operation import operation
from .ops.path import run

__all__ = ["gemm_a16w16", "tgemm"]


class TunedGemm:
    """Linear layers' products, each on the fastest implementation that is known to be right for it."""

    explain = staticmethod(mm.explain)
    mm = staticmethod(mm)
    warmup = staticmethod(warmup)


tgemm = TunedGemm()


@operation
def gemm_a16w16(
    A: Tensor,
    B: Tensor,
    bias: Tensor | None = None,
    otype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    scale_c: Tensor | None = None,
) -> Tensor:
    """`tgemm.mm`, with the input named `A` and the weights `B`."""
    return run(check, (A, B, bias, otype, scale_a, scale_b, scale_c, None))

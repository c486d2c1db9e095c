"""`tgemm`, under the name and module that aiter's users know."""

from .ops.linear import explain, mm
from .ops.warmup import warmup

__all__ = ["tgemm"]


class TunedGemm:
    """Linear layers' products, each on the fastest implementation that is known to be right for it."""

    mm = staticmethod(mm)
    explain = staticmethod(explain)
    warmup = staticmethod(warmup)


tgemm = TunedGemm()

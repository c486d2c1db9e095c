"""Where a kernel of our kind is likely to win, by aiter's tables for gfx950. docs/warmup-tuning.md has the counts.

These only decide what is measured first. No call is routed by them.
"""

from aiter_gemm.core.problem import Problem

_NARROW_N = 4096
# Up to this M, the share of rows that a Triton, FlyDSL or skinny kernel won: for narrow weights, and for wide ones.
_SHARES_WON = (16, 0.98, 0.86), (256, 0.87, 0.54), (1024, 0.65, 0.19), (float("inf"), 0.45, 0.03)
_SPLITS_UP_TO_M = 256  # Up to here three in four of FlyDSL's winners split K, and beyond it two in five.


def odds(problem: Problem) -> float:
    narrow, wide = next(shares for most, *shares in _SHARES_WON if problem.m <= most)
    return narrow if problem.n <= _NARROW_N else wide


def turns(kernel: str, problem: Problem) -> int:
    """How many of a kernel's configurations are tried for each one of another's."""
    return 2 if kernel == "split_k" and problem.m <= _SPLITS_UP_TO_M else 1

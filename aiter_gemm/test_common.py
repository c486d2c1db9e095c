"""aiter's helpers for test scripts, with its arguments and return values."""

from .testing.compare import checkAllclose
from .testing.perftest import benchmark, perftest, run_perftest

__all__ = ["benchmark", "checkAllclose", "perftest", "run_perftest"]

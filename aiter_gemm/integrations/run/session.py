"""One process's part in a run: whether it takes part, and when it may tune. The engines' plugins call this."""

import time
from collections.abc import Sequence

from ...core import environment
from ...ops.warmup import Weight, warm

_left: dict[str, str] = {}
_spent = 0.0
_has_engine = _is_serving = False


def is_enabled() -> bool:
    """Under `aiter-gemm run`, or with `AITER_GEMM_ENABLE=1`."""
    return environment.is_on("AITER_GEMM_ENABLE")


def leave(layer: str, reason: str) -> None:
    """Notes for the summary that a layer stays with its own code."""
    _left[layer] = reason


def warm_up(weights: Sequence[Weight], sizes: Sequence[int] | None = None) -> None:
    """Readies weights at these sizes, or at all. With `--tune` it first tunes them, in what is left of the budget."""
    global _spent
    began, left = time.monotonic(), float(environment.text("AITER_GEMM_RUN_BUDGET") or 0) - _spent
    warm(weights, sizes, left if left > 0 and not _is_serving else None)
    _spent += time.monotonic() - began


def engine_is_in_charge() -> None:
    """From here only `warm_up` tunes in this process."""
    global _has_engine
    _has_engine = True


def serving() -> None:
    """From here nothing is tuned in this process."""
    global _is_serving
    _is_serving = True

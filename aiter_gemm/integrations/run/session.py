"""One process's part in a run: whether it takes part, and when it may tune. The engines' plugins call this."""

import time
from collections.abc import Sequence

from ...core import environment
from ...core.errors import InputError, cause_of
from ...core.warning import warn_once
from ...dispatch import tally
from ...ops import warmup
from ...ops.warmup import Weight

ENABLE_VARIABLE, BUDGET_VARIABLE = "AITER_GEMM_ENABLE", "AITER_GEMM_RUN_BUDGET"

_left: dict[str, str] = {}  # the reason for each layer
_spent = 0.0
_has_engine = _is_serving = False


def is_enabled() -> bool:
    """Under `aiter-gemm run`, or with `AITER_GEMM_ENABLE=1`."""
    return environment.is_on(ENABLE_VARIABLE)


def leave(layer: str, reason: str) -> None:
    """Notes for the summary that a layer stays with its own code. It counts once, however often that is said."""
    if _left.get(layer) != reason:
        _left[layer] = reason
        tally.cell(tally.LAYERS, reason)[0] += 1


def warm_up(weights: Sequence[Weight], sizes: Sequence[int] | None = None) -> None:
    """Readies the weights at these sizes, or at all. With `--tune` it first tunes them."""
    tune(weights, sizes)
    warmup.warm(weights, sizes, None)


def engine_is_in_charge() -> None:
    """From here only `warm_up` tunes in this process."""
    global _has_engine
    _has_engine = True


def serving() -> None:
    """From here nothing is tuned in this process."""
    global _is_serving
    _is_serving = True


def budget() -> float:
    """The seconds that the whole start may spend on tuning. Without `--tune` there are none."""
    return float(environment.text(BUDGET_VARIABLE) or 0)


def tunes_first_pass() -> bool:
    return not (_has_engine or _is_serving)


def tune(weights: Sequence[Weight], sizes: Sequence[int] | None, own_first: bool = False) -> None:
    """With what is left of the budget, unless it is too late. The program goes on whatever becomes of that."""
    global _spent
    if _is_serving or not budget() or warmup.is_being_captured(weights):
        return
    began = time.monotonic()
    try:
        warmup.tune(weights, sizes, budget() - _spent, warmup.Start(budget(), own_first))
    except Exception as error:
        cause = str(error) if isinstance(error, InputError | OSError) else cause_of(error)
        warn_once(cause, f"not tuning: {cause}")
    finally:
        _spent += time.monotonic() - began

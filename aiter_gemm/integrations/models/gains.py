"""Whether a call of `F.linear` has anything to gain from us. It is asked for each new M, so it prepares nothing."""

import math

from ...core.call import Call
from ...core.problem import Solution
from ...dispatch import rule, state

# Microseconds of host time that a route may take, rounded up: a vendor's library, our operator in a compiled graph,
# and our operator under autograd or autocast. A program that waits on the host would pay them for each call.
LIBRARY_US, COMPILED_US, OPERATOR_US = 20, 40, 200
_TORCH = Solution("torch")


def slack(call: Call) -> tuple[str, float] | None:
    """The back end that beats `F.linear`, and how much host time it may take and still do so. None if none is known.

    On a GPU the host works while the kernel runs. On a CPU it has only what the kernel saves.
    """
    if state.is_recording() or state.forced() or call.launches.is_invariant:
        return "", math.inf
    for _, row in state.index().lookup(call.device, call.problem):
        if row.turns_away(call.problem):
            break
        us, torch_us = row.evidence.us, row.evidence.torch_us
        if row.solution == _TORCH or (us and torch_us and us > torch_us):  # The latter was chosen for its rounding.
            return None
        if not us:  # Whoever wrote the row by hand wants it used.
            return row.solution.backend, math.inf
        return row.solution.backend, us if call.device.is_gpu or not torch_us else torch_us - us
    return ("triton", us) if (us := rule.predicted_us(call)) else None

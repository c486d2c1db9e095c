"""Whether a model's own call has anything to gain from us. It is asked for each new M, so it prepares nothing."""

import math

from ...backends import BACKENDS
from ...backends.triton.cost import choice
from ...backends.triton.registry import defaults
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


def fusing_pays(call: Call) -> bool:
    """Whether a gated product goes to a kernel of ours that is known to be fast. No other back end fuses SwiGLU."""
    triton = BACKENDS["triton"]
    if not (call.device.is_gpu or state.forced()) or triton.declines(call):
        return False
    if forced := state.forced():
        return forced.backend == "triton" if isinstance(forced, Solution) else forced is triton
    _, row = next(iter(state.index().lookup(call.device, call.problem)), ("", None))
    if row and row.solution.backend == "triton" and not row.turns_away(call.problem):
        return True
    if rule.backends_for(call)[:1] != ("triton",):
        return False
    # The rule also takes Triton just to round once.
    return bool(call.problem.is_packed or rule.predicted_us(call) or choice.beats_two_steps(call, defaults(call)))

"""Passes that turn a call into one that a faster kernel takes. A solution asks for one by a parameter of its name."""

from collections.abc import Callable
from typing import NamedTuple

from ....core.call import NO_COPY_UP_TO_M, Call, Plan
from ....core.problem import Solution
from . import repacking, transposing, widening


class Step(NamedTuple):
    changed: Callable[[Call], Call | None]  # the call that is left, if the step suits this one
    # From a plan for that, the original call, and the back end's `prepare`, to a plan for the original.
    before: Callable[[Plan, Call, Callable[[Call, Solution], Plan]], Plan]
    needs: str


STEPS = {
    "transposed": Step(
        transposing.k_major, transposing.after_copies,
        f"a dense product with an MN-major 8-bit operand, and M above {NO_COPY_UP_TO_M}",
    ),
    "widened": Step(
        widening.as_low_bit, widening.after_widening,
        "a K-major product of e4m3fn and fp4 on sm90, with K a multiple of 128, and for groups packed scales",
    ),
    "repacked": Step(
        repacking.as_low_bit, repacking.after_repacking,
        f"row-major AWQ weights on sm90, with M above {NO_COPY_UP_TO_M}, N a multiple of 16 and K of 128",
    ),
}  # fmt: skip

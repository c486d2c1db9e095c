"""Recognises, from their sizes alone, the calls of a patched layer that the dispatcher would only hand to torch.

Between a model's other operations the dispatcher's checks run from cold caches, and would slow an eager prefill of
a small model by a tenth. A verdict depends on no earlier call, so the same call always gets the same bits.
"""

from ..dispatch import state
from ..dispatch.select import only_torch_serves
from . import shuffle

verdicts = state.bypasses  # by the arguments of `judge`


def judge(n: int, k: int, elements: int) -> bool:
    """For weights `[n, k]` and an input of so many elements."""
    if not all(type(size) is int and size > 0 for size in (n, k, elements)):  # Under `torch.jit.trace` one is not.
        return False

    def is_for_torch() -> bool:
        # Only the dispatcher can tell weights that have lost the mark of their shuffling.
        return not shuffle.has_shuffled() and only_torch_serves(elements // k, n, k, state.index())

    return state.keep_bypass((n, k, elements), is_for_torch)

"""Recognises, from their sizes alone, the calls of a patched layer that the dispatcher would only hand to torch.

Between a model's other operations the dispatcher's checks run from cold caches, and would slow an eager prefill of
a small model by a tenth.
"""

from torch import Tensor

from ..dispatch import state
from ..dispatch.select import only_torch_serves
from . import shuffle

Key = tuple[int, int, int]  # K, and the numbers of elements of the weights and of the input
verdicts = state.bypasses


def judge(key: Key, weights: Tensor) -> bool:
    """Enters the verdict in `verdicts`, unless the key does not describe these weights."""
    k, weight_elements, input_elements = key
    # Under `torch.jit.trace` a size is no integer.
    if not all(type(size) is int and size > 0 for size in key) or weights.shape != (weight_elements // k, k):
        return False

    def is_for_torch() -> bool:
        # Only the dispatcher can tell weights that have lost the mark of their shuffling.
        return not shuffle.has_shuffled() and only_torch_serves(input_elements // k, len(weights), k, state.index())

    return state.keep_bypass(key, is_for_torch)

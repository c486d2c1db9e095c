"""A quicker way to the plan for the commonest calls: aligned 16-bit operands, and at most a bias.

Reading tensors' metadata from Python is most of what a warm call costs on top of its launch. Here one guard,
in C++, compares it all. An entry is made only after the general path has served the same call.
"""

from typing import Any

from torch import Tensor, is_grad_enabled

from ..core.torch_internals import make_guard
from ..dispatch import state


def add(inp: Tensor, weights: Tensor, bias: Tensor | None, otype: Any, plan_key: Any) -> None:
    """Makes the entry that `linear.mm` looks for."""
    tensors = (inp, weights) if bias is None else (inp, weights, bias)
    # fp32 products depend on the TF32 setting, which no guard watches.
    if make_guard is None or inp.dtype.itemsize != 2 or any(each.data_ptr() & 15 for each in tensors):
        return
    if getattr(weights, "is_shuffled", False):  # Nor does one watch this, and plain weights would get its plan.
        return
    key = inp.numel(), weights.numel(), bias is None, otype, is_grad_enabled()
    state.keep_shortcut(key, lambda: make_guard(*tensors), plan_key)

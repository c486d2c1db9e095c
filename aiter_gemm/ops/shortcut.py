"""A quicker way to the plan for the commonest calls: aligned 16-bit operands, and at most a bias.

Reading tensors' metadata from Python is most of what a warm call costs on top of its launch. Here one guard,
in C++, compares it all. An entry is made only after the general path has served the same call.
"""

from typing import Any

from torch import Tensor, is_grad_enabled

from ..core.call import Plan
from ..core.torch_internals import beyond_guards, make_guard
from ..dispatch.state import keep_shortcut, shortcuts


def find(inp: Tensor, weights: Tensor, bias: Any, otype: Any) -> Plan | None:
    try:
        entries = shortcuts.get((inp.numel(), weights.numel(), bias is None, otype, is_grad_enabled()), ())
    except TypeError:  # `otype` is not a dtype, which the general path will say.
        return None
    for matches, plan in entries:
        if matches(inp, weights) if bias is None else matches(inp, weights, bias) and not bias.data_ptr() & 15:
            misaligned = (inp.data_ptr() | weights.data_ptr()) & 15
            return None if misaligned or getattr(weights, "is_shuffled", False) or beyond_guards() else plan
    return None


def add(inp: Tensor, weights: Tensor, bias: Tensor | None, otype: Any, plan_key: Any) -> None:
    tensors = (inp, weights) if bias is None else (inp, weights, bias)
    # fp32 products depend on the TF32 setting, which no guard watches.
    if make_guard is None or inp.dtype.itemsize != 2 or any(each.data_ptr() & 15 for each in tensors):
        return
    key = inp.numel(), weights.numel(), bias is None, otype, is_grad_enabled()
    keep_shortcut(key, lambda: make_guard(*tensors), plan_key)

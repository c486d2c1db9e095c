"""A quicker way to the plan for the commonest calls: aligned 16-bit operands, and at most a bias.

Reading tensors' metadata from Python is most of what a warm call costs on top of its launch. Here one guard,
in C++, compares it all. An entry is made only after the general path has served the same call.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor, dtype, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..core.torch_internals import beyond_guards, compiles_callees, make_guard
from ..dispatch.state import keep_shortcut, shortcuts
from .direct import PLAIN

Product = TypeVar("Product", bound=Callable[..., Tensor])


def tried_first(general: Product) -> Product:
    """For a function with the arguments of `tgemm.mm`, which then gets only the calls that have no entry.

    It is a wrapper, and not a function for that one to call, because each Python call adds 1% to a warm product.
    """

    def product(
        inp: Any, weights: Any, bias: Any = None, otype: Any = None,
        scale_a: Any = None, scale_b: Any = None, scale_c: Any = None, *, out: Any = None,
    ) -> Tensor:  # fmt: skip
        if (
            not (is_dynamo_compiling() or compiles_callees())
            and scale_a is scale_b is scale_c is out is None
            and type(inp) in PLAIN
            and type(weights) in PLAIN
            and not (inp.is_nested or weights.is_nested)  # A guard would abort the process on such a tensor.
            and (bias is None or (type(bias) in PLAIN and not bias.is_nested))
            and (otype is None or type(otype) is dtype)
        ):
            key = inp.numel(), weights.numel(), bias is None, otype, is_grad_enabled()
            for matches, run in shortcuts.get(key, ()):
                if matches(inp, weights) if bias is None else matches(inp, weights, bias) and not bias.data_ptr() & 15:
                    misaligned = (inp.data_ptr() | weights.data_ptr()) & 15
                    if not (misaligned or getattr(weights, "is_shuffled", False) or beyond_guards()):
                        return run(inp, weights, bias)
        return general(inp, weights, bias, otype, scale_a, scale_b, scale_c, out=out)

    # The compiler keeps its verdicts and its count of graphs on the code, so each wrapper needs its own.
    product.__code__ = product.__code__.replace(co_name=general.__name__)
    return cast(Product, functools.wraps(general)(product))


def add(inp: Tensor, weights: Tensor, bias: Tensor | None, otype: Any, plan_key: Any) -> None:
    tensors = (inp, weights) if bias is None else (inp, weights, bias)
    # fp32 products depend on the TF32 setting, which no guard watches.
    if make_guard is None or inp.dtype.itemsize != 2 or any(each.data_ptr() & 15 for each in tensors):
        return
    if getattr(weights, "is_shuffled", False):  # Nor does one watch this, and plain weights would get its plan.
        return
    key = inp.numel(), weights.numel(), bias is None, otype, is_grad_enabled()
    keep_shortcut(key, lambda: make_guard(*tensors), plan_key)

"""The warm path: tuple, dict, launch. It is written out flat because each call and object costs host time."""

import functools
from typing import Any

import torch

from ..core.call import Call, Plan
from ..core.operands import Operands
from ..core.settings import reduces_fp32_precision
from ..dispatch.state import make_plan, plans
from . import shortcut
from .describe import adapt, describe, may_overlap
from .shuffle import refusing_lost_marks

_FP32 = torch.float32


class NotInMemory(RuntimeError):
    """A tensor's values are not simply those at its address: it is sparse, say, or inside `vmap`."""


def run(
    inp: Any, weights: Any, bias: Any, otype: Any, scale_a: Any, scale_b: Any, scale_c: Any, out: Any,
    make_shortcut: bool = False,
) -> torch.Tensor:  # fmt: skip
    """The product of plain tensors, below autograd. The key holds all that `describe` looks at."""
    try:
        key: Any = (
            inp.shape, inp.stride(), inp.dtype, inp.device, inp.data_ptr() & 15,
            weights.shape, weights.stride(), weights.dtype, weights.device, weights.data_ptr() & 15,
            getattr(weights, "is_shuffled", False), otype, inp.dtype is _FP32 and fp32_key(inp, weights),
            None if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.device, bias.data_ptr() & 15),
        )  # fmt: skip
        if not (scale_a is scale_b is scale_c is out is None):
            key = key, key_of(scale_a), key_of(scale_b), key_of(scale_c), key_of(out)
        plan = plans.get(key)
    except (RuntimeError, TypeError) as error:
        raise NotInMemory(str(error)) from error
    if plan is None:
        call = describe(inp, weights, bias, otype, scale_a, scale_b, scale_c, out)
        plan = make_plan(key, call, functools.partial(fitted, call, Operands(inp, weights, scale_a=scale_a, out=out)))
    elif make_shortcut:
        shortcut.add(inp, weights, bias, otype, key)
    if out is None:
        return plan(inp, weights, bias, scale_a, scale_b, scale_c, None)
    if may_overlap(out, inp, weights, bias, scale_a, scale_b, scale_c):
        return out.copy_(run(inp, weights, bias, out.dtype, scale_a, scale_b, scale_c, None))  # type: ignore[no-any-return]
    # Kernels write behind torch's back, and autograd must learn that a tensor it saved has changed.
    torch.autograd.graph.increment_version(out)
    return plan(inp, weights, bias, scale_a, scale_b, scale_c, out)


def fitted(call: Call, operands: Operands, plan: Plan) -> Plan:
    plan = adapt(plan, call, operands)
    return plan if call.problem.preshuffled else refusing_lost_marks(plan)


def fp32_key(inp: torch.Tensor, weights: torch.Tensor) -> bool:
    if inp.is_neg() or weights.is_neg():  # as `z.conj().imag` is
        raise RuntimeError("an operand's negation is still pending")
    return inp.is_cuda and reduces_fp32_precision("cuda")


def key_of(tensor: torch.Tensor | None) -> Any:
    return (
        None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15)
    )

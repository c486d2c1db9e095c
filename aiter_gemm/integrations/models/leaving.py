"""Calls that go to `F.linear`. A program that waits on the host pays for every step in front of it."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.cuda import is_current_stream_capturing

from ...backends.pytorch.captured import start_blas
from ...backends.pytorch.ops import linear, linear_plan
from ...core.call import Plan
from ...core.operands import Operands
from ...core.torch_internals import compiles_callees, gpu_calls
from ...dispatch import state, tally
from ...dispatch.state import shortcuts
from ...formats.tensor import FormattedTensor
from ...ops.entry import is_in_memory
from ...ops.path import Check, run


@dataclass(frozen=True, slots=True)
class ToTorch:
    """A plan that counts the call, and hands it over."""

    calls: memoryview
    is_for_the_kind: bool  # Whether it holds for every call with the same key in `with_shortcut`.
    in_graphs: Plan | None = None  # what serves during a capture instead
    stream: Callable[[], int] = int  # the current one, if there is such a plan

    def __call__(self, given: Operands) -> Tensor:
        if self.in_graphs and is_current_stream_capturing():
            return self.in_graphs(given)
        self.calls[0] += 1
        return linear_plan(given)


def left(reason: str, is_for_the_kind: bool = False) -> Plan:
    """For a call that we do not take."""
    if state.is_batch_invariant():
        return lambda given: unless_invariant(linear_plan(given), reason)
    if is_dynamo_compiling() or compiles_callees():
        return linear_plan
    return ToTorch(tally.cell(tally.LEFT, reason), is_for_the_kind)


def unless_invariant(y: Any, reason: str) -> Any:
    """`y` is from torch's own product, which has thus had its say on the arguments. A tracer's result has no bits."""
    is_real = isinstance(y, Tensor) and not y.is_meta and (is_dynamo_compiling() or not is_compiling())
    if is_real and state.is_batch_invariant():
        raise RuntimeError(f"this call of F.linear cannot be made batch-invariant, as {reason}")
    return y


def to_torch(place: torch.device, in_graphs: Plan | None = None) -> ToTorch:
    """For a call that torch serves best."""
    calls = tally.cell(tally.ROUTED, "torch")
    if place.type != "cuda":
        return ToTorch(calls, True)
    if in_graphs:
        return ToTorch(calls, True, in_graphs, functools.partial(gpu_calls(place).current_stream, place.index))
    if is_current_stream_capturing():  # If our kernels have served the warm-up, torch has no BLAS handle yet.
        start_blas(place)
    return ToTorch(calls, True)


def with_shortcut(check: Check) -> Callable[..., Tensor]:
    """`run` with that check, but for the kinds of call that it hands to torch.

    A kernel needs an entry's whole test. `F.linear` is right for any tensors, so a short key will do.
    """

    def routed(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        if not (is_dynamo_compiling() or compiles_callees()):
            try:
                key = (
                    x.numel(), weights.shape, x.dtype, x.device, type(weights), bias is None, is_grad_enabled(),
                    getattr(weights, "is_shuffled", None),
                )  # fmt: skip
                plan = shortcuts.get(key)
            except (AttributeError, TypeError, RuntimeError):  # The check says what is wrong, if anything is.
                plan = ()
            if plan is None:
                plan = _learn(key, check, Operands(x, weights, bias))
            # torch never captures the default stream, and asking is a driver call.
            if plan and not (plan.in_graphs and plan.stream() and is_current_stream_capturing()):
                plan.calls[0] += 1
                return linear(x, weights, bias)
        return run(check, (x, weights, bias))

    return routed


def _learn(key: Hashable, check: Check, given: Operands) -> Any:
    """The plan for all calls with this key, or nothing if each needs its own look."""
    began = state.epoch
    if not is_in_memory([given.x]) or not (isinstance(given.w, FormattedTensor) or is_in_memory([given.w])):
        return ()
    plan = check(given)
    found = plan if isinstance(plan, ToTorch) and plan.is_for_the_kind else ()
    state.keep_shortcut(key, found, began)
    return found

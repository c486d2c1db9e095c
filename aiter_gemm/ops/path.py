"""The call path of every product.

    public function → key → cache ─ hit ─────────────────────────────────────→ plan(operands)
                                  └ miss → check → describe → select → prepare ↗

A call that torch needs to see goes from its check to `operator`, whose body comes back here.
"""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..core.call import Plan
from ..core.operands import Operands
from ..core.torch_internals import compiles_callees
from ..dispatch import state
from ..dispatch.select import Explanation
from ..dispatch.state import entries
from . import operator, shuffle
from .describe import adapt, call_of
from .entry import PLAIN, is_in_memory, is_plain, make_entry, overlaps

# check(operands, *flags) takes the caller's tensors under their names in `Operands`, and raises if they are not
# valid. It returns them, or views of them, in the form that `Operands` documents. Or it returns one of torch's own
# functions as a plan, which needs no operator. It may read only what `make_entry` and the flags hold.
Check = Callable[..., Any]
Request = tuple[Any, ...]  # the arguments of `run`
P = ParamSpec("P")
R = TypeVar("R", covariant=True)


def run(check: Check, given: Operands, *flags: Any) -> Tensor:
    key = None
    if not (is_dynamo_compiling() or compiles_callees()):
        try:
            found = entries.get(key := (check, flags, given[0].numel(), given[1].numel(), is_grad_enabled()), ())
        except (AttributeError, TypeError, RuntimeError):  # The check says what is wrong, if anything is.
            key, found = None, ()
        for entry in found:
            if (y := entry(given)) is not None:
                return y
    return _miss(key, check, given, flags)


def _miss(key: Hashable, check: Check, given: Operands, flags: tuple[Any, ...]) -> Tensor:
    began = state.epoch if key else 0
    operands = check(given, *flags)
    if not isinstance(operands, Operands):
        tensors = given.tensors.values()
        if key and all(type(each) in PLAIN for each in tensors) and is_in_memory(tensors):
            state.keep(key, make_entry(given, given, operands), began)
        return operands(given)
    if not is_plain(operands.tensors.values()):
        if check is not operator.dispatched:
            return operator.run(operands)
        key = None
    out = operands.out
    if out is not None and (out.is_meta or overlaps(operands)):
        apart = operands._replace(out=out.clone() if operands.groups else None)  # with the rows that are to stay
        return out if out.is_meta else out.copy_(_miss(None, operator.dispatched, apart, ()))
    call = call_of(operands)
    plan, lasts = state.plan_for(call)
    plan = adapt(plan, call, operands)
    watched = not call.problem.preshuffled and shuffle.has_shuffled
    if key and lasts and is_plain(given.tensors.values()) and (taking := _for_given(plan, given, operands)):
        state.keep(key, make_entry(given, operands, shuffle.refusing_lost_marks(taking) if watched else taking), began)
    if watched:
        shuffle.refuse_lost_mark(given.w)
    if out is not None:  # Kernels write behind torch's back, and autograd must learn that a saved tensor has changed.
        torch.autograd.graph.increment_version(out)
    return plan(operands)


def _for_given(plan: Plan, given: Operands, operands: Operands) -> Plan | None:
    """`plan`, which takes what the check made of `given`, as a plan for the like of `given`. None if it made a copy."""
    sources, tensors = given.tensors, operands.tensors
    views = {name: each for name, each in tensors.items() if each is not sources[name]}
    if any(each.numel() and each.data_ptr() != sources[name].data_ptr() for name, each in views.items()):
        return None
    forms = {name: (each.dtype, each.shape, each.stride()) for name, each in views.items()}
    fixed: dict[str, Any] = dict.fromkeys(sources.keys() - tensors.keys())
    fixed |= {name: getattr(operands, name) for name in ("alpha", "beta") if getattr(given, name) == 0}
    if hasattr(plan, "reads_only_addresses") or not (forms or fixed):
        return plan

    def viewing(others: Operands) -> Tensor:
        views = {name: getattr(others, name).view(dtype).as_strided(*form) for name, (dtype, *form) in forms.items()}
        return plan(others._replace(**views, **fixed))

    return viewing


def explain(check: Check, given: Operands, *flags: Any) -> Explanation:
    return state.select(call_of(check(given, *flags))).explanation()


class Operation(Protocol[P, R]):
    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R: ...

    def explain(self, *arguments: P.args, **keywords: P.kwargs) -> Explanation:
        """How the call would be served, as `tgemm.explain` says it."""


def operation(adapter: Callable[P, Request]) -> Operation[P, Tensor]:
    """Makes a public product of a function that puts its arguments in the order of `run`'s."""

    def call(*arguments: Any, **keywords: Any) -> Tensor:
        return run(*adapter(*arguments, **keywords))

    return _explained(call, adapter)


def procedure(adapter: Callable[P, Request]) -> Operation[P, None]:
    """As `operation`, for one that writes into an argument and returns nothing."""

    def call(*arguments: Any, **keywords: Any) -> None:
        run(*adapter(*arguments, **keywords))

    return _explained(call, adapter)


def _explained(call: Any, adapter: Callable[..., Request]) -> Any:
    signature = inspect.signature(adapter).replace(return_annotation=call.__annotations__["return"])
    functools.update_wrapper(call, adapter)
    call.__signature__ = signature
    call.explain = lambda *arguments, **keywords: explain(*adapter(*arguments, **keywords))
    return call


def as_checked(operands: Operands) -> Operands:
    """The check of operands that the package has made itself."""
    return operands

"""The call path of every product.

    public function → key → cache ─ hit ─────────────────────────────────────→ plan(operands)
                                  └ miss → check → describe → select → prepare ↗

A call that torch needs to see goes from its check to `operator`, whose body comes back here.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..core.call import Plan
from ..core.operands import Operands, tensors_of
from ..core.torch_internals import compiles_callees
from ..dispatch import state
from ..dispatch.state import entries
from ..formats import marks
from ..formats.shuffled import is_marked
from ..formats.tensor import FormattedTensor
from . import operator
from .describe import adapt, call_of
from .entry import PLAIN, is_in_memory, is_plain, make_entry, overlaps

# check(operands, *flags) takes the caller's tensors under their names in `Operands`, and raises if they are not
# valid. It returns them, or views of them, in the form that `Operands` documents. Or it returns a function that
# takes the call over, as `F.linear` may for a patched layer. It may read only what `make_entry` and the flags hold.
Check = Callable[..., Any]


def run(check: Check, given: tuple[Any, ...], flags: tuple[Any, ...] = ()) -> Tensor:
    """`given` is an `Operands`, or a plain tuple of its first fields, which is quicker to make."""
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


def _miss(key: Hashable, check: Check, fields: tuple[Any, ...], flags: tuple[Any, ...]) -> Tensor:
    began, given = state.epoch if key else 0, Operands(*fields)
    if is_dynamo_compiling() and getattr(given.x, "is_cuda", False):
        state.is_batch_invariant()  # The compiler guards on what this reads, so each setting gets its own CUDA graphs.
    operands = check(given, *flags)
    if not isinstance(operands, Operands):
        tensors = [each for each in fields if each is not None]
        if key and all(type(each) in PLAIN for each in tensors) and is_in_memory(tensors):
            state.keep(key, make_entry(fields, given, operands), began)
        return operands(given)
    is_formatted = isinstance(operands.w, FormattedTensor)
    if is_formatted and (stored := _as_stored(operands)):
        is_view = isinstance(given.w, FormattedTensor) and given.w.address() == stored.w.data_ptr()
        if stored.x is not operands.x:  # The format has put the input's columns in its own order.
            if key and operands.x is given.x and operands.w is given.w and given.out is None:
                state.keep(key, make_entry(fields, operands, _reordering(operands.otype)), began)
            return run(operator.dispatched, stored)
        as_given = stored.w if given.w is operands.w or not is_view else given.w.as_bytes()  # type: ignore[attr-defined]
        key, given, operands = key if is_view else None, given._replace(w=as_given), stored
    if not is_plain(tensors_of(operands).values()):
        if check is not operator.dispatched:
            if is_in_memory([given.w]) and marks.any_made and not (operands.format or is_marked(given.w)):
                marks.refuse_lost_mark(given.w)  # The operator may get a copy, which autocast has made.
            return operator.run(operands)
        key = None
    out = operands.out
    if out is not None and (out.is_meta or overlaps(operands)):
        apart = operands._replace(out=out.clone() if operands.groups else None)  # with the rows that are to stay
        return out if out.is_meta else out.copy_(_miss(None, operator.dispatched, apart, ()))
    call = call_of(operands)
    plan, lasts = state.plan_for(call)
    plan = adapt(plan, call, operands)
    is_bytes = call.problem.preshuffled
    watch = _of_bytes if is_bytes else _of_plain
    watched = (marks.any_unshuffled and not is_formatted) if is_bytes else marks.any_made
    if key and lasts and is_plain(tensors_of(given).values()) and (taking := _for_given(plan, given, operands)):
        taking = _for_formatted(taking) if is_formatted else taking
        state.keep(key, make_entry(fields, operands, _after(watch, taking) if watched else taking), began)
    if watched:
        watch(given)
    if out is not None:  # Kernels write behind torch's back, and autograd must learn that a saved tensor has changed.
        torch.autograd.graph.increment_version(out)
    return plan(operands)


def _as_stored(operands: Any) -> Operands | None:
    """With the tensors that the weights wrap, if nothing needs to see the wrapper."""
    if is_dynamo_compiling() or compiles_callees() or (operands.w.requires_grad and is_grad_enabled()):
        return None
    stored = operands.w.as_weights(operands)
    return stored if stored and is_plain(tensors_of(stored).values()) else None


def _reordering(otype: torch.dtype | None) -> Plan:
    return lambda given: run(operator.dispatched, given.w.as_weights(given._replace(otype=otype)))  # type: ignore[attr-defined]


def _for_formatted(plan: Plan) -> Plan:
    """Lines that are written into an entry get their addresses from it, and need no unwrapping."""
    unwrapping = _after(lambda given: given._replace(w=given.w.as_bytes()), plan)
    vars(unwrapping).update(vars(plan))
    return unwrapping


def _of_plain(operands: Operands) -> Operands:
    marks.refuse_lost_mark(operands.x)
    marks.refuse_lost_mark(operands.w)
    return operands


def _of_bytes(operands: Operands) -> Operands:
    marks.refuse_unshuffled(operands.w)
    return operands


def _after(step: Callable[[Any], Operands], plan: Plan) -> Plan:
    return lambda operands: plan(step(operands))


def _for_given(plan: Plan, given: Operands, operands: Operands) -> Plan | None:
    """`plan`, which takes what the check made of `given`, as a plan for the like of `given`. None if it made a copy."""
    sources, tensors = tensors_of(given), tensors_of(operands)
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


def as_checked(operands: Operands) -> Operands:
    """The check of operands that the package has made itself."""
    return operands

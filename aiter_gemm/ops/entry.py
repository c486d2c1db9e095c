"""Which calls are plain, and the cache's entry for one: a test of all that its check and its plan depend on."""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..core import torch_internals
from ..core.call import Plan
from ..core.operands import ALIGNMENT, Operands, span, tensors_of
from ..core.settings import reduces_fp32_precision, sums_in_fp16
from ..core.torch_internals import compiles_callees, dispatch_modes, duals, is_tracing
from ..dispatch.state import Entry
from ..formats.tensor import FormattedTensor

PLAIN = (Tensor, torch.nn.Parameter)
_ADDRESS = re.compile(r"operands\.(\w+)\.data_ptr\(\)")


def is_plain(tensors: Collection[Tensor]) -> bool:
    """Whether a kernel may take the tensors' addresses, and nothing traces, differentiates or changes the call."""
    if not is_in_memory(tensors) or torch_internals.intercepted(*tensors):
        return False
    return not (is_grad_enabled() and any(each.requires_grad for each in tensors))


def is_in_memory(tensors: Collection[Tensor]) -> bool:
    """Whether their values are simply those at their addresses."""
    if is_dynamo_compiling() or compiles_callees() or is_tracing() or dispatch_modes() or duals._current_level >= 0:
        return False
    try:
        for each in tensors:
            if not (type(each) in PLAIN or only_adds_attributes(each)) or each.is_nested or each.is_neg():
                return False
            if not each.data_ptr() and each.numel() and not each.is_meta:  # functionalized, or known to be zero
                return False
    except RuntimeError:  # There is no address inside `vmap`, or for a sparse tensor.
        return False
    return True


def only_adds_attributes(tensor: Any) -> bool:
    """Whether it is a subclass of `Parameter` that hands a function its arguments and its result as they are."""
    kind = type(tensor)
    if not issubclass(kind, torch.nn.Parameter) or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    try:
        result = torch.empty(0, device="cpu")
        return kind.__torch_function__(lambda seen: seen is tensor and result, (kind,), (tensor,), {}) is result
    except Exception:  # It takes only the functions that it knows.
        return False


def overlaps(operands: Operands) -> bool:
    """Whether writing `out` might change an input."""
    tensors = tensors_of(operands)
    return any(
        low < (gap := tensors[name].data_ptr() - tensors["out"].data_ptr()) < high and gap != same
        for name, (low, high, same) in _clashes(operands).items()
    )


def _clashes(operands: Operands) -> dict[str, tuple[int, int, int | None]]:
    """For each input, the range of distances from `out` at which they overlap, and one at which that is harmless."""
    out = operands.out
    if out is None or not out.numel():
        return {}

    def may_be_out(name: str, tensor: Tensor) -> bool:
        """Each element of these is read before that of the result is written."""
        return name in ("addend", "residual") and (tensor.stride(), tensor.dtype) == (out.stride(), out.dtype)

    return {
        name: (-span(each) * each.itemsize, span(out) * out.itemsize, 0 if may_be_out(name, each) else None)
        for name, each in tensors_of(operands).items()
        if name != "out" and each.numel()
    }


def make_entry(fields: tuple[Any, ...], operands: Operands, plan: Plan) -> Entry:
    """`operands` is what the check made of the caller's `fields`.

    The test is written out as one expression, because loops over the operands would double the cost of a hit.
    """
    given = Operands(*fields)
    tensors, names = tensors_of(given), Operands._fields[: len(fields)]
    first = {name: next(each for each in tensors if tensors[each] is tensor) for name, tensor in tensors.items()}
    distinct = {name: tensors[name] for name in first.values()}
    guard = torch_internals.make_guard(*distinct.values())
    values: dict[str, Any] = {"plan": plan, "guard": guard, "rest": given[len(fields) :]}
    terms = []
    for name, value in zip(names, fields, strict=True):
        if name in tensors:
            terms.append(f"not {name}.is_nested" if name in distinct else f"{name} is {first[name]}")
        elif name in ("alpha", "beta"):  # Only 0 and 1 may have spared the plan a step.
            terms.append(
                f"isinstance({name}, float) and {name} {f'== {value}' if value in (0, 1) else 'not in (0, 1)'}"
            )
        elif value is None:
            terms.append(f"{name} is None")
        else:
            values[f"known_{name}"] = value
            terms.append(f"{name} == known_{name}")
    terms.append(f"guard({', '.join(distinct)}) and not dispatch_modes() and duals._current_level < 0")
    for name, tensor in distinct.items():
        address = "address" if isinstance(tensor, FormattedTensor) else "data_ptr"
        terms.append(f"({name}_at := {name}.{address}()) & {ALIGNMENT - 1} == {getattr(tensor, address)() % ALIGNMENT}")
    for name in ("x", "w"):
        if isinstance(tensor := tensors[name], FormattedTensor):
            values[f"{name}_form"] = tensor.form
            terms.append(f"{name}.form == {name}_form")
        else:
            values[f"{name}_mark"] = getattr(tensor, "is_shuffled", None)
            terms.append(f"getattr({name}, 'is_shuffled', None) is {name}_mark")
    if given.x.dtype is torch.float32 and given.x.is_cuda:
        terms.append(f"reduces_fp32_precision('cuda') is {reduces_fp32_precision('cuda')}")
    may_be_fp16 = given.x.dtype is torch.float16 or torch.is_autocast_enabled("cuda")
    if given.x.is_cuda and may_be_fp16 and not hasattr(plan, "reads_only_addresses"):
        terms.append(f"sums_in_fp16() is {sums_in_fp16()}")
    for name, (low, high, same) in _clashes(operands).items():
        if first[name] != first["out"]:
            values |= {f"{name}_low": low, f"{name}_high": high}
            gap = f"(gap := {first[name]}_at - {first['out']}_at)"
            terms.append(f"(not {name}_low < {gap} < {name}_high or gap == {same})")
    lines: tuple[str, ...] = ("return plan(new(Operands, fields + rest))",)
    if inlined := getattr(plan, "inlined", None):
        assert inlined.values.keys().isdisjoint((*names, *values)), "they share one scope"
        values |= inlined.values
        lines = tuple(_ADDRESS.sub(lambda found: f"{first[found[1]]}_at", line) for line in inlined.lines)
    body = "\n        ".join(["increment_version(out)"] * ("out" in tensors) + [*lines]).replace("operands.", "")
    entry = _maker(", ".join(values), ", ".join(names), " and ".join(terms), body)(**values)
    if all(type(each) in PLAIN or isinstance(each, FormattedTensor) for each in tensors.values()):
        return entry

    def without_hooks(fields: tuple[Any, ...]) -> Tensor | None:
        with torch_internals.without_subclass_hooks():
            return entry(fields)

    return without_hooks


@functools.lru_cache(1024)
def _maker(values: str, names: str, test: str, body: str) -> Callable[..., Entry]:
    source = f"""
def make({values}):
    def entry(fields):
        try:
            {names} = fields[:]
            if not ({test}):
                return None
        except Exception:  # An argument is of another kind, and the check will say so.
            return None
        {body}
    return entry
"""
    known: dict[str, Any] = {
        "dispatch_modes": dispatch_modes,
        "duals": duals,
        "new": tuple.__new__,
        "Operands": Operands,
        "sums_in_fp16": sums_in_fp16,
        "increment_version": torch.autograd.graph.increment_version,
        "reduces_fp32_precision": reduces_fp32_precision,
    }
    exec(compile(source, "<aiter_gemm entry>", "exec"), known)
    return known["make"]

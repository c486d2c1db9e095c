"""Which calls are plain, and the cache's entry for one: a test of all that its check and its plan depend on."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..core import torch_internals
from ..core.call import Plan
from ..core.operands import ALIGNMENT, Operands, span
from ..core.settings import reduces_fp32_precision
from ..core.torch_internals import compiles_callees, dispatch_modes, dual_level, is_tracing
from ..dispatch.state import Entry

PLAIN = (Tensor, torch.nn.Parameter)
_FIRST_NUMBER = Operands._fields.index("alpha")


def is_plain(tensors: Collection[Tensor]) -> bool:
    """Whether a kernel may take the tensors' addresses, and nothing traces, differentiates or changes the call."""
    if not is_in_memory(tensors) or torch_internals.intercepted(*tensors):
        return False
    return not (is_grad_enabled() and any(each.requires_grad for each in tensors))


def is_in_memory(tensors: Collection[Tensor]) -> bool:
    """Whether their values are simply those at their addresses."""
    if is_dynamo_compiling() or compiles_callees() or is_tracing() or dispatch_modes() or dual_level() >= 0:
        return False
    try:
        for each in tensors:
            if not (type(each) in PLAIN or _only_adds_attributes(each)) or each.is_nested or each.is_neg():
                return False
            each.data_ptr()  # There is none inside `vmap`, or for a sparse tensor.
    except RuntimeError:
        return False
    return True


def _only_adds_attributes(tensor: Any) -> bool:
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
    tensors = operands.tensors
    return any(
        low < (gap := tensors[name].data_ptr() - tensors["out"].data_ptr()) < high and gap != same
        for name, (low, high, same) in _clashes(operands).items()
    )


def _clashes(operands: Operands) -> dict[str, tuple[int, int, int | None]]:
    """For each input, the range of distances from `out` at which they overlap, and one at which that is harmless."""
    out, addend = operands.out, operands.addend
    if out is None or not out.numel():
        return {}
    # Each element of the addend is read before that of the result is written, so the two may be one.
    is_alike = addend is not None and (addend.stride(), addend.dtype) == (out.stride(), out.dtype)
    return {
        name: (-span(each) * each.itemsize, span(out) * out.itemsize, 0 if name == "addend" and is_alike else None)
        for name, each in operands.tensors.items()
        if name != "out" and each.numel()
    }


def make_entry(given: Operands, operands: Operands, plan: Plan) -> Entry:
    """`operands` is what the check made of `given`.

    The test is written out as one expression, because loops over the operands would double the cost of a hit.
    """
    values: dict[str, Any] = {"plan": plan, "known": given.otype, "settings": given[_FIRST_NUMBER:]}
    tensors: dict[str, Tensor] = {}
    absent = [name for name in Operands._fields[:_FIRST_NUMBER] if getattr(given, name) is None]
    terms = [" is ".join([*absent, "None"])] if absent else []
    terms += ["otype is known"] * (given.otype is not None)
    for name, tensor in given.tensors.items():
        if twin := next((other for other in tensors if tensors[other] is tensor), None):
            terms.append(f"{name} is {twin}")
        else:
            tensors[name] = tensor
            terms.append(f"not getattr({name}, 'is_nested', True)")
    values["guard"] = torch_internals.make_guard(*tensors.values())
    terms += [f"guard({', '.join(tensors)})", "not dispatch_modes() and dual_level() < 0"]
    for name, tensor in tensors.items():
        terms.append(f"({name}_at := {name}.data_ptr()) & {ALIGNMENT - 1} == {tensor.data_ptr() % ALIGNMENT}")
    if given.alpha == given.beta == 1:
        terms.append(f"operands[{_FIRST_NUMBER}:] == settings")
    else:  # A plan takes any factors, but 0 and 1 may spare it a step.
        values["settings"] = given[_FIRST_NUMBER + 2 :]
        terms.append(f"operands[{_FIRST_NUMBER + 2}:] == settings")
        for name, value in (("alpha", given.alpha), ("beta", given.beta)):
            test = f"== {int(value)}" if value in (0, 1) else "not in (0, 1)"
            terms.append(f"isinstance({name}, (int, float)) and {name} {test}")
    for name in ("x", "w"):
        values[f"{name}_mark"] = getattr(getattr(given, name), "is_shuffled", None)
        terms.append(f"getattr({name}, 'is_shuffled', None) is {name}_mark")
    if given.x.dtype is torch.float32 and given.x.is_cuda:
        terms.append(f"reduces_fp32_precision('cuda') is {reduces_fp32_precision('cuda')}")
    at = {name: next(each for each in tensors if tensors[each] is tensor) for name, tensor in given.tensors.items()}
    for name, (low, high, same) in _clashes(operands).items():
        values |= {f"{name}_low": low, f"{name}_high": high}
        if at[name] != at["out"]:
            terms.append(f"(not {name}_low < (gap := {at[name]}_at - {at['out']}_at) < {name}_high or gap == {same})")
    entry = _maker(tuple(values), " and ".join(terms), operands.out is not None)(**values)
    if all(type(each) in PLAIN for each in tensors.values()):
        return entry

    def without_hooks(operands: Operands) -> Tensor | None:
        with torch_internals.without_subclass_hooks():
            return entry(operands)

    return without_hooks


@functools.lru_cache(1024)
def _maker(names: tuple[str, ...], test: str, writes: bool) -> Callable[..., Entry]:
    source = f"""
def make({", ".join(names)}):
    def entry(operands):
        {", ".join(Operands._fields)} = operands
        if {test}:
            {"increment_version(out)" if writes else "pass"}
            return plan(operands)
    return entry
"""
    known: dict[str, Any] = {
        "dispatch_modes": dispatch_modes,
        "dual_level": dual_level,
        "increment_version": torch.autograd.graph.increment_version,
        "reduces_fp32_precision": reduces_fp32_precision,
    }
    exec(compile(source, "<aiter_gemm entry>", "exec"), known)
    return known["make"]

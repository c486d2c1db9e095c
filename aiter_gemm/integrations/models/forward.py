"""What a routed linear layer computes: `tgemm.mm` where that can improve on `F.linear`, and else `F.linear` itself."""

from typing import Any

import torch
from torch import Tensor, strided
from torch.compiler import is_dynamo_compiling

from ...backends.pytorch.ops import is_native, linear_plan
from ...core.call import Call, Plan
from ...core.checks import autocast_type
from ...core.elements import FLOATS
from ...core.epilogue import Epilogue
from ...core.operands import Operand, Operands, tensors_of
from ...core.torch_internals import compiles_callees, is_tracing, is_transformed
from ...dispatch import rule, state
from ...formats import marks
from ...formats.shuffled import is_marked
from ...formats.tensor import FormattedTensor
from ...ops.describe import adapt, call_of
from ...ops.entry import PLAIN, is_in_memory, is_plain, only_adds_attributes
from ...ops.linear import check as check_mm
from ...ops.path import run
from . import gains
from .known_layers import make_forward
from .leaving import ToTorch, left, to_torch, with_shortcut
from .weights import wrap_in_place


def check_linear(given: Operands) -> Operands | Plan:
    is_formatted = isinstance(given.w, FormattedTensor)
    if not (is_dynamo_compiling() or is_formatted) and is_tracing():
        return left("torch.jit is tracing the call")
    try:
        operands = _checked(given)
    except (TypeError, ValueError):
        if is_formatted or marks.any_made or (isinstance(given.w, Tensor) and is_marked(given.w)):
            raise
        return left("only torch takes such arguments")  # Or it raises the error that the program expects.
    if not isinstance(operands, Operands) or _is_ours_alone(operands):
        return operands
    tensors = tensors_of(given).values()
    if state.is_batch_invariant():
        return operands if is_plain(tensors) else _as_mm
    if not is_in_memory(tensors):
        return left("a dispatch mode is on, or a tensor is a negated view")
    if marks.any_made:  # The call path watches for weights that have lost their mark.
        return operands
    if plan := linear_verdict(call := call_of(operands)):
        return plan
    if is_plain(tensors):
        return operands
    has_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if not has_gradient and all(each.dtype == autocast_type(given.x) for each in tensors):
        return _without_autocast
    if (gain := gains.slack(call)) and gain[1] >= gains.OPERATOR_US:
        return _as_mm
    return left(f"under {'autograd' if has_gradient else 'autocast'}, a product this small would gain nothing", True)


def linear_verdict(call: Call) -> ToTorch | None:
    if (gain := gains.slack(call)) is None:
        return to_torch(call.place)
    backend, slack = gain
    is_host_bound = call.place.type == "cuda" and backend != "triton" and slack < gains.LIBRARY_US
    return to_torch(call.place, _as_mm) if is_host_bound else None


def _check_layer(given: Operands) -> Operands | Plan:
    """A patched layer also keeps the promises of `tgemm.mm`: it rounds once, and its graphs may run side by side."""
    operands = _checked(given)
    if not isinstance(operands, Operands) or _is_ours_alone(operands):
        return operands
    if _is_all_torch(operands):
        return to_torch(operands.x.device, _as_mm)
    return operands if is_plain(tensors_of(given).values()) else _as_mm


def _layer_verdict(call: Call) -> ToTorch | None:
    is_torchs = gains.slack(call) is None and is_native(call) and not rule.backends_for(call)
    return to_torch(call.place, _as_mm) if is_torchs else None


# linear(x, weights, bias=None) is `F.linear`, with another route only where that is faster, and no further promise.
linear = with_shortcut(check_linear)
linear_forward = make_forward(_check_layer, _layer_verdict)


def conv1d_forward(self: Any, x: Tensor) -> Tensor:
    return run(_check_layer, (x, self.weight.t(), self.bias))


conv1d_forward.__name__ = "forward"  # Pickle finds a bound method by its name.


def _checked(given: Operands) -> Operands | Plan:
    """The operands of `tgemm.mm`, or `F.linear` for a call that is not of its kind."""
    x, weights, bias = given[:3]
    wrap_in_place(weights)
    if isinstance(weights, Tensor) and is_marked(weights):
        return check_mm(given)
    if reason := _why_left(x, weights, bias):
        if marks.any_made and not is_dynamo_compiling() and marks.has_memory(weights):
            marks.refuse_lost_mark(weights)
        return left(reason, not marks.any_made and _unusable(weights) is not None)
    return check_mm(given)


def _is_ours_alone(operands: Operands) -> bool:
    """Whether there is no choice to make: a compiled graph makes it later, and only we read a format."""
    is_formatted = bool(operands.format) or isinstance(operands.w, FormattedTensor)
    return is_formatted or is_dynamo_compiling() or bool(compiles_callees())


def _why_left(x: Any, weights: Any, bias: Any) -> str | None:
    for name, each in (("input", x), ("bias", x if bias is None else bias)):
        if not _is_usual(each):
            return f"the {name} is of type {type(each).__name__}"
        if each.layout is not strided or each.is_nested:
            return f"the {name} is sparse or nested"
    if held := _unusable(weights):
        return f"the weights are {held}"
    return "the call is inside torch.func or forward-mode AD" if is_transformed(x, weights, bias) else None


def _is_usual(tensor: Any) -> bool:
    """Engines keep their weights in subclasses of `Parameter` that only add attributes."""
    if type(tensor) in PLAIN:
        return True
    return isinstance(tensor, Tensor) and not is_dynamo_compiling() and only_adds_attributes(tensor)


def _without_autocast(given: Operands) -> Tensor:
    """For operands that have had autocast's type, which is not among what the cache compares."""
    kind = given.x.device.type
    if torch.get_autocast_dtype(kind) != given.x.dtype:
        return linear_plan(given)
    torch.set_autocast_enabled(kind, False)
    try:
        return run(check_linear, given[:3])
    finally:
        torch.set_autocast_enabled(kind, True)


def _as_mm(given: Operands) -> Tensor:
    return run(check_mm, given)


def _is_all_torch(operands: Operands) -> bool:
    """Whether our operator would only call torch's own products, which then take a fraction of its host time."""
    is_real = all(type(each) in PLAIN and type(each.numel()) is int for each in tensors_of(operands).values())
    if not is_real or marks.any_made or state.is_batch_invariant():
        return False
    call = call_of(operands)
    calls = [call, *_gradients(call, operands)] if torch.is_grad_enabled() else [call]
    is_as_described = adapt(linear_plan, call, operands) is linear_plan
    plans = map(state.plan_for, calls)
    return is_as_described and all(lasts and getattr(plan, "eager", plan) is linear_plan for plan, lasts in plans)


def _gradients(call: Call, operands: Operands) -> list[Call]:
    def product(m: int, n: int, k: int, x: Operand, w: Operand) -> Call:
        a_major, b_major = ("k" if each.strides[1] == 1 else "mn" for each in (x, w))
        problem = call.problem._replace(m=m, n=n, k=k, bias=False, a_major=a_major, b_major=b_major)
        return call._replace(problem=problem, shape=(m, n), x=x, w=w, y=Operand(x.dtype, (n, 1)), epilogue=Epilogue())

    m, n, k = call.problem[:3]
    of_x, of_w = product(m, k, n, call.y, call.w.transposed), product(n, k, m, call.y.transposed, call.x.transposed)
    return [of_x] * operands.x.requires_grad + [of_w] * operands.w.requires_grad


def why_not_routed(weights: Any) -> str | None:
    """Why a patched layer with these weights would call `F.linear`."""
    if weights is None:  # They are computed for each call, so only then can it be known.
        return None
    held = _unusable(weights)
    return held and f"for as long as the weights are {held}"


def _unusable(weights: Any) -> str | None:
    if not (isinstance(weights, FormattedTensor) or _is_usual(weights)):
        return f"of type {type(weights).__name__}"
    if weights.dtype not in FLOATS or weights.layout is not strided:
        return str(weights.layout if weights.dtype in FLOATS else weights.dtype)
    return None if weights.is_cuda or weights.is_cpu else f"on {weights.device.type}"

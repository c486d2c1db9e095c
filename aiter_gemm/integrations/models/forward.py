"""What a patched layer computes: `tgemm.mm` where that can improve on `F.linear`, and else `F.linear` itself."""

from typing import Any

import torch
from torch import Tensor, strided
from torch.compiler import is_dynamo_compiling

from ...backends.pytorch.ops import linear_plan
from ...core.call import Call, Plan
from ...core.elements import FLOATS
from ...core.epilogue import Epilogue
from ...core.operands import Operand, Operands, tensors_of
from ...core.torch_internals import compiles_callees, is_transformed
from ...dispatch import state
from ...formats import marks
from ...formats.shuffled import is_marked
from ...formats.tensor import FormattedTensor
from ...ops.describe import adapt, call_of
from ...ops.entry import PLAIN, is_plain
from ...ops.linear import check as check_mm
from ...ops.path import run
from .weights import wrap_in_place


def linear(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, routed."""
    return run(_check, (x, weights, bias))


def linear_forward(self: Any, input: Tensor) -> Tensor:
    return run(_check, (input, self.weight, self.bias))


def conv1d_forward(self: Any, x: Tensor) -> Tensor:
    return run(_check, (x, self.weight.t(), self.bias))


# Pickle finds a bound method by its name.
linear_forward.__name__ = conv1d_forward.__name__ = "forward"


def _check(given: Operands) -> Operands | Plan:
    x, weights, bias = given[:3]
    wrap_in_place(weights)
    if isinstance(weights, Tensor) and is_marked(weights):
        return check_mm(given)
    is_dense = type(x) in PLAIN and x.layout is strided and not x.is_nested and (bias is None or type(bias) in PLAIN)
    if not is_dense or why_not_routed(weights) or is_transformed(x, weights, bias):
        if marks.any_made and not is_dynamo_compiling() and marks.has_memory(weights):
            marks.refuse_lost_mark(weights)
        return linear_plan
    operands = check_mm(given)
    is_direct = is_dynamo_compiling() or compiles_callees() or isinstance(weights, FormattedTensor)
    if is_direct or is_plain(tensors_of(given).values()):
        return operands
    if not _is_all_torch(operands):
        return _as_mm
    return _outside_graphs if x.is_cuda else linear_plan


def _outside_graphs(given: Operands) -> Tensor:
    """`F.linear` itself is not safe to capture; see `backends.pytorch.captured`."""
    return _as_mm(given) if torch.cuda.is_current_stream_capturing() else linear_plan(given)


def _as_mm(given: Operands) -> Tensor:
    return run(check_mm, given)


def _is_all_torch(operands: Operands) -> bool:
    """Whether our operator would only call torch's own products, which then take a fraction of its host time."""
    is_real = all(type(each) in PLAIN and type(each.numel()) is int for each in tensors_of(operands).values())
    if not is_real or marks.any_made:
        return False
    call = call_of(operands)
    calls = [call, *_gradients(call, operands)] if torch.is_grad_enabled() else [call]
    is_as_described = adapt(linear_plan, call, operands) is linear_plan
    plans = (state.plan_for(each)[0] for each in calls)
    return is_as_described and all(getattr(plan, "eager", plan) is linear_plan for plan in plans)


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
    if type(weights) not in PLAIN and not isinstance(weights, FormattedTensor):
        held = f"of type {type(weights).__name__}"
    elif weights.dtype not in FLOATS or weights.layout is not torch.strided:
        held = str(weights.layout if weights.dtype in FLOATS else weights.dtype)
    elif not (weights.is_cuda or weights.is_cpu):
        held = f"on {weights.device.type}"
    else:
        return None
    return f"for as long as the weights are {held}"

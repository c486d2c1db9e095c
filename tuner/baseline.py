"""What we are measured against: torch, called as its users call it."""

import torch
from torch.nn.functional import linear

from aiter_gemm.core.call import Plan
from aiter_gemm.core.torch_internals import scaled_mm
from aiter_gemm.dispatch.select import by_default
from aiter_gemm.ops.describe import describe
from aiter_gemm.testing.linear import Inputs
from aiter_gemm.testing.timer import Product


def plan_product(plan: Plan, inputs: Inputs, out: torch.Tensor | None = None) -> Product:
    x, _, bias, _, scale_a, scale_b, scale_c = inputs
    return lambda weights: plan(x, weights, bias, scale_a, scale_b, scale_c, out)


def torch_product(inputs: Inputs) -> Product:
    """`F.linear`, or `_scaled_mm` for fp8. Where neither gives the answer, several torch operations.

    It is for timing only: shuffled weights are taken as they lie, to give torch's time for plain ones.
    """
    x, _, bias, otype, scale_a, scale_b, _ = inputs
    call = describe(*inputs, None)
    choice = by_default(call._replace(problem=call.problem._replace(preshuffled=False)))
    if choice.solution.backend == "scaled_mm" and call.y.dtype.itemsize == 2:
        return lambda weights: scaled_mm(x, weights.t(), scale_a, scale_b, bias, None, otype)  # type: ignore[arg-type]
    if call.problem.scale == "none" and call.y.dtype == x.dtype:
        return lambda weights: linear(x, weights, bias)
    return plan_product(choice.plan, inputs)

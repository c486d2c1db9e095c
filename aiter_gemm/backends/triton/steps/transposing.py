"""K-major copies of 8-bit operands. The matrix units read no other order, so at large M a copy repays itself."""

import torch

from ....core.call import BATCHES, GROUPS, NO_COPY_UP_TO_M, Call, Plan
from ....core.operands import Operand, Operands
from ...passes.transposes import transpose
from ...plans import as_described


def k_major(call: Call) -> Call | None:
    """The call after those copies, if there are any to make."""
    problem = call.problem
    majors = problem.a_major, problem.b_major
    if (
        "mn" not in majors
        or call.x.dtype.itemsize > 1
        or call.features & {"fp4", BATCHES, GROUPS}
        or problem.m <= NO_COPY_UP_TO_M
    ):
        return None
    x, w = (
        Operand(each.dtype, (problem.k, 1)) if major == "mn" else each
        for each, major in zip((call.x, call.w), majors, strict=True)
    )
    return call._replace(problem=problem._replace(a_major="k", b_major="k"), x=x, w=w)


def after_copies(plan: Plan, call: Call, _: object) -> Plan:
    """`plan`, made for `k_major(call)`, as a plan for the call."""
    problem = call.problem

    def copying(operands: Operands) -> torch.Tensor:
        x, w = operands[:2]
        if problem.a_major == "mn":
            x = transpose(as_described(x, call, call.x, problem.m, problem.k).mT)
        return plan(operands._replace(x=x, w=transpose(w.mT) if problem.b_major == "mn" else w))

    return copying

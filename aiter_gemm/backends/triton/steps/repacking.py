"""`awq_gemm` as a low-bit product. With many rows, repacking the weights on every call repays itself."""

import math
from typing import Any

import torch

from ....core.call import NO_COPY_UP_TO_M, Call, Plan
from ....core.operands import Operand
from ....formats.lowbit.format import name_of, parsed, problem_for
from ....formats.lowbit.packing import STEP, STRIP, Packing
from ..modules import bound_pass


def as_low_bit(call: Call) -> Call | None:
    problem, (m, n, k) = call.problem, call.sizes
    if problem.op != "awq" or call.device.generation != 90 or m <= NO_COPY_UP_TO_M or n % STRIP or k % STEP:
        return None
    if any(each is None or each.strides[1] != 1 for each in (call.w, call.scale_b, call.zeros)):
        return None
    packing = Packing("int4", math.gcd(problem.group_size, STEP), problem.dtype, True)
    return call._replace(
        problem=problem_for(problem, "int4", packing.depth), w=Operand(torch.uint8, (packing.width(k), 1)),
        scale_b=None, zeros=None, format=name_of(packing, n),
    )  # fmt: skip


def after_repacking(plan: Plan, call: Call, _: Any) -> Plan:
    low_bit, (_, n, k) = as_low_bit(call), call.sizes
    assert low_bit is not None
    layouts, packing = (call.w, call.scale_b, call.zeros, low_bit.w), parsed(low_bit.format)[0]
    repack = bound_pass("layout.repacking.repack", call, *layouts, n, k, call.problem.group_size, packing)

    def repacking(operands: Any) -> torch.Tensor:
        stored = operands.x.new_empty((n // STRIP, packing.width(k)), dtype=torch.uint8)
        repack(operands.w, operands.scale_b, operands.zeros, stored)
        return plan(operands._replace(w=stored))

    return repacking

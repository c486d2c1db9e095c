"""fp8 x fp4 as a low-bit product: the input is widened to bf16 first, and the weights are read as they lie.

That is exact for scales that are powers of two, as DeepGEMM's are. Only the device can tell that of fp32 scales. So
there the general kernel follows, as a grouped product whose groups are all empty unless another scale was seen.
A grouped product must have packed scales.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from ....core.call import Call, Grouping, Plan
from ....core.epilogue import Epilogue
from ....core.operands import Operand
from ....core.problem import BY_ENDS, K_GROUPED, MASKED, Solution
from ..configs import grouped
from ..modules import bound_pass

_BLOCKS_FOR_EACH_UNIT = 3
_SCALE_TYPES = torch.float32, torch.int32
_MOST_OF_GROUPS = 2**30  # elements of an input's buffer, which is copied at its whole size however little is used


def as_low_bit(call: Call) -> Call | None:
    """The call once its input is widened, if it is such a product."""
    problem, blocks, scale_a, scale_b = call.problem, call.problem.blocks, call.scale_a, call.scale_b
    if not (blocks and scale_a and scale_b) or (problem.dtype, problem.wdtype) != ("e4m3fn", "fp4"):
        return None
    if call.grouping and (problem.op == K_GROUPED or _is_checked(call) or math.prod(_shape(call)) > _MOST_OF_GROUPS):
        return None
    is_usual = (call.grouping or problem.batch == 1) and blocks.b_rows == 1
    is_usual = is_usual and not (problem.preshuffled or problem.k % 128)
    is_along_k = problem.b_major == "k" and call.w.has_aligned_rows(problem.k // 2) and call.x.strides[1] == 1
    has_scales = scale_a.dtype in _SCALE_TYPES and scale_b.dtype in _SCALE_TYPES and 1 in scale_b.strides
    if not (call.device.generation == 90 and is_usual and is_along_k and has_scales):
        return None
    if _is_checked(call) and (call.epilogue != Epilogue() or blocks.a_rows > 1):
        return None
    op = problem.op if call.grouping else "lowbit"
    problem = problem._replace(op=op, dtype="bf16", scale=f"none/1x{blocks.b_depth}", a_major="k", s_major="k")
    return call._replace(problem=problem, x=_widened(call), scale_a=None)


def after_widening(plan: Plan, call: Call, prepare: Callable[[Call, Solution], Plan]) -> Plan:
    """`plan`, made for `as_low_bit(call)`, as a plan for the call."""
    if call.grouping:
        return _of_groups(plan, call, call.grouping)
    (m, n, k), count = call.sizes, _BLOCKS_FOR_EACH_UNIT * call.device.cu_num
    ends = Operand(torch.int32, (1,))
    layouts = call.x._replace(dtype=torch.uint8), call.scale_a, call.scale_b, ends, _widened(call)
    widen = bound_pass("layout.widening.widen", call, *layouts, (m, n, k), call.problem.blocks, count)
    again = None
    if _is_checked(call):
        problem = call.problem._replace(op=BY_ENDS, batch=count)
        in_groups = call._replace(problem=problem, has_out=True, grouping=Grouping(ends, m, k, 1, 0))
        *_, params = grouped.defaults(in_groups)
        again = prepare(in_groups, Solution.of("triton", "grouped", **params | {"blocks": 2}))

    def widening(operands: Any) -> torch.Tensor:
        x = operands.x
        values, layout = x.new_empty((m, k), dtype=torch.bfloat16), x.new_empty(count, dtype=torch.int32)
        widen(x, operands.scale_a, operands.scale_b, layout, values)
        y = plan(operands._replace(x=values))
        return again(operands._replace(out=y, layout=layout)) if again else y

    return widening


def _of_groups(plan: Plan, call: Call, grouping: Grouping) -> Plan:
    layouts, shape = (call.x._replace(dtype=torch.uint8), call.scale_a, grouping.layout, _widened(call)), _shape(call)
    widen = bound_pass("layout.widening.widen_groups", call, *layouts, call)

    def widening(operands: Any) -> torch.Tensor:
        values = operands.x.new_empty(shape, dtype=torch.bfloat16)
        widen(operands.x, operands.scale_a, operands.layout, values)
        return plan(operands._replace(x=values))

    return widening


def _shape(call: Call) -> tuple[int, ...]:
    m, _, k = call.sizes
    return (call.problem.batch, m, k) if call.problem.op == MASKED else (m, k)


def _widened(call: Call) -> Operand:
    m, _, k = call.sizes
    return Operand(torch.bfloat16, (k, 1), batch_stride=m * k * (call.problem.op == MASKED))


def _is_checked(call: Call) -> bool:
    return any(each and each.dtype == torch.float32 for each in (call.scale_a, call.scale_b))

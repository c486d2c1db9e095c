"""fp8 x fp4 as a low-bit product: the input is widened to bf16 first, and the weights are read as they lie.

That is exact for scales that are powers of two, as DeepGEMM's are. Only the device can tell that of fp32 scales. So
there the general kernel follows, as a grouped product whose groups are all empty unless another scale was seen.
"""

from collections.abc import Callable
from typing import Any

import torch

from ....core.call import Call, Grouping, Plan
from ....core.epilogue import Epilogue
from ....core.operands import Operand
from ....core.problem import BY_ENDS, Solution
from ..configs import grouped
from ..modules import bound_pass

_BLOCKS_FOR_EACH_UNIT = 3
_SCALE_TYPES = torch.float32, torch.int32


def as_low_bit(call: Call) -> Call | None:
    """The call once its input is widened, if it is such a product."""
    problem, blocks, scale_a, scale_b = call.problem, call.problem.blocks, call.scale_a, call.scale_b
    if not (blocks and scale_a and scale_b) or (problem.dtype, problem.wdtype, problem.op) != ("e4m3fn", "fp4", "gemm"):
        return None
    is_usual = problem.batch == blocks.b_rows == 1 and not (problem.preshuffled or problem.k % 128)
    is_along_k = problem.b_major == "k" and call.w.has_aligned_rows(problem.k // 2) and call.x.strides[1] == 1
    has_scales = scale_a.dtype in _SCALE_TYPES and scale_b.dtype in _SCALE_TYPES and 1 in scale_b.strides
    if not (call.device.generation == 90 and is_usual and is_along_k and has_scales):
        return None
    if _is_checked(call) and (call.epilogue != Epilogue() or blocks.a_rows > 1):
        return None
    problem = problem._replace(op="lowbit", dtype="bf16", scale=f"none/1x{blocks.b_depth}", a_major="k", s_major="k")
    return call._replace(problem=problem, x=Operand(torch.bfloat16, (problem.k, 1)), scale_a=None)


def after_widening(plan: Plan, call: Call, prepare: Callable[[Call, Solution], Plan]) -> Plan:
    """`plan`, made for `as_low_bit(call)`, as a plan for the call."""
    (m, n, k), count = call.sizes, _BLOCKS_FOR_EACH_UNIT * call.device.cu_num
    ends, widened = Operand(torch.int32, (1,)), Operand(torch.bfloat16, (k, 1))
    layouts = call.x._replace(dtype=torch.uint8), call.scale_a, call.scale_b, ends, widened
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


def _is_checked(call: Call) -> bool:
    return any(each and each.dtype == torch.float32 for each in (call.scale_a, call.scale_b))

"""An activation or a residual in two steps, for a kernel that cannot fuse it: fp32 sums, and then one pass."""

import contextlib
import itertools

import torch

from ..core.call import Call, Plan
from ..core.elements import FP8
from ..core.epilogue import Epilogue
from ..core.errors import Declined
from ..core.operands import Operand, Operands
from ..core.scratch import Pool
from .plans import launching_plan
from .triton.modules import MAX_SIZE, bound, cannot_run, kernels


def sums_of(call: Call) -> Call:
    """The first step: the product with its operands' own scales, and no more."""
    problem = call.problem._replace(outdtype="fp32", bias=False)
    return call._replace(
        problem=problem, shape=(*call.shape[:-1], problem.n), y=Operand(torch.float32, (problem.n, 1)),
        epilogue=Epilogue(), has_out=False,
    )  # fmt: skip


def finished(plan: Plan, call: Call) -> Plan:
    """`plan`, made for `sums_of(call)`, as a plan for the call."""
    finish = _by_torch(call)
    if _suits_triton(call):
        with contextlib.suppress(Declined):
            finish = _by_triton(call)

    def in_two_steps(operands: Operands) -> torch.Tensor:
        bare = operands._replace(bias=None, otype=torch.float32, scale_c=None, out=None, residual=None, activation="")
        return finish(operands._replace(x=plan(bare)))

    return in_two_steps


def _suits_triton(call: Call) -> bool:
    result = call.problem.outdtype
    if call.place.type != "cuda" or (result in FP8 and not call.device.multiplies_fp8(result)):
        return False
    return max(call.sizes) <= MAX_SIZE and not cannot_run(call.device, call.place, call.y.dtype)


def _by_triton(call: Call) -> Plan:
    """The second step's plans take the sums as `x`."""
    run = bound(kernels("layout.finishing").finish(call).rounding_as(call), call.device, call.place)
    return launching_plan(Pool("triton"), call, run)


def _by_torch(call: Call) -> Plan:
    # A CPU takes the last elements of a tensor, or of a thread's share, through another form of an activation.
    is_by_rows = call.launches.is_invariant and call.epilogue.activation and call.place.type == "cpu"

    def row_by_row(sums: torch.Tensor, operands: Operands, dtype: torch.dtype) -> torch.Tensor:
        y = sums.new_empty(call.shape, dtype=dtype)
        for row in itertools.product(*map(range, call.shape[:-1])):
            residual = None if operands.residual is None else operands.residual[row]
            y[row] = call.epilogue.apply(sums[row], operands._replace(residual=residual), dtype)
        return y

    def finish(operands: Operands) -> torch.Tensor:
        residual = None if operands.residual is None else operands.residual.reshape(call.shape)
        rest = operands._replace(scale_a=None, scale_b=None, residual=residual)
        y = (row_by_row if is_by_rows else call.epilogue.apply)(operands.x, rest, call.y.dtype)
        return y if operands.out is None else operands.out.copy_(y.view(operands.out.shape))

    return finish

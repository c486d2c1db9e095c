"""Plain torch operations. This back end serves every valid call on every device."""

import functools
from typing import Any

import torch
from torch.nn.functional import linear

from ...core.backend import Backend, Parameters
from ...core.call import BATCHES, NO_COPY_UP_TO_M, Call, Plan
from ...core.elements import STORED_TYPES
from ...core.epilogue import ADDEND, FACTORS
from ...core.errors import Declined
from ...core.operands import Operand, Operands
from ...core.problem import Solution
from ...formats import Format, dequantized, format_of
from ..finishing import finished, sums_of
from ..passes.weights import dequantizers
from ..plans import as_described, matrix_plan
from .captured import safe_to_capture, taking_turns
from .groups import grouped_plan
from .ordered import ordered_sums
from .sums import fp32_sums, summing_plan, widened_sums

# default: torch's own product where that honours the call, and otherwise `fp32`.
# fp32:    sums in fp32 whatever the operands, then scales, adds the bias and rounds.
# swap:    `w @ x.T`, which some libraries block better when M is small.
# ordered: as `fp32`, in an order that does not depend on M. It is for batch invariance, and never the fastest.
_KERNELS = ("default", "fp32", "swap", "swap_fp32")
_FUSED = dequantizers()
ORDERED = Solution("torch", "ordered")


class TorchOps(Backend):
    name = "torch"

    def parameters(self, kernel: str) -> Parameters | None:
        return {} if kernel in (*_KERNELS, ORDERED.kernel) else None

    def declines(self, call: Call) -> str | None:
        return None

    def candidates(self, call: Call) -> list[Solution]:
        if call.grouping:  # On a GPU its loop over the groups is only a last resort.
            return [] if call.place.type == "cuda" else [self.default(call)]
        if call.place.type == "cuda":
            # Such a row would copy the weights on every call. Only packed weights at large M can repay that.
            is_repaid = call.problem.is_packed and call.problem.m > NO_COPY_UP_TO_M
            return [self.default(call)] if is_repaid or not call.problem.is_encoded else []
        native = is_native(call) and not call.features and call.x.dtype != torch.float32
        kernels = _KERNELS if native else ("default", "swap_fp32")
        return [Solution(self.name, kernel) for kernel in kernels]

    def default(self, call: Call) -> Solution:
        return Solution(self.name)

    def prepare(self, call: Call, solution: Solution) -> Plan:
        if 0 in call.shape:
            return lambda given: given.x.new_empty(call.shape, dtype=call.y.dtype) if given.out is None else given.out
        if call.epilogue.has_tail:
            return finished(self.prepare(sums_of(call), solution), call)
        if stored := format_of(call.problem):
            plan, name = self.prepare(_dequantized(call, stored), solution), call.format or stored.name
            return lambda operands: plan(dequantized(operands._replace(format=name), _FUSED))
        if solution == ORDERED:
            sums = functools.partial(widened_sums, call, ordered_sums)
            return taking_turns(grouped_plan(call, sums) if call.grouping else summing_plan(call, sums), call)
        if call.grouping:
            if solution.kernel != "default":
                raise Declined(f"the {solution.kernel} kernel does not take groups")
            return safe_to_capture(grouped_plan(call, fp32_sums(call)), call)
        return safe_to_capture(_dense_plan(call, solution.kernel), call)


def _dense_plan(call: Call, kernel: str) -> Plan:
    if kernel == "swap":
        if not is_native(call) or call.features:
            raise Declined("the swap kernel takes only a linear layer with no scales and no second dtype")
        return matrix_plan(call, _swapped)
    if kernel == "default" and is_native(call):
        return _general_plan(call) if call.features else _native_plan(call)
    sums = fp32_sums(call)
    return summing_plan(call, (lambda x, w: sums(w, x).mT.contiguous()) if kernel == "swap_fp32" else sums)


def _dequantized(call: Call, stored: Format) -> Call:
    """The call once its weights are a new dense matrix."""
    problem, scale_b = stored.plain(call.problem), None if call.problem.is_packed else call.scale_b
    if stored.keeps_row_scales(call.format):
        problem, scale_b = problem._replace(scale="row"), Operand(torch.float32, (1,))
    w = Operand(STORED_TYPES[problem.wdtype], (problem.k, 1) if problem.b_major == "k" else (1, problem.n))
    w = w._replace(batch_stride=problem.n * problem.k * (problem.batch > 1))
    return call._replace(problem=problem, w=w, scale_b=scale_b, zeros=None, format="")


def is_native(call: Call) -> bool:
    """Whether one of torch's products computes exactly this call."""
    dtype = call.x.dtype
    return (
        dtype.itemsize > 1
        and call.features <= {BATCHES, ADDEND, FACTORS}
        and call.y.dtype == dtype
        and all(each.dtype == dtype for each in (call.epilogue.bias, call.epilogue.addend) if each)
        and not any(call.scales)
        and call.problem.k > 0
        and call.fits_blas
        and not may_round_twice(call)
    )


def may_round_twice(call: Call) -> bool:
    """On older NVIDIA cards, or unless all rows lie on 16 bytes, torch's 16-bit product takes older cuBLAS kernels.

    Those may add the parts of a split K, or the bias, in 16 bits. Only a global setting would forbid it.
    Whatever the alignment, an addend with a beta of 1 is added to a product that is already rounded.
    """
    if call.torch_sums_in_fp16:
        return True
    if not call.device.is_nvidia or call.x.dtype.itemsize != 2:
        return False
    if not call.device.blas_rounds_once:
        return True
    m, n, k = call.problem[:3]
    for operand, rows in ((call.x, m), (call.w, n)):
        transposed = operand.transposed
        if not ((operand.has_aligned_rows(k) and k % 8 == 0) or (transposed.has_aligned_rows(rows) and rows % 8 == 0)):
            return True
    if call.epilogue.addend or (call.features and not call.y.has_aligned_rows(n)):
        return True
    return n % 8 != 0 or (
        call.epilogue.bias is not None and not (call.epilogue.bias.aligned and call.epilogue.bias.strides == (1,))
    )


def linear_plan(operands: Operands) -> torch.Tensor:
    return linear(operands.x, operands.w, operands.bias)


def _native_plan(call: Call) -> Plan:
    (m, n, k), bias = call.problem[:3], call.epilogue.bias
    rank, has_dense_bias = len(call.shape), bias is None or bias.strides == (1,)

    def into_out(operands: Any) -> torch.Tensor:
        x, w, y = operands.x.view(m, k), operands.w.t(), operands.out.view(m, n)
        if bias is None:
            torch.mm(x, w, out=y)
        else:
            torch.addmm(operands.bias, x, w, out=y)
        return operands.out

    if call.has_out and (call.y.has_aligned_rows(n) or (call.y.aligned and call.y.strides == (n, 1))):
        return into_out
    # On any other input, `F.linear` may round the product first and then add the bias.
    if not call.has_out and (rank == 2 or (rank > 2 and call.x.strides == (k, 1) and has_dense_bias)):
        return linear_plan
    return matrix_plan(call, lambda x, operands: linear(x, operands.w, operands.bias))


def _swapped(x: torch.Tensor, operands: Operands) -> torch.Tensor:
    _, w, bias = operands[:3]
    y = torch.mm(w, x.t()) if bias is None else torch.addmm(bias[:, None], w, x.t())
    return y.t().contiguous()


def _general_plan(call: Call) -> Plan:
    (m, n, k), addend = call.problem[:3], call.epilogue.addend
    multiply_add = torch.addmm if call.problem.batch == 1 else torch.baddbmm

    def plan(operands: Any) -> torch.Tensor:
        y = operands.x.new_empty(call.shape) if operands.out is None else operands.out
        target = start = as_described(y, call, call.y, m, n)
        if addend and operands.addend.data_ptr() != y.data_ptr():
            start = as_described(operands.addend, call, addend, m, n)
        x, w = as_described(operands.x, call, call.x, m, k), as_described(operands.w, call, call.w, n, k)
        multiply_add(start, x, w.mT, beta=operands.beta if addend else 0, alpha=operands.alpha, out=target)
        return y

    return plan

"""Plain torch operations. This back end serves every valid call on every device."""

from typing import Any

import torch
from torch.nn.functional import linear

from ...core.backend import Backend, Parameters
from ...core.call import ADDEND, BATCHES, FACTORS, NO_COPY_UP_TO_M, Call, Operand, Plan
from ...core.errors import Declined
from ...core.problem import Problem, Solution
from ...formats.shuffled import unshuffled
from ..passes.awq import dequantize
from ..plans import as_described, matrix_plan
from .groups import grouped_plan
from .sums import summing_plan

# default: torch's own product where that honours the call, and otherwise `fp32`.
# fp32:    sums in fp32 whatever the operands, then scales, adds the bias and rounds.
# swap:    `w @ x.T`, which some libraries block better when M is small.
_KERNELS = ("default", "fp32", "swap", "swap_fp32")


class TorchOps(Backend):
    name = "torch"

    def parameters(self, kernel: str) -> Parameters | None:
        return {} if kernel in _KERNELS else None

    def declines(self, call: Call) -> str | None:
        return None

    def candidates(self, call: Call) -> list[Solution]:
        if call.grouping:  # On a GPU its loop over the groups is only a last resort.
            return [] if call.place.type == "cuda" else [self.default(call)]
        if call.place.type == "cuda":
            # Such a row would copy the weights on every call. Only AWQ at large M can repay that.
            is_repaid = call.problem.op == "awq" and call.problem.m > NO_COPY_UP_TO_M
            return [self.default(call)] if is_repaid or not call.problem.is_encoded else []
        native = is_native(call) and not call.features and call.x.dtype != torch.float32
        kernels = _KERNELS if native else ("default", "swap_fp32")
        return [Solution(self.name, kernel) for kernel in kernels]

    def default(self, call: Call) -> Solution:
        return Solution(self.name)

    def prepare(self, call: Call, solution: Solution) -> Plan:
        if 0 in call.shape:
            return lambda x, *rest: x.new_empty(call.shape, dtype=call.y.dtype) if rest[5] is None else rest[5]
        if call.grouping:
            if solution.kernel != "default":
                raise Declined(f"the {solution.kernel} kernel does not take groups")
            return grouped_plan(call, call.grouping)
        if call.problem.preshuffled:
            plain = call._replace(problem=call.problem._replace(preshuffled=False), w=call.w._replace(aligned=True))
            plan = self.prepare(plain, solution)
            return lambda x, w, *rest: plan(x, unshuffled(w), *rest)
        if call.problem.op == "awq":
            plan = self.prepare(dequantized(call), solution)
            return lambda x, w, bias, a, scales, c, out, zeros: plan(
                x, dequantize(w, scales, zeros).t(), bias, None, None, None, out
            )
        if solution.kernel == "swap":
            if not is_native(call) or call.features:
                raise Declined("the swap kernel takes only a linear layer with no scales and no second dtype")
            return matrix_plan(call, _swapped)
        if solution.kernel == "default" and is_native(call):
            return _general_plan(call) if call.features else _native_plan(call)
        return summing_plan(call, solution.kernel == "swap_fp32")


def dequantized(call: Call) -> Call:
    """An AWQ call as it is once the weights are a dense `[K, N]` matrix."""
    m, n, k, dtype, _, outdtype, bias, _, a_major = call.problem[:9]
    problem = Problem(m, n, k, dtype, dtype, outdtype, bias, a_major=a_major, b_major="mn")
    return call._replace(problem=problem, w=Operand(call.x.dtype, (1, n)), scale_b=None, zeros=None)


def is_native(call: Call) -> bool:
    """Whether one of torch's products computes exactly this call."""
    dtype = call.x.dtype
    return (
        dtype.itemsize > 1
        and call.features <= {BATCHES, ADDEND, FACTORS}
        and call.y.dtype == dtype
        and (call.added is None or call.added.dtype == dtype)
        and not any(call.scales)
        and call.problem.k > 0
        and call.fits_blas
        and not may_round_twice(call)
    )


def may_round_twice(call: Call) -> bool:
    """Unless all its rows lie on 16 bytes, torch's 16-bit product on NVIDIA falls to older cuBLAS kernels.

    Those may add the parts of a split K, or the bias, in 16 bits. Only a global setting would forbid it.
    Whatever the alignment, an addend with a beta of 1 is added to a product that is already rounded.
    """
    if not call.device.is_nvidia or call.x.dtype.itemsize != 2:
        return False
    m, n, k = call.problem[:3]
    for operand, rows in ((call.x, m), (call.w, n)):
        transposed = operand.transposed
        if not ((operand.has_aligned_rows(k) and k % 8 == 0) or (transposed.has_aligned_rows(rows) and rows % 8 == 0)):
            return True
    if call.addend or (call.features and not call.y.has_aligned_rows(n)):
        return True
    return n % 8 != 0 or (call.bias is not None and not (call.bias.aligned and call.bias.strides == (1,)))


def linear_plan(x: torch.Tensor, w: torch.Tensor, bias: Any, *unused: None) -> torch.Tensor:
    return linear(x, w, bias)


def _native_plan(call: Call) -> Plan:
    m, n, k = call.problem[:3]
    rank, has_dense_bias = len(call.shape), call.bias is None or call.bias.strides == (1,)

    def into_out(x: Any, w: Any, bias: Any, a: Any, b: Any, c: Any, out: Any, extra: None = None) -> torch.Tensor:
        if bias is None:
            torch.mm(x.view(m, k), w.t(), out=out.view(m, n))
        else:
            torch.addmm(bias, x.view(m, k), w.t(), out=out.view(m, n))
        return out

    if call.has_out and (call.y.has_aligned_rows(n) or (call.y.aligned and call.y.strides == (n, 1))):
        return into_out
    # On any other input, `F.linear` may round the product first and then add the bias.
    if not call.has_out and (rank == 2 or (rank == 3 and call.x.strides == (k, 1) and has_dense_bias)):
        return linear_plan
    return matrix_plan(call, lambda x, w, bias, *scales: linear(x, w, bias))


def _swapped(x: torch.Tensor, w: torch.Tensor, bias: Any, *scales: None) -> torch.Tensor:
    y = torch.mm(w, x.t()) if bias is None else torch.addmm(bias[:, None], w, x.t())
    return y.t().contiguous()


def _general_plan(call: Call) -> Plan:
    m, n, k = call.problem[:3]
    multiply_add = torch.addmm if call.problem.batch == 1 else torch.baddbmm

    def plan(x: Any, w: Any, addend: Any, a: Any, b: Any, c: Any, out: Any, factors: Any) -> torch.Tensor:
        alpha, beta = factors or (1, 1)
        y = x.new_empty(call.shape) if out is None else out
        target = start = as_described(y, call, call.y, m, n)
        if call.addend and addend.data_ptr() != y.data_ptr():
            start = as_described(addend, call, call.addend, m, n)
        x, w = as_described(x, call, call.x, m, k), as_described(w, call, call.w, n, k)
        multiply_add(start, x, w.mT, beta=beta if call.addend else 0, alpha=alpha, out=target)
        return y  # type: ignore[no-any-return]

    return plan

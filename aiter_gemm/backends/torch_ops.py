"""Plain torch operations. This back end serves every valid call on every device."""

import functools
from typing import Any

import torch
from torch.nn.functional import linear

from ..core.backend import Backend, bad_parameters
from ..core.call import Call, Plan
from ..core.errors import Declined
from ..core.problem import Solution
from ..core.scratch import in_new_thread
from ..core.settings import reduces_fp32_precision
from ..core.shuffle import unshuffled
from .plans import finish, matrix_plan

# default: torch's own product where that honours the call, and otherwise `fp32`.
# fp32:    sums in fp32 whatever the operands, then scales, adds the bias and rounds.
# swap:    `w @ x.T`, which some libraries block better when M is small.
_KERNELS = ("default", "fp32", "swap", "swap_fp32")
_CHUNK_ELEMENTS = 2**26
_HAS_MM_DTYPE = "dtype" in torch.ops.aten.mm.overloads()
_widening: dict[tuple[torch.device, torch.dtype], bool] = {}


class TorchOps(Backend):
    name = "torch"

    def invalid(self, solution: Solution) -> str | None:
        if solution.kernel not in _KERNELS:
            return f"torch has no kernel {solution.kernel!r}"
        return bad_parameters(solution, {})

    def declines(self, call: Call) -> str | None:
        return None

    def candidates(self, call: Call) -> list[Solution]:
        if call.place.type == "cuda":
            # A row for shuffled weights would copy them on every call.
            return [] if call.problem.preshuffled else [self.default(call)]
        native = _is_native(call) and call.x.dtype != torch.float32
        kernels = _KERNELS if native else ("default", "swap_fp32")
        return [Solution(self.name, kernel) for kernel in kernels]

    def default(self, call: Call) -> Solution:
        return Solution(self.name)

    def prepare(self, call: Call, solution: Solution) -> Plan:
        if 0 in call.shape:
            return lambda x, w, bias, a, b, c, out: x.new_empty(call.shape, dtype=call.y.dtype) if out is None else out
        if call.problem.preshuffled:
            plain = call._replace(problem=call.problem._replace(preshuffled=False), w=call.w._replace(aligned=True))
            plan = self.prepare(plain, solution)
            return lambda x, w, bias, a, b, c, out: plan(x, unshuffled(w), bias, a, b, c, out)
        if solution.kernel == "swap":
            if not _is_native(call):
                raise Declined("the swap kernel takes no scales and no second dtype")
            return matrix_plan(call, _swapped)
        if solution.kernel == "default" and _is_native(call):
            return _native_plan(call)
        return matrix_plan(call, functools.partial(_in_fp32, call, solution.kernel == "swap_fp32", _mm_widens(call)))


def _is_native(call: Call) -> bool:
    """Whether `F.linear` computes exactly this call."""
    dtype = call.x.dtype
    return (
        dtype.itemsize > 1
        and call.y.dtype == dtype
        and (call.bias is None or call.bias.dtype == dtype)
        and not any(call.scales)
        and call.problem.k > 0
        and call.fits_blas
        and not may_round_twice(call)
    )


def may_round_twice(call: Call) -> bool:
    """Unless all its rows lie on 16 bytes, torch's 16-bit product on NVIDIA falls to older cuBLAS kernels.

    Those may add the parts of a split K, or the bias, in 16 bits. Only a global setting would forbid it.
    """
    if not call.device.is_nvidia or call.x.dtype.itemsize != 2:
        return False
    m, n, k = call.problem[:3]
    for operand, rows in ((call.x, m), (call.w, n)):
        transposed = operand._replace(strides=operand.strides[::-1])
        if not ((operand.has_aligned_rows(k) and k % 8 == 0) or (transposed.has_aligned_rows(rows) and rows % 8 == 0)):
            return True
    return n % 8 != 0 or (call.bias is not None and not (call.bias.aligned and call.bias.strides == (1,)))


def linear_plan(x: torch.Tensor, w: torch.Tensor, bias: Any, *unused: None) -> torch.Tensor:
    return linear(x, w, bias)


def _native_plan(call: Call) -> Plan:
    m, n, k = call.problem[:3]
    rank = len(call.shape)

    def into_out(x: torch.Tensor, w: torch.Tensor, bias: Any, a: Any, b: Any, c: Any, out: Any) -> torch.Tensor:
        if bias is None:
            torch.mm(x.view(m, k), w.t(), out=out.view(m, n))
        else:
            torch.addmm(bias, x.view(m, k), w.t(), out=out.view(m, n))
        return out

    if call.has_out and call.y.aligned and call.y.strides == (n, 1):
        return into_out
    # On any other input, `F.linear` may round the product first and then add the bias.
    if not call.has_out and (rank == 2 or (rank == 3 and call.x.strides == (k, 1))):
        return linear_plan
    return matrix_plan(call, lambda x, w, bias, *scales: linear(x, w, bias))


def _swapped(x: torch.Tensor, w: torch.Tensor, bias: Any, *scales: None) -> torch.Tensor:
    y = torch.mm(w, x.t()) if bias is None else torch.addmm(bias[:, None], w, x.t())
    return y.t().contiguous()


def _in_fp32(
    call: Call, swap: bool, widens: bool, x: torch.Tensor, w: torch.Tensor, bias: Any, *scales: Any
) -> torch.Tensor:
    """Works in blocks, so that the widened copies stay small however large the operands are."""
    m, n, k = call.problem[:3]
    columns = min(n, max(1, _CHUNK_ELEMENTS // max(k, 1)))
    rows = min(m, max(1, _CHUNK_ELEMENTS // max(k, columns)))

    def block(x: torch.Tensor, w: torch.Tensor, bias: Any) -> torch.Tensor:
        sums = _sums(call, widens, w, x).t().contiguous() if swap else _sums(call, widens, x, w)
        return finish(sums, bias, scales[0], scales[1], scales[2], call.y.dtype)

    if (rows, columns) == (m, n):
        return block(x, w, bias)
    y = x.new_empty((m, n), dtype=call.y.dtype)
    for j in range(0, n, columns):
        for i in range(0, m, rows):
            part = slice(j, j + columns)
            y[i : i + rows, part] = block(x[i : i + rows], w[part], None if bias is None else bias[part])
    return y


def _sums(call: Call, widens: bool, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if not call.fits_blas:
        a, b = (operand.clone(memory_format=torch.contiguous_format) for operand in (a, b))
    if widens:
        if a.dtype.itemsize == 1:
            a, b = a.bfloat16(), b.bfloat16()  # exact
        return torch.mm(a, b.t(), out_dtype=torch.float32)
    # A CPU that is allowed to would cut fp32 operands to bf16, which holds every type here but fp16.
    if a.dtype == torch.float16 and a.is_cpu and reduces_fp32_precision("cpu"):
        return torch.mm(a.double(), b.double().t()).float()
    return torch.mm(a.float(), b.float().t())


def _mm_widens(call: Call) -> bool:
    """Whether `torch.mm` can give 16-bit operands an fp32 result."""
    if not (_HAS_MM_DTYPE and call.problem.k and call.x.dtype != torch.float32):
        return False
    if not call.device.is_amd:
        return call.device.generation >= 80
    # On ROCm that depends on the build and the card, so it is tried.
    key = call.place, torch.float16 if call.x.dtype == torch.float16 else torch.bfloat16
    with torch.cuda.device(call.place):
        if key not in _widening and not torch.cuda.is_current_stream_capturing():
            _widening[key] = in_new_thread(lambda: _tries_to_widen(*key))
    return _widening.get(key, False)


def _tries_to_widen(place: torch.device, dtype: torch.dtype) -> bool:
    """The sums are 2049, which neither 16-bit type holds."""
    try:
        x = torch.zeros((16, 64), dtype=dtype, device=place)
        x[:, 0], x[:, 1] = 2048, 1
        return bool((torch.mm(x, torch.ones_like(x).t(), out_dtype=torch.float32) == 2049).all())
    except RuntimeError:
        return False

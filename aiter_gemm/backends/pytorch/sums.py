"""Any product in plain torch operations: widen the operands, sum in fp32, then scale, add and round."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.call import NO_COPY_UP_TO_M, Call, Plan
from ...core.operands import Operand, Operands
from ...core.settings import reduces_fp32_precision
from ...core.threads import in_new_thread
from ...formats.blocks import dequantize
from ..plans import as_described
from .dequantize import bf16_terms, in_bf16

Sums = Callable[[Tensor, Tensor], Tensor]  # `a @ b.mT`, of matrices or batches
CHUNK_ELEMENTS = 2**26
_CACHED_ELEMENTS = 2**20  # Widened weights then stay in a CPU's cache, which makes one row up to ten times as fast.
_widening: dict[tuple[torch.device, torch.dtype, bool], bool] = {}


def summing_plan(call: Call, sums_of: Sums) -> Plan:
    """Works in blocks, so that the widened copies stay small however large the operands are."""
    problem = call.problem
    m, n, k = problem[:3]
    is_cached = call.place.type == "cpu" and m <= NO_COPY_UP_TO_M and not call.launches.is_invariant
    weights = min(CHUNK_ELEMENTS, _CACHED_ELEMENTS) if is_cached else CHUNK_ELEMENTS
    columns = min(n, max(2, weights // max(k, 1) // 2 * 2))  # Even, so that no pair of fp4 values is cut.
    rows = min(m, max(2, CHUNK_ELEMENTS // max(k, columns) // 2 * 2))
    batches = min(problem.batch, max(1, CHUNK_ELEMENTS // max(rows * k, columns * k, rows * columns)))
    pieces = list(itertools.product(*map(cut, (problem.batch, n, m), (batches, columns, rows))))

    def piece(operands: Any, g: slice, j: slice, i: slice) -> Tensor:
        x, w, a, b = operands.x, operands.w, operands.scale_a, operands.scale_b
        if blocks := problem.blocks:
            x = x.flatten(0, -2) if problem.batch == 1 else x
            x, w, a, b = (of_batch(each, g) for each in (x, w, a, b))
            x = dequantize(x, a, i, k, *blocks[:2], problem.a_major if problem.dtype == "fp4" else None)
            w = dequantize(w, b, j, k, *blocks[2:], problem.b_major if problem.wdtype == "fp4" else None)
            a = b = None
        else:
            x, w = as_described(x, call, call.x, m, k), as_described(w, call, call.w, n, k)
            x, w = (x[i], w[j]) if problem.batch == 1 else (x[g, i], w[g, j])
            a = vector(a, call.scale_a, g, i).mT if call.scale_a and call.scale_a.strides else a
            b = vector(b, call.scale_b, g, j) if call.scale_b and call.scale_b.strides else b
        bias = vector(operands.bias, call.epilogue.bias, g, j) if call.epilogue.bias else None
        addend = part(operands.addend, call.epilogue.addend, g, j, i) if call.epilogue.addend else None
        rest = operands._replace(scale_a=a, scale_b=b, bias=bias, addend=addend)
        if addend is not None and call.launches.is_invariant:  # A CPU fuses this product for only some elements.
            rest = rest._replace(addend=addend.float() * operands.beta, beta=1.0)
        return call.epilogue.apply(sums_of(x, w), rest, call.y.dtype)

    def of_batch(tensor: Tensor, g: slice) -> Tensor:
        return tensor if tensor.dim() != 3 else tensor[g] if problem.batch > 1 else tensor[0]

    def vector(tensor: Tensor, laid_out: Operand, g: slice, span: slice) -> Tensor:
        """As a row, or a batch of rows."""
        if problem.batch == 1:
            return tensor.reshape(1, -1)[:, span]
        strides = laid_out.batch_stride, 0, *laid_out.strides
        return tensor.as_strided((problem.batch, 1, span.stop), strides)[g, :, span]

    def part(tensor: Tensor, laid_out: Operand, g: slice, j: slice, i: slice) -> Tensor:
        whole = as_described(tensor, call, laid_out, m, n)
        return whole[i, j] if problem.batch == 1 else whole[g, i, j]

    def plan(operands: Operands) -> Tensor:
        if len(pieces) == 1 and operands.out is None:
            # Autograd restricts in-place changes to a view, and the other routes do not return one.
            return piece(operands, *pieces[0]).view(call.shape).detach()
        y = operands.x.new_empty(call.shape, dtype=call.y.dtype) if operands.out is None else operands.out
        for where in pieces:
            part(y, call.y, *where).copy_(piece(operands, *where))
        return y

    return plan


def cut(size: int, length: int) -> list[slice]:
    return [slice(start, min(start + length, size)) for start in range(0, size, length)]


def fp32_sums(call: Call) -> Sums:
    widens = _mm_widens(call)

    def sums(a: Tensor, b: Tensor) -> Tensor:
        if not call.fits_blas:
            a, b = (operand.clone(memory_format=torch.contiguous_format) for operand in (a, b))
        multiply: Any = torch.mm if a.dim() == 2 else torch.bmm
        if not widens:
            return widened_sums(call, lambda a, b: multiply(a, b.mT), a, b)
        if call.problem.blocks:
            a, b = in_bf16(a, bf16_terms(call), False), in_bf16(b, bf16_terms(call), True)
        elif a.dtype.itemsize == 1:
            a, b = a.bfloat16(), b.bfloat16()  # exact
        return multiply(a, b.mT, out_dtype=torch.float32)

    return sums


def widened_sums(call: Call, sums_of: Sums, a: Tensor, b: Tensor) -> Tensor:
    # Where torch is allowed to, it cuts fp32 operands to bf16 or TF32. The first holds every type here but fp16,
    # and neither holds a scaled value.
    may_be_cut = call.problem.blocks or (a.dtype == torch.float16 and a.is_cpu)
    if a.dtype == torch.int8 or (may_be_cut and reduces_fp32_precision(a.device.type)):
        return sums_of(a.double(), b.double()).float()
    return sums_of(a.float(), b.float())


def _mm_widens(call: Call) -> bool:
    """Whether to multiply in 16 bits, with an fp32 result."""
    if call.problem.blocks:  # For a few rows, making the terms takes longer than a product in fp32.
        is_suited = bf16_terms(call) > 0 and call.sizes[0] > NO_COPY_UP_TO_M
    else:
        is_suited = call.x.dtype not in (torch.float32, torch.int8)
    if not (is_suited and call.problem.k) or call.torch_sums_in_fp16:
        return False
    if not call.device.is_amd:
        return call.device.generation >= 80
    # On ROCm that depends on the build and the card, so it is tried.
    key = call.place, torch.float16 if call.x.dtype == torch.float16 else torch.bfloat16, call.problem.batch > 1
    with torch.cuda.device(call.place):
        if key not in _widening and not torch.cuda.is_current_stream_capturing():
            _widening[key] = in_new_thread(lambda: _tries_to_widen(*key))
    return _widening.get(key, False)


def _tries_to_widen(place: torch.device, dtype: torch.dtype, is_batched: bool) -> bool:
    """The sums are 2049, which neither 16-bit type holds."""
    try:
        x = torch.zeros((2, 16, 64) if is_batched else (16, 64), dtype=dtype, device=place)
        x[..., 0], x[..., 1] = 2048, 1
        multiply: Any = torch.bmm if is_batched else torch.mm
        return bool((multiply(x, torch.ones_like(x).mT, out_dtype=torch.float32) == 2049).all())
    except RuntimeError:
        return False

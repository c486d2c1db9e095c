"""From tensors to a `Call`, and the copies that let a plan for matrices serve any tensors."""

import itertools
import math
from typing import Any

import torch

from ..core.call import ALIGNMENT, Call, Operand, Plan
from ..core.device import identify
from ..core.elements import FP8, NAMES
from ..core.problem import Problem
from ..core.settings import reduces_fp32_precision
from .arguments import check


def describe(inp: Any, weights: Any, bias: Any, otype: Any, scale_a: Any, scale_b: Any, scale_c: Any, out: Any) -> Call:
    """An `inp` or `out` whose leading dimensions do not collapse into rows is described as its dense copy."""
    otype = check(inp, weights, bias, otype, scale_a, scale_b, scale_c, out)
    n, k = weights.shape
    if (
        out is not None
        and out.numel()
        and (0, True) in zip(out.stride(), (size > 1 for size in out.shape), strict=True)
    ):
        raise ValueError(f"out has strides {out.stride()}, so its elements share memory; expected distinct ones")
    x = _matrix(inp) or Operand(inp.dtype, (k, 1))
    w = _matrix(weights) or Operand(weights.dtype, (k, 1))
    y = None if out is None else _output_matrix(out)
    dtype = NAMES[inp.dtype]
    scales = [None if each is None else Operand(each.dtype, (), _aligned(each)) for each in (scale_a, scale_b, scale_c)]
    problem = Problem(
        math.prod(inp.shape[:-1]), n, k, dtype, dtype, NAMES[otype],
        bias=bias is not None,
        scale="tensor" if dtype in FP8 or any(scales) else "none",
        a_major=_major(x), b_major=_major(w),
        tf32=dtype == "fp32" and inp.is_cuda and reduces_fp32_precision("cuda"),
        preshuffled=bool(getattr(weights, "is_shuffled", False)),
    )  # fmt: skip
    return Call(
        problem, identify(inp.device), inp.device, (*inp.shape[:-1], n), x, w, y or Operand(otype, (n, 1)),
        None if bias is None else Operand(bias.dtype, (bias.stride(0) if n > 1 else 1,), _aligned(bias)),
        scales[0], scales[1], scales[2], has_out=y is not None,
    )  # fmt: skip


def adapt(plan: Plan, inp: torch.Tensor, out: torch.Tensor | None) -> Plan:
    """`plan`, made for `describe`'s call, as a plan for tensors laid out like these."""
    matrix = _matrix(inp)
    copy_input, copy_output = matrix is None, out is not None and _output_matrix(out) is None
    # torch picks its kernel by the row stride even of a single row, so that must be as described too.
    restride = matrix is not None and inp.dim() == 2 and len(inp) == 1 and inp.stride() != matrix.strides
    if not (copy_input or copy_output or restride):
        return plan
    strides = matrix.strides if matrix else ()

    def adapted(x: torch.Tensor, w: torch.Tensor, bias: Any, a: Any, b: Any, c: Any, out: Any) -> torch.Tensor:
        if copy_input:
            x = x.clone(memory_format=torch.contiguous_format)
        elif restride:
            x = x.as_strided(x.shape, strides)
        return out.copy_(plan(x, w, bias, a, b, c, None)) if copy_output else plan(x, w, bias, a, b, c, out)

    return adapted


def may_overlap(out: torch.Tensor, *others: torch.Tensor | None) -> bool:
    first, last = out.data_ptr(), _end(out)
    return any(other is not None and other.data_ptr() < last and first < _end(other) for other in others)


def _end(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.data_ptr() + tensor.nbytes
    return tensor.data_ptr() + span(tensor) * tensor.element_size()


def span(tensor: torch.Tensor) -> int:
    """Elements from the first to the last of a tensor that is not empty, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _matrix(tensor: torch.Tensor) -> Operand | None:
    """The tensor as rows and columns, or None if that takes a copy.

    The stride of a dimension of size 1 is arbitrary, and is replaced by the dense one.
    """
    width = tensor.shape[-1]
    leading = [(size, stride) for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size != 1]
    if tensor.numel() == 0:
        return Operand(tensor.dtype, (width, 1))
    if any(outer != size * stride for (_, outer), (size, stride) in itertools.pairwise(leading)):
        return None
    column = tensor.stride(-1) if width > 1 else 1
    return Operand(tensor.dtype, (leading[-1][1] if leading else width * column, column), _aligned(tensor))


def _major(matrix: Operand) -> str:
    return "mn" if matrix.strides[0] == 1 and matrix.strides[1] != 1 else "k"


def _aligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % ALIGNMENT == 0


def _output_matrix(out: torch.Tensor) -> Operand | None:
    """As `_matrix`, but rows and columns must not interleave, or two blocks might write one element."""
    reach = 0
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride <= reach:
            return None
        reach += (size - 1) * stride
    return _matrix(out)

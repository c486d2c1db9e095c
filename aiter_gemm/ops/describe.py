"""From operands to a `Call`, and the copies that let a plan for matrices serve any tensors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..core.call import ALIGNMENT, Call, Grouping, Operand, Plan
from ..core.device import identify
from ..core.elements import FP8, NAMES, cdiv
from ..core.operands import AWQ, Groups, Operands
from ..core.problem import K_GROUPED, Problem
from ..core.settings import reduces_fp32_precision
from .arguments import check


def describe(inp: Any, weights: Any, bias: Any, otype: Any, scale_a: Any, scale_b: Any, scale_c: Any, out: Any) -> Call:
    """The call for the arguments of `tgemm.mm`, which this checks."""
    otype = check(inp, weights, bias, otype, scale_a, scale_b, scale_c, out)
    is_shuffled = bool(getattr(weights, "is_shuffled", False))
    return call_of(Operands(inp, weights, bias, otype, scale_a, scale_b, scale_c, out, shuffled=is_shuffled))


def call_of(operands: Operands) -> Call:
    """A tensor whose leading dimensions do not collapse into rows is described as its dense copy; see `adapt`."""
    x, w, bias, otype, _, _, scale_c, out, addend, zeros = operands[:10]
    assert otype is not None
    shape = operands.shape
    if (
        out is not None
        and out.numel()
        and (0, True) in zip(out.stride(), (size > 1 for size in out.shape), strict=True)
    ):
        raise ValueError(f"the output has strides {out.stride()}, so its elements share memory; expected distinct ones")
    if operands.groups is not None:
        return _grouped_call(operands, operands.groups)
    batch = shape[0] if _is_batched(operands) else 1
    m, n = shape[-2] if batch > 1 else math.prod(shape[:-1]), shape[-1]
    k = x.shape[-1] * (2 if operands.x_pairs == 1 else 1)
    a = _matrix(x, batch) or Operand(x.dtype, (k, 1))
    b = _stored(w) if operands.recipe == AWQ else _batch_of(w, batch)
    y = None if out is None else _output_matrix(out, batch)
    recipe, scale_a, scale_b = _scaling(operands)
    dtype, wdtype = _formats(operands)
    problem = Problem(
        m, n, k, dtype, wdtype, NAMES[otype],
        bias=bias is not None,
        scale=recipe or ("tensor" if dtype in FP8 or scale_a or scale_b or scale_c is not None else "none"),
        a_major=_major(a, operands.x_pairs), b_major="k" if operands.recipe == AWQ else _major(b, operands.w_pairs),
        tf32=dtype == "fp32" and x.is_cuda and reduces_fp32_precision("cuda"),
        op=AWQ if operands.recipe == AWQ else "gemm", batch=batch, accumulate=addend is not None,
        preshuffled=operands.shuffled,
        s_major=_major(scale_a) if scale_a and len(scale_a.strides) == 2 else "k",
    )  # fmt: skip
    return Call(
        problem, identify(x.device), x.device, shape, a, b, y or Operand(otype, (n, 1), True, m * n * (batch > 1)),
        None if bias is None else _vector(bias), scale_a, scale_b, _single(scale_c), has_out=y is not None,
        addend=None if addend is None else _matrix(addend, batch), has_factors=operands.has_factors,
        zeros=None if zeros is None else _stored(zeros),
    )  # fmt: skip


def _grouped_call(operands: Operands, groups: Groups) -> Call:
    x, w, _, _, _, _, _, out, addend = operands[:9]
    assert out is not None
    count = len(w if w.dim() == 3 else out)
    m, n = out.shape[-2:]

    def described(tensor: torch.Tensor) -> Operand:
        if tensor.dim() == 1:  # The stride between its rows differs from group to group.
            return Operand(tensor.dtype, (0, 1), _aligned(tensor))
        return _batch_of(tensor, count if tensor.dim() == 3 else 1)

    a, b = described(x), described(w)
    scale_a, scale_b = (None if each is None else described(each) for each in (operands.scale_a, operands.scale_b))
    if groups.op == K_GROUPED:
        k = x.numel() // max(m, 1)
        expected = m, n, cdiv(k, count)
        a_major = b_major = "k" if x.dim() == 1 else "mn"
    else:
        k = x.shape[-1] * (1 if operands.x_pairs is None else 2)
        expected = min(groups.expected_m, m) or cdiv(m, count), n, k
        a_major, b_major = _major(a, operands.x_pairs), _major(b, operands.w_pairs)
    problem = Problem(
        *expected, *_formats(operands), NAMES[out.dtype], scale=_scaling(operands)[0] or "none", a_major=a_major,
        b_major=b_major, op=groups.op, batch=count, accumulate=addend is not None,
        s_major=_major(scale_a) if scale_a else "k",
    )  # fmt: skip
    scale_columns = 0 if operands.scale_a is None else operands.scale_a.shape[-1]
    return Call(
        problem, identify(x.device), x.device, operands.shape, a, b, described(out), None, scale_a, scale_b,
        has_out=True, addend=None if addend is None else described(addend),
        grouping=Grouping(_vector(groups.layout), m, k, groups.alignment, scale_columns),
    )  # fmt: skip


def _formats(operands: Operands) -> tuple[str, str]:
    x, w = operands[:2]
    dtype = "fp4" if operands.x_pairs is not None else "int8" if x.dtype == torch.int8 else NAMES[x.dtype]
    return dtype, "int4" if operands.recipe == AWQ else "fp4" if operands.w_pairs is not None else NAMES.get(
        w.dtype, dtype
    )


def adapt(plan: Plan, call: Call, operands: Operands) -> Plan:
    """`plan`, made for that call, as a plan for tensors laid out like these."""
    inp, out, scale_a = operands.x, operands.out, operands.scale_a
    copy_input, copy_output = _matrix(inp, call.problem.batch) is None, out is not None and not call.has_out
    copy_scales = call.problem.scale == "row" and scale_a is not None and _column(scale_a) is None
    # torch picks its kernel by the row stride even of a single row, so that must be as described too.
    restride = inp.dim() == 2 and len(inp) == 1 and inp.stride() != call.x.strides
    shares_weights = operands.w.dim() == 3 and call.problem.batch == 1 and len(operands.w) > 0
    if not (copy_input or copy_output or copy_scales or restride or shares_weights):
        return plan

    def adapted(x: Any, w: Any, added: Any, a: Any, b: Any, c: Any, out: Any, extra: Any = None) -> torch.Tensor:
        if copy_input:
            x = x.clone(memory_format=torch.contiguous_format)
        elif restride:
            x = x.as_strided(x.shape, call.x.strides)
        if copy_scales:
            a = a.clone(memory_format=torch.contiguous_format)
        y = plan(x, w[0] if shares_weights else w, added, a, b, c, None if copy_output else out, extra)
        return out.copy_(y) if copy_output else y  # type: ignore[no-any-return]

    return adapted


def _is_batched(operands: Operands) -> bool:
    """Where a batch shares its weights and its matrices follow each other as rows do, it is one taller product."""
    if operands.w.dim() == 2 or len(operands.w) == 1 or 0 in operands.shape:
        return False
    others = (each for each in (operands.x, operands.addend, operands.out) if each is not None)
    return operands.w.stride(0) != 0 or not all(_matrix(each, 1) for each in others)


def _scaling(operands: Operands) -> tuple[str, Operand | None, Operand | None]:
    """The recipe, unless the scales are per tensor, and the scales."""
    scale_a, scale_b, recipe = operands.scale_a, operands.scale_b, operands.recipe
    if not recipe and any(each is not None and each.numel() != 1 for each in (scale_a, scale_b)):
        # One element counts as a vector if the operand has one row, and otherwise serves every row.
        a, b = (
            _vector(scale) if scale is not None and scale.numel() == rows else _single(scale)
            for scale, rows in ((scale_a, math.prod(operands.shape[:-1])), (scale_b, operands.shape[-1]))
        )
        return "row", a, b
    if not recipe:
        return "", _single(scale_a), _single(scale_b)
    assert scale_b is not None
    if scale_a is None:
        return f"none/1x{len(operands.w) // max(len(scale_b), 1) or 1}", None, _stored(scale_b)
    return recipe + "/ue8m0" * (torch.int32 in (scale_a.dtype, scale_b.dtype)), _stored(scale_a), _stored(scale_b)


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


def _matrix(tensor: torch.Tensor, batch: int) -> Operand | None:
    """The tensor as rows and columns, or a batch of those; None if that takes a copy."""
    return _batch_of(tensor, batch) if batch > 1 else _collapsed(tensor, tensor.shape, tensor.stride())


def _batch_of(tensor: torch.Tensor, batch: int) -> Operand:
    first = _collapsed(tensor, tensor.shape[-2:], tensor.stride()[-2:])
    assert first is not None
    return first._replace(batch_stride=tensor.stride(0) if batch > 1 else 0)


def _column(tensor: torch.Tensor) -> Operand | None:
    return _collapsed(tensor, (*tensor.shape, 1), (*tensor.stride(), 1))


def _collapsed(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int]) -> Operand | None:
    """The stride of a dimension of size 1 is arbitrary, and is replaced by the dense one."""
    width = shape[-1]
    leading = [(size, stride) for size, stride in zip(shape[:-1], strides, strict=False) if size != 1]
    if tensor.numel() == 0:
        return Operand(tensor.dtype, (width, 1))
    if any(outer != size * stride for (_, outer), (size, stride) in itertools.pairwise(leading)):
        return None
    column = strides[-1] if width > 1 else 1
    return Operand(tensor.dtype, (leading[-1][1] if leading else width * column, column), _aligned(tensor))


def _stored(tensor: torch.Tensor) -> Operand:
    return Operand(tensor.dtype, tensor.stride(), _aligned(tensor))


def _vector(tensor: torch.Tensor) -> Operand:
    column = _column(tensor) or Operand(tensor.dtype, (1, 1))
    return column._replace(strides=column.strides[:1])


def _single(scale: torch.Tensor | None) -> Operand | None:
    return None if scale is None else Operand(scale.dtype, (), _aligned(scale))


def _major(matrix: Operand, pairs: int | None = None) -> str:
    if pairs is not None:
        return "k" if pairs else "mn"
    return "mn" if matrix.strides[0] == 1 and matrix.strides[1] != 1 else "k"


def _aligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % ALIGNMENT == 0


def _output_matrix(out: torch.Tensor, batch: int) -> Operand | None:
    return None if interleaves(out) else _matrix(out, batch)


def interleaves(out: torch.Tensor) -> bool:
    """Whether its rows and columns do, so that two blocks might write one element."""
    reach = 0
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False

"""From operands to a `Call`, and the copies that let a plan for matrices serve any tensors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..core import settings
from ..core.activations import SWIGLU
from ..core.call import Call, Grouping, Plan
from ..core.device import identify
from ..core.elements import FP8, NAMES, cdiv
from ..core.epilogue import Epilogue
from ..core.operands import ALIGNMENT, Groups, Operand, Operands, tensors_of
from ..core.problem import K_GROUPED, Problem
from ..core.settings import reduces_fp32_precision, sums_in_fp16
from ..formats import FORMATS, exponents


def result_shape(operands: Operands) -> tuple[int, ...]:
    shape = sums_shape(operands)
    return (*shape[:-1], shape[-1] // 2) if operands.activation == SWIGLU else shape


def sums_shape(operands: Operands) -> tuple[int, ...]:
    x, w = operands[:2]
    if operands.groups is not None and operands.out is not None:
        return tuple(operands.out.shape)
    if operands.groups is not None and operands.groups.op == K_GROUPED and operands.layout is not None:
        return len(operands.layout), len(x), len(w)
    rows = (2 * x.shape[0],) if operands.x_pairs == 0 else x.shape[:-1]
    if operands.format:
        return *rows, FORMATS[operands.format].rows(operands)
    return *rows, w.shape[-2] * (2 if operands.w_pairs == 0 else 1)


def call_of(operands: Operands) -> Call:
    """A tensor whose leading dimensions do not collapse into rows is described as its dense copy; see `adapt`."""
    out = operands.out
    if out is not None and out.numel() and (0, True) in zip(out.stride(), (n > 1 for n in out.shape), strict=True):
        raise ValueError(f"the output has strides {out.stride()}, so its elements share memory; expected distinct ones")
    operands = _widened(operands)
    if operands.groups is not None:
        return _grouped_call(operands, operands.groups)
    launches = settings.launches_now()
    operands = _by_rows(operands, launches)
    x, w, bias, otype, _, _, scale_c, out, addend, zeros = operands[:10]
    assert otype is not None
    shape, result = sums_shape(operands), result_shape(operands)
    batch = shape[0] if _is_batched(operands, shape) else 1
    m, n = shape[-2] if batch > 1 else math.prod(shape[:-1]), shape[-1]
    k = x.shape[-1] * (2 if operands.x_pairs == 1 else 1)
    a, b = _matrix(x, batch) or Operand(x.dtype, (x.shape[-1], 1)), _batch_of(w, batch)
    y = None if out is None or interleaves(out) else _matrix(out, batch)
    recipe, scale_a, scale_b = _scaling(operands, shape, batch)
    dtype, wdtype = _types(operands)
    problem = Problem(
        m, n, k, dtype, wdtype, NAMES[otype],
        bias=bias is not None,
        scale=recipe or ("tensor" if dtype in FP8 or scale_a or scale_b or scale_c is not None else "none"),
        a_major=_major(a, operands.x_pairs), b_major=_major(b, operands.w_pairs),
        tf32=dtype == "fp32" and x.is_cuda and reduces_fp32_precision("cuda"),
        batch=batch, accumulate=addend is not None,
        s_major=_major(scale_a) if scale_a and len(scale_a.strides) == 2 else "k",
    )  # fmt: skip
    if operands.format and (problem := FORMATS[operands.format].problem(problem, operands)).is_packed:
        b, scale_b = _stored(w), _stored(operands.scale_b)
    residual, width = operands.residual, result[-1]
    laid_out = {
        "bias": _vector(bias) if batch == 1 else _vectors(bias, 2),
        "addend": None if addend is None else _matrix(addend, batch),
        "residual": None if residual is None else _matrix(residual, 1) or Operand(residual.dtype, (width, 1)),
        "scale_c": _single(scale_c),
    }
    return Call(
        problem, identify(x.device), x.device, result, a, b, y or Operand(otype, (width, 1), True, m * n * (batch > 1)),
        scale_a, scale_b, Epilogue.of(operands, laid_out), has_out=y is not None, zeros=_stored(zeros),
        torch_sums_in_fp16=x.is_cuda and x.dtype == torch.float16 and sums_in_fp16(), launches=launches,
        format=operands.format,
    )  # fmt: skip


def _widened(operands: Operands) -> Operands:
    """Plans take scales in fp32, unless they are integers or belong to a packed format, and a bias as a vector."""
    changes: dict[str, Any] = {}
    for name in ("scale_a", "scale_b", "scale_c") if operands.format in ("", "shuffled") else ():
        if (scale := getattr(operands, name)) is not None and scale.itemsize < 4 and scale.is_floating_point():
            changes[name] = scale.float()
    if (bias := operands.bias) is not None and bias.dim() > 1 and len(bias) == 1:
        changes["bias"] = bias[(0,) * (bias.dim() - 1)]
    return operands._replace(**changes) if changes else operands


def _by_rows(operands: Operands, launches: settings.Launches) -> Operands:
    """The vendors' libraries write only rows, so a column-major result is computed as its transpose.

    That swaps M and N, which batch invariance does not allow.
    """
    x, w, out, addend = operands.x, operands.w, operands.out, operands.addend
    if out is None or launches.is_invariant or operands.format or operands.activation:
        return operands
    if not tensors_of(operands).keys() <= {"x", "w", "out", "addend"}:
        return operands
    if x.dim() != w.dim() or out.stride(-2) != 1 or out.stride(-1) == 1 or 1 in out.shape[-2:]:
        return operands
    return operands._replace(x=w, w=x, out=out.mT, addend=None if addend is None else addend.mT)


def _grouped_call(operands: Operands, groups: Groups) -> Call:
    x, w, _, otype, _, _, _, out, addend = operands[:9]
    if out is not None and out.numel() and interleaves(out):
        raise ValueError(f"d has strides {out.stride()}, so its rows and columns interleave; expected them apart")
    shape, otype = result_shape(operands), otype if out is None else out.dtype
    assert otype is not None
    count, (m, n) = len(w) if w.dim() == 3 else shape[0], shape[-2:]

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
        *expected, *_types(operands), NAMES[otype], scale=_scaling(operands, ())[0] or "none", a_major=a_major,
        b_major=b_major, op=groups.op, batch=count, accumulate=addend is not None,
        s_major=_major(scale_a) if scale_a else "k",
        tf32=x.dtype == torch.float32 and x.is_cuda and reduces_fp32_precision("cuda"),
    )  # fmt: skip
    if operands.format:
        problem = FORMATS[operands.format].problem(problem, operands)
    scale_columns = 0 if operands.scale_a is None else operands.scale_a.shape[-1]
    layout = _vector(operands.layout)
    assert layout is not None
    y = Operand(otype, (n, 1), True, m * n * (len(shape) == 3 and count > 1)) if out is None else described(out)
    return Call(
        problem, identify(x.device), x.device, shape, a, b, y, scale_a, scale_b,
        Epilogue(addend=None if addend is None else described(addend)), has_out=out is not None,
        grouping=Grouping(layout, m, k, groups.alignment, scale_columns), launches=settings.launches_now(),
        torch_sums_in_fp16=x.is_cuda and x.dtype == torch.float16 and sums_in_fp16(), format=operands.format,
    )  # fmt: skip


def _types(operands: Operands) -> tuple[str, str]:
    x, w = operands[:2]
    dtype = "fp4" if operands.x_pairs is not None else "int8" if x.dtype == torch.int8 else NAMES[x.dtype]
    return dtype, "fp4" if operands.w_pairs is not None else NAMES.get(w.dtype, dtype)


def adapt(plan: Plan, call: Call, operands: Operands) -> Plan:
    """`plan`, made for that call, as a plan for tensors laid out like these."""
    if (widened := _widened(operands)) is not operands:
        inner, format_name = adapt(plan, call, widened), operands.format
        return lambda given: inner(_widened(given._replace(format=format_name)))
    if operands.groups is not None:
        return plan
    if (swapped := _by_rows(operands, call.launches)) is not operands:
        by_rows = adapt(plan, call, swapped)

        def by_columns(operands: Any) -> torch.Tensor:
            by_rows(_by_rows(operands, call.launches))
            return operands.out

        return by_columns
    inp, out, scale_a = operands.x, operands.out, operands.scale_a
    copy_input, copy_output = _matrix(inp, call.problem.batch) is None, out is not None and not call.has_out
    has_column = call.problem.scale == "row" and call.problem.batch == 1
    copy_scales = has_column and scale_a is not None and _column(scale_a) is None
    copy_residual = operands.residual is not None and _matrix(operands.residual, 1) is None
    # torch picks its kernel by the row stride even of a single row, so that must be as described too.
    restride = inp.dim() == 2 and len(inp) == 1 and inp.stride() != call.x.strides
    shares_weights = operands.w.dim() == 3 and call.problem.batch == 1 and len(operands.w) > 0
    restride, shares_weights = (
        each and not hasattr(plan, "reads_only_addresses") for each in (restride, shares_weights)
    )
    if not (copy_input or copy_output or copy_scales or copy_residual or restride or shares_weights):
        return plan

    def adapted(operands: Any) -> torch.Tensor:
        x, w, a, out = operands.x, operands.w, operands.scale_a, operands.out
        if copy_input:
            x = x.clone(memory_format=torch.contiguous_format)
        elif restride:
            x = x.as_strided(x.shape, call.x.strides)
        if copy_scales:
            a = a.clone(memory_format=torch.contiguous_format)
        if copy_residual:
            operands = operands._replace(residual=operands.residual.clone(memory_format=torch.contiguous_format))
        y = plan(operands._replace(x=x, w=w[0] if shares_weights else w, scale_a=a, out=None if copy_output else out))
        return out.copy_(y) if copy_output else y

    return adapted


def _is_batched(operands: Operands, shape: tuple[int, ...]) -> bool:
    """Where a batch shares its weights and its matrices follow each other as rows do, it is one taller product."""
    if operands.w.dim() == 2 or len(operands.w) == 1 or 0 in shape:
        return False
    if operands.bias is not None or operands.scale_a is not None:
        return True
    others = (each for each in (operands.x, operands.addend, operands.out) if each is not None)
    return operands.w.stride(0) != 0 or not all(_matrix(each, 1) for each in others)


def _scaling(operands: Operands, shape: tuple[int, ...], batch: int = 1) -> tuple[str, Operand | None, Operand | None]:
    """The recipe, unless the scales are per tensor, and the scales."""
    scales = operands.scale_a, operands.scale_b
    if operands.recipe:
        is_packed = any(each is not None and not each.is_floating_point() for each in scales)
        return operands.recipe + "/ue8m0" * is_packed, _blocks(scales[0], batch), _blocks(scales[1], batch)
    if batch > 1 and scales[0] is not None:
        return "row", _vectors(scales[0], 1), _vectors(scales[1], 2)
    if all(each is None or each.numel() == 1 for each in scales):
        return "", _single(scales[0]), _single(scales[1])
    # One element counts as a vector if the operand has one row, and otherwise serves every row.
    a, b = (
        _vector(scale) if scale is not None and scale.numel() == rows else _single(scale)
        for scale, rows in zip(scales, (math.prod(shape[:-1]), shape[-1]), strict=True)
    )
    return "row", a, b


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


def _stored(tensor: Any) -> Any:
    return None if tensor is None else Operand(tensor.dtype, tensor.stride(), _aligned(tensor))


def _blocks(scales: Any, batch: int) -> Operand:
    if exponents.are_shuffled(scales):
        return Operand(scales.dtype, (scales.shape[1] * exponents.TILE_COLUMNS, 1), _aligned(scales), is_shuffled=True)
    return Operand(scales.dtype, scales.stride()[-2:], _aligned(scales), scales.stride(0) if batch > 1 else 0)


def _vectors(tensor: torch.Tensor | None, axis: int) -> Operand | None:
    """One for each matrix of a batch, along that axis; or a single one for them all."""
    if tensor is None or tensor.dim() == 1:
        return _vector(tensor)
    stride = tensor.stride(axis) if tensor.shape[axis] > 1 else 1
    return Operand(tensor.dtype, (stride,), _aligned(tensor), tensor.stride(0))


def _vector(tensor: torch.Tensor | None) -> Operand | None:
    if tensor is None:
        return None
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


def interleaves(out: torch.Tensor) -> bool:
    """Whether its rows and columns do, so that two blocks might write one element."""
    reach = 0
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False

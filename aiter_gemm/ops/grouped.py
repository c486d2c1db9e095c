"""`grouped_mm`, and `scaled_grouped_mm`, which is the same for block-scaled fp8 and is internal.

    y = grouped_mm(x, weights.mT, offs)                                    # weights [G, N, K]
    y = scaled_grouped_mm(x, weights.mT, offs, x_scales, weight_scales.mT)  # [M, K / 128] and [G, N / 128, K / 128]

Both are grouped operations with an alignment of 1 and no `out`. The plan then makes the result, and clears the rows
that no group has. A call that torch needs to see goes to the operator `aiter_gemm::grouped_mm`.
"""

import functools
from operator import index
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from ..core import checks
from ..core.elements import FLOATS
from ..core.imports import after_import
from ..core.operands import Groups, Operands, tensors_of
from ..core.problem import BY_ENDS, K_GROUPED
from ..core.torch_internals import is_transformed
from ..formats import FORMATS, blocks, shuffled
from ..formats.lowbit.tensor import QuantizedTensor
from . import operator, path
from .entry import is_in_memory, is_plain
from .general import gemm
from .operation import operation
from .passes import no_gradient, refuse_tangents

_OF_ROWS, _OF_K = Groups(BY_ENDS, alignment=1), Groups(K_GROUPED, alignment=1)


@operation
def grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """A product for each group, as `torch._grouped_mm` has it, summed in fp32 and rounded once.

    With `part` for `offs[g - 1] : offs[g]`:

        a           b           result
        [M, K]      [G, K, N]   [M, N]      y[part] = a[part] @ b[g]
        [M, K]      [K, N]      [G, M, N]   y[g] = a[:, part] @ b[part]
        [G, M, K]   [K, N]      [M, N]      y[:, part] = a[g] @ b[:, part]
        [G, M, K]   [G, K, N]   [G, M, N]   y[g] = a[g] @ b[g], with no `offs`

    Args:
        a, b: In bf16, fp16 or fp32, with any strides. `b` may be the transpose of weights from `quantized`.
        offs: `[G]` in int32, where each group ends. Only the device reads it. A group may have any size, or none.
            What lies beyond the last end is ignored, and is zero in the result and in the gradients.
        bias, out_dtype: Only what torch takes: no bias, and the type that the result has anyway.
    """
    if bias is not None or out_dtype is not None:
        _require_torchs_defaults(a, bias, out_dtype)
    return run(_check, (a, b, None, None, None, None, None, None, None, None, offs))


@operation
def scaled_grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype = torch.bfloat16,
    block: tuple[int, int] = (128, 128),
) -> Tensor:  # fmt: skip
    """`grouped_mm` of `[M, K]` and `[G, K, N]` in fp8. It has no gradient.

    Args:
        b: Fastest as the transpose of `[G, N, K]`.
        scale_a, scale_b: `[M, K / 128]` and `[G, K / 128, N / 128]`, rounded up, with any strides. Fastest in fp32.
        block: The elements of N and of K that share a scale of `b`, if not 128. The second holds for `a` too.
    """
    return run(_check, (a, b, None, out_dtype, scale_a, scale_b, None, None, None, None, offs), (block,))


def run(check: path.Check, given: tuple[Any, ...], flags: tuple[Any, ...] = ()) -> Tensor:
    """`explain` and `warmup` put their own function in place of this one, and so always get operands from `check`."""
    return path.run(_checked_or_taken_over, given, (check, *flags))


def _checked_or_taken_over(given: Operands, check: path.Check, *flags: Any) -> Any:
    recipe, a, b = _validate(given, *flags), given.x, given.w
    if isinstance(b, QuantizedTensor) and is_plain([a, given.layout]) and not (a.is_meta or b.requires_grad):  # type: ignore[list-item]
        if a.dim() == 2 and b.dim() == 3 and _is_row_major(a) and b.mT.as_weights(operands := check(given)):  # type: ignore[attr-defined]
            return operands
    elif is_plain(tensors_of(given).values()) and not a.is_meta and a.dim() == 2:
        is_as_wanted = _is_row_major(a) if b.dim() == 3 else _is_row_major(a.mT) and _is_row_major(b)
        if is_as_wanted:
            return check(given, *flags)
    return functools.partial(_indirectly, recipe)


def _check(given: Operands, *flags: Any) -> Operands:
    recipe = _validate(given, *flags)
    a, b = _autocast(given.x), _autocast(given.w)
    if given.layout is None:
        return Operands(a, b.mT, None, a.dtype)
    a, b = (a, b) if a.dim() == 2 else (b.mT, a.mT)
    return _operands(a, b, given.layout, given.scale_a, given.scale_b, given.otype or a.dtype, recipe)


def _validate(given: Any, *block: Any) -> str:
    """Raises, or returns the recipe. Only a scaled product has a block."""
    a, b, offs = given.x, given.w, given.layout
    checks.require_tensors({"a": a, "b": b}, {"offs": offs})
    shuffled.refuse_marks({"a": a, "b": b}, "plain values in a grouped product")
    is_cast, input_types = checks.autocast_type(a) is not None, checks.input_types_of(b)
    checks.require_dtype("a", a, checks.FP8_TYPES if block else FLOATS if is_cast else input_types or FLOATS)
    is_cast = is_cast or bool(input_types and not block)
    checks.require_dtype("b", b, FLOATS if is_cast else (a.dtype,), "" if is_cast else ", as a has")
    checks.require_rank("a", a, (2,) if block else (2, 3), "[M, K]" if block else "[M, K] or [G, M, K]")
    checks.require_rank("b", b, (3,) if block else (2, 3), "[G, K, N]" if block else "[G, K, N] or [K, N]")
    if b.shape[-2] != a.shape[-1]:
        raise ValueError(
            f"b has shape {list(b.shape)}; expected [..., {a.shape[-1]}, N] for a of shape {list(a.shape)}"
        )
    if a.dim() == b.dim() == 3:
        if offs is not None:
            raise ValueError("offs is given; expected None, as both a and b have a matrix for each group")
        checks.require_shape("b", b, (a.shape[0], *b.shape[1:]), ", with a matrix for each of a's")
        return ""
    checks.require_tensors({"offs": offs})
    checks.require_dtype("offs", offs, (torch.int32,))
    checks.require_rank("offs", offs, (1,), "[G]")
    for name, each in (("a", a), ("b", b)):
        if each.dim() == 3:
            checks.require_shape("offs", offs, (each.shape[0],), f", an end for each matrix of {name}")
    if offs.shape[0] == 0:
        raise ValueError("offs has no groups; expected at least one")
    return _validate_scales(given, *block) if block else ""


def _require_torchs_defaults(a: Tensor, bias: Any, out_dtype: Any) -> None:
    if bias is not None:
        raise ValueError("bias is given; expected None, as in torch. Add it to the result.")
    checks.require_tensors({"a": a})
    if out_dtype != (dtype := checks.autocast_type(a) or a.dtype):
        raise TypeError(f"out_dtype is {out_dtype!r}; expected None or {dtype}, in which a is multiplied")


def _validate_scales(given: Any, block: Any) -> str:
    if not (isinstance(block, (tuple, list)) and len(block) == 2):
        raise TypeError(f"block is {block!r}; expected the elements of N and of K that share a scale")
    # With `index`, torch.compile takes them as constants.
    rows, depth = index(checks.positive("block[0]", block[0])), index(checks.positive("block[1]", block[1]))
    (m, k), (count, _, n) = given.x.shape, given.w.shape
    checks.require_tensors({"a": given.x, "scale_a": given.scale_a, "scale_b": given.scale_b})
    if given.otype not in FLOATS:
        raise TypeError(f"out_dtype is {given.otype!r}; expected {checks.listed(FLOATS)}")
    blocks.require_scales("scale_a", given.scale_a, m, k, (1, depth))
    checks.require_rank("scale_b", given.scale_b, (3,), "a matrix for each group")
    blocks.require_scales("scale_b.mT", given.scale_b.mT, n, k, (rows, depth), (count,))
    return f"1x{depth}/{rows}x{depth}"


def _autocast(tensor: Tensor) -> Tensor:
    dtype = checks.autocast_type(tensor)
    return tensor if dtype is None or checks.input_types_of(tensor) else tensor.to(dtype)


def _is_row_major(matrix: Tensor) -> bool:
    return matrix.is_contiguous() or (matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1])


def _by_rows(matrix: Tensor) -> Tensor:
    """A group may start anywhere, so only a matrix that is cut between its rows can be read in wide loads."""
    return matrix if _is_row_major(matrix) else matrix.contiguous()


def _operands(
    a: Tensor, b: Tensor, offs: Tensor, scale_a: Tensor | None, scale_b: Tensor | None, otype: torch.dtype, recipe: str,
    format: str = "",
) -> Operands:  # fmt: skip
    """From the arguments of the operator, whose `a` is a matrix. With a `format`, `b` is as that stores it."""
    if format:
        return Operands(_by_rows(a), b, None, otype, layout=offs, format=format, groups=_OF_ROWS)
    if b.dim() == 2:
        return Operands(_by_rows(a.mT).mT, _by_rows(b).mT, None, otype, layout=offs, groups=_OF_K)
    w, scale_b = shuffled.transposed(b, b), None if scale_b is None else scale_b.mT
    return Operands(_by_rows(a), w, None, otype, scale_a, scale_b, layout=offs, recipe=recipe, groups=_OF_ROWS)


def _indirectly(recipe: str, given: Operands) -> Tensor:
    """For a call that torch needs to see, that needs a copy, or that is another product in disguise."""
    a, b, offs = _autocast(given.x), _autocast(given.w), given.layout
    if offs is None:
        return gemm(a, b)
    if a.dim() == 3:
        return grouped_mm(b.mT, a.mT, offs).mT.contiguous()
    tensors = list(tensors_of(given._replace(x=a, w=b)).values())
    refuse_tangents(tensors)
    product: Any = grouped_op
    if is_in_memory(tensors) and not (a.is_meta or is_transformed(*tensors) or has_torch_function(tensors)):
        has_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        product = GroupedMm.apply if has_gradient else _compute
    return product(a, b, offs, given.scale_a, given.scale_b, given.otype or a.dtype, recipe, "")  # type: ignore[no-any-return]


def _compute(
    a: Tensor, b: Tensor, offs: Tensor, scale_a: Tensor | None, scale_b: Tensor | None, otype: torch.dtype, recipe: str,
    format: str,
) -> Tensor:  # fmt: skip
    with operator.without_autocast(a):
        return path.run(operator.dispatched, _operands(a, b, offs, scale_a, scale_b, otype, recipe, format))


def _result_like(a: Tensor, b: Tensor, offs: Tensor, *others: Any) -> Tensor:
    _, _, otype, _, format = others
    n = FORMATS[format].rows(Operands(a, b, format=format)) if format else b.shape[-1]
    return a.new_empty((*offs.shape[: 3 - b.dim()], a.shape[0], n), dtype=otype)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    a, b, offs, *_, recipe, _ = inputs
    ctx.forms = [(each.shape, each.dtype) if isinstance(each, Tensor) else None for each in inputs]
    ctx.is_scaled, ctx.is_b_transposed = bool(recipe), b.dim() == 3 and b.stride(1) == 1
    if not recipe:  # As in torch, frozen weights do not keep their input alive.
        ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None, offs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.is_scaled:
        wanted = zip(ctx.forms, ctx.needs_input_grad, strict=True)
        return tuple(no_gradient(grad, *form) if is_needed else None for form, is_needed in wanted)
    (a, b, offs), grad = ctx.saved_tensors, grad.contiguous()
    of_a = of_b = None
    with operator.without_autocast(grad):
        if ctx.needs_input_grad[0]:
            of_a = grouped_mm(grad, b.mT, offs) if grad.dim() == 2 else grouped_mm(b, grad.mT, offs).mT
        if ctx.needs_input_grad[1]:  # In the weights' own order, or autograd would copy it into that.
            of_b = grouped_mm(grad.mT, a, offs).mT if ctx.is_b_transposed else grouped_mm(a.mT, grad, offs)
    return of_a, of_b, None, None, None, None, None, None


grouped_op = torch.library.custom_op("aiter_gemm::grouped_mm", _compute, mutates_args=())
grouped_op.register_fake(_result_like)
grouped_op.register_autograd(_backward, setup_context=_save)


@grouped_op.register_torch_dispatch(QuantizedTensor)
def _with_stored_weights(kind: Any, product: Any, types: Any, arguments: Any, keywords: Any) -> Tensor:
    a, b, *others, _ = arguments
    stored = isinstance(b, QuantizedTensor) and b.dim() == 3 and b.mT.as_weights(Operands(a, b, groups=_OF_ROWS))  # type: ignore[attr-defined]
    if stored:
        return product(a, stored.w, *others, stored.format)  # type: ignore[no-any-return]
    a, b = (each.read(a.dtype) if isinstance(each, QuantizedTensor) else each for each in (a, b))
    return product(a, b, *others, "")  # type: ignore[no-any-return]


class GroupedMm(torch.autograd.Function):
    """The same for a call that only autograd needs to see, in less host time."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _save(ctx, arguments, y := _compute(*arguments))
        return y

    backward = staticmethod(_backward)  # type: ignore[assignment]


def _count_flops(flop_counter: ModuleType) -> None:
    @flop_counter.register_flop_formula(torch.ops.aiter_gemm.grouped_mm)
    def of_groups(a: Any, b: Any, *others: Any, out_shape: Any) -> int:
        """Up to the last row, as only the device knows where the groups end."""
        return 2 * a[0] * a[1] * out_shape[-1]  # type: ignore[no-any-return]


after_import("torch.utils.flop_counter", _count_flops)

"""The products as torch's compiler, autograd, modes and tensor subclasses see them.

The operators are opaque, so a graph that is compiled once still chooses its kernel by the real M.
`aiter_gemm::mm` makes a new result. `aiter_gemm::grouped_product` writes into its argument, as a result of its own
would cost a copy of the whole buffer, used or not.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..core import checks
from ..core.imports import after_import
from ..core.operands import ALIGNMENT, Groups, Operands, span, tensors_of
from ..core.torch_internals import is_transformed
from ..formats import shuffled
from ..formats.lowbit.tensor import QuantizedTensor
from ..formats.shuffled_tensor import ShuffledTensor
from ..formats.tensor import FormattedTensor
from . import gradients, path
from .describe import result_shape, sums_shape
from .entry import is_in_memory
from .passes import as_operator, refuse_tangents

# The arguments of `mm` are the first seven of `Operands`, then `is_shuffled`, then these. Of `out` it takes only the
# layout, so that it runs the kernel that a plain call would.
_LATER = [name for name in Operands._fields[7:] if name not in ("layout", "groups")]
_TYPES = {Tensor | None: "Tensor?", float: "float", int | None: "int?", str: "str"}
_SCHEMA = (
    "(Tensor inp, Tensor weights, Tensor? bias, ScalarType otype, Tensor? scale_a, Tensor? scale_b, Tensor? scale_c, "
    "bool is_shuffled=False, {}) -> Tensor"
).format(
    ", ".join(
        f"{_TYPES[Operands.__annotations__[name]]} {name.replace('out', 'like')}={Operands._field_defaults[name]!r}"
        for name in _LATER
    )
)
ARGUMENTS = *Operands._fields[:7], "is_shuffled", *_LATER


def run(operands: Operands) -> Tensor:
    tensors, out = list(tensors_of(operands).values()), operands.out
    refuse_tangents(tensors)
    if operands.groups is not None and out is not None:
        return _run_grouped(operands, operands.groups, out)
    product: Any = mm_op
    if is_in_memory(tensors) and not (is_transformed(*tensors) or torch.overrides.has_torch_function(tensors)):
        has_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        product = AiterGemm.apply if has_gradient else _compute
    y = product(*arguments_of(operands))
    return y if out is None else out.copy_(y)


def arguments_of(operands: Operands) -> tuple[Any, ...]:
    out, is_shuffled = operands.out, operands.format == shuffled.Shuffled.name
    sent = operands._replace(out=None if out is None else out.detach(), format="" if is_shuffled else operands.format)
    return *sent[:7], is_shuffled, *[getattr(sent, name) for name in _LATER]


def operands_of(arguments: Any) -> Operands:
    named = dict(zip(ARGUMENTS, arguments, strict=False))
    if named.pop("is_shuffled", False):  # The attribute does not survive tracing, so it comes as an argument.
        named |= {"format": shuffled.Shuffled.name, "w": named["w"].contiguous()}
    return Operands(**named)


def dispatched(operands: Operands) -> Operands:
    """The check in an operator's body. Programs may call `mm` themselves, with the arguments that the docs show."""
    if operands.w.dim() == 2 and not (operands.recipe or operands.groups) and operands.format in ("", "shuffled"):
        checks.require_mm(operands)
        return shuffled.checked("weights", operands, bool(operands.format))
    return operands


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """Autocast would reach only the routes that are made of torch operations."""
    kind = tensor.device.type
    is_on = kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()


def _compute(*arguments: Any) -> Tensor:
    operands = operands_of(arguments)
    if (like := operands.out) is not None:
        offset = like.data_ptr() % ALIGNMENT // like.itemsize
        operands = operands._replace(
            out=like.new_empty(offset + span(like)).as_strided(like.shape, like.stride(), offset)
        )
    with without_autocast(operands.x):
        y = path.run(dispatched, operands)
    if like is not None and (offset or not y.is_contiguous()):
        return y.clone(memory_format=torch.contiguous_format)
    return y.detach()  # Autograd would not let the caller change a view in place.


def _result_like(*arguments: Any) -> Tensor:
    operands = dispatched(operands_of(arguments))
    return operands.x.new_empty(result_shape(operands), dtype=operands.otype)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    gradients.save(ctx, operands_of(inputs))


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = [name for name, is_needed in zip(ARGUMENTS, ctx.needs_input_grad, strict=False) if is_needed]
    return tuple(map(gradients.backward(ctx, grad, wanted).get, ARGUMENTS))


mm_op = torch.library.custom_op("aiter_gemm::mm", _compute, mutates_args=(), schema=_SCHEMA)
mm_op.register_fake(_result_like)
mm_op.register_autograd(_backward, setup_context=_save)


def unwrapped(operands: Any) -> Operands:
    """With formatted weights as they are stored if a kernel can read them so, and all else as plain values."""
    stored = isinstance(operands.w, FormattedTensor) and operands.w.as_weights(operands)
    if not stored and isinstance(operands.w, QuantizedTensor):
        operands = operands._replace(w=operands.w.read(operands.x.dtype))
    return tree_map_only(FormattedTensor, lambda each: each.read(), stored or operands)  # type: ignore[no-any-return]


def _with_stored_weights(kind: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Tensor:
    return operator(*arguments_of(unwrapped(operands_of(arguments))))  # type: ignore[no-any-return]


for _kind in (ShuffledTensor, QuantizedTensor):
    mm_op.register_torch_dispatch(_kind, _with_stored_weights)


class AiterGemm(torch.autograd.Function):
    """The same for a call that only autograd needs to see. It takes half of the operator's host time."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _save(ctx, arguments, y := _compute(*arguments))
        return y

    backward = staticmethod(_backward)  # type: ignore[assignment]


def _run_grouped(operands: Operands, groups: Groups, out: Tensor) -> Tensor:
    x, w, addend = operands.x, operands.w, operands.addend
    if not torch.compiler.is_compiling() and out.is_neg():  # torch cannot resolve that for an operator with no result.
        return out.copy_(run(operands._replace(out=out.resolve_neg())))
    for each in tensors_of(operands).values():
        if each.requires_grad and torch.is_grad_enabled():
            out[..., :0].copy_(_without_gradient(each))  # Writing nothing still routes a backward pass to the refusal.
    with torch.no_grad():
        grouped_op(
            x, w, operands.scale_a, operands.scale_b, out, None if addend is out else addend, addend is out,
            operands.recipe, operands.x_pairs, operands.w_pairs, groups.op, operands.layout, *groups[1:],
        )  # fmt: skip
    return out


@torch.library.custom_op("aiter_gemm::grouped_product", mutates_args=("out",))
def grouped_op(
    x: Tensor, w: Tensor, scale_a: Tensor | None, scale_b: Tensor | None, out: Tensor,
    addend: Tensor | None, is_in_place: bool, recipe: str, x_pairs: int | None, w_pairs: int | None,
    op: str, layout: Tensor, expected_m: int, alignment: int,
) -> None:  # fmt: skip
    operands = Operands(
        x, w, None, out.dtype, scale_a, scale_b, None, out, out if is_in_place else addend, layout=layout,
        recipe=recipe, x_pairs=x_pairs, w_pairs=w_pairs, groups=Groups(op, expected_m, alignment),
    )  # fmt: skip
    with without_autocast(x):
        path.run(dispatched, operands)


def _nothing(source: Tensor) -> Tensor:
    return source.new_empty(0, dtype=torch.float32)


grouped_op.register_fake(lambda *arguments: None)
_without_gradient = as_operator("grouped_input", _nothing)


def _count_flops(flop_counter: ModuleType) -> None:
    @flop_counter.register_flop_formula(torch.ops.aiter_gemm.mm, get_raw=True)
    def of_mm(*arguments: Any, out_val: Tensor) -> int:
        operands = operands_of(arguments)
        return 2 * math.prod(sums_shape(operands)) * operands.x.shape[-1] * (2 if operands.x_pairs == 1 else 1)

    @flop_counter.register_flop_formula(torch.ops.aiter_gemm.grouped_product)
    def of_groups(x: Any, w: Any, a: Any, b: Any, out: Any, *others: Any, out_shape: None) -> int:
        """Of the whole buffer, as only the device knows how much of it is used."""
        x_pairs = others[3]
        return 2 * math.prod(x) * out[-1] * (2 if x_pairs else 1)


after_import("torch.utils.flop_counter", _count_flops)  # It imports Triton, so we leave that to whoever needs it.

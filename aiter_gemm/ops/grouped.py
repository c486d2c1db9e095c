"""Runs a grouped product: straight through a plan, or as `torch.ops.aiter_gemm.grouped_product`.

That operator writes into its argument. A result of its own would cost a copy of the whole buffer, used or not.
"""

from typing import Any

import torch
from torch import Tensor

from ..core.call import Plan
from ..core.operands import Groups, Operands
from ..dispatch import state
from .describe import call_of, interleaves, may_overlap
from .direct import as_operator, is_direct, refuse_tangents, without_autocast
from .eager import key_of
from .shuffle import refusing_lost_marks


def run(operands: Operands, groups: Groups, out: Tensor) -> Tensor:
    x, w, scale_a, scale_b, addend = operands.x, operands.w, operands.scale_a, operands.scale_b, operands.addend
    inputs = [each for each in (x, w, scale_a, scale_b, addend) if each is not None]
    if is_direct([*inputs, out, groups.layout]):
        return _through_plan(operands, groups, out)
    refuse_tangents([*inputs, out])
    is_in_place = addend is out
    wanting = [each for each in [out, *inputs] if each.requires_grad] if torch.is_grad_enabled() else []
    for each in wanting:  # Writing nothing into the result still routes a backward pass through the refusal.
        out[..., :0].copy_(_without_gradient(each))
    with torch.no_grad():
        _operator(
            x, w, scale_a, scale_b, out, None if is_in_place else addend, is_in_place, operands.recipe,
            operands.x_pairs, operands.w_pairs, groups.op, groups.layout, groups.expected_m, groups.alignment,
        )  # fmt: skip
    return out


def _through_plan(operands: Operands, groups: Groups, out: Tensor) -> Tensor:
    x, w, _, _, scale_a, scale_b, _, _, addend = operands[:9]
    if out.is_meta:
        return out
    layouts = tuple(map(key_of, (out, addend, x, w, scale_a, scale_b, groups.layout)))
    key = layouts, operands.recipe, operands.x_pairs, operands.w_pairs, groups.op, groups.expected_m, groups.alignment
    plan = state.plans.get(key)
    if plan is None:
        plan = state.make_plan(key, call_of(operands), lambda plan: _fitted(plan, out))
    is_in_place = addend is not None and addend.data_ptr() == out.data_ptr() and layouts[0] == layouts[1]
    if may_overlap(out, x, w, scale_a, scale_b, groups.layout, None if is_in_place else addend):
        apart = out.clone()  # with the rows that are to stay as they are
        return out.copy_(_through_plan(operands._replace(out=apart), groups, apart))
    # Kernels write behind torch's back, and autograd must learn that a tensor it saved has changed.
    torch.autograd.graph.increment_version(out)
    return plan(*operands.for_plan)


def _fitted(plan: Plan, out: Tensor) -> Plan:
    if out.numel() and interleaves(out):
        raise ValueError(f"d has strides {out.stride()}, so its rows and columns interleave; expected them apart")
    return refusing_lost_marks(plan)


@torch.library.custom_op("aiter_gemm::grouped_product", mutates_args=("out",))
def _operator(
    x: Tensor, w: Tensor, scale_a: Tensor | None, scale_b: Tensor | None, out: Tensor,
    addend: Tensor | None, is_in_place: bool, recipe: str, x_pairs: int | None, w_pairs: int | None,
    op: str, layout: Tensor, expected_m: int, alignment: int,
) -> None:  # fmt: skip
    groups = Groups(op, layout, expected_m, alignment)
    operands = Operands(
        x, w, None, out.dtype, scale_a, scale_b, None, out, out if is_in_place else addend, recipe=recipe,
        x_pairs=x_pairs, w_pairs=w_pairs, groups=groups,
    )  # fmt: skip
    with without_autocast(x):
        _through_plan(operands, groups, out)


@_operator.register_fake
def _writes_in_place(*arguments: Any) -> None:
    return None


def _nothing(source: Tensor) -> Tensor:
    return source.new_empty(0, dtype=torch.float32)


_without_gradient = as_operator("grouped_input", _nothing)

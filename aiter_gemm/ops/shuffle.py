"""`shuffle_weight` and `shuffle_scale`, under the module name that aiter's users know."""

from typing import Any

import torch
from torch.nn.functional import pad

from ..core.imports import after_import
from ..dispatch import state
from ..formats import marks
from ..formats.shuffled import GROUP_ROWS, RUN_BYTES, Order, is_marked, shuffled
from ..formats.shuffled_tensor import ShuffledTensor
from .shuffle_scale import shuffle_scale, shuffle_scale_a16w4

__all__ = ["shuffle_scale", "shuffle_scale_a16w4", "shuffle_weight"]

marks.before_first.append(state.drop_plans)  # Plans that are made from then on look for lost marks.


def shuffle_weight(
    x: torch.Tensor,
    layout: tuple[int, int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    pad_k_to: int = 0,
) -> torch.Tensor:
    """A copy of weights `[..., N, K]` whose memory is in aiter's shuffled order, and whose value is still `x`.

    Views, moves and copies keep the order. A plain tensor into which it is put gets the shuffled bytes.

    Args:
        layout: Rows in a group, and half the multiple that K must be. `tgemm.mm` reads groups of 16 rows.
        use_int4: Runs of 32 elements rather than 16 bytes, for kernels other than ours.
        is_guinterleave: aiter's order for its fused experts, which is refused. `gate_up` only modifies that.
        pad_k_to: First pads K with zeros to a multiple of this.
    """
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x is of type {type(x).__name__}; expected a tensor")
    if x.is_new if isinstance(x, ShuffledTensor) else _holds_bytes(x):
        raise ValueError("x is already shuffled; if plain weights have been loaded into it, set is_shuffled = False")
    if is_guinterleave:
        raise ValueError("is_guinterleave is an order that only aiter's own kernels read; use aiter's shuffle_weight")
    if not (isinstance(layout, (tuple, list)) and len(layout) == 2 and all(type(n) is int and n > 0 for n in layout)):
        raise ValueError(f"layout is {layout!r}; expected two positive integers, such as (16, 16)")
    if type(pad_k_to) is not int or pad_k_to < 0:
        raise ValueError(f"pad_k_to is {pad_k_to!r}; expected a positive integer, or 0")
    if x.dim() < 2:
        raise ValueError(f"x has shape {list(x.shape)}; expected [..., N, K]")
    dtype, k = x.dtype, x.shape[-1]
    if pad_k_to and k % pad_k_to:
        # torch cannot pad some of the narrow types.
        is_narrow, padding = dtype.itemsize == 1 and not x.requires_grad, (0, -k % pad_k_to)
        x = pad(x.view(torch.uint8), padding).view(dtype) if is_narrow else pad(x, padding)
    rows, multiple, run = layout[0], 2 * layout[1], 32 if use_int4 else RUN_BYTES // dtype.itemsize
    if multiple % run:
        raise ValueError(f"layout is {layout!r}; expected its second number to be a multiple of {run // 2}")
    if x.shape[-2] % rows or x.shape[-1] % multiple:
        raise ValueError(f"x has shape {list(x.shape)}; expected N to be a multiple of {rows}, and K of {multiple}")
    variant = "" if rows == GROUP_ROWS and not use_int4 else f"layout={tuple(layout)}, use_int4={use_int4}"
    return _in_order(x, rows, run * dtype.itemsize, variant)


def _holds_bytes(x: torch.Tensor) -> bool:
    return is_marked(x) or not (torch.compiler.is_compiling() or marks.order_held(x) is None)


def _in_order(x: torch.Tensor, rows: int, run_bytes: int, variant: str) -> torch.Tensor:
    result = _Shuffle.apply(x, Order(rows, run_bytes, variant))
    result.is_new = True
    return result  # type: ignore[no-any-return]


class _Shuffle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, order: Order) -> torch.Tensor:
        return ShuffledTensor.around(shuffled(x.read() if isinstance(x, ShuffledTensor) else x.detach(), order), order)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        return grad, None


after_import("torch._dynamo", lambda dynamo: dynamo.allow_in_graph(_in_order))

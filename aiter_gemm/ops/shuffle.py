"""`shuffle_weight`, under the module name that aiter's users know."""

import contextlib
from typing import Any

import torch

from ..core.call import Plan
from ..core.operands import Operands
from ..dispatch import state
from ..formats.shuffled import GROUP_ROWS, RUN_BYTES, shuffled

__all__ = ["shuffle_weight"]

has_shuffled = False  # Until then, plain weights need no watching.


def shuffle_weight(
    x: torch.Tensor,
    layout: tuple[int, int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    pad_k_to: int = 0,
) -> torch.Tensor:
    """A copy of weights `[..., N, K]` in aiter's shuffled order, marked with the attribute `is_shuffled`.

    `tgemm.mm` goes by that attribute. Views and copies, such as `nn.Parameter()` and `.to()`, do not inherit it.

    Args:
        layout: Rows in a group, and half the multiple that K must be. `tgemm.mm` reads groups of 16 rows.
        use_int4: Runs of 32 elements rather than 16 bytes, for kernels other than ours.
        is_guinterleave: aiter's order for its fused experts, which is refused. `gate_up` only modifies that.
        pad_k_to: First pads K with zeros to a multiple of this.
    """
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x is of type {type(x).__name__}; expected a tensor")
    if getattr(x, "is_shuffled", False):
        raise ValueError("x is already shuffled; if plain weights have been loaded into it, set is_shuffled = False")
    if is_guinterleave:
        raise ValueError("is_guinterleave is an order that only aiter's own kernels read; use aiter's shuffle_weight")
    if not (isinstance(layout, tuple | list) and len(layout) == 2 and all(type(n) is int and n > 0 for n in layout)):
        raise ValueError(f"layout is {layout!r}; expected two positive integers, such as (16, 16)")
    if type(pad_k_to) is not int or pad_k_to < 0:
        raise ValueError(f"pad_k_to is {pad_k_to!r}; expected a positive integer, or 0")
    if x.dim() < 2:
        raise ValueError(f"x has shape {list(x.shape)}; expected [..., N, K]")
    dtype, k = x.dtype, x.shape[-1]
    if dtype.itemsize == 1 and not x.requires_grad:
        x = x.view(torch.uint8)  # torch can neither pad nor copy some of the narrow types.
    if pad_k_to and k % pad_k_to:
        x = torch.nn.functional.pad(x, (0, -k % pad_k_to))
    rows, multiple, run = layout[0], 2 * layout[1], 32 if use_int4 else RUN_BYTES // dtype.itemsize
    if multiple % run:
        raise ValueError(f"layout is {layout!r}; expected its second number to be a multiple of {run // 2}")
    if x.shape[-2] % rows or x.shape[-1] % multiple:
        raise ValueError(f"x has shape {list(x.shape)}; expected N to be a multiple of {rows}, and K of {multiple}")
    result: Any = shuffled(x, rows, run)
    if result.dtype != dtype:
        result = result.view(dtype)
    # Text is true as well, and tells `tgemm.mm` that this is an order which it cannot read.
    is_usual = rows == GROUP_ROWS and not use_int4
    result.is_shuffled = True if is_usual else f"layout={tuple(layout)}, use_int4={use_int4}"
    if not torch.compiler.is_compiling():
        _mark_storage(result)
    return result


def _mark_storage(weights: torch.Tensor) -> None:
    global has_shuffled
    if type(weights) is not torch.Tensor or weights.is_meta:
        return
    with contextlib.suppress(RuntimeError):  # Inside `vmap` there is no storage.
        weights.untyped_storage().holds_shuffled_weights = True  # type: ignore[attr-defined]
    if not has_shuffled:
        has_shuffled = True
        state.drop_plans()


def refuse_lost_mark(w: torch.Tensor) -> None:
    """Raises if weights that pass for plain are a view of shuffled ones.

    It cannot assume that they are still shuffled, because plain weights may since have been loaded into that memory.
    """
    if getattr(storage := w.untyped_storage(), "holds_shuffled_weights", False):
        if not hasattr(w, "is_shuffled"):
            raise ValueError(
                "weights shares its memory with a result of shuffle_weight, but has lost the attribute is_shuffled; "
                "on the tensor that you pass, set that to True, or to False if plain weights have been loaded into it"
            )
        storage.holds_shuffled_weights = False  # type: ignore[attr-defined]


def refusing_lost_marks(plan: Plan) -> Plan:
    def checked(operands: Operands) -> torch.Tensor:
        refuse_lost_mark(operands.w)
        return plan(operands)

    return checked

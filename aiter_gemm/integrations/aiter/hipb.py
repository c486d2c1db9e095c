"""aiter's binding of hipBLASLt, as a product like any other."""

from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.elements import NAMES
from ...core.operands import Operands
from ...formats import shuffled
from ...ops.operation import operation
from ...ops.path import run


@operation
def hipb_mm(
    mat1: Tensor, mat2: Tensor, solution_index: int, bias: Tensor | None = None, out_dtype: torch.dtype | None = None,
    scaleA: Tensor | None = None, scaleB: Tensor | None = None, scaleOut: Tensor | None = None,
    bpreshuffle: bool | None = None, use_gelu: bool | None = None,
) -> Tensor:  # fmt: skip
    """`out_dtype(scaleOut * (scaleA * scaleB * mat1 @ mat2 + bias))`, with the types and scales of `tgemm.mm`.

    Args:
        mat1, mat2: `[M, K]` and `[K, N]`. With `bpreshuffle`, `mat2` is `shuffle_weight(w).t()`, marked or not.
        solution_index: Ignored. The tables choose, and a row can name a hipBLASLt solution.
        use_gelu: Refused, as no product here has an activation.
    """
    if use_gelu:
        raise ValueError("use_gelu is set, but no product here has an activation; apply it to the result")
    return run(_check, (mat1, mat2, bias, out_dtype, scaleA, scaleB, scaleOut), (bool(bpreshuffle),))


def hipb_create_extension() -> None:
    """aiter's callers start its library with this. Ours start when they are first needed, so it need not be called."""


def hipb_destroy_extension() -> None:
    """Frees nothing: captured graphs may still use the libraries' handles and workspaces."""


def _check(given: Any, is_shuffled: bool) -> Operands:
    x, mat2, bias, otype, scale_a, scale_b, scale_c = given[:7]
    optional = {"bias": bias, "scaleA": scale_a, "scaleB": scale_b, "scaleOut": scale_c}
    checks.require_tensors({"mat1": x, "mat2": mat2}, optional)
    checks.require_dtype("mat1", x, (*NAMES, torch.int8))
    checks.require_dtype("mat2", mat2, (x.dtype,), ", as mat1 has")
    checks.require_rank("mat1", x, (2,), "[M, K]")
    if mat2.dim() != 2 or mat2.shape[0] != x.shape[1]:
        raise ValueError(f"mat2 has shape {list(mat2.shape)}; expected [{x.shape[1]}, N]")
    shuffled.refuse_marks({"mat1": x}, "that only of mat2")
    w = shuffled.with_mark_of(mat2, mat2.mT)
    checks.require_bias(bias, w.shape[0])
    checks.require_row_scales("scaleA", scale_a, x, is_weights=False)
    checks.require_row_scales("scaleB", scale_b, w, is_weights=True)
    if scale_c is not None:
        checks.require_dtype("scaleOut", scale_c, checks.SCALE_TYPES)
        if scale_c.numel() != 1:
            raise ValueError(f"scaleOut has shape {list(scale_c.shape)}; expected one element")
    if not (isinstance(result := x.dtype if otype is None else otype, torch.dtype) and result in NAMES):
        raise TypeError(f"out_dtype is {otype!r} for mat1 of {x.dtype}; expected {checks.listed(NAMES)}")
    return shuffled.checked("mat2.t()", given._replace(w=w, otype=result), is_shuffled)

"""Checks the arguments of `tgemm.mm`."""

from typing import Any

import torch

from ..core.elements import NAMES
from . import checks

_OPERAND_TYPES = (*NAMES, torch.int8)


def check_kinds(
    inp: Any, weights: Any, bias: Any, otype: Any, scale_a: Any, scale_b: Any, scale_c: Any, out: Any
) -> None:
    optional = {"bias": bias, "scale_a": scale_a, "scale_b": scale_b, "scale_c": scale_c, "out": out}
    checks.require_tensors({"inp": inp, "weights": weights}, optional)
    if otype is not None and not (isinstance(otype, torch.dtype) and otype in NAMES):
        raise TypeError(f"otype is {otype!r}; expected {checks.listed(NAMES)}")


def check(
    inp: Any, weights: Any, bias: Any, otype: Any, scale_a: Any, scale_b: Any, scale_c: Any, out: Any
) -> torch.dtype:
    """Raises an error that names the argument at fault, or returns the dtype of the result."""
    check_kinds(inp, weights, bias, otype, scale_a, scale_b, scale_c, out)
    checks.require_dtype("inp", inp, _OPERAND_TYPES)
    checks.require_linear("inp", inp, "weights", weights)
    checks.reads_as_shuffled("weights", weights)
    checks.require_bias(bias, weights.shape[0])
    checks.require_row_scales("scale_a", scale_a, inp, is_weights=False)
    checks.require_row_scales("scale_b", scale_b, weights, is_weights=True)
    if scale_c is not None:
        checks.require_dtype("scale_c", scale_c, (torch.float32,))
        if scale_c.numel() != 1:
            raise ValueError(f"scale_c has shape {list(scale_c.shape)}; expected one element")
    if out is None:
        if otype is None and inp.dtype == torch.int8:
            raise TypeError(f"otype is None; expected {checks.listed(NAMES)}, because inp is int8")
        return inp.dtype if otype is None else otype  # type: ignore[no-any-return]
    checks.require_dtype("out", out, NAMES if otype is None else (otype,))
    checks.require_shape("out", out, (*inp.shape[:-1], weights.shape[0]))
    return out.dtype  # type: ignore[no-any-return]

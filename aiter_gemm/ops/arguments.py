"""Checks the arguments of `tgemm.mm`. Works on fake tensors with symbolic sizes too."""

from typing import Any

import torch

from ..core.elements import NAMES
from ..core.shuffle import GROUP_ROWS, K_MULTIPLE

_BIAS_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def check_kinds(
    inp: Any, weights: Any, bias: Any, otype: Any, scale_a: Any, scale_b: Any, scale_c: Any, out: Any
) -> None:
    optional = {"bias": bias, "scale_a": scale_a, "scale_b": scale_b, "scale_c": scale_c, "out": out}
    for name, value in {"inp": inp, "weights": weights, **optional}.items():
        if value is None and name in optional:
            continue
        if not isinstance(value, torch.Tensor):
            expected = "a one-element float32 tensor" if name.startswith("scale") else "a tensor"
            raise TypeError(f"{name} is of type {type(value).__name__}; expected {expected}")
        if value.layout != torch.strided or value.is_nested:
            raise TypeError(f"{name} is sparse or nested; expected a dense tensor")
        if value.device != inp.device:
            raise ValueError(f"{name} is on {value.device}; expected {inp.device}, where inp is")
    if otype is not None and not (isinstance(otype, torch.dtype) and otype in NAMES):
        raise TypeError(f"otype is {otype!r}; expected one of {_listed(NAMES)}")


def check(
    inp: Any, weights: Any, bias: Any, otype: Any, scale_a: Any, scale_b: Any, scale_c: Any, out: Any
) -> torch.dtype:
    """Raises an error that names the argument at fault, or returns the dtype of the result."""
    check_kinds(inp, weights, bias, otype, scale_a, scale_b, scale_c, out)
    if inp.dtype not in NAMES:
        hint = ". If it holds fp8 codes, view it as that format" if inp.dtype == torch.uint8 else ""
        raise TypeError(f"inp has dtype {inp.dtype}; expected one of {_listed(NAMES)}{hint}")
    if weights.dtype != inp.dtype:
        raise TypeError(f"weights has dtype {weights.dtype}; expected {inp.dtype}, as inp has")
    if weights.dim() != 2:
        raise ValueError(f"weights has shape {list(weights.shape)}; expected [N, K]")
    n, k = weights.shape
    if inp.dim() == 0 or inp.shape[-1] != k:
        raise ValueError(f"inp has shape {list(inp.shape)}; expected [..., {k}] for weights of shape [{n}, {k}]")
    if getattr(weights, "is_shuffled", False):
        check_shuffled(weights)
    if bias is not None:
        if bias.dtype not in _BIAS_TYPES:
            raise TypeError(f"bias has dtype {bias.dtype}; expected one of {_listed(_BIAS_TYPES)}")
        if bias.dim() != 1 or bias.shape[0] != n:
            raise ValueError(f"bias has shape {list(bias.shape)}; expected [{n}]")
    for name, scale in (("scale_a", scale_a), ("scale_b", scale_b), ("scale_c", scale_c)):
        if scale is not None and scale.dtype != torch.float32:
            raise TypeError(f"{name} has dtype {scale.dtype}; expected torch.float32")
        if scale is not None and scale.numel() != 1:
            raise ValueError(f"{name} has shape {list(scale.shape)}; expected one element")
    if out is None:
        return inp.dtype if otype is None else otype  # type: ignore[no-any-return]
    if out.dtype not in NAMES or (otype is not None and out.dtype != otype):
        raise TypeError(f"out has dtype {out.dtype}; expected {otype or 'one of ' + _listed(NAMES)}")
    if list(out.shape) != [*inp.shape[:-1], n]:
        raise ValueError(f"out has shape {list(out.shape)}; expected {[*inp.shape[:-1], n]}")
    return out.dtype  # type: ignore[no-any-return]


def check_shuffled(weights: Any) -> None:
    if isinstance(weights.is_shuffled, str):
        raise ValueError(f"weights was shuffled with {weights.is_shuffled}; expected shuffle_weight's defaults")
    if weights.dim() != 2 or weights.shape[0] % GROUP_ROWS or weights.shape[1] % K_MULTIPLE:
        raise ValueError(
            f"weights is marked is_shuffled and has shape {list(weights.shape)}; "
            f"expected [N, K] with N a multiple of {GROUP_ROWS} and K of {K_MULTIPLE}"
        )
    if not weights.is_contiguous():
        raise ValueError(f"weights is marked is_shuffled and has strides {weights.stride()}; expected it contiguous")


def _listed(dtypes: Any) -> str:
    return ", ".join([str(dtype) for dtype in dtypes])

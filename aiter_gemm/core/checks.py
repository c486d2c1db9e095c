"""The checks that public functions share. Errors name the argument, what it was and what was expected.

They work on fake tensors with symbolic sizes too.
"""

import numbers
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from .activations import ACTIVATIONS, SWIGLU
from .elements import FLOATS, FP8, NAMES, TORCH_TYPES

FP8_TYPES = tuple(TORCH_TYPES[name] for name in FP8)
SCALE_TYPES = torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu  # fp32 holds them all exactly
_OPTIONAL = "bias", "scale_a", "scale_b", "scale_c", "out", "residual"  # tensors of `tgemm.mm`


def require_tensors(required: dict[str, Any], optional: dict[str, Any] | None = None) -> None:
    """All must be dense, and on the first one's device."""
    first, place = "", None
    for name, value in {**required, **(optional or {})}.items():
        if value is None and name not in required:
            continue
        if not isinstance(value, Tensor):
            expected = "a float32 tensor" if name.startswith("scale_") else "a tensor"
            raise TypeError(f"{name} is of type {type(value).__name__}; expected {expected}")
        if value.layout != torch.strided or value.is_nested:
            raise TypeError(f"{name} is sparse or nested; expected a dense tensor")
        if place is None:
            first, place = name, value.device
        elif value.device != place:
            raise ValueError(f"{name} is on {value.device}; expected {place}, where {first} is")


def require_dtype(name: str, tensor: Tensor, allowed: Collection[torch.dtype], why: str = "") -> None:
    if tensor.dtype not in allowed:
        could_be_fp8 = tensor.dtype == torch.uint8 and torch.float8_e4m3fn in allowed
        hint = ". If it holds fp8 codes, view it as that format" if could_be_fp8 else ""
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected {listed(allowed)}{why}{hint}")


def require_shape(name: str, tensor: Tensor, shape: tuple[int, ...], why: str = "") -> None:
    if tuple(tensor.shape) != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(shape)}{why}")


def require_rank(name: str, tensor: Tensor, ranks: tuple[int, ...], expected: str) -> None:
    if tensor.dim() not in ranks:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {expected}")


def require_positive(name: str, value: Any) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} is {value!r}; expected a positive integer")


def as_integer(value: Any) -> Any:
    """NumPy's integers as Python's, a symbolic size as it is, and None for anything else."""
    if type(value) is int or isinstance(value, torch.SymInt):
        return value
    return int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else None


def positive(name: str, value: Any) -> int:
    """For a number that may have been worked out from the data, and need not be a constant."""
    if (number := as_integer(value)) is None or number < 1:
        raise ValueError(f"{name} is {value!r}; expected a positive integer")
    return number  # type: ignore[no-any-return]


def require_pair(name: str, pair: Any) -> None:
    if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
        raise TypeError(f"{name} is of type {type(pair).__name__}; expected a pair of values and scales")


def input_types_of(weights: Tensor) -> tuple[torch.dtype, ...]:
    """See `formats.tensor.FormattedTensor`."""
    return getattr(type(weights), "input_types", ())


def require_linear(x_name: str, x: Tensor, w_name: str, w: Tensor) -> None:
    """An input `[..., K]` and weights `[N, K]` of one type, unless the weights' format names the input's types."""
    if input_types := input_types_of(w):
        require_dtype(x_name, x, input_types, f", as {w_name} are quantized")
    else:
        require_dtype(w_name, w, (x.dtype,), f", as {x_name} has")
    require_rank(w_name, w, (2,), "[N, K]")
    n, k = w.shape
    if x.dim() == 0 or x.shape[-1] != k:
        raise ValueError(f"{x_name} has shape {list(x.shape)}; expected [..., {k}] for {w_name} of shape [{n}, {k}]")


def require_bias(bias: Tensor | None, n: int) -> None:
    if bias is not None:
        require_dtype("bias", bias, FLOATS)
        require_shape("bias", bias, (1, n) if bias.dim() == 2 and bias.shape[0] == 1 else (n,))


def require_row_scales(name: str, scale: Tensor | None, operand: Tensor, is_weights: bool) -> None:
    """One element, or one for each row of the operand."""
    if scale is None:
        return
    require_dtype(name, scale, SCALE_TYPES)
    leading, rows = list(operand.shape[:-1]), 1
    for size in leading:
        rows *= size
    shapes = [[rows], [rows, 1], [1, rows]] if is_weights else [[rows], [rows, 1], leading, [*leading, 1]]
    if not any(list(scale.shape) == shape for shape in shapes) and scale.numel() != 1:
        raise ValueError(
            f"{name} has shape {list(scale.shape)}; expected one element, or one for each row: [{rows}] or [{rows}, 1]"
        )


def result_type(name: str, given: Any, out_name: str, out: Tensor | None, default: torch.dtype) -> torch.dtype:
    """The type that is asked for, which a tensor to write into must have."""
    if given is not None and not (isinstance(given, torch.dtype) and given in FLOATS):
        raise TypeError(f"{name} is {given!r}; expected {listed(FLOATS)}")
    if out is None:
        return default if given is None else given
    require_dtype(out_name, out, FLOATS if given is None else (given,), "" if given is None else f", as {name} says")
    return out.dtype


def require_mm_kinds(operands: Any) -> None:
    """Of the arguments of `tgemm.mm`, in an `Operands`."""
    optional = {name: getattr(operands, name) for name in _OPTIONAL}
    require_tensors({"inp": operands.x, "weights": operands.w}, optional)
    if not isinstance(operands.activation, str) or operands.activation not in ("", *ACTIVATIONS):
        names = ", ".join([repr(name) for name in ACTIVATIONS])
        raise ValueError(f"activation is {operands.activation!r}; expected None or one of {names}")
    if operands.otype is not None and not (isinstance(operands.otype, torch.dtype) and operands.otype in NAMES):
        raise TypeError(f"otype is {operands.otype!r}; expected {listed(NAMES)}")


def require_mm(operands: Any) -> Any:
    """All of those arguments. Returns the dtype of the result."""
    inp, weights, bias, otype, scale_a, scale_b, scale_c, out = operands[:8]
    require_mm_kinds(operands)
    require_dtype("inp", inp, (*NAMES, torch.int8))
    require_linear("inp", inp, "weights", weights)
    require_bias(bias, weights.shape[0])
    require_row_scales("scale_a", scale_a, inp, is_weights=False)
    require_row_scales("scale_b", scale_b, weights, is_weights=True)
    if scale_c is not None:
        require_dtype("scale_c", scale_c, SCALE_TYPES)
        if scale_c.numel() != 1:
            raise ValueError(f"scale_c has shape {list(scale_c.shape)}; expected one element")
    columns, why = weights.shape[0], ""
    if operands.activation == SWIGLU:
        if columns % 2:
            raise ValueError(f"weights has {columns} rows; expected an even number for swiglu: the gate's, then up's")
        columns, why = columns // 2, ", as swiglu halves the columns"
    if operands.residual is not None:
        require_dtype("residual", operands.residual, FLOATS)
        require_shape("residual", operands.residual, (*inp.shape[:-1], columns), why)
    if out is None:
        if otype is None and inp.dtype == torch.int8:
            raise TypeError(f"otype is None; expected {listed(NAMES)}, because inp is int8")
        return inp.dtype if otype is None else otype
    require_dtype("out", out, NAMES if otype is None else (otype,))
    require_shape("out", out, (*inp.shape[:-1], columns), why)
    return out.dtype


def autocast_type(tensor: Tensor) -> torch.dtype | None:
    """What autocast would make of an operand of torch's own products, if it is on."""
    kind = tensor.device.type
    is_cast = kind in ("cuda", "cpu") and tensor.dtype in FLOATS and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else None


def listed(dtypes: Collection[torch.dtype]) -> str:
    return ("one of " if len(dtypes) > 1 else "") + ", ".join([str(dtype) for dtype in dtypes])

"""The checks that public functions share. Errors name the argument, what it was and what was expected.

They work on fake tensors with symbolic sizes too.
"""

import numbers
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..core.elements import FLOATS, FP8, TORCH_TYPES
from ..formats.shuffled import GROUP_ROWS, K_MULTIPLE

FP8_TYPES = tuple(TORCH_TYPES[name] for name in FP8)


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


def require_linear(x_name: str, x: Tensor, w_name: str, w: Tensor) -> None:
    """An input `[..., K]` and weights `[N, K]` of one type."""
    require_dtype(w_name, w, (x.dtype,), f", as {x_name} has")
    require_rank(w_name, w, (2,), "[N, K]")
    n, k = w.shape
    if x.dim() == 0 or x.shape[-1] != k:
        raise ValueError(f"{x_name} has shape {list(x.shape)}; expected [..., {k}] for {w_name} of shape [{n}, {k}]")


def require_bias(bias: Tensor | None, n: int) -> None:
    if bias is not None:
        require_dtype("bias", bias, FLOATS)
        require_shape("bias", bias, (n,))


def require_row_scales(name: str, scale: Tensor | None, operand: Tensor, is_weights: bool) -> None:
    """One element, or one for each row of the operand."""
    if scale is None:
        return
    require_dtype(name, scale, (torch.float32,))
    leading, rows = list(operand.shape[:-1]), 1
    for size in leading:
        rows *= size
    shapes = [[rows], [rows, 1], [1, rows]] if is_weights else [[rows], [rows, 1], leading, [*leading, 1]]
    if not any(list(scale.shape) == shape for shape in shapes) and scale.numel() != 1:
        raise ValueError(
            f"{name} has shape {list(scale.shape)}; expected one element, or one for each row: [{rows}] or [{rows}, 1]"
        )


def require_block_scales(
    name: str, scales: Tensor, rows: int, k: int, block: tuple[int, int], groups: tuple[int, ...] = ()
) -> None:
    """Of an operand of `[rows, k]`, in fp32 or as packed UE8M0."""
    require_dtype(name, scales, (torch.float32, torch.int32))
    height, depth = block
    is_packed = scales.dtype == torch.int32
    if is_packed and height != 1:
        raise ValueError(f"{name} is packed UE8M0, but its blocks are {height}x{depth}; expected blocks of one row")
    span = 4 * depth if is_packed else depth
    expected = *groups, (rows + height - 1) // height, (k + span - 1) // span
    if tuple(scales.shape) != expected:
        require_shape(name, scales, expected, f", for {'packed ' * is_packed}blocks of {height}x{depth}")


def result_type(name: str, given: Any, out_name: str, out: Tensor | None, default: torch.dtype) -> torch.dtype:
    """The type that is asked for, which a tensor to write into must have."""
    if given is not None and not (isinstance(given, torch.dtype) and given in FLOATS):
        raise TypeError(f"{name} is {given!r}; expected {listed(FLOATS)}")
    if out is None:
        return default if given is None else given
    require_dtype(out_name, out, FLOATS if given is None else (given,), "" if given is None else f", as {name} says")
    return out.dtype


def is_marked_shuffled(weights: Tensor) -> bool:
    return bool(getattr(weights, "is_shuffled", False))


def refuse_shuffled(operands: dict[str, Tensor]) -> None:
    for name, values in operands.items():
        if is_marked_shuffled(values):
            raise ValueError(f"{name} is marked is_shuffled; expected plain values in a grouped product")


def swapped(weights: Tensor, source: Tensor) -> Tensor:
    """The transpose of plain weights, which keeps any word on `source` that they are not shuffled."""
    view = weights.mT
    if hasattr(source, "is_shuffled"):
        view.is_shuffled = False  # type: ignore[attr-defined]
    return view


def require_shuffled(name: str, weights: Any) -> None:
    """Of weights that are to be read in `shuffle_weight`'s order."""
    if isinstance(order := getattr(weights, "is_shuffled", True), str):
        raise ValueError(f"{name} was shuffled with {order}; expected shuffle_weight's defaults")
    if weights.dim() != 2 or weights.shape[0] % GROUP_ROWS or weights.shape[1] % K_MULTIPLE:
        raise ValueError(
            f"{name} is shuffled and has shape {list(weights.shape)}; "
            f"expected [N, K] with N a multiple of {GROUP_ROWS} and K of {K_MULTIPLE}"
        )
    if not weights.is_contiguous():
        raise ValueError(f"{name} is shuffled and has strides {weights.stride()}; expected it contiguous")


def reads_as_shuffled(name: str, weights: Tensor, is_promised: bool = False) -> bool:
    """Whether the caller has said so, or the weights are marked. Such weights are checked."""
    if is_shuffled := is_promised or is_marked_shuffled(weights):
        require_shuffled(name, weights)
    return is_shuffled


def listed(dtypes: Collection[torch.dtype]) -> str:
    return ("one of " if len(dtypes) > 1 else "") + ", ".join([str(dtype) for dtype in dtypes])

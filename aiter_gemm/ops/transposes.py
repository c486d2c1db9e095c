"""`transpose` and `batched_transpose`."""

from typing import Any

from torch import Tensor

from ..backends.passes import transposes
from ..core.checks import require_rank, require_tensors
from .passes import as_operator


def _backward(ctx: Any, grad: Tensor) -> Tensor:
    return _transposed(grad)


_transposed = as_operator("transpose", transposes.transpose, _backward)


def transpose(x: Tensor) -> Tensor:
    """A new contiguous `[H, T]` from `[T, H]` of any dtype and strides, bit for bit."""
    require_tensors({"x": x})
    require_rank("x", x, (2,), "[T, H]; batched_transpose takes a batch")
    return _transposed(x)


def batched_transpose(x: Tensor) -> Tensor:
    """A new contiguous `[E, H, T]` from `[E, T, H]` of any dtype and strides, bit for bit."""
    require_tensors({"x": x})
    require_rank("x", x, (3,), "[E, T, H]")
    return _transposed(x)

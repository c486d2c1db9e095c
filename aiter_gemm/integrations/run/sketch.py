"""A call of `F.linear` without its data, which could be large, or fake."""

from typing import Any

import torch
from torch import Tensor

from ...core.checks import autocast_type
from ...core.device import identify
from ...core.elements import FLOATS
from ...core.operands import Operands
from ...core.settings import reduces_fp32_precision
from ...ops.linear import check
from ...ops.warmup import Weight


def sketch(x: Tensor, weights: Tensor, bias: Tensor | None) -> Weight:
    """Raises `TypeError` or `ValueError` unless `tgemm.mm` would take the call."""
    place, cast = x.device, autocast_type(x)

    def without_data(tensor: Tensor) -> Tensor:
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        if not is_dense or tensor.dtype not in FLOATS or tensor.device != place or place.type not in ("cuda", "cpu"):
            raise TypeError("expected dense floats, on one CPU or GPU")
        shape, strides = ([_number(each) for each in sizes] for sizes in (tensor.shape, tensor.stride()))
        return torch.empty_strided(shape, strides, dtype=cast or tensor.dtype, device="meta")

    given = Operands(without_data(x), without_data(weights), None if bias is None else without_data(bias))
    weight = Weight.of(check(given))
    call = weight.sample
    tf32 = call.problem.dtype == "fp32" and place.type == "cuda" and reduces_fp32_precision("cuda")
    placed = call._replace(problem=call.problem._replace(tf32=tf32), device=identify(place), place=place)
    return weight._replace(sample=placed)


def _number(size: Any) -> int:
    """Of a symbolic size, the value that it has now. To ask `int` for it would make the compiler fix it."""
    return int(size if isinstance(size, int) else size.node.hint)

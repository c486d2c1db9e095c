"""Judges every element of a result against an fp64 reference."""

from typing import NamedTuple

import torch

from ..core.elements import AS_INTEGERS


class Expected(NamedTuple):
    value: torch.Tensor  # fp64
    bound: torch.Tensor  # the error allowed in each element
    rows: torch.Tensor | None = None  # a mask of the rows that these are for, where the others are not written

    def error(self, result: torch.Tensor) -> float:
        """The worst element's error as a share of its bound. Above 1, or infinite, is wrong."""
        if self.rows is not None and result.shape[:-1] == self.rows.shape:
            result = result[self.rows]
        if result.shape != self.value.shape:
            return float("inf")
        if result.numel() == 0:
            return 0.0
        shares = (result.double() - self.value).abs_().div_(self.bound)
        return float(shares.nan_to_num_(nan=float("inf"), posinf=float("inf")).max())


def summing_error(k: int, dtype: torch.dtype, tf32: bool) -> float:
    """The error allowed in a sum of `k` products, relative to the size of its running total.

    Matrix units truncate once for every 8 or more products, which the first term allows for. Hopper's fp8
    units keep about 14 bits across 128 products, and TF32 cuts each operand to 11 bits. Partial sums that
    were stored in bf16 would be off by 2**-9.
    """
    in_fp32 = 2.0**-23 * (16 + k / 8)
    return in_fp32 + (2.0**-8 if tf32 else 2.0**-10 if dtype.itemsize == 1 and dtype.is_floating_point else 0.0)


def rounded_once(value: torch.Tensor, slack: torch.Tensor, dtype: torch.dtype) -> Expected:
    """What may come of rounding to `dtype` a number that is within `slack` of `value`."""
    info = torch.finfo(dtype)
    half_step = 2.0**-4 if dtype.itemsize == 1 else info.eps / 2
    if dtype.itemsize == 1:
        value = value.clamp(-info.max, info.max)
    return Expected(value, (value.abs() + slack).clamp_(min=info.tiny).mul_(half_step).add_(slack))


def poisoned(shape: tuple[int, ...], dtype: torch.dtype, place: torch.device) -> torch.Tensor:
    """A tensor of NaN, in which an element that is never written cannot pass."""
    return torch.full(shape, float("nan"), dtype=dtype, device=place)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    as_integers = AS_INTEGERS[a.element_size()]
    return a.dtype == b.dtype and torch.equal(a.view(as_integers), b.view(as_integers))

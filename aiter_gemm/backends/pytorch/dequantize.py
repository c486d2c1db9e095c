"""Dequantized values as sums of bf16 terms, which the vendors' plain products take."""

import torch
from torch import Tensor

from ...core.call import Call
from ...core.elements import FP8


def bf16_terms(call: Call) -> int:
    """How many times as long K must be for a product in bf16 to be as exact as the matrix units' own; or 0.

    With a power of two for a scale, bf16 holds a value exactly. Otherwise it is the sum of two, which keep 16 bits.
    That is more than fp8 units keep of a sum, but too few for fp4, which is multiplied exactly.
    """
    if all(each and each.dtype in (torch.int32, torch.uint8) for each in call.scales[:2]):
        return 1
    return 3 if call.problem.dtype in FP8 and call.problem.wdtype in FP8 else 0


def in_bf16(values: Tensor, terms: int, is_second: bool) -> Tensor:
    """From fp32. Three terms are high, high and low for the first operand, and high, low and high for the second."""
    joined = values.new_empty((*values.shape[:-1], terms, values.shape[-1]), dtype=torch.bfloat16)
    high = joined.select(-2, 0).copy_(values)
    if terms > 1:
        joined.select(-2, 1 + is_second).copy_(high)
        torch.sub(values, high, out=joined.select(-2, 2 - is_second))
    return joined.flatten(-2)

"""Block-scaled operands in the forms that the vendors' plain products take."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core.call import Call
from ...core.elements import FP8, cdiv
from ...core.encodings import fp4_values, unpacked_ue8m0


def dequantized(
    values: Tensor, scales: Tensor, rows: slice, k: int, height: int, depth: int, pairs: str | None
) -> Tensor:
    """Some rows of an operand, or of each of a batch, in fp32."""
    if pairs == "mn":
        values = fp4_values(values[..., rows.start // 2 : rows.stop // 2, :].mT).mT
    else:
        values = fp4_values(values[..., rows, :]) if pairs else values[..., rows, :].float()
    scales = scales[..., torch.arange(rows.start, rows.stop, device=scales.device) // height, :]
    scales = unpacked_ue8m0(scales) if scales.dtype == torch.int32 else scales
    depth, count = min(depth, k), cdiv(k, depth)
    blocks = (pad(values, (0, -k % depth)) if k and k % depth else values).unflatten(-1, (count, depth))
    return blocks.mul_(scales[..., :count, None]).flatten(-2)[..., :k]


def bf16_terms(call: Call) -> int:
    """How many times as long K must be for a product in bf16 to be as exact as the matrix units' own; or 0.

    With a power of two for a scale, bf16 holds a value exactly. Otherwise it is the sum of two, which keep 16 bits.
    That is more than fp8 units keep of a sum, but too few for fp4, which is multiplied exactly.
    """
    if all(each and each.dtype == torch.int32 for each in call.scales[:2]):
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

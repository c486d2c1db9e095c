"""AWQ's weights as a plain matrix."""

from torch import Tensor

from ...formats import awq
from .fused import is_done_without_data, launched


def dequantize(qweight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    k, (groups, n) = len(qweight), scales.shape
    y = scales.new_empty((k, n))
    tensors = qweight, scales, zeros, y
    if is_done_without_data(y) or launched("portable.awq.dequantize", tensors, k, n, k // groups):
        return y
    return y.copy_(awq.weights(qweight, scales, zeros))

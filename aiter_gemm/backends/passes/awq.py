"""AWQ's weights as a plain matrix."""

import torch
from torch import Tensor

from ...core.encodings import awq_integers
from .fused import is_done_without_data, launched


def dequantize(qweight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    k, (groups, n) = len(qweight), scales.shape
    y = scales.new_empty((k, n))
    if not (is_done_without_data(y) or launched("awq.dequantize", (qweight, scales, zeros, y), k, n, k // groups)):
        differences = awq_integers(qweight).view(groups, -1, n) - awq_integers(zeros)[:, None]
        torch.mul(differences, scales[:, None], out=y.view(groups, -1, n))
    return y

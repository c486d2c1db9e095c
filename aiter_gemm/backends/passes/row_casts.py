"""A cast to fp8 with a scale for each row, by the rules of transformers' layers.

A value is divided by its row's scale in fp32, and saturates.

    rule      the scale
    rows      the row's largest magnitude / 448, and at least 1e-12
    bounded   the same with that magnitude cut to `given`, and at least 1 / (448 * 512), as in FBGEMM
    fixed     `given`
"""

import torch
from torch import Tensor

from ...core.device import identify
from .fused import is_done_without_data, launched

_LEAST = {"rows": 1e-12, "bounded": 1 / (448 * 512), "fixed": 0.0}


def cast(x: Tensor, rule: str, given: Tensor | None) -> tuple[Tensor, Tensor]:
    """Values `[R, C]` and scales `[R, 1]`. `given` has one element, or one for each row."""
    rows, width = x.shape
    values, scales = x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty((rows, 1), dtype=torch.float32)
    if is_done_without_data(values):
        return values, scales
    given = scales if given is None else given.reshape(-1, 1).expand(rows, 1)
    tensors = x, given, values.view(torch.uint8), scales
    if launched("layout.row_casts.cast", tensors, rows, width, rule, _LEAST[rule], identify(x.device)):
        return values, scales

    if rule == "fixed":
        scales.copy_(given)
    else:
        peaks = x.abs().amax(1, keepdim=True).float()
        peaks = torch.minimum(peaks, given) if rule == "bounded" else peaks
        # A GPU would multiply by the reciprocal of a divisor that is not a tensor.
        scales.copy_((peaks / peaks.new_full((1,), 448)).clamp(min=_LEAST[rule]))
    return values.copy_((x / scales).clamp(-448, 448)), scales

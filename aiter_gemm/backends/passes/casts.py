"""Casts with a scale for each block, by DeepGEMM's rules.

In fp32, a block's scale is `max(its largest magnitude, 1e-4) / the format's largest value`, and a value is encoded
after multiplying it by the scale's reciprocal.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core.device import identify
from ...core.elements import cdiv
from ...formats.blocks import ceil_to_ue8m0, dequantize, fp4_codes, packed_ue8m0
from .fused import is_done_without_data, launched


def cast(
    x: Tensor, height: int, width: int, to_fp4: bool, ue8m0: bool, packs: bool, by_columns: bool = False
) -> tuple[Tensor, Tensor]:
    """The values and scales of blocks of `height` by `width`. Unpacked scales may lie `by_columns`."""
    rows, columns = x.shape
    down, across = cdiv(rows, height), cdiv(columns, width)
    values = x.new_empty(
        (rows, columns // 2 if to_fp4 else columns), dtype=torch.int8 if to_fp4 else torch.float8_e4m3fn
    )
    shape = down, across // 4 if packs else across
    memory = x.new_empty(shape[::-1] if by_columns else shape, dtype=torch.int32 if packs else torch.float32)
    scales = memory.T.detach() if by_columns else memory
    if is_done_without_data(values):
        return values, scales
    codes = values.view(torch.uint8)
    tensors = x, codes, memory.view(torch.uint8) if packs else memory
    settings = height, width, to_fp4, ue8m0, identify(x.device), by_columns
    if launched("layout.casts.cast", tensors, rows, columns, *settings):
        return values, scales

    blocks = pad(x.float(), (0, -columns % width, 0, -rows % height)).reshape(down, height, across, width)
    # A GPU would multiply by the reciprocal of a divisor that is not a tensor.
    scale = blocks.abs().amax((1, 3)).clamp(min=1e-4) / blocks.new_full((1,), 6 if to_fp4 else 448)
    scale = ceil_to_ue8m0(scale) if ue8m0 else scale
    scaled = (blocks * scale.reciprocal()[:, None, :, None]).reshape(down * height, -1)[:rows, :columns]
    if to_fp4:
        codes.copy_(fp4_codes(scaled[:, 0::2]) | fp4_codes(scaled[:, 1::2]) << 4)
    else:
        values.copy_(scaled + scaled * 0)  # An infinity becomes NaN, whether or not this torch saturates.
    return values, scales.copy_(packed_ue8m0(scale) if packs else scale)


def from_fp4(packed: Tensor, scales: Tensor, width: int) -> Tensor:
    rows, pairs = packed.shape
    y = packed.new_empty((rows, 2 * pairs), dtype=torch.float32)
    tensors = packed.view(torch.uint8), scales, y
    if not (is_done_without_data(y) or launched("layout.casts.from_fp4", tensors, rows, pairs, width)):
        y.copy_(dequantize(packed, scales, slice(0, rows), 2 * pairs, 1, width, "k"))
    return y

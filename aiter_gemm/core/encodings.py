"""The narrow formats that torch has no arithmetic for, in torch operations: fp4, UE8M0 and AWQ's integers."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_FP4_THRESHOLDS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def fp4_codes(values: Tensor) -> Tensor:
    """One code in each byte. Ties go toward zero, and a value that becomes zero has no sign."""
    codes = (values < -_FP4_THRESHOLDS[0]).to(torch.uint8) << 3
    for threshold in _FP4_THRESHOLDS:
        codes += values.abs() > threshold
    return codes


def fp4_values(packed: Tensor) -> Tensor:
    """fp32, with twice the last dimension. The low half of a byte comes first."""
    codes = packed.view(torch.uint8)
    codes = torch.stack((codes & 15, codes >> 4), -1).flatten(-2).int()
    index = codes & 7
    halves = torch.where(index < 4, index, (2 + index % 2) << (index // 2 - 1).clamp(min=0))
    return torch.where(codes < 8, halves, -halves).float() / 2


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """Magnitudes rounded up to a power of two from 2**-126 to 2**127, in fp32."""
    bits = (x.float().view(torch.int32) & 0x7FFFFFFF).clamp(1, 254 << 23)
    return (bits + 0x7FFFFF >> 23 << 23).view(torch.float32)


def packed_ue8m0(scales: Tensor) -> Tensor:
    """The exponents of four fp32 scales to a word along the last dimension, the first lowest. Missing ones are 0."""
    exponents = pad(scales.view(torch.int32) >> 23 & 255, (0, -scales.shape[-1] % 4))
    return exponents[..., 0::4] | exponents[..., 1::4] << 8 | exponents[..., 2::4] << 16 | exponents[..., 3::4] << 24


def unpacked_ue8m0(words: Tensor) -> Tensor:
    exponents = torch.stack([words >> shift & 255 for shift in (0, 8, 16, 24)], -1)
    return (exponents.flatten(-2) << 23).view(torch.float32)


def scales_by_element(scales: Tensor, rows: range, k: int, height: int, depth: int) -> Tensor:
    """`[len(rows), k]` in fp32, from the fp32 or packed scales of blocks of `height` by `depth`."""
    scales = scales[torch.arange(rows.start, rows.stop, device=scales.device) // height]
    scales = unpacked_ue8m0(scales) if scales.dtype == torch.int32 else scales
    return scales[:, torch.arange(k, device=scales.device) // depth]


def awq_integers(words: Tensor) -> Tensor:
    """int8, with eight times the last dimension. A word's nibbles hold columns 0, 2, 4, 6, 1, 3, 5 and 7."""
    return torch.stack([(words >> 4 * nibble & 15).to(torch.int8) for nibble in (0, 4, 1, 5, 2, 6, 3, 7)], -1).flatten(
        -2
    )

"""Random checkpoints of each kind, packed here from their libraries' descriptions, with their exact values."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from aiter_gemm import quantized

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


class Checkpoint(NamedTuple):
    reader: Callable
    tensors: dict
    grouped: torch.Tensor  # fp64 [N, K]: the weights but for any scale of a whole row
    of_rows: torch.Tensor | float = 1.0
    options: tuple = ()

    def weight(self, place="cpu"):
        return self.reader(**{name: each.to(place) for name, each in self.tensors.items()}, **dict(self.options))

    def values(self, dtype):
        """As a product in that type takes them."""
        return self.grouped.float().to(dtype).double() * self.of_rows


def words(fields, bits, order=None):
    """Along the last dimension."""
    count = 32 // bits
    fields = torch.nn.functional.pad(fields.long(), (0, -fields.shape[-1] % count)).unflatten(-1, (-1, count))
    return sum(fields[..., column] << bits * at for at, column in enumerate(order or range(count))).to(torch.int32)


def _integers(n, k, group, bits, dtype, g_idx=None):
    groups = -(-k // group)
    codes, zeros = torch.randint(2**bits, (n, k)), torch.randint(2**bits, (n, groups))
    scales = (torch.randn(n, groups) * 2.0 ** (2 - bits)).to(dtype)
    ids = torch.arange(k) // group if g_idx is None else g_idx
    return codes, zeros, scales, lambda zeros: (codes - zeros[:, ids]) * scales.double()[:, ids]


def awq(n, k, dtype, group=128):
    codes, zeros, scales, values = _integers(n, k, group, 4, dtype)
    qweight, qzeros = (words(each.T, 4, (0, 2, 4, 6, 1, 3, 5, 7)) for each in (codes, zeros))
    return Checkpoint(quantized.from_awq, {"qweight": qweight, "scales": scales.T, "qzeros": qzeros}, values(zeros))


def gptq(n, k, dtype, group=128, bits=4, act_order=False):
    g_idx = (torch.randperm(k) if act_order else torch.arange(k)) // group
    codes, zeros, scales, values = _integers(n, k, group, bits, dtype, g_idx)
    qzeros = words(zeros.T, bits) - {4: 0x11111111, 8: 0x01010101}[bits]
    tensors = {"qweight": words(codes, bits).T, "scales": scales.T, "qzeros": qzeros, "g_idx": g_idx.int()}
    return Checkpoint(quantized.from_gptq, tensors, values(zeros))


def compressed(n, k, dtype, group=128, bits=4, is_symmetric=True):
    codes, zeros, scales, values = _integers(n, k, group or k, bits, dtype)
    tensors = {"weight_packed": words(codes, bits), "weight_scale": scales}
    if is_symmetric:
        zeros.fill_(2 ** (bits - 1))
    else:
        tensors["weight_zero_point"] = words(zeros.T, bits).T
    return Checkpoint(quantized.from_compressed_tensors, tensors, values(zeros), options=(("bits", bits),))


def _fp4(n, k):
    codes = torch.randint(16, (n, k))
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), FP4[codes]


def mxfp4(n, k, dtype):
    (pairs, values), exponents = _fp4(n, k), torch.randint(118, 130, (n, k // 32), dtype=torch.uint8)
    exponents[0, 0] = 0
    values *= 2 ** (exponents.double() - 127).repeat_interleave(32, 1)
    tensors = {"blocks": pairs.view(n, -1, 16), "scales": exponents}
    return Checkpoint(quantized.from_mxfp4, tensors, values, options=(("dtype", dtype),))


def nvfp4(n, k, dtype):
    (pairs, values), overall = _fp4(n, k), torch.tensor(0.0037)
    scales = torch.randint(127, (n, k // 16), dtype=torch.uint8).view(torch.float8_e4m3fn)
    tensors = {"weight": pairs, "weight_scale": scales, "weight_scale_2": overall}
    values *= scales.double().repeat_interleave(16, 1)
    return Checkpoint(quantized.from_nvfp4, tensors, values, overall.double(), (("dtype", dtype),))


def fp8(n, k, dtype, block=None, codes=torch.float8_e4m3fn):
    """With every finite code."""
    weight = torch.randint(256, (n, k), dtype=torch.uint8)
    weight = weight.masked_fill(weight.view(codes).float().isnan(), 1).view(codes)
    rows, depth = (side or size for side, size in zip(block or (0, 0), (n, k), strict=True))
    scale = torch.rand(-(-n // rows), -(-k // depth)) / 300
    spread = scale.double().repeat_interleave(rows, 0)[:n].repeat_interleave(depth, 1)[:, :k]
    tensors, options = {"weight": weight, "scale": scale if block else scale[0, 0]}, (("dtype", dtype),)
    if depth >= k:
        return Checkpoint(quantized.from_fp8, tensors, weight.double(), spread[:, :1], options)
    return Checkpoint(quantized.from_fp8, tensors, weight.double() * spread, options=options)


def _other(dtype):
    return torch.float16 if dtype == torch.bfloat16 else torch.bfloat16


# Each takes N, K and the type of the activations.
KINDS = {
    "awq": awq,
    "awq_32": lambda n, k, dtype: awq(n, k, dtype, 32),
    "awq_other_scales": lambda n, k, dtype: awq(n, k, _other(dtype), 64),
    "gptq_act_order": lambda n, k, dtype: gptq(n, k, dtype, 256, act_order=True),
    "gptq_8_bits": lambda n, k, dtype: gptq(n, k, dtype, 64, bits=8),
    "compressed": compressed,
    "compressed_zero_points": lambda n, k, dtype: compressed(n, k, dtype, 16, is_symmetric=False),
    "compressed_8_bit_channels": lambda n, k, dtype: compressed(n, k, torch.float32, None, bits=8),
    "mxfp4": mxfp4,
    "nvfp4": nvfp4,
    "fp8_tensor": fp8,
    "fp8_channels_fnuz": lambda n, k, dtype: fp8(n, k, dtype, (1, 0), torch.float8_e4m3fnuz),
    "fp8_blocks": lambda n, k, dtype: fp8(n, k, dtype, (128, 128)),
}


def experts(kind, count, n, k, dtype):
    """Their checkpoints, and one of them all."""
    each = [KINDS[kind](n, k, dtype) for _ in range(count)]
    stacked = {
        name: torch.stack([one.tensors[name].view(torch.uint8 if first.itemsize == 1 else first.dtype) for one in each])
        .view(first.dtype)
        for name, first in each[0].tensors.items()
    }  # fmt: skip
    return each, each[0]._replace(tensors=stacked)

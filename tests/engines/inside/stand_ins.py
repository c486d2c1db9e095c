"""The compiled operators that both engines use for quantized layers, in torch. They keep the operators' layouts."""

import torch

FP8 = torch.float8_e4m3fn
UNMIXED = [0, 4, 1, 5, 2, 6, 3, 7]  # the fields that hold a word's columns, in AWQ and in Marlin's zero points


def _spread(scale, shape):
    scale = scale.float().view(-1, 1) if scale.dim() < 2 else scale.float()
    for axis, size in enumerate(shape):
        scale = scale.repeat_interleave(size // scale.shape[axis], axis)
    return scale


def scaled_mm(a, b, scale_a, scale_b, out_dtype, bias=None):
    """`b` is [K, N]. Its scales are one, one for each column, or [K / 128, N / 128]."""
    scale_b = scale_b.reshape(1, -1) if scale_b.numel() in (1, b.shape[1]) else scale_b
    y = (a.float() * _spread(scale_a, a.shape)) @ (b.float() * _spread(scale_b, b.shape))
    return (y if bias is None else y + bias).to(out_dtype)


def to_fp8(x, group, scale=None):
    groups = x.float().unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448 if scale is None else scale
    return (groups / scales).clamp(-448, 448).to(FP8).flatten(-2), scales.squeeze(-1) if scale is None else scale


def words(codes, bits=4):
    """Packed along the last dimension, from the lowest bits."""
    return (codes.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()


def fields(words, bits):
    shifts = torch.arange(0, 32, bits, device=words.device, dtype=torch.int32)
    return (words[..., None] >> shifts & 2**bits - 1).flatten(-2)


def marlin_repack(words, size_k, size_n):
    """Marlin's shape, in an order that is not the checkpoint's."""
    return words.T.reshape(size_k // 16, -1).contiguous()


def marlin(utils, x, words, scales, zeros, bias, n, k):
    """Undoes the permutations of `utils`, the engine's module for Marlin."""
    bits, groups = 32 * words.numel() // (n * k), len(scales)
    places = torch.arange(groups * n, device=x.device).view(groups, n)
    back = utils.marlin_permute_scales(places, k, n, k // groups).flatten().argsort()
    codes = fields(words.view(n, -1), bits).T.float()
    if zeros is None or not zeros.numel():
        codes -= 2 ** (bits - 1)
    else:
        in_order = fields(zeros, 4).view(-1, 8)[:, UNMIXED].flatten()
        codes -= _spread(in_order[back].view(groups, n), (k, n))
    y = x.float() @ (codes * _spread(scales.flatten()[back].view(groups, n), (k, n)))
    if bias is not None:
        y += bias[utils.marlin_permute_bias(places[0]).argsort()]
    return y.to(x.dtype)


def fp4_linear(input, weight, weight_scale, weight_global_scale, size_n, size_k, bias, **unused):
    codes = torch.stack((weight & 15, weight >> 4), -1).flatten(-2).long()
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=input.device)[codes & 7] * (1 - 2 * (codes >> 3))
    scales = (
        (weight_scale - 127.0).exp2() if weight_global_scale is None else weight_scale.float() * weight_global_scale
    )
    y = input.float() @ (values * _spread(scales, (size_n, size_k))).T
    return (y if bias is None else y + bias).to(input.dtype)

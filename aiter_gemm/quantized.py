"""A checkpoint's 4- or 8-bit tensors as a weight `[N, K]`, which `tgemm.mm` takes with fp16 or bf16 activations.

Tensors with a leading dimension of experts give `[G, N, K]`, whose transpose `grouped_mm` takes. The result is repacked
into memory of its own, and holds on to none of the arguments.
"""

import torch
from torch import Tensor

from .core.checks import listed
from .formats.lowbit import checkpoints
from .formats.lowbit.tensor import QuantizedTensor

__all__ = [
    "QuantizedTensor", "from_awq", "from_compressed_tensors", "from_fp8", "from_gptq", "from_mxfp4", "from_nvfp4",
]  # fmt: skip


def from_awq(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> QuantizedTensor:
    """AWQ's GEMM layout: int32 `[K, N / 8]`, scales `[K / G, N]`, and int32 `[K / G, N / 8]`."""
    return _weight(checkpoints.awq({"qweight": qweight, "scales": scales, "qzeros": qzeros}), _type_of(scales))


def from_gptq(qweight: Tensor, scales: Tensor, qzeros: Tensor, g_idx: Tensor | None = None) -> QuantizedTensor:
    """GPTQ in 4 or 8 bits, which the shapes tell apart.

    Args:
        qweight: int32 `[K * bits / 32, N]`.
        scales: `[K / G, N]`.
        qzeros: int32 `[K / G, N * bits / 32]`, with each zero point minus one, as the format "gptq" stores it.
        g_idx: `[K]`, the group of each element of K, in any order.
    """
    given = {"qweight": qweight, "scales": scales, "qzeros": qzeros, "g_idx": g_idx}
    return _weight(checkpoints.gptq(given), _type_of(scales))


def from_compressed_tensors(
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_zero_point: Tensor | None = None,
    *,
    g_idx: Tensor | None = None,
    bits: int | None = None,
) -> QuantizedTensor:
    """compressed-tensors' format "pack-quantized".

    Args:
        weight_packed: int32 `[N, K * bits / 32]`.
        weight_scale: `[N, K / G]`.
        weight_zero_point: int32 `[N * bits / 32, K / G]`, or int8 `[N, K / G]`.
        g_idx: `[K]`, the checkpoint's `weight_g_idx`.
        bits: 4 or 8. The default is 4, unless packed zero points or `g_idx` show that it is 8.
    """
    given = {
        "weight_packed": weight_packed, "weight_scale": weight_scale, "weight_zero_point": weight_zero_point,
        "g_idx": g_idx,
    }  # fmt: skip
    return _weight(checkpoints.compressed_tensors(given, bits), _type_of(weight_scale))


def from_mxfp4(blocks: Tensor, scales: Tensor, *, dtype: torch.dtype = torch.bfloat16) -> QuantizedTensor:
    """MXFP4 as gpt-oss stores it: uint8 `[N, K / 32, 16]` or `[N, K / 2]`, and exponents `[N, K / 32]`."""
    return _weight(checkpoints.mxfp4({"blocks": blocks, "scales": scales}), dtype)


def from_nvfp4(
    weight: Tensor, weight_scale: Tensor, weight_scale_2: Tensor | None = None, *, dtype: torch.dtype = torch.bfloat16
) -> QuantizedTensor:
    """NVFP4 as ModelOpt stores it: uint8 `[N, K / 2]`, e4m3 scales `[N, K / 16]`, and a factor for the whole.

    For a compressed-tensors checkpoint that factor is `1 / weight_global_scale`.
    """
    given = {"weight": weight, "weight_scale": weight_scale, "weight_scale_2": weight_scale_2}
    return _weight(checkpoints.nvfp4(given), dtype)


def from_fp8(
    weight: Tensor, scale: Tensor, *, block: tuple[int, int] | None = None, dtype: torch.dtype = torch.bfloat16
) -> QuantizedTensor:
    """e4m3 weights `[N, K]`, times one scale, or one for each row, or one for each block.

    Args:
        block: Its rows and columns. By default a side is 128 if the shapes allow it, and else what they give.
    """
    return _weight(checkpoints.fp8({"weight": weight, "scale": scale}, block), dtype)


def _type_of(scales: Tensor) -> torch.dtype:
    return scales.dtype if scales.dtype in QuantizedTensor.input_types else torch.bfloat16


def _weight(read: checkpoints.Read, dtype: torch.dtype) -> QuantizedTensor:
    if dtype not in QuantizedTensor.input_types:
        raise TypeError(f"dtype is {dtype!r}; expected {listed(QuantizedTensor.input_types)}")
    return QuantizedTensor(read, dtype)

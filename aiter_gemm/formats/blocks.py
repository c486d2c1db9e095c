"""Block-scaled values in torch operations: fp8 and fp4, with scales in fp32 or UE8M0. Either operand may be one."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..core.checks import SCALE_TYPES, require_dtype, require_shape
from ..core.elements import FLOAT_NAMES, FP8, cdiv
from ..core.problem import Problem
from .exponents import as_matrix

MXFP4 = "1x32/1x32/ue8m0"
BATCHED_BLOCKS = (128, 128), (32, 32), (1, 32), (1, 128)  # of a batch's weights. The input's are one row as deep.
_BATCHED = [f"1x{depth}/{rows}x{depth}/ue8m0" for rows, depth in BATCHED_BLOCKS]
_SIGN_AND_MANTISSA = ~(255 << 23)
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
    """The exponents of four fp32 scales to a word along the last dimension, the first lowest. Missing ones are 0.

    A scale that is no power of two gets 255, which leaves nothing that it scales finite.
    """
    bits = scales.view(torch.int32)
    exponents = pad(torch.where(bits & _SIGN_AND_MANTISSA == 0, bits >> 23, 255), (0, -scales.shape[-1] % 4))
    return exponents[..., 0::4] | exponents[..., 1::4] << 8 | exponents[..., 2::4] << 16 | exponents[..., 3::4] << 24


def require_powers_of_two(name: str, scales: Tensor) -> None:
    """Where the host can see them without waiting. Rounding one would not fit the values that were cast with it."""
    if scales.is_cpu and len(others := scales[(scales.view(torch.int32) & _SIGN_AND_MANTISSA != 0) & ~scales.isnan()]):
        raise ValueError(f"{name} holds {others[0].item():g}; expected powers of two, as a cast with use_ue8m0 gives")


def unpacked_ue8m0(words: Tensor) -> Tensor:
    exponents = torch.stack([words >> shift & 255 for shift in (0, 8, 16, 24)], -1)
    return (exponents.flatten(-2) << 23).view(torch.float32)


def mn_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Each column of 4-byte elements starts on 16 bytes."""
    height = 4 * cdiv(shape[-2], 4)
    return (height * shape[-1], 1, height)[-len(shape) :]


def dequantize(
    values: Tensor, scales: Tensor, rows: slice, k: int, height: int, depth: int, pairs: str | None
) -> Tensor:
    """Some rows of an operand, or of each of a batch, in fp32."""
    if pairs == "mn":
        values = fp4_values(values[..., rows.start // 2 : rows.stop // 2, :].mT).mT
    else:
        values = fp4_values(values[..., rows, :]) if pairs else values[..., rows, :].float()
    scales = as_matrix(scales)[..., torch.arange(rows.start, rows.stop, device=scales.device) // height, :]
    if not scales.is_floating_point():
        scales = unpacked_ue8m0(scales) if scales.dtype == torch.int32 else (scales.int() << 23).view(torch.float32)
    depth, count = min(depth, k), cdiv(k, depth)
    blocks = (pad(values, (0, -k % depth)) if k and k % depth else values).unflatten(-1, (count, depth))
    return blocks.mul_(scales[..., :count, None]).flatten(-2)[..., :k]


def require_scales(
    name: str, scales: Tensor, rows: int, k: int, block: tuple[int, int], groups: tuple[int, ...] = ()
) -> None:
    """Of an operand of `[rows, k]`, as numbers or as packed UE8M0."""
    require_dtype(name, scales, (*SCALE_TYPES, torch.int32))
    height, depth = block
    is_packed = scales.dtype == torch.int32
    if is_packed and height != 1:
        raise ValueError(f"{name} is packed UE8M0, but its blocks are {height}x{depth}; expected blocks of one row")
    span = 4 * depth if is_packed else depth
    expected = *groups, (rows + height - 1) // height, (k + span - 1) // span
    if tuple(scales.shape) != expected:
        require_shape(name, scales, expected, f", for {'packed ' * is_packed}blocks of {height}x{depth}")


def unsupported(problem: Problem) -> str | None:
    """Why no block-scaled tensors could lead to this problem, which a table may name."""
    formats, blocks = {problem.dtype, problem.wdtype}, problem.blocks
    if not blocks or not formats <= {*FP8, "fp4"} or formats == {*FP8} or problem.outdtype not in FLOAT_NAMES:
        return f"block scales are for two operands in fp4 or one fp8 format, and a result in {', '.join(FLOAT_NAMES)}"
    is_plain = problem.a_major == problem.b_major == "k" and not problem.accumulate
    if problem.batch > 1 and not (is_plain and problem.scale in _BATCHED and formats <= {*FP8}):
        return f"batches with block scales are K-major fp8 with a recipe of {' or '.join(_BATCHED)}"
    is_mxfp4 = is_plain and formats == {"fp4"} and problem.scale == MXFP4 and problem.k % 32 == 0
    if (problem.bias or (problem.preshuffled and "fp4" in formats)) and not is_mxfp4:
        return f"with block scales, a bias and shuffled fp4 are only for K-major fp4 with the recipe {MXFP4}"
    sides = (problem.dtype, problem.a_major, problem.m), (problem.wdtype, problem.b_major, problem.n)
    if any(dtype == "fp4" and (problem.k if major == "k" else rows) % 2 for dtype, major, rows in sides):
        return "fp4 values come in pairs"
    if problem.scale.endswith("ue8m0") and 1 not in (blocks.a_rows, blocks.b_rows):
        return "packed UE8M0 scales are for blocks of one row"
    return None

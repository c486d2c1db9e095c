"""Casts to fp8 and fp4 with block scales, and the helpers for their formats."""

import torch
from torch import Tensor

from ...backends.passes import casts, scale_layouts, transposes
from ...core import checks
from ...core.elements import FLOATS
from ...core.wording import counted
from ...formats import blocks as encodings
from ...formats.blocks import require_scales
from ...ops.passes import as_operator
from .dense import FP4_TYPES, Quantized

_cast = as_operator("cast", casts.cast)
_packed = as_operator("pack_ue8m0", scale_layouts.packed)
_from_fp4 = as_operator("cast_back_from_fp4", casts.from_fp4)
_transpose_pairs = as_operator("transpose_packed_fp4", transposes.transpose_packed_fp4)


def per_token_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False) -> Quantized:
    """Values `[R, C]`, and a scale for each `gran_k` elements of a row. Unpacked, those are column-major."""
    _check(x, gran_k, use_ue8m0, use_packed_ue8m0)
    # aiter's product for shuffled weights takes contiguous scales for transposed ones, so these must not be.
    return _cast(x, 1, gran_k, False, bool(use_ue8m0), bool(use_packed_ue8m0), not use_packed_ue8m0)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> Quantized:
    """Values `[R, C]`, and a scale for each square of `gran_k`."""
    _check(x, gran_k, use_ue8m0, False)
    return _cast(x, gran_k, gran_k, False, bool(use_ue8m0), False)


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> Quantized:
    """Values `[R, C]`, and a scale for each `gran_k` elements of a column."""
    _check(x, gran_k, use_ue8m0, False)
    if x.shape[0] % gran_k:
        raise ValueError(f"x has shape {list(x.shape)}; expected a number of rows that gran_k = {gran_k} divides")
    return _cast(x, gran_k, 1, False, bool(use_ue8m0), False)


def per_token_cast_to_fp4(x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False) -> Quantized:
    """int8 `[R, C / 2]` with the first of a pair in the low half, and a scale for each `gran_k` elements of a row."""
    _check(x, gran_k, use_ue8m0, use_packed_ue8m0)
    if x.shape[1] % 2:
        raise ValueError(f"x has shape {list(x.shape)}; expected an even number of columns, to pack in pairs")
    return _cast(x, 1, gran_k, True, bool(use_ue8m0), bool(use_packed_ue8m0))


def cast_back_from_fp4(packed: Tensor, sf: Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False) -> Tensor:
    """fp32 `[R, C]`, from the results of `per_token_cast_to_fp4`."""
    checks.require_tensors({"packed": packed, "sf": sf})
    _check_fp4("packed", packed)
    checks.require_positive("gran_k", gran_k)
    why = f", because use_packed_ue8m0 is {use_packed_ue8m0}"
    checks.require_dtype("sf", sf, (torch.int32,) if use_packed_ue8m0 else checks.SCALE_TYPES, why)
    require_scales("sf", sf, packed.shape[0], 2 * packed.shape[1], (1, gran_k))
    return _from_fp4(packed, sf if use_packed_ue8m0 else sf.float(), gran_k)


def transpose_packed_fp4(a: Tensor) -> Tensor:
    """`[C, R / 2]` from `[R, C / 2]`: the same codes transposed, and paired again."""
    checks.require_tensors({"a": a})
    _check_fp4("a", a)
    if a.shape[0] % 2:
        raise ValueError(f"a has shape {list(a.shape)}; expected an even number of rows, to pack in pairs")
    return _transpose_pairs(a)


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """Magnitudes rounded up to a power of two, in fp32."""
    checks.require_tensors({"x": x})
    return encodings.ceil_to_ue8m0(x)


def pack_ue8m0_to_int(x: Tensor) -> Tensor:
    """Four powers of two to an int32 along the last dimension."""
    checks.require_tensors({"x": x})
    checks.require_dtype("x", x, checks.SCALE_TYPES)
    if x.dim() == 0 or x.shape[-1] % 4:
        raise ValueError(f"x has shape {list(x.shape)}; expected a last dimension that 4 divides")
    return _packed(x.float())


def unpack_ue8m0_from_int(packed_sf: Tensor) -> Tensor:
    checks.require_tensors({"packed_sf": packed_sf})
    checks.require_dtype("packed_sf", packed_sf, (torch.int32,))
    return encodings.unpacked_ue8m0(packed_sf)


def _check(x: Tensor, gran_k: int, use_ue8m0: bool, packs: bool) -> None:
    checks.require_tensors({"x": x})
    checks.require_dtype("x", x, FLOATS)
    checks.require_rank("x", x, (2,), "[R, C]")
    checks.require_positive("gran_k", gran_k)
    if packs and not use_ue8m0:
        raise ValueError("use_packed_ue8m0 is set, but use_ue8m0 is not; expected both, as only powers of two pack")
    count = (x.shape[1] + gran_k - 1) // gran_k
    if packs and count % 4:
        raise ValueError(
            f"use_packed_ue8m0 is set, but a row of x has {counted(count, 'scale')}; expected a multiple of 4"
        )


def _check_fp4(name: str, packed: Tensor) -> None:
    checks.require_dtype(name, packed, FP4_TYPES)
    checks.require_rank(name, packed, (2,), "[R, C / 2]")

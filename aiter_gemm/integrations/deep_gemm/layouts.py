"""DeepGEMM's layouts for scales. The products here need none of them, and read any layout as it lies."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...backends.passes import scale_layouts
from ...core import checks
from ...core.operands import ALIGNMENT
from ...formats.blocks import require_scales
from ...ops.passes import as_operator
from .alignment import checked_alignment, get_mk_alignment_for_contiguous_layout
from .lengths import checked_lengths, columns_for, either
from .recipes import sizes_of

_mn_major = as_operator("mn_major", scale_layouts.mn_major)
_mn_major_packed = as_operator("mn_major_packed", scale_layouts.mn_major_packed)
_k_grouped_packed = as_operator("k_grouped_packed", scale_layouts.k_grouped_packed)


def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y


def align(x: int, y: int) -> int:
    return ceil_div(x, y) * y


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """`x` elements, rounded up to a multiple of 16 bytes."""
    if element_size not in (1, 2, 4, 8, 16):
        raise ValueError(f"element_size is {element_size!r}; expected a number of bytes that divides {ALIGNMENT}")
    return align(x, ALIGNMENT // element_size)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """The same scales, with each column dense and a multiple of 16 bytes from the next. `sf` itself, if they are so."""
    sf = _checked(sf)
    strides = scale_layouts.mn_major_strides(sf.shape)
    if sf.stride() == strides:
        return sf
    if sf.stride()[-2:] == strides[-2:] and sf.shape[0] == 1:
        return sf.as_strided(sf.shape, strides)
    return _mn_major(sf)


def get_mn_major_tma_aligned_packed_ue8m0_tensor(sf: Tensor, psum_layout: Tensor | None = None) -> Tensor:
    """Powers of two, four to an int32 along the last dimension, in that layout.

    With a `psum_layout`, the rows between groups may hold anything. They are packed too, and no product uses them.
    """
    sf = _checked(sf)
    return _mn_major_packed(sf, psum_layout is not None)


def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: Tensor, ks_tensor: Tensor | None = None, ks: Sequence[int] | None = None, gran_k: int = 128,
    k_alignment: int | None = None, use_psum_layout: bool = False,
    *, grouped_layout: Tensor | None = None, ks_cpu: Sequence[int] | None = None,
) -> Tensor:  # fmt: skip
    """Scales `[S, mn]`, four to an int32 along the first dimension. Each group starts a new word.

    The lengths are given as to the products. With ends, the result may have rows of zeros to spare.
    """
    layout = either("ks_tensor", ks_tensor, grouped_layout)
    checks.require_tensors({"sf": sf, "ks_tensor": layout})
    checks.require_positive("gran_k", gran_k)
    lengths = checked_lengths(either("ks", ks, ks_cpu), layout, use_psum_layout)
    alignment = get_mk_alignment_for_contiguous_layout()
    alignment = alignment if k_alignment is None else checked_alignment("k_alignment", k_alignment)
    checks.require_dtype("sf", sf, checks.SCALE_TYPES)
    checks.require_rank("sf", sf, (2,), "[sum(ks) / gran_k, mn]")
    if not use_psum_layout:
        checks.require_shape("sf", sf, (columns_for(lengths, gran_k), sf.shape[1]), ", for these ks")
    words = columns_for(lengths, 4 * gran_k) if lengths else (sf.shape[0] + 3 * layout.shape[0]) // 4
    return _k_grouped_packed(sf.float(), layout, words, gran_k, alignment if use_psum_layout else 0)


def transform_sf_into_required_layout(
    sf: Tensor, mn: int, k: int, recipe: tuple[int, ...], num_groups: int | None = None, is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False, psum_layout: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Checks the shape of an operand's scales. As on Hopper, fp32 scales for single rows become MN-major.

    All others come back unchanged, and none is ever rounded or packed.
    """
    checks.require_tensors({"sf": sf})
    sizes = sizes_of("recipe", recipe, (2, 3))
    if (is_sfa is None) != (len(sizes) == 2):
        expected = "True or False" if is_sfa is None else "None"
        raise ValueError(f"is_sfa is {is_sfa}; expected {expected} with a recipe of {len(sizes)} sizes")
    block = sizes[1 if is_sfa is not None and not is_sfa else 0], sizes[-1]
    require_scales("sf", sf, mn, k, block, () if num_groups is None else (num_groups,))
    return get_mn_major_tma_aligned_tensor(sf) if sf.dtype == torch.float32 and block[0] == 1 else sf


def _checked(sf: Tensor) -> Tensor:
    checks.require_tensors({"sf": sf})
    checks.require_dtype("sf", sf, checks.SCALE_TYPES)
    checks.require_rank("sf", sf, (2, 3), "[mn, s] or [G, mn, s]")
    return sf.float()

"""aiter's shuffled order for E8M0 scales. The results are plain tensors of the same dtype, padded with scales of 1."""

import torch
from torch import Tensor

from ..core import checks
from ..core.wording import counted
from ..formats import exponents
from ..formats.exponents import TILE_COLUMNS, TILE_ROWS

_ROW_MULTIPLE = 256  # the tallest tile of aiter's kernels


def shuffle_scale(
    src: Tensor | None, experts_cnt: int | None = None, is_guinterleave: bool = False, gate_up: bool = False
) -> Tensor | None:
    """Scales `[R, C]` as `gemm_a4w4` takes them, with R padded to a multiple of 256, and C of 8.

    As in aiter, None and fp32 scales come back as they are.

    Args:
        is_guinterleave: The rows are those of `experts_cnt` experts, and are not padded.
        gate_up: With that, the two halves of each expert's rows first alternate, 16 rows at a time.
    """
    if src is None:
        return None
    checks.require_tensors({"src": src})
    if src.dtype == torch.float32:
        return src
    checks.require_dtype("src", src, exponents.BYTE_TYPES)
    checks.require_rank("src", src, (2,), "[R, C]")
    rows = src.view(torch.uint8)
    if is_guinterleave:
        checks.require_positive("experts_cnt", experts_cnt)
        assert experts_cnt is not None
        if len(rows) % (experts_cnt * TILE_ROWS):
            given = counted(len(src), "row")
            raise ValueError(f"src has {given}; expected a multiple of {TILE_ROWS} for each of {experts_cnt}")
        if gate_up:
            halves = rows.unflatten(0, (experts_cnt, 2, len(rows) // (experts_cnt * TILE_ROWS), TILE_ROWS // 2))
            rows = halves.transpose(1, 2).flatten(0, 3)
    tiles = exponents.shuffled(rows, TILE_ROWS if is_guinterleave else _ROW_MULTIPLE)
    return tiles.view(tiles.shape[0] * TILE_ROWS, tiles.shape[1] * TILE_COLUMNS).view(src.dtype)


def shuffle_scale_a16w4(src: Tensor, experts_cnt: int, gate_up: bool) -> Tensor | None:
    return shuffle_scale(src, experts_cnt, True, gate_up)


def e8m0_shuffle(scale: Tensor) -> Tensor | None:
    return shuffle_scale(scale)

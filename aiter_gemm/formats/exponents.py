"""E8M0 block scales as bytes, which kernels read as they lie: by their strides, or in aiter's shuffled order.

That order has tiles of 32 rows by 8 scales, in rows of tiles. Within a tile, the scale of row `16 * a + b` and column
`4 * c + d` lies at `64 * d + 4 * b + 2 * c + a`. An operand holds such scales as `tiles`, whose rank tells them apart.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

TILE_ROWS, TILE_COLUMNS = 32, 8
BYTE_TYPES = torch.uint8, torch.float8_e8m0fnu
_TILE = 4, 16, 2, 2  # d, b, c, a
_ONE = 127


def are_shuffled(scales: Tensor) -> bool:
    return scales.dim() == 2 + len(_TILE)


def tiles(memory: Tensor, columns: int) -> Tensor:
    """A view of contiguous shuffled scales, whose rows were padded to that many columns."""
    return memory.view(memory.numel() // max(1, TILE_ROWS * columns), columns // TILE_COLUMNS, *_TILE)


def shuffled(scales: Tensor, row_multiple: int = TILE_ROWS) -> Tensor:
    """The `tiles` of a matrix of bytes, which is padded with scales of 1."""
    rows, columns = scales.shape
    padded = pad(scales, (0, -columns % TILE_COLUMNS, 0, -rows % row_multiple), value=_ONE)
    parts = padded.unflatten(1, (padded.shape[1] // TILE_COLUMNS, 2, 4)).unflatten(0, (len(padded) // TILE_ROWS, 2, 16))
    return parts.permute(0, 3, 5, 2, 4, 1).clone(memory_format=torch.contiguous_format)


def as_matrix(scales: Tensor) -> Tensor:
    """Any scales by row and column. Shuffled ones are copied, and keep their padding."""
    return scales.permute(0, 5, 3, 1, 4, 2).flatten(3).flatten(0, 2) if are_shuffled(scales) else scales


def as_words(scales: Tensor) -> Tensor:
    """Bytes for blocks of one row, as packed UE8M0 if a view can give that. A kernel then loads four at a time."""
    if torch.compiler.is_compiling() or scales.stride(-1) != 1 or not scales.numel():
        return scales
    is_cut = any(each % 4 for each in (scales.shape[-1], scales.storage_offset(), *scales.stride()[:-1]))
    return scales if is_cut else scales.view(torch.int32)


def zeros_for(rows: int, like: Tensor, place: torch.device) -> Tensor:
    """Shuffled scales like these, for another number of rows."""
    return torch.zeros((-(-rows // TILE_ROWS), *like.shape[1:]), dtype=like.dtype, device=place)

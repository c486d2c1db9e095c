"""Sums in an order that does not depend on M.

A BLAS chooses its kernel, and with it the order, by the sizes. So here it only ever sees tiles of one height.
"""

import functools

import torch
from torch import Tensor

from ...core.transfers import to_host
from ..capture import aside

_CPU_ROWS, _GPU_ROWS = 16, 128


def ordered_sums(x: Tensor, w: Tensor) -> Tensor:
    """`x @ w.mT`, for matrices or batches of one type."""
    if x.dim() == 3:
        return torch.stack([ordered_sums(*pair) for pair in zip(x, w, strict=True)])
    w = w if w.is_contiguous() or w.T.is_contiguous() else w.contiguous()
    return _by_tiles(x, w, _height(*w.shape, w.is_contiguous(), w.dtype, w.device, torch.get_num_threads()))


def _by_tiles(x: Tensor, w: Tensor, height: int) -> Tensor:
    """The rows of x are the columns of the product, which a kernel holds in the lanes of its vectors."""
    sums, tile = x.new_empty((len(x), len(w))), x.new_zeros((height, x.shape[1]))
    for rows, target in zip(x.split(height), sums.split(height), strict=True):
        tile[: len(rows)] = rows
        target.copy_(torch.mm(w, tile.T).T[: len(rows)])
    return sums


@functools.lru_cache(4096)
def _height(n: int, k: int, is_k_major: bool, dtype: torch.dtype, place: torch.device, threads: int) -> int:
    """1 if the library, with so many threads, does not treat all the rows of a tile alike."""
    height = _GPU_ROWS if place.type == "cuda" else _CPU_ROWS

    def are_alike() -> bool:
        values = torch.rand(n + k + 64, generator=torch.Generator(place).manual_seed(0), dtype=dtype, device=place)
        values -= 0.5
        w = values.as_strided((n, k), (1, 1)).contiguous() if is_k_major else values.unfold(0, n, 1)[:k].contiguous().T
        # A few sums may agree by chance.
        for first in range(1, 2 + 62 // max(n, 1)):
            sums = _by_tiles(values[first : first + k].expand(height, k), w, height)
            if not to_host((sums == sums[0]).all()):
                return False
        return True

    return height if (aside(place, are_alike) if place.type == "cuda" else are_alike()) else 1

"""Configs of the dense Hopper kernel, ranked by an estimate of their time."""

import itertools
from collections.abc import Iterator

from ....core.call import Call
from ....core.elements import cdiv
from .common import Params, power_of_two, splits_for

_TILES = (
    (256, 128), *((128, width) for width in (192, 176, 160, 144, 128, 96, 64, 32)),
    *((64, width) for width in (128, 112, 96, 80, 64, 48, 32, 16)),
)  # fmt: skip
_CONTENDS = 1.25  # times the least estimate
HALF_SHARED_BYTES = 112 << 10


def _estimate(call: Call, tile: tuple[int, int], split: int = 1) -> float:
    """About how many nanoseconds an H200's busiest compute unit takes: a step multiplies or fetches, a sum waits."""
    height, width = tile
    # A lone group of warps leaves the matrix units idle while it reads a scale for each column.
    area = max(height, 96 * _scales_each_column(call)) * width
    step = 60 + max(0.0235 * area, height + width)
    steps = cdiv(call.problem.k * call.x.dtype.itemsize, 128 * split)
    last_sum = 1200 + split * height * width / 16 if split > 1 else 0
    return 2000 + cdiv(call.problem.tiles(*tile) * split, call.device.cu_num) * (steps * step + height * 4) + last_sum


def _scales_each_column(call: Call) -> bool:
    return call.problem.blocks is not None and call.problem.blocks.b_rows % 16 != 0


def _tiles(call: Call) -> list[tuple[int, int]]:
    if _scales_each_column(call):  # That takes registers.
        tiles = [tile for tile in _TILES if tile[0] * tile[1] <= 128 * 128]
    else:
        tiles = [*_TILES, *[(128, 256)] * (call.x.dtype.itemsize == 2)]
    return [tile for tile in tiles if tile[0] <= max(64, power_of_two(call.problem.m))]


def candidates(call: Call) -> Iterator[Params]:
    (m, _, k), size, units = call.problem[:3], call.x.dtype.itemsize, call.device.cu_num
    if m <= 16 or size > 2:
        return
    estimates = {
        (tile, split): _estimate(call, tile, split)
        for tile in _tiles(call)
        for split in {1, *splits_for(call, call.problem.tiles(*tile), cdiv(k * size, 512), (1,), 8)}
        if split == 1 or tile[1] == power_of_two(tile[1])
    }
    best = sorted(estimates, key=estimates.__getitem__)
    for (block_m, block_n), split in best[: 6 if m <= 256 else 4]:
        if estimates[(block_m, block_n), split] > _CONTENDS * estimates[best[0]]:
            return
        params = {"block_m": block_m, "block_n": block_n, "block_k": 128 // size, "split": split * (split > 1)}
        tiles = call.problem.tiles(block_m, block_n)
        if block_m > 64 and m > 256 and split == 1:
            group_m = 2048 // block_m * (tiles > units)
            takes_turns = size == 1 and block_m * block_n > 128 * 128
            for multicast, no_turns in itertools.product(range(2 - cdiv(m, block_m) % 2), range(1 + takes_turns)):
                yield {**params, "group_m": group_m, "multicast": multicast, "no_turns": no_turns}
        elif block_m == 64 and tiles > units:  # Two blocks then share a compute unit.
            other_bytes = (22 if _scales_each_column(call) else 14) << 10  # for scales, results and barriers
            yield {**params, "stages": (HALF_SHARED_BYTES - other_bytes) // ((64 + block_n) * 128)}
        else:
            yield from ({**params, "block_k": block_k} for block_k in {128 // size, 128})


def defaults(call: Call) -> Iterator[Params]:
    if call.problem.m <= 32 or call.problem.dtype != "e4m3fn":
        return
    for block_m, block_n in sorted(_tiles(call), key=lambda tile: _estimate(call, tile)):
        yield {"block_m": block_m, "block_n": block_n}

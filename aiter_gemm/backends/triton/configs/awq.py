"""Configs of the AWQ kernels."""

import itertools
import math
from collections.abc import Iterator

from ....core.call import Call
from ....core.elements import cdiv
from .common import Params, power_of_two, split_k_tile, splits_for
from .hopper import HALF_SHARED_BYTES


def defaults(call: Call) -> Iterator[Params]:
    tile = split_k_tile(call)
    if call.device.is_amd:  # With 128 columns, a row of the tile is 64 bytes, which threads load 16 at a time.
        block_m = min(tile["block_m"], 64 if call.device.lanes == 64 else 16)
        (split,) = splits_for(call, call.problem.tiles(block_m, 128), call.problem.k // 512, (1,), 128 // block_m)
        tile = {"block_m": block_m, "block_n": 128, "block_k": 2 * call.device.lanes, "split": split}
    yield tile


def candidates(call: Call) -> Iterator[Params]:
    m, _, k = call.problem[:3]
    block_m = min(max(16, power_of_two(m)), 128)
    for block_n, block_k in itertools.product((64, 128), (64, 128)):
        for split in splits_for(call, call.problem.tiles(block_m, block_n), cdiv(k, block_k), (2, 4), 256 // block_m):
            yield {"block_m": block_m, "block_n": block_n, "block_k": block_k, "split": split}


def pairs_candidates(call: Call) -> Iterator[Params]:
    if call.problem.m > 128:
        return
    for block_n, (warps, depth) in itertools.product((64, 128), ((4, 64), (4, 128), (8, 64), (8, 128))):
        tile = _pairs_tile(call, block_n, warps, depth)
        tiles, steps = call.problem.tiles(tile["block_m"], block_n), cdiv(call.problem.k, tile["block_k"])
        for split in splits_for(call, tiles, steps, (1, 2), 16):
            yield _pairs_schedule(call, tile, split)


def pairs_defaults(call: Call) -> Iterator[Params]:
    """Narrow tiles while the weights are small, so that few parts of K fill the device."""
    _, n, k = call.problem[:3]
    block_n = 64 if n * k <= 2**25 and call.problem.m <= 16 else 128
    tile = _pairs_tile(call, block_n, 4, max(16, math.gcd(call.problem.group_size, block_n)))
    tiles = call.problem.tiles(tile["block_m"], block_n)
    yield _pairs_schedule(call, tile, *splits_for(call, tiles, cdiv(k, tile["block_k"]), (2,), 8))


def _pairs_tile(call: Call, block_n: int, warps: int, depth: int) -> Params:
    block_m = min(max(8, power_of_two(call.problem.m)), 32)
    return {"block_m": block_m, "block_n": block_n, "block_k": depth * warps * 64 // block_n, "warps": warps}


def _pairs_schedule(call: Call, tile: Params, split: int) -> Params:
    """As many stages as there are steps, if the blocks that share a compute unit then fit."""
    sharing = min(4, cdiv(call.problem.tiles(tile["block_m"], tile["block_n"]) * split, call.device.cu_num))
    stage_bytes = tile["block_k"] * (tile["block_n"] // 2 + 2 * tile["block_m"]) + 320 * tile["warps"]
    room = 2 * HALF_SHARED_BYTES // sharing - 1024
    stages = min(cdiv(call.problem.k, tile["block_k"] * split), room // stage_bytes, 8)
    return {**tile, "split": split, "stages": max(stages, 1)}

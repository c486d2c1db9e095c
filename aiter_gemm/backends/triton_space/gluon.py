"""Configurations of the Gluon kernels. Each kernel declines the calls and cards that it does not suit."""

import itertools
import math
from collections.abc import Iterator

from ...core.backend import Parameters
from ...core.call import Call
from ...core.elements import cdiv
from .common import Params, power_of_two, splits_for

# Not in the kernels' files, which only some releases of Triton can import.
PARAMETERS: dict[str, Parameters] = {
    "hopper": {
        "block_m": (64, 128, 256),
        "block_n": (16, 32, 64, 128),
        "block_k": (128, 256),  # With 256, the first half is scaled while the second is multiplied.
        "group_m": range(1, 65),  # see `grouped_tile`
        "split": range(1, 17),
        "stages": range(2, 17),
    },
    "hopper_grouped": {
        "block_m": (64, 128, 256),
        "block_n": (32, 64, 128, 256),
        "block_k": (64, 128, 256),
        "group_m": range(1, 65),
        "stages": range(2, 17),
    },
    "awq_pairs": {
        "block_m": (8, 16, 32),
        "block_n": (64, 128, 256),
        "block_k": (32, 64, 128, 256, 512, 1024, 2048),
        "split": range(1, 129),
        "warps": (4, 8, 16),
        "stages": range(1, 17),
    },
}
# Each tile, and about how many nanoseconds it takes an H200 for 128 elements of K.
_HOPPER_TILES = {
    (256, 128): 930, (128, 128): 490, (128, 64): 300, (64, 128): 270, (128, 32): 250, (64, 64): 175, (64, 32): 150,
    (64, 16): 140,
}  # fmt: skip
_HALF_SHARED_BYTES = 112 << 10


def hopper(call: Call) -> Iterator[Params]:
    m, _, k = call.problem[:3]
    if m <= 16 or call.problem.dtype != "e4m3fn":
        return
    units = call.device.cu_num
    for (block_m, block_n), block_k in itertools.product(_HOPPER_TILES, (128, 256)):
        tiles = call.problem.tiles(block_m, block_n)
        if block_m > max(64, power_of_two(m)) or (tiles > 4 * units and block_m * block_n < 128 * 128):
            continue
        for split in {1, *splits_for(call, tiles, cdiv(k, 512), (1, 2) if block_m == 64 else (1,), 8)}:
            if 3 * tiles * split < units:
                continue
            params = {"block_m": block_m, "block_n": block_n, "block_k": block_k, "split": split * (split > 1)}
            stages = (_HALF_SHARED_BYTES - 64 * (2 * block_n + 96)) // ((64 + block_n) * block_k)
            if block_m == 64 and tiles * split > units and stages > 2:  # Two blocks then share a compute unit.
                params["stages"] = stages
            yield from ({**params, "group_m": group_m} for group_m in ((2, 8, 32) if tiles > 4 * units else (0,)))


def hopper_defaults(call: Call) -> Iterator[Params]:
    """By the time that the busiest compute unit would take."""
    for block_m, block_n in sorted(
        _HOPPER_TILES, key=lambda tile: cdiv(call.problem.tiles(*tile), call.device.cu_num) * _HOPPER_TILES[tile]
    ):
        has_room = block_m * block_n * call.y.dtype.itemsize <= 32 << 10  # for enough long steps
        yield from ({"block_m": block_m, "block_n": block_n, "block_k": k} for k in (256, 128)[not has_room :])


def awq_pairs(call: Call) -> Iterator[Params]:
    if call.problem.m > 128:
        return
    for block_n, (warps, depth) in itertools.product((64, 128, 256), ((4, 64), (4, 128), (8, 64), (8, 128))):
        tile = _awq_tile(call, block_n, warps, depth)
        tiles, steps = call.problem.tiles(tile["block_m"], block_n), cdiv(call.problem.k, tile["block_k"])
        for split in splits_for(call, tiles, steps, (1, 2), 16):
            yield _awq_schedule(call, tile, split)


def awq_pairs_default(call: Call) -> Params:
    """Narrow tiles while the weights are small, so that few parts of K fill the device."""
    _, n, k = call.problem[:3]
    block_n = 64 if n * k <= 2**25 and call.problem.m <= 16 else 128
    tile = _awq_tile(call, block_n, 4, max(16, math.gcd(call.problem.group_size, block_n)))
    tiles = call.problem.tiles(tile["block_m"], block_n)
    return _awq_schedule(call, tile, *splits_for(call, tiles, cdiv(k, tile["block_k"]), (2,), 8))


def _awq_tile(call: Call, block_n: int, warps: int, depth: int) -> Params:
    block_m = min(max(8, power_of_two(call.problem.m)), 32)
    return {"block_m": block_m, "block_n": block_n, "block_k": depth * warps * 64 // block_n, "warps": warps}


def _awq_schedule(call: Call, tile: Params, split: int) -> Params:
    """As many stages as there are steps, if the blocks that share a compute unit then fit."""
    sharing = min(4, cdiv(call.problem.tiles(tile["block_m"], tile["block_n"]) * split, call.device.cu_num))
    stage_bytes = tile["block_k"] * (tile["block_n"] // 2 + 2 * tile["block_m"]) + 320 * tile["warps"]
    room = 2 * _HALF_SHARED_BYTES // sharing - 1024
    stages = min(cdiv(call.problem.k, tile["block_k"] * split), room // stage_bytes, 8)
    return {**tile, "split": split, "stages": max(stages, 1)}

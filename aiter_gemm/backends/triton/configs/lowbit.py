"""Configs of the kernels for low-bit weights."""

import itertools
from collections.abc import Iterator

from ....core.call import Call
from ....core.elements import bits_of, cdiv
from ....core.problem import BY_IDS
from .common import Params, power_of_two, splits_for

_NARROW_ROWS = 16
_HEIGHTS = 32, 48, 64, 96, 128, 192, 256
_CANDIDATES = 10


def defaults(call: Call) -> Iterator[Params]:
    is_radeon = call.device.is_amd and call.device.lanes == 32
    block_m, block_n = min(max(16, power_of_two(call.problem.m)), 32 if is_radeon else 64), 32 if is_radeon else 64
    tiles = call.problem.tiles(block_m, block_n)
    (split,) = [1] if call.grouping else splits_for(call, tiles, call.problem.k // 512, (2,), 256 // block_m)
    yield {"block_m": block_m, "block_n": block_n, "split": split}


def candidates(call: Call) -> Iterator[Params]:
    m, _, k = call.problem[:3]
    block_m = min(max(16, power_of_two(m)), 128)
    for block_n, warps in ((32, 2), (64, 4), (128, 8)) if call.device.generation != 90 else ():
        tiles = call.problem.tiles(block_m, block_n)
        for split in [1] if call.grouping else splits_for(call, tiles, cdiv(k, 128), (1, 2, 4), 256 // block_m):
            yield {"block_m": block_m, "block_n": block_n, "split": split, "warps": warps}


def _rows(call: Call) -> int:
    """That a tile should hold. A group may well be larger than the mean."""
    m = call.problem.m
    return max(4, 2 * m if m <= 8 else m * 4 // 3) if call.grouping else m


def narrow_defaults(call: Call) -> Iterator[Params]:
    """As many warps as the card holds at once."""
    (m, n, k), rows = call.problem[:3], _rows(call)
    if rows > _NARROW_ROWS:
        return
    block_m, units = max(4, power_of_two(rows)), call.device.cu_num
    if call.grouping:
        yield {"block_m": block_m, "block_n": 32, "warps": 8 if m == 1 else 4}
        return
    block_n, resident = (16, 32) if rows <= 8 else (32, 16)
    tiles = cdiv(n, block_n)
    split = 2 if tiles <= (units // 2 if rows <= 8 else units) and k >= 2048 else 1
    warps = min(
        power_of_two(resident * units // (tiles * split) + 1) // 2, resident, power_of_two(cdiv(k, 128 * split))
    )
    yield {"block_m": block_m, "block_n": block_n, "warps": max(4, warps), "split": split, "cluster": split - 1}


def narrow_candidates(call: Call) -> Iterator[Params]:
    (n, k), rows, units = call.problem[1:3], _rows(call), call.device.cu_num
    if rows > _NARROW_ROWS:
        return
    for block_n, warps, split, ahead in itertools.product((16, 32), (4, 8, 16, 32), (1, 2, 4), (0, 1)):
        blocks = cdiv(n, block_n) * split
        if call.grouping:
            is_fair = split == 1 and warps <= 8
        else:
            is_filled = 12 * units <= blocks * warps <= 33 * units or ((split, warps) == (1, 4) and blocks > 8 * units)
            is_fair = is_filled and (
                split == 1 or ((rows > 8 or n < 8 * units) and block_n * 4 >= min(rows, 8) * split)
            )
        if is_fair and warps * split <= max(4, cdiv(k, 128)):
            tile = {"block_m": max(4, power_of_two(rows)), "block_n": block_n, "warps": warps}
            yield tile | {"split": split, "cluster": int(split == 2), "ahead": ahead}


def wide_defaults(call: Call) -> Iterator[Params]:
    yield from _by_cost(call)[:3]


def wide_unsplit(call: Call) -> list[Params]:
    return [params for params in _by_cost(call) if params["split"] == 1][:3]


def wide_candidates(call: Call) -> Iterator[Params]:
    if _rows(call) > 8 or not call.format:
        for params in _by_cost(call)[:_CANDIDATES]:
            yield from (params | {"block_k": depth} for depth in ((128, 256) if params["block_m"] <= 48 else (128,)))


def _by_cost(call: Call) -> list[Params]:
    problem, rows, units = call.problem, _rows(call), call.device.cu_num
    heights = [power_of_two(max(8, rows))] if rows <= 16 else [each for each in _HEIGHTS if each < rows + 64]
    if problem.op == BY_IDS:  # A job is 128 rows.
        heights = [each for each in heights if each in (8, 16, 32, 64, 128)]
    costs, splits = {}, (1,) if call.grouping and not call.format else (1, 2, 3, 4, 6, 8)
    for block_m, block_n, split in itertools.product(heights, (64, 128, 256), splits):
        fits = block_m * block_n <= (128 * 256 if bits_of(problem.wdtype) == 4 and call.format else 96 * 256)
        is_split_well = split == 1 or (
            split * 256 <= problem.k and (split == 2 or (block_m <= 64 and not call.grouping))
        )
        blocks = problem.batch * cdiv(rows, block_m) * cdiv(problem.n, block_n) * split
        if (fits or block_n < 256) and is_split_well and (split == 1 or blocks <= 4 * units):
            by_registers = 4 if block_m <= 32 else 2 if block_m <= (128 if call.format else 96) else 1
            residents = min(cdiv(blocks, units), 256 // block_n, by_registers)
            costs[block_m, block_n, split, residents] = _cycles(call, block_m, block_n, split, residents, blocks)
    return [
        {"block_m": m, "block_n": n, "block_k": 256 if m <= 32 and blocks * n <= 128 else 128, "split": split,
         "cluster": int(split == 2), "blocks": blocks}
        for m, n, split, blocks in sorted(costs, key=costs.__getitem__)
    ]  # fmt: skip


def _cycles(call: Call, block_m: int, block_n: int, split: int, residents: int, blocks: int) -> float:
    """A step waits for its instructions, for one warp's latencies, or for L2. The constants are from an H200."""
    units, steps = call.device.cu_num, cdiv(cdiv(call.problem.k, 128), split)
    rounds, traffic = cdiv(blocks, units), 256 * block_m + 17 * bits_of(call.problem.wdtype) * block_n
    issuing = block_n / 64 * (max(170 + 3 * block_m, 80 + 4 * block_m))
    step = max(issuing, (340 + 4 * block_m) / residents, traffic * blocks / (rounds * units) / 30)
    ending = block_m * block_n * (0.15 if split <= 2 else 0.2 + 0.04 * split) + (0, 0, 500, 1500)[min(split, 3)]
    return rounds * steps * step + cdiv(rounds, residents) * (2500 + ending)

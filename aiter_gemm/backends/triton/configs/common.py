"""What the vendors' search spaces share."""

import itertools
from collections.abc import Iterator

from ....core.call import Call
from ....core.problem import Solution
from ....core.scratch import MAX_COUNTERS

Params = dict[str, int]


def solution_of(kernel: str, params: Params) -> Solution:
    return Solution.of("triton", kernel, **{name: value for name, value in params.items() if value})


def gemv_tiles(call: Call) -> Iterator[Params]:
    """Without matrix instructions, more than a few rows pay only while the weights are small."""
    m, n, k = call.problem[:3]
    if call.problem.b_major == "mn" or m > 32 or (m > 2 and n > 4096) or (m > 4 and m * n > 2048):
        return
    for block_m, block_n, warps, loads in itertools.product((1, 2, 4), (1, 2, 4, 8), (2, 4, 8, 16), (1, 2, 4)):
        block_k = call.device.lanes * warps * loads * 16 // call.x.dtype.itemsize
        blocks = call.problem.tiles(block_m, block_n)
        if block_m > power_of_two(m) or (n > 64 and block_m < min(m, 4)) or (warps == 2 and (n < 4096 or loads > 1)):
            continue
        if warps == 16 and (m > 1 or block_n > 2 or block_k < k):  # So many pay only to take a whole row at once.
            continue
        # A thread should have enough loads in flight to hide their latency, and too few to spill.
        if block_k > min(power_of_two(k), 8192) or not 3 <= loads * (block_m + block_n) <= 24:
            continue
        if blocks < min(m * n, 64) or (blocks > (8192 if m == 1 else 2048) and block_n < 4):
            continue
        yield {"block_m": block_m, "block_n": block_n, "block_k": block_k, "warps": warps}


def splits_for(call: Call, tiles: int, steps: int, loads: tuple[float, ...], most: int = 32) -> list[int]:
    """The numbers of parts of K that give each compute unit about these numbers of blocks."""
    return sorted({max(1, min(int(load * call.device.cu_num) // tiles, steps, most)) for load in loads})


def split_k_tile(call: Call) -> Params:
    """A fair tile and split for small M on any card."""
    block_m = min(max(16, power_of_two(call.problem.m)), 64)
    blocks = min(2 * call.device.cu_num, MAX_COUNTERS)
    split = min(blocks // call.problem.tiles(block_m, 64), call.problem.k // 512, 256 // block_m)
    block_k = min(256 // call.x.dtype.itemsize, 128)
    return {"block_m": block_m, "block_n": 64, "block_k": block_k, "split": max(split, 1)}


def power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()

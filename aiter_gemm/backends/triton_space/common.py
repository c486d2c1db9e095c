"""What the vendors' search spaces share."""

import itertools
from collections.abc import Iterator

from ...core.call import Call

Params = dict[str, int]  # Those that are zero are left out of a solution.


def gemv(call: Call) -> Iterator[Params]:
    """Without matrix instructions, more than a few rows pay only while the weights are small."""
    m, n, k = call.problem[:3]
    if m > 32 or (m > 2 and n > 4096) or (m > 4 and m * n > 2048):
        return
    for block_m, block_n, warps, loads in itertools.product((1, 2, 4), (1, 2, 4, 8), (2, 4, 8), (1, 2, 4)):
        block_k = call.device.lanes * warps * loads * 16 // call.x.dtype.itemsize
        blocks = cdiv(m, block_m) * cdiv(n, block_n)
        if block_m > power_of_two(m) or (n > 64 and block_m < min(m, 4)) or (warps == 2 and (n < 4096 or loads > 1)):
            continue
        # A thread should have enough loads in flight to hide their latency, and too few to spill.
        if block_k > min(power_of_two(k), 8192) or not 3 <= loads * (block_m + block_n) <= 24:
            continue
        if blocks < min(m * n, 64) or (blocks > 2048 and block_n < 4):
            continue
        yield {"block_m": block_m, "block_n": block_n, "block_k": block_k, "warps": warps}


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()

"""The configuration for a 16-bit linear layer of up to 16 rows on Hopper, fitted to the winners on an H200."""

from ...core.call import Call
from .common import Params, power_of_two, splits_for
from .nvidia import stages_for

_LONG_K = 4096


def applies(call: Call) -> bool:
    is_plain = call.x.dtype.itemsize == 2 and not call.features and call.has_aligned_operands
    return call.device.has_hopper_features and call.problem.m <= 16 and is_plain


def default(call: Call) -> tuple[str, Params]:
    m, n, k = call.problem[:3]
    units = call.device.cu_num
    if m == 1 or m * n <= 2048 or (m == 2 and n <= 4096):
        return "gemv", _gemv(m, n, k)
    # Narrow tiles fill the device without parts of K, and so without a last sum.
    if m <= 8 and k >= _LONG_K and units // 2 <= (tiles := call.problem.tiles(8, 16)) <= 2 * units:
        tile = {"block_m": 8, "block_n": 16, "block_k": 512, "split": 1, "warp_k": 1}
        sharing = 1 if tiles <= units else 2
    else:
        tiles = call.problem.tiles(16, 64)
        (split,) = splits_for(call, tiles, k // 512, (1,), most=16)
        tile = {"block_m": 16, "block_n": 64, "block_k": 128, "split": split}
        sharing = 2 if tiles <= 2 * units else 3
    stage_bytes = (tile["block_m"] + tile["block_n"]) * tile["block_k"] * call.x.dtype.itemsize
    return "split_k", tile | {"stages": max(2, min(stages_for(call, stage_bytes, sharing), 8))}


def _gemv(m: int, n: int, k: int) -> Params:
    """A warp's wide load takes 256 elements. Where the blocks are few, each thread has two such loads in flight."""
    block_m = min(power_of_two(m), 4) if n > 64 else 1
    if n > 2048:
        block_n, loads, warps = 4, 1, 2 if k < 2048 else 4 if k < 8192 else 8
    else:
        block_n, loads, warps = 1, 2, 8 if n <= 1024 else 4
    while warps > 1 and 256 * loads * warps > power_of_two(k):
        warps //= 2
    return {"block_m": block_m, "block_n": block_n, "block_k": 256 * loads * warps, "warps": warps}

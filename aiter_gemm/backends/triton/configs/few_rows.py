"""The configuration for a 16-bit linear layer of up to 16 rows on Hopper, fitted to timings on an H200."""

from ....core.call import Call
from ....core.epilogue import ACTIVATION, RESIDUAL
from .common import Params, power_of_two, splits_for

MAX_M = 16
_MIN_K = 512  # Below it the gains are small, and wide layers lose to torch.
_LONG_K = 4096
_WARP_LOAD = 256  # elements in one wide load of a warp


def applies(call: Call) -> bool:
    m, _, k = call.problem[:3]
    is_plain = call.x.dtype.itemsize == 2 and call.features <= {ACTIVATION, RESIDUAL} and call.has_aligned_operands
    # Triton makes its loads wide only where it knows these to be multiples of 16.
    has_wide_loads = (k | call.x.strides[0] | call.w.strides[0]) % 16 == 0
    return call.device.arch == "sm90" and m <= MAX_M and k >= _MIN_K and is_plain and has_wide_loads


def gemv(call: Call) -> Params | None:
    m, n, k = call.problem[:3]
    units = call.device.cu_num
    block_n, block_k, loads = 1, min(power_of_two(k), _LONG_K), 1
    if m > 1:
        if power_of_two(m) * n > units * (32 if k <= 2048 else 16 if k <= _LONG_K else 6):
            return None
        block_n = 1 if n <= 64 or k > _LONG_K else 2
    elif n > 16 * units:
        # With many blocks the steps must divide K: a masked loop keeps too few of its loads in flight.
        block_n, block_k = 4, min(k & -k, 2048)
        if block_k < (1024 if k > _LONG_K and n <= 32 * units else 512):
            return None
    elif n > 8 * units:
        loads = 2
    warps = min(block_k // (loads * _WARP_LOAD), 8)
    return {"block_m": min(power_of_two(m), 4), "block_n": block_n, "block_k": block_k, "warps": warps}


def split_k(call: Call) -> Params:
    """For where `gemv` has nothing."""
    return _narrow_tiles(call) or _wide_tiles(call)


def _narrow_tiles(call: Call) -> Params | None:
    """They fill the device without parts of K, and so without a last sum."""
    m, _, k = call.problem[:3]
    units = call.device.cu_num
    tiles = call.problem.tiles(8, 16)
    tile = {"block_m": 8, "block_n": 16, "block_k": 256, "stages": 5, "warp_k": 1}
    if k >= _LONG_K:
        return tile | {"block_k": 512, "stages": 4} if m <= 8 and units // 2 < tiles <= 2 * units else None
    if tiles <= units:
        return tile
    return tile | {"block_m": 16} if m > 8 and call.problem.tiles(16, 16) <= units else None


def _wide_tiles(call: Call) -> Params:
    k, units = call.problem.k, call.device.cu_num
    tiles = call.problem.tiles(16, 64)
    tile = {"block_m": 16, "block_n": 64, "block_k": 128}
    if tiles > units:
        # A second wave of few blocks is slow, so the stages are as many as let all the blocks be resident.
        if tiles <= 3 * units:
            return tile | {"stages": 4 if tiles <= 2 * units else 3, "tma": 1}
        return tile | {"stages": 2 if tiles <= 5 * units else 3 if k < _LONG_K else 4}
    (split,) = splits_for(call, tiles, k // 512, (1,), most=16)
    if k <= 1024:
        return tile | {"stages": 5}
    if (split > 1 and k >= 3072) or (5 * tiles > 3 * units and k <= _LONG_K):
        return tile | {"stages": 5, "split": split}
    # Fewer blocks than units can draw most of the bandwidth if their steps are long.
    return tile | {"block_k": 256, "stages": 5, "tma": 1}

"""Which Triton configurations are worth timing for a call."""

import itertools
from collections.abc import Iterator

from ..core.call import Call
from ..core.problem import Solution

_SHARED_KIB = {"sm80": 163, "sm90": 227, "sm100": 227, "gfx950": 160}


def default(call: Call) -> Solution:
    """A portable configuration that suits any call."""
    m, n, k = call.problem[:3]
    block_k = max(32, 128 // call.x.dtype.itemsize)
    if m > 64:
        return Solution.of("triton", "tiled", block_m=128, block_n=64, block_k=block_k, stages=2)
    split = max(1, min(call.device.cu_num // _cdiv(n, 64), k // 512, 16))
    block_m = max(16, _power_of_two(m))
    return Solution.of("triton", "split_k", block_m=block_m, block_n=64, block_k=block_k, split=split, stages=2)


def search_space(call: Call) -> Iterator[Solution]:
    yield default(call)
    for kernel, space in (("gemv", _gemv), ("split_k", _split_k), ("split_k", _small_tiles), ("tiled", _tiled)):
        for params in space(call):
            chosen = {name: value for name, value in params.items() if value}
            yield Solution.of("triton", kernel, **chosen)
            # On an H200 a dependent launch costs 0.3 us, which only a short prefetch has been seen to win back.
            if kernel == "gemv" and call.device.has_hopper_features and call.problem.n <= 256:
                yield Solution.of("triton", kernel, **chosen, pdl=1)


def _can_use_tma(call: Call) -> bool:
    return call.device.has_hopper_features and all(each.has_aligned_rows(call.problem.k) for each in (call.x, call.w))


def _gemv(call: Call) -> Iterator[dict[str, int]]:
    """Without matrix instructions, more than a few rows pay only while the weights are small."""
    m, n, k = call.problem[:3]
    if m > 32 or (m > 2 and n > 4096) or (m > 4 and m * n > 2048):
        return
    for block_m, block_n, warps, loads in itertools.product((1, 2, 4), (1, 2, 4, 8), (2, 4, 8), (1, 2, 4)):
        block_k = 32 * warps * loads * 16 // call.x.dtype.itemsize
        blocks = _cdiv(m, block_m) * _cdiv(n, block_n)
        if block_m > _power_of_two(m) or (n > 64 and block_m < min(m, 4)) or (warps == 2 and (n < 4096 or loads > 1)):
            continue
        # A thread should have enough loads in flight to hide their latency, and too few to spill.
        if block_k > min(_power_of_two(k), 8192) or not 3 <= loads * (block_m + block_n) <= 24:
            continue
        if blocks < min(m * n, 64) or (blocks > 2048 and block_n < 4):
            continue
        yield {"block_m": block_m, "block_n": block_n, "block_k": block_k, "warps": warps}


def _split_k(call: Call) -> Iterator[dict[str, int]]:
    m, n, _ = call.problem[:3]
    if m > 512 and n > 128:
        return
    tallest = min(max(16, _power_of_two(m)), 256)
    heights = [size for size in (tallest, tallest // 2, tallest // 4) if size >= min(32, tallest)]
    widths = [32] if n <= 32 else [32, 64] if m <= 32 and n <= 4096 else [64] if m <= 32 else [64, 128]
    loads = (0,) if not _can_use_tma(call) else (0, 1) if m <= 32 else (1,)
    for block_m, block_n, row_bytes, tma in itertools.product(heights, widths, (128, 256, 512), loads):
        # Each step costs two barriers, so short steps lose unless shared memory leaves no choice.
        least = 16 << 10 if call.device.is_nvidia and call.x.dtype.itemsize > 1 else 8 << 10
        if not least <= (block_m + block_n) * row_bytes <= 64 << 10 or (block_n == 32 < n and tma):
            continue
        warps = 8 if block_m * block_n >= 128 * 128 else 4
        for split, stages in _schedules(call, block_m, block_n, row_bytes):
            yield {
                "block_m": block_m, "block_n": block_n, "block_k": row_bytes // call.x.dtype.itemsize,
                "split": split, "stages": stages, "warps": warps, "tma": tma,
            }  # fmt: skip


def _small_tiles(call: Call) -> Iterator[dict[str, int]]:
    """Small tiles fill the device with few parts of K, or just one, which makes the last sum cheap."""
    m, n, _ = call.problem[:3]
    if m * n > 32 * 4096:
        return
    heights = [8] if m <= 8 else [8, 16] if n <= 64 else [16] if m <= 16 else [16, 32]
    block_n = 16
    for block_m, row_bytes in itertools.product(heights, (512, 1024)):
        if _cdiv(m, block_m) * _cdiv(n, block_n) > 4 * call.device.cu_num:
            continue
        for split, stages in _schedules(call, block_m, block_n, row_bytes):
            yield {
                "block_m": block_m, "block_n": block_n, "block_k": row_bytes // call.x.dtype.itemsize,
                "split": split, "stages": stages, "warps": 4, "warp_k": 1,
            }  # fmt: skip


def _schedules(call: Call, block_m: int, block_n: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Splits that give each compute unit about one or two blocks, with stages that let them all fit."""
    m, n, k = call.problem[:3]
    units = call.device.cu_num
    tiles = _cdiv(m, block_m) * _cdiv(n, block_n)
    steps = _cdiv(k * call.x.dtype.itemsize, row_bytes)
    # Many parts make the last sum slow, so then half as many are tried too.
    grids = (units // 2, units, 2 * units) if units >= 8 * tiles else (units, 2 * units)
    for split in sorted({max(1, min(blocks // tiles, steps, 32)) for blocks in grids}):
        if split * block_m * block_n > 48 * 1024 or tiles * split < min(units // 4, tiles * 8):
            continue
        residents = _cdiv(tiles * split, units)
        for sharing in {min(residents, 3), 2 if residents < 3 else 4}:
            stages = _stages(call, (block_m + block_n) * row_bytes, sharing)
            if stages >= 2:
                yield split, min(stages, 3 if steps <= 2 * split else 5 if steps <= 4 * split else 8)


def _tiled(call: Call) -> Iterator[dict[str, int]]:
    m, n, _ = call.problem[:3]
    if m < 128:
        return
    for block_m, block_n in ((128, 256), (128, 128), (128, 64), (64, 128), (64, 64)):
        tiles = _cdiv(m, block_m) * _cdiv(n, block_n)
        if tiles < call.device.cu_num // 2 or (tiles > 16 * call.device.cu_num and block_m * block_n < 128 * 128):
            continue
        if call.x.dtype.itemsize == 1 and block_n == 256:
            continue  # fp8 needs a second set of sums, which would spill.
        for tma, persistent in ((1, 0), (1, 1)) if _can_use_tma(call) else ((0, 0),):
            if persistent and tiles <= call.device.cu_num:
                continue
            sharing = 1 if persistent or block_n == 256 or tiles <= call.device.cu_num else 2
            stages = _stages(call, (block_m + block_n) * 128, sharing, reserved=32 * 1024 * persistent)
            yield {
                "block_m": block_m, "block_n": block_n, "block_k": 128 // call.x.dtype.itemsize,
                "stages": max(2, min(stages, 6)), "warps": 8 if block_m * block_n >= 128 * 128 else 4,
                "tma": tma, "persistent": persistent,
            }  # fmt: skip


def _stages(call: Call, stage_bytes: int, sharing: int, reserved: int = 0) -> int:
    """How many stages fit when `sharing` blocks share a compute unit."""
    device = call.device
    shared = 1024 * _SHARED_KIB.get(device.arch, 99 if device.is_nvidia else 64)
    if device.is_amd:
        return 2 if stage_bytes <= shared // sharing else 0
    return (shared // sharing - 1024 - reserved) // stage_bytes


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()

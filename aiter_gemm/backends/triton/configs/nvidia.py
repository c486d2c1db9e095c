"""Triton configurations for NVIDIA GPUs, as measurements on an H200 have narrowed them."""

import itertools
from collections.abc import Iterator

from ....core.call import Call
from ....core.device import Device
from ....core.elements import cdiv
from .common import Params, gemv_tiles, power_of_two, splits_for

_SHARED_KIB = {"sm80": 163, "sm90": 227, "sm100": 227}
_MOST_FIXED = 2**26  # weights. With more, the 0.1 us that `fixed` saves does not repay compiling for each shape.
# For fp4 at large M. On an H200 it takes 0.6 of the time of the default tile.
LARGE_FP4: Params = {"block_m": 64, "block_n": 128, "block_k": 32, "warps": 4, "stages": 3}


def default_for(call: Call, tile: Params) -> Params:
    stage_bytes = (tile["block_m"] + tile["block_n"]) * tile["block_k"] * call.x.dtype.itemsize
    return {"stages": max(2, min(stages_for(call, stage_bytes, 2), 4))}


def gemv(call: Call) -> Iterator[Params]:
    for params in gemv_tiles(call):
        yield params
        if call.problem.m == 1 and call.problem.n * call.problem.k <= _MOST_FIXED:
            yield {**params, "fixed": 1}
        # On an H200 a dependent launch costs 0.3 us, which only a short prefetch has been seen to win back.
        if call.device.has_hopper_features and call.problem.n <= 256:
            yield {**params, "pdl": 1}


def split_k(call: Call) -> Iterator[Params]:
    if "fp4" in call.features and call.problem.m >= 128:
        yield LARGE_FP4
    yield from _wide_tiles(call)
    yield from _small_tiles(call)


def _can_use_tma(call: Call) -> bool:
    is_plain = not call.problem.preshuffled and call.problem.batch == 1 and "fp4" not in call.features
    return call.device.has_hopper_features and call.has_aligned_operands and is_plain


def _wide_tiles(call: Call) -> Iterator[Params]:
    m, n, _ = call.problem[:3]
    if m > 512 and n > 128:
        return
    tallest = min(max(16, power_of_two(m)), 256)
    heights = [size for size in (tallest, tallest // 2, tallest // 4) if size >= min(32, tallest)]
    widths = [32] if n <= 32 else [32, 64] if m <= 32 and n <= 4096 else [64] if m <= 32 else [64, 128]
    loads = (0,) if not _can_use_tma(call) else (0, 1) if m <= 32 else (1,)
    for block_m, block_n, row_bytes, tma in itertools.product(heights, widths, (128, 256, 512), loads):
        # Each step costs two barriers, so short steps lose unless shared memory leaves no choice.
        least = 16 << 10 if call.x.dtype.itemsize > 1 else 8 << 10
        if not least <= (block_m + block_n) * row_bytes <= 64 << 10 or (block_n == 32 < n and tma):
            continue
        warps = 8 if block_m * block_n >= 128 * 128 else 4
        for split, stages in _schedules(call, block_m, block_n, row_bytes):
            yield {
                "block_m": block_m, "block_n": block_n, "block_k": row_bytes // call.x.dtype.itemsize,
                "split": split, "stages": stages, "warps": warps, "tma": tma,
            }  # fmt: skip


def _small_tiles(call: Call) -> Iterator[Params]:
    """Small tiles fill the device with few parts of K, or just one, which makes the last sum cheap."""
    m, n, _ = call.problem[:3]
    if m * n > 32 * 4096 or call.problem.blocks:
        return
    heights = [8] if m <= 8 else [8, 16] if n <= 64 or m <= 16 else [16, 32]
    block_n = 16
    for block_m, row_bytes in itertools.product(heights, (512, 1024)):
        if call.problem.tiles(block_m, block_n) > 4 * call.device.cu_num:
            continue
        for split, stages in _schedules(call, block_m, block_n, row_bytes):
            yield {
                "block_m": block_m, "block_n": block_n, "block_k": row_bytes // call.x.dtype.itemsize,
                "split": split, "stages": stages, "warps": 4, "warp_k": 1,
            }  # fmt: skip


def _schedules(call: Call, block_m: int, block_n: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Splits that give each compute unit about one or two blocks, with stages that let them all fit."""
    units = call.device.cu_num
    tiles = call.problem.tiles(block_m, block_n)
    steps = cdiv(call.problem.k * call.x.dtype.itemsize, row_bytes)
    # Many parts make the last sum slow, so then half as many are tried too.
    splits = [
        split
        for split in splits_for(call, tiles, steps, (0.5, 1, 2) if units >= 8 * tiles else (1, 2))
        if split * block_m * block_n <= 48 * 1024 and tiles * split >= min(units // 4, tiles * min(steps, 8))
    ]
    # A last sum takes about as long as a few steps, and a third of the units can draw most of the bandwidth.
    if 1 not in splits and (steps <= 4 or 3 * tiles >= units):
        splits.append(1)
    for split in splits:
        residents = cdiv(tiles * split, units)
        for sharing in {min(residents, 3), 2 if residents < 3 else 4}:
            stages = stages_for(call, (block_m + block_n) * row_bytes, sharing)
            if stages >= 2:
                yield split, min(stages, 3 if steps <= 2 * split else 5 if steps <= 4 * split else 8)


def tiled(call: Call) -> Iterator[Params]:
    if call.problem.m < 128:
        return
    for block_m, block_n in ((128, 256), (128, 128), (128, 64), (64, 128), (64, 64)):
        tiles = call.problem.tiles(block_m, block_n)
        if tiles < call.device.cu_num // 2 or (tiles > 16 * call.device.cu_num and block_m * block_n < 128 * 128):
            continue
        if call.x.dtype.itemsize == 1 and block_n == 256:
            continue  # fp8 needs a second set of sums, which would spill.
        for tma, persistent in ((1, 0), (1, 1)) if _can_use_tma(call) else ((0, 0),):
            if persistent and tiles <= call.device.cu_num:
                continue
            sharing = 1 if persistent or block_n == 256 or tiles <= call.device.cu_num else 2
            stages = stages_for(call, (block_m + block_n) * 128, sharing, reserved=32 * 1024 * persistent)
            yield {
                "block_m": block_m, "block_n": block_n, "block_k": 128 // call.x.dtype.itemsize,
                "stages": max(2, min(stages, 6)), "warps": 8 if block_m * block_n >= 128 * 128 else 4,
                "tma": tma, "persistent": persistent,
            }  # fmt: skip


def stages_for(call: Call, stage_bytes: int, sharing: int, reserved: int = 0) -> int:
    """How many stages fit when `sharing` blocks share a compute unit."""
    return (shared_bytes(call.device) // sharing - 1024 - reserved) // stage_bytes


def shared_bytes(device: Device) -> int:
    return 1024 * _SHARED_KIB.get(device.arch, 99)

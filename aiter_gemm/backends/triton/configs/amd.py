"""Triton configurations for AMD GPUs, drawn from AMD's tuning guide and the compiler's output. None has been timed."""

import itertools
from collections.abc import Iterator

from ....core.call import Call
from ....core.device import Device
from ....core.elements import cdiv
from .common import Params, power_of_two, splits_for

_MAX_SUMS_PER_THREAD = 128  # With more, the kernels spill registers.


def lds_bytes(device: Device) -> int:
    """Shared memory. The compiler does not check it."""
    return (160 if device.arch == "gfx950" else 64) << 10


def chiplets(device: Device) -> int:
    """From the compute units, as torch does not say. A wrong guess costs only speed."""
    if not device.arch.startswith(("gfx94", "gfx95")):
        return 1
    per_chiplet = next((size for size in (38, 32, 20) if device.cu_num % size == 0), device.cu_num)
    return min(device.cu_num // per_chiplet, 8)


def default_for(call: Call, tile: Params) -> Params:
    xcds = remappings(call, tile["block_m"])[-1]
    mfma = 16 if _has_mfma(call.device) else 0
    return {"stages": 2, "mfma": mfma, "xcds": xcds, "gather": int(call.problem.preshuffled)}


def split_k(call: Call) -> Iterator[Params]:
    m, n, k = call.problem[:3]
    if m > 512 and n > 128:
        return
    tallest = min(max(16, power_of_two(m)), 128)
    heights = [size for size in (tallest, tallest // 2) if size >= min(32, tallest)]
    widths = [size for size in ((16, 32, 64) if m <= 32 else (32, 64, 128)) if size <= max(32, power_of_two(n))]
    for block_m, block_n, row_bytes in itertools.product(heights, widths, (128, 256, 512)):
        if not 12 << 10 <= (block_m + block_n) * row_bytes <= 48 << 10:
            continue
        tiles = call.problem.tiles(block_m, block_n)
        steps = cdiv(k * call.x.dtype.itemsize, row_bytes)
        # A wave takes at least one 16 x 16 block of the tile.
        warps = 8 if block_m * block_n >= 128 * 128 else min(4, block_m * block_n // 256)
        # AMD advises 1,024 blocks or more, which is about four for each compute unit.
        splits = splits_for(call, tiles, steps, (1, 2, 4), min(32, (48 << 10) // (block_m * block_n)))
        xcds = remappings(call, block_m)[-1]
        for split, compiled in itertools.product(splits, variants(call, block_m, block_n, row_bytes, warps)):
            yield {**compiled, "split": split, "xcds": xcds}


def tiled(call: Call) -> Iterator[Params]:
    m = call.problem.m
    if m < 128:
        return
    units = call.device.cu_num
    for block_m, block_n in ((256, 256), (256, 128), (128, 256), (128, 128), (128, 64), (64, 128), (64, 64)):
        tiles = call.problem.tiles(block_m, block_n)
        is_large = block_m * block_n >= 128 * (64 if call.problem.blocks else 128)
        if block_m > power_of_two(m) or tiles < units // 2 or (tiles > 8 * units and not is_large):
            continue
        warps = 8 if is_large else 4
        # Asking for more waves helps only a kernel that is just over a step in its use of registers.
        waves = (0, 2) if block_m * block_n <= 128 * 128 else (0,)
        compilations = variants(call, block_m, block_n, 128, warps)
        for compiled, xcds, wanted in itertools.product(compilations, remappings(call, block_m), waves):
            yield {**compiled, "xcds": xcds, "waves": wanted}


def variants(call: Call, block_m: int, block_n: int, row_bytes: int, warps: int) -> Iterator[Params]:
    """The ways to compile one tile that fit in registers and shared memory."""
    device = call.device
    sums = block_m * block_n * (2 if call.problem.blocks else 1)  # Scaled products are summed apart first.
    if sums > _MAX_SUMS_PER_THREAD * device.lanes * warps // (1 if _has_mfma(device) else 2):
        return
    sizes = (0,) if not _has_mfma(device) else (16, 32) if min(block_m, block_n) >= 64 else (16,)
    can_pack = device.has_kpack and block_m * block_n < 256 * 256
    packs = (0, 2) if can_pack else (0,)
    for stages, mfma, kpack in itertools.product((2, 3) if device.arch == "gfx950" else (2,), sizes, packs):
        # One stage waits in registers, except on gfx950, where newer compilers load it straight to padded LDS.
        held = stages * 1.03 if device.arch == "gfx950" else stages - 1
        if held * (block_m + block_n) * row_bytes <= lds_bytes(device):
            yield {
                "block_m": block_m, "block_n": block_n, "block_k": row_bytes // call.x.dtype.itemsize,
                "warps": warps, "stages": stages, "mfma": mfma, "kpack": kpack, "gather": int(call.problem.preshuffled),
            }  # fmt: skip


def remappings(call: Call, block_m: int) -> tuple[int, ...]:
    """Grouping tiles by chiplet can pay only if several of them read the same weights."""
    count = chiplets(call.device)
    return (0, count) if count > 1 and call.problem.m > block_m else (0,)


def _has_mfma(device: Device) -> bool:
    return device.arch.startswith("gfx9")

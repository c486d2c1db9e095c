"""Configs for AMD GPUs. None has been timed.

They follow AMD's tuning guide, the compiler's output, and the tiles that aiter's Triton GEMMs have for each card.
"""

import itertools
import math
from collections.abc import Iterable, Iterator

from ....core.call import Call
from ....core.device import Device
from ....core.elements import cdiv
from .common import Params, gemv_tiles, power_of_two, splits_for

_MAX_SUMS_PER_THREAD = 128  # With more, the kernels spill registers.
_LARGE_TILES = (256, 256), (256, 128), (128, 256), (128, 128), (128, 64), (64, 128), (64, 64)


def lds_bytes(device: Device) -> int:
    """Shared memory. The compiler does not check it."""
    return (160 if device.arch == "gfx950" else 64) << 10


def chiplets(device: Device) -> int:
    """From the compute units, as torch does not say. A wrong guess costs only speed."""
    if not device.arch.startswith(("gfx94", "gfx95")):
        return 1
    per_chiplet = next((size for size in (38, 32, 20) if device.cu_num % size == 0), device.cu_num)
    return min(device.cu_num // per_chiplet, 8)


def gemv_default(call: Call) -> Params | None:
    """Where a block for each row or two of the weights just fills the card. Matrix instructions would leave it idle."""
    m, n, k = call.problem[:3]
    is_plain = call.x.dtype.itemsize == 2 and not call.features and call.has_aligned_operands
    if not (is_plain and m <= 4 and n <= call.device.cu_num * (2 if m == 1 else 1) and k >= 512):
        return None
    warps = min(4, power_of_two(k) // (8 * call.device.lanes))
    return {"block_m": power_of_two(m), "block_n": 1, "block_k": 8 * call.device.lanes * warps, "warps": warps}


def split_k_default(call: Call) -> Params:
    """Narrow tiles and long steps. Parts of K come last, as their sums must get past a chiplet's cache."""
    problem, units = call.problem, call.device.cu_num
    block_m = min(max(16, power_of_two(problem.m)), 64 if _has_mfma(call.device) else 32)
    has_registers = _has_mfma(call.device) or not call.is_microscaled
    block_n = 64 if problem.tiles(block_m, 64) >= units and has_registers else 32
    tile = tile_of(call, block_m, block_n, (512 if block_m <= 32 else 256) if _has_mfma(call.device) else 128)
    steps = problem.k // max(512, tile["block_k"])
    (split,) = splits_for(call, problem.tiles(block_m, block_n), steps, (1,), 256 // block_m)
    is_deep = call.device.arch == "gfx950" and _fits(call, tile, 3)
    return {**tile, "split": split, "stages": 2 + is_deep, "stream": int(problem.m <= block_m)}


def tiled_default(call: Call) -> Params:
    """The largest tile that gives every compute unit a block."""
    largest = 256 * 128 if _has_mfma(call.device) else 128 * 128
    largest //= 1 if not _is_heavy(call) else 4 if "fp4" in call.features or not _has_mfma(call.device) else 2
    tiles = [tile for tile in _LARGE_TILES if tile[0] * tile[1] <= largest]
    filling = (tile for tile in tiles if call.problem.tiles(*tile) >= call.device.cu_num)
    return tile_of(call, *next(filling, tiles[-1]), 128 if _has_mfma(call.device) else 64)


def tile_of(call: Call, block_m: int, block_n: int, row_bytes: int) -> Params:
    """With the usual options, and no more waves than can each load 16 bytes of both operands at a time."""
    if blocks := _is_rescaled(call) and call.problem.blocks:
        block_k = math.gcd(blocks.a_depth, blocks.b_depth, 128)
    else:
        block_k = min(_depth(call, row_bytes), max(_depth(call, 128), power_of_two(call.problem.k)))
    loaded = min(block_m, block_n) * block_k * call.x.dtype.itemsize // (2 if call.is_microscaled else 1)
    most = 8 if block_m * block_n >= call.device.lanes * (128 if _is_heavy(call) else 256) else 4
    least = block_m * block_n // (32 * call.device.lanes)
    return {
        "block_m": block_m, "block_n": block_n, "block_k": block_k, "stages": 2,
        "warps": min(most, max(2, least, loaded // (16 * call.device.lanes))), "mfma": 16 * _has_mfma(call.device),
        "xcds": remappings(call, block_m)[-1], "gather": int(call.problem.preshuffled),
    }  # fmt: skip


def gemv(call: Call) -> Iterable[Params]:
    return _nearest_first(gemv_tiles(call), gemv_default(call) or {"block_n": 2, "warps": 4})


def split_k(call: Call) -> Iterable[Params]:
    return _nearest_first(_split_k(call), split_k_default(call))


def tiled(call: Call) -> Iterable[Params]:
    return _nearest_first(_tiled(call), tiled_default(call))


def _nearest_first(candidates: Iterable[Params], usual: Params) -> list[Params]:
    """A short search takes the first few."""

    def distance(params: Params) -> float:
        return sum(abs(math.log2((params.get(name, 0) + 1) / (usual.get(name, 0) + 1))) for name in {*params, *usual})

    return sorted(candidates, key=distance)


def _split_k(call: Call) -> Iterator[Params]:
    m, n, k = call.problem[:3]
    if m > 512 and n > 128:
        return
    tallest = min(max(16, power_of_two(m)), 128)
    heights = [size for size in (tallest, tallest // 2) if size >= min(32, tallest)]
    widths = [size for size in ((16, 32, 64) if m <= 32 else (32, 64, 128)) if size <= max(32, power_of_two(n))]
    if (usual := split_k_default(call))["stream"]:
        yield {**usual, "stream": 0}
    for block_m, block_n, row_bytes in itertools.product(heights, widths, (128, 256, 512)):
        if not 12 << 10 <= (block_m + block_n) * row_bytes <= 48 << 10:
            continue
        tiles, steps = call.problem.tiles(block_m, block_n), cdiv(k, _depth(call, row_bytes))
        # A wave takes at least one 16 x 16 block of the tile.
        warps = 8 if block_m * block_n >= 128 * 128 else min(4, block_m * block_n // 256)
        # AMD advises 1,024 blocks or more, which is about four for each compute unit.
        splits = splits_for(call, tiles, steps, (1, 2, 4), min(32, (48 << 10) // (block_m * block_n)))
        xcds = remappings(call, block_m)[-1]
        for split, compiled in itertools.product(splits, variants(call, block_m, block_n, row_bytes, warps)):
            yield {**compiled, "split": split, "xcds": xcds, "stream": int(m <= block_m)}


def _tiled(call: Call) -> Iterator[Params]:
    m, units = call.problem.m, call.device.cu_num
    for block_m, block_n in _LARGE_TILES if m >= 128 else ():
        tiles = call.problem.tiles(block_m, block_n)
        is_large = block_m * block_n >= 128 * (64 if _is_heavy(call) else 128)
        if block_m > power_of_two(m) or tiles < units // 2 or (tiles > 8 * units and not is_large):
            continue
        # Asking for more waves helps only a kernel that is just over a step in its use of registers.
        waves = (0, 2) if block_m * block_n <= 128 * 128 and _has_mfma(call.device) else (0,)
        compilations = variants(call, block_m, block_n, 128, 8 if is_large else 4)
        for compiled, xcds, wanted in itertools.product(compilations, remappings(call, block_m), waves):
            yield {**compiled, "xcds": xcds, "waves": wanted}


def variants(call: Call, block_m: int, block_n: int, row_bytes: int, warps: int) -> Iterator[Params]:
    """The ways to compile one tile that fit in registers and shared memory."""
    device = call.device
    sums = block_m * block_n * (2 if _is_heavy(call) else 1)
    if sums > _MAX_SUMS_PER_THREAD * device.lanes * warps // (1 if _has_mfma(device) else 2):
        return
    sizes = (0,) if not _has_mfma(device) else (16, 32) if min(block_m, block_n) >= 64 else (16,)
    packs = (0, 2) if device.has_kpack and block_m * block_n < 256 * 256 else (0,)
    tile = {"block_m": block_m, "block_n": block_n, "block_k": _depth(call, row_bytes), "warps": warps}
    for stages, mfma, kpack in itertools.product((2, 3) if device.arch == "gfx950" else (2,), sizes, packs):
        if _fits(call, tile, stages):
            yield {**tile, "stages": stages, "mfma": mfma, "kpack": kpack, "gather": int(call.problem.preshuffled)}


def remappings(call: Call, block_m: int) -> tuple[int, ...]:
    """Grouping tiles by chiplet can pay only if several of them read the same weights."""
    count = chiplets(call.device)
    return (0, count) if count > 1 and call.problem.m > block_m else (0,)


def _fits(call: Call, tile: Params, stages: int) -> bool:
    # One stage waits in registers, except on gfx950, where newer compilers load it straight to padded LDS.
    held = stages * 1.03 if call.device.arch == "gfx950" else stages - 1
    row_bytes = tile["block_k"] * 128 / _depth(call, 128) * (1.25 if call.is_microscaled else 1)  # with exponents
    return held * (tile["block_m"] + tile["block_n"]) * row_bytes <= lds_bytes(call.device)


def _depth(call: Call, row_bytes: int) -> int:
    """Elements of K in as many bytes."""
    is_halved = call.is_microscaled and call.problem.dtype == call.problem.wdtype == "fp4"
    if call.is_microscaled and call.device.arch != "gfx950":  # Widened values take four times the room.
        return 256 if is_halved and row_bytes >= 512 else 128
    if call.is_microscaled:
        return max(128, row_bytes * (1 + is_halved))
    return row_bytes // call.x.dtype.itemsize


def _is_rescaled(call: Call) -> bool:
    """Such a product sums each block of K apart, in a second accumulator."""
    return bool(call.problem.blocks) and not call.is_microscaled


def _is_heavy(call: Call) -> bool:
    """On registers, for that accumulator or for values that are widened."""
    return _is_rescaled(call) or (call.is_microscaled and call.device.arch != "gfx950")


def _has_mfma(device: Device) -> bool:
    return device.arch.startswith("gfx9")

"""Configs of the grouped kernels."""

import itertools
from collections.abc import Iterator

from ....core.call import Call
from ....core.elements import cdiv
from ....core.problem import K_GROUPED
from . import amd, nvidia
from .common import Params, power_of_two

_FEW_ROWS = 48  # in a group, up to which reading the weights is nearly all of the work
_LARGE_WITH_TMA = {"block_m": 128, "block_n": 256, "block_k": 64, "warps": 8, "stages": 4, "blocks": 1, "tma": 1}


def defaults(call: Call) -> Iterator[Params]:
    portable = _amd_default(call) if call.device.is_amd else _nvidia_default(call)
    if call.device.has_hopper_features and not _is_full_fp32(call):
        if _is_large(call) and call.x.dtype.itemsize == 2:
            yield _LARGE_WITH_TMA
        yield {**portable, "tma": 1}
    yield portable


def _has_few_rows(call: Call) -> bool:
    return call.problem.op != K_GROUPED and call.problem.m <= _FEW_ROWS


def _is_full_fp32(call: Call) -> bool:
    """NVIDIA has no matrix units for it. A thread holds all of a step's operands, and spills if TMA brought them."""
    return call.problem.dtype == "fp32" and not call.problem.tf32


def _is_large(call: Call) -> bool:
    return not _has_few_rows(call) and call.problem.tiles(128, 128) >= 2 * call.device.cu_num


def _for_few_rows(call: Call) -> Params:
    """The tile holds a group that is somewhat larger than expected, and each tile gets a block."""
    return {"block_m": min(max(16, power_of_two(call.problem.m * 4 // 3)), 64), "swap": 1, "blocks": 64}


def _largest_tile(call: Call) -> tuple[int, int]:
    return 128, 192 if call.problem.blocks else 256


def hopper_defaults(call: Call) -> Iterator[Params]:
    """The largest tile of which each compute unit gets several, unless much of it would lie beyond N."""
    problem = call.problem
    if _has_few_rows(call) and not problem.blocks:
        return
    tiles = [(64, 64)] if _has_few_rows(call) else [_largest_tile(call), (128, 128), (128, 64)]
    for block_m, block_n in tiles:
        least = 4 if block_m * block_n > 128 * 128 else 1
        is_filled = problem.tiles(block_m, block_n) >= least * call.device.cu_num
        pads_little = cdiv(problem.n, block_n) * block_n <= 1.15 * cdiv(problem.n, 128) * 128
        if (is_filled and pads_little) or block_n == 64:
            yield {"block_m": block_m, "block_n": block_n}


def on_hopper(call: Call) -> Iterator[Params]:
    problem, units = call.problem, call.device.cu_num
    for block_m, block_n in (_largest_tile(call), (128, 128), (128, 64), (64, 128), (64, 64), (64, 32)):
        tiles, is_small = problem.tiles(block_m, block_n), block_m * block_n < 128 * 128
        if block_m > 64 if _has_few_rows(call) else is_small and problem.m > 64 and tiles > 4 * units:
            continue
        yield {"block_m": block_m, "block_n": block_n}


def _is_widened(call: Call) -> bool:
    """NVIDIA's matrix units read fp8 only if it is K-major, and widening it costs less than transposing it."""
    return call.x.dtype.itemsize == 1 and "mn" in (call.problem.a_major, call.problem.b_major)


def _nvidia_default(call: Call) -> Params:
    size, few = call.x.dtype.itemsize, _for_few_rows(call) if _has_few_rows(call) else {}
    if "fp4" in call.features:
        return {**nvidia.LARGE_FP4, "swap": 1, **few}
    if _is_widened(call):
        return {"block_n": 128, "block_k": 128, "stages": 3, "widen": 1, **few}
    if _is_full_fp32(call):
        return {"block_n": 64, "block_k": 32, "stages": 3, **({"block_m": 128, "warps": 8} if _is_large(call) else few)}
    if few:
        return {**few, "block_n": 64, "block_k": 256 // size, "stages": 3}
    tile = {"block_m": 128, "block_n": 64, "block_k": 128 // size}
    if _is_large(call) and not call.problem.blocks:
        tile |= {"block_n": 128, "warps": 8}
    return tile | nvidia.default_for(call, tile)


def on_nvidia(call: Call) -> Iterator[Params]:
    usual, size = _nvidia_default(call), call.x.dtype.itemsize
    is_decoded = "fp4" in call.features or _is_widened(call)
    if (
        call.device.has_hopper_features
        and call.has_aligned_operands
        and not is_decoded
        and call.problem.op != K_GROUPED
    ):
        usual["tma"] = 1
    yield usual
    if _has_few_rows(call):
        for block_n, row_bytes, stages in ((64, 128, 3), (64, 128, 4), (64, 128, 5), (64, 256, 4), (128, 128, 5)):
            yield {**usual, "block_n": block_n, "block_k": row_bytes // size, "stages": stages}
    elif is_decoded or call.device.generation != 90:  # None of these comes near `hopper_grouped`.
        for (block_m, block_n, warps), swap in itertools.product(((128, 128, 8), (128, 64, 4), (64, 128, 4)), (0, 1)):
            yield {**usual, "block_m": block_m, "block_n": block_n, "warps": warps, "swap": swap}


def _amd_default(call: Call) -> Params:
    if _has_few_rows(call):
        few = _for_few_rows(call)
        block_n, row_bytes = (64, 256) if call.device.lanes == 64 else (32 if call.is_microscaled else 64, 128)
        return {**amd.tile_of(call, few["block_m"], block_n, row_bytes), **few, "xcds": 0}
    is_wide = _is_large(call) and not call.problem.blocks
    if call.device.lanes == 32:  # A wave has half as many registers for the same tile.
        return amd.tile_of(call, 128 if is_wide else 64, 64, 64)
    return amd.tile_of(call, 128, 128 if is_wide else 64, 128)


def on_amd(call: Call) -> Iterator[Params]:
    yield _amd_default(call)
    if _has_few_rows(call):
        few = _for_few_rows(call)
        for block_n, row_bytes in itertools.product((32, 64, 128), (128, 256, 512)):
            warps = min(4, few["block_m"] * block_n // 256)
            row_bytes = min(row_bytes, 256) if call.is_microscaled else row_bytes
            yield from ({**each, **few} for each in amd.variants(call, few["block_m"], block_n, row_bytes, warps))
        return
    for block_m, block_n in ((256, 256), (256, 128), (128, 256), (128, 128), (128, 64), (64, 128)):
        if block_m <= 2 * power_of_two(call.problem.m):
            warps = 8 if block_m * block_n >= 128 * (64 if call.problem.blocks else 128) else 4
            for each, xcds in itertools.product(
                amd.variants(call, block_m, block_n, 128, warps), amd.remappings(call, 0)
            ):
                yield {**each, "xcds": xcds}

"""Configs of the dense Hopper kernel, ranked by the cost model."""

import itertools
from collections.abc import Iterator

from ....core.call import EXACT_UP_TO_M, Call
from ....core.elements import cdiv
from ..cost.choice import estimate, splits_of
from ..cost.model import HALF, family_of
from ..cost.work import scales_each_column
from .common import Params, power_of_two, solution_of

_TILES = (
    (256, 128), *((128, width) for width in (192, 176, 160, 144, 128, 112, 96, 80, 64, 48, 32)),
    *((64, width) for width in (128, 112, 96, 80, 64, 48, 32, 16)),
)  # fmt: skip
_STREAMED_TILES = (128, 256), (128, 128)
_IDLE_STEPS = 16
_CONTENDS = 1.25  # times the least estimate
HALF_SHARED_BYTES = 112 << 10


def _tiles(call: Call) -> Iterator[Params]:
    if scales_each_column(call.problem):  # That takes registers.
        tiles = [tile for tile in _TILES if tile[0] * tile[1] <= 128 * 128]
    else:
        tiles = [*[(128, 256), (128, 224)] * (call.x.dtype.itemsize == 2), *_TILES]
    for block_m, block_n in tiles:
        if block_m <= max(64, power_of_two(call.problem.m)):
            is_short = call.x.dtype.itemsize == 2 and block_m > 64
            yield {"block_m": block_m, "block_n": block_n, "block_k": 64 if is_short else 128}


def _streamed(call: Call) -> Iterator[Params]:
    """Stream-K, where the idle part of the last wave is worth its last sum. With few rows a split does better."""
    for tile in _tiles(call) if call.problem.m > EXACT_UP_TO_M else ():
        size = tile["block_m"], tile["block_n"]
        waves = call.problem.tiles(*size) / call.device.cu_num
        if size in _STREAMED_TILES and waves > 1 and -waves % 1 * call.problem.k / tile["block_k"] >= _IDLE_STEPS:
            yield {**tile, "stream_k": 1}


def _in_groups(call: Call, params: Params) -> Params:
    """The widest tiles need their weights from the cache, or from a partner."""
    if params["block_n"] < 256 or call.problem.m <= EXACT_UP_TO_M:
        return params
    return {**params, "group_m": 16, "multicast": 1 - cdiv(call.problem.m, 128) % 2}


def candidates(call: Call) -> Iterator[Params]:
    m, size, units = call.problem.m, call.x.dtype.itemsize, call.device.cu_num
    if m == 1 or size > 2:
        return
    for params in _streamed(call):
        yield _in_groups(call, params)
    configs = [
        {**params, "split": split * (split > 1)}
        for tile in _tiles(call)
        for params in (tile, {**tile, "cluster": 1})
        for split in sorted(splits_of(solution_of("hopper", params), call.problem, units))
    ]
    estimates = sorted((estimate(call, solution_of("hopper", params)), at) for at, params in enumerate(configs))
    for us, at in estimates[: 10 if 16 < m <= EXACT_UP_TO_M else 4]:
        if us > _CONTENDS * estimates[0][0]:
            return
        params = configs[at]
        block_m, block_n = params["block_m"], params["block_n"]
        tiles = call.problem.tiles(block_m, block_n)
        if block_m > 64 and m > EXACT_UP_TO_M and not params["split"]:
            group_m = 2048 // block_m * (tiles > units)
            takes_turns = size == 1 and block_m * block_n > 128 * 128
            for multicast, no_turns in itertools.product(range(2 - cdiv(m, block_m) % 2), range(1 + takes_turns)):
                yield {**params, "group_m": group_m, "multicast": multicast, "no_turns": no_turns}
        elif block_m == 64 and tiles > units:  # Two blocks then share a compute unit.
            other_bytes = (22 if scales_each_column(call.problem) else 14) << 10  # for scales, results and barriers
            stages = (HALF_SHARED_BYTES - other_bytes) // ((64 + block_n) * 128)
            yield {**params, "block_k": 128 // size, "stages": stages}
        else:
            yield from ({**params, "block_k": block_k} for block_k in {params["block_k"], 128})


def defaults(call: Call) -> Iterator[Params]:
    problem = call.problem
    if scales_each_column(problem):  # A weight gradient has few tiles, and a long K.
        yield from _streamed(call)
    if problem.m > 32 and (problem.dtype == "e4m3fn" or family_of(problem._replace(preshuffled=False)) == HALF):
        for params in sorted(_tiles(call), key=lambda params: estimate(call, solution_of("hopper", params))):
            if (grouped := _in_groups(call, params)) != params:
                yield grouped
            yield params

"""Which Triton configurations are worth timing for a call."""

import itertools
from collections.abc import Iterator

from ....core.call import Call
from ....core.problem import Solution
from ....core.scratch import MAX_COUNTERS
from ..transposing import TRANSPOSED, k_major
from . import amd, few_rows, gluon, grouped, nvidia
from .common import Params, power_of_two


def defaults(call: Call) -> Iterator[Solution]:
    """For a call with no table row, best first. The last suits any call."""
    if call.grouping:
        yield from itertools.starmap(_solution, grouped.defaults(call))
        return
    if call.device.is_nvidia and (copied := k_major(call)):
        yield from map(_after_transposing, defaults(copied))
    if call.problem.op == "awq":
        yield _solution("awq_pairs", gluon.awq_pairs_default(call))
    elif few_rows.applies(call):
        yield _solution(*few_rows.default(call))
    elif call.problem.m > 32 and call.problem.dtype == "e4m3fn":
        yield from (_solution("hopper", params) for params in gluon.hopper_defaults(call))
    portable = default(call)
    if portable.kernel == "tiled" and "fp4" in call.features and call.device.has_hopper_features:
        yield _solution("split_k", nvidia.LARGE_FP4)
    if portable.kernel == "tiled" and call.device.has_hopper_features:
        yield _solution("tiled", {**dict(portable.params), "tma": 1})
    yield portable


def default(call: Call) -> Solution:
    m, _, k = call.problem[:3]
    size, units = call.x.dtype.itemsize, call.device.cu_num
    if m <= 64 or call.problem.tiles(128, 64) <= units or call.problem.op == "awq":
        block_m = min(max(16, power_of_two(m)), 64)
        split = min(min(2 * units, MAX_COUNTERS) // call.problem.tiles(block_m, 64), k // 512, 256 // block_m)
        kernel = "split_k"
        tile = {"block_m": block_m, "block_n": 64, "block_k": min(256 // size, 128), "split": max(split, 1)}
        if call.problem.op == "awq":
            return _solution("awq", tile)
    else:
        kernel, tile = "tiled", {"block_m": 128, "block_n": 64, "block_k": 128 // size}
        if call.problem.blocks and call.device.is_amd:
            tile["warps"] = 8  # for the second set of sums
        elif call.problem.tiles(128, 128) >= units and not call.problem.blocks:
            tile |= {"block_n": 128, "warps": 8}
    return _solution(kernel, tile | (amd if call.device.is_amd else nvidia).default_for(call, tile))


def search_space(call: Call) -> Iterator[Solution]:
    if call.grouping:
        yield from itertools.starmap(_solution, grouped.space(call))
        return
    yield default(call)
    for kernel, params in (amd if call.device.is_amd else nvidia).space(call):
        yield _solution(kernel, params)
    if copied := k_major(call):
        yield from map(_after_transposing, search_space(copied))


def _after_transposing(solution: Solution) -> Solution:
    return _solution(solution.kernel, {**dict(solution.params), TRANSPOSED: 1})


def _solution(kernel: str, params: Params) -> Solution:
    return Solution.of("triton", kernel, **{name: value for name, value in params.items() if value})

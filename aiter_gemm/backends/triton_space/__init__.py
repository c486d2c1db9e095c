"""Which Triton configurations are worth timing for a call."""

from collections.abc import Iterator

from ...core.call import Call
from ...core.problem import Solution
from ...core.scratch import MAX_COUNTERS
from . import amd, nvidia
from .common import Params, cdiv, power_of_two


def default(call: Call) -> Solution:
    """A configuration that suits any call. It serves shuffled weights that have no table row."""
    m, n, k = call.problem[:3]
    size, units = call.x.dtype.itemsize, call.device.cu_num
    if m <= 64 or cdiv(m, 128) * cdiv(n, 64) <= units:
        block_m = min(max(16, power_of_two(m)), 64)
        split = min(min(2 * units, MAX_COUNTERS) // (cdiv(m, block_m) * cdiv(n, 64)), k // 512, 256 // block_m)
        kernel = "split_k"
        tile = {"block_m": block_m, "block_n": 64, "block_k": min(256 // size, 128), "split": max(split, 1)}
    else:
        kernel, tile = "tiled", {"block_m": 128, "block_n": 64, "block_k": 128 // size}
        if cdiv(m, 128) * cdiv(n, 128) >= units:
            tile |= {"block_n": 128, "warps": 8}
    return _solution(kernel, tile | (amd if call.device.is_amd else nvidia).default_for(call, tile))


def search_space(call: Call) -> Iterator[Solution]:
    yield default(call)
    for kernel, params in (amd if call.device.is_amd else nvidia).space(call):
        yield _solution(kernel, params)


def _solution(kernel: str, params: Params) -> Solution:
    return Solution.of("triton", kernel, **{name: value for name, value in params.items() if value})

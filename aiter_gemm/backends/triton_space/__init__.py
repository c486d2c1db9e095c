"""Which Triton configurations are worth timing for a call."""

from collections.abc import Iterator

from ...core.call import Call
from ...core.problem import Solution
from . import amd, nvidia
from .common import Params, cdiv, power_of_two


def default(call: Call) -> Solution:
    """A configuration that suits any call. It serves shuffled weights that have no table row."""
    m, n, k = call.problem[:3]
    size = call.x.dtype.itemsize
    if m > 64:
        kernel, tile = "tiled", {"block_m": 128, "block_n": 64, "block_k": 128 // size}
        if cdiv(m, 128) * cdiv(n, 128) >= call.device.cu_num:
            tile |= {"block_n": 128, "warps": 8}
        elif cdiv(m, 128) * cdiv(n, 64) <= call.device.cu_num:
            kernel = "split_k"
    else:
        kernel, tile = "split_k", {"block_m": max(16, power_of_two(m)), "block_n": 64, "block_k": min(256 // size, 128)}
    if kernel == "split_k":
        tiles = cdiv(m, tile["block_m"]) * cdiv(n, 64)
        tile["split"] = max(1, min(2 * call.device.cu_num // tiles, 512 // tiles, k // 512, 256 // tile["block_m"]))
    return _solution(kernel, tile | (amd if call.device.is_amd else nvidia).default_for(call, tile))


def search_space(call: Call) -> Iterator[Solution]:
    yield default(call)
    for kernel, params in (amd if call.device.is_amd else nvidia).space(call):
        yield _solution(kernel, params)


def _solution(kernel: str, params: Params) -> Solution:
    return Solution.of("triton", kernel, **{name: value for name, value in params.items() if value})

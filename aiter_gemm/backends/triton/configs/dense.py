"""Defaults of the portable kernels for dense products. Those of `split_k` or of `tiled` end in one for any call."""

from collections.abc import Iterator

from ....core.call import Call
from . import amd, nvidia
from .common import Params, split_k_tile


def gemv_defaults(call: Call) -> Iterator[Params]:
    if call.device.is_amd and (params := amd.gemv_default(call)):
        yield params


def split_k_defaults(call: Call) -> Iterator[Params]:
    if not _is_large(call):
        yield amd.split_k_default(call) if call.device.is_amd else _for_nvidia(call, split_k_tile(call))
    elif "fp4" in call.features and call.device.has_hopper_features:
        yield nvidia.LARGE_FP4


def tiled_defaults(call: Call) -> Iterator[Params]:
    if not _is_large(call):
        return
    if call.device.is_amd:
        yield amd.tiled_default(call)
        return
    tile = {"block_m": 128, "block_n": 64, "block_k": 128 // call.x.dtype.itemsize}
    if call.problem.tiles(128, 128) >= call.device.cu_num and not call.problem.blocks:
        tile |= {"block_n": 128, "warps": 8}
    if call.device.has_hopper_features:
        yield _for_nvidia(call, tile) | {"tma": 1}
    yield _for_nvidia(call, tile)


def _is_large(call: Call) -> bool:
    return call.problem.m > 64 and call.problem.tiles(128, 64) > call.device.cu_num


def _for_nvidia(call: Call, tile: Params) -> Params:
    return tile | nvidia.default_for(call, tile)

"""The solutions that sum a weight's K in one order, and so give a row the same bits.

K is cut into `parts`, which depend only on the weights. Within a part the matrix instructions follow one another along
K, and the parts are added first to last. Tiles, pipelines and the order of blocks leave all that alone.
"""

from collections.abc import Iterator

from ...core.call import Call
from ...core.problem import Blocks, Solution
from .configs import amd, awq, lowbit, nvidia
from .configs.common import Params, power_of_two, solution_of
from .cost.work import clustered
from .registry import defaults
from .steps.repacking import as_low_bit

_STEP = 128  # elements of K that fp8 units sum before fp32 takes over, and of which parts are made
_TALL = 64  # With fewer rows in its first operand, Hopper takes an older instruction, which rounds fp8 sums otherwise.
_FEW_ROWS = 32
_HOPPER_TILES = (64, 16), (64, 32), (64, 64), (64, 128), (128, 128)
_HARMLESS = {
    "block_m", "block_n", "block_k", "split", "in_turn", "cluster", "warps", "stages", "tma", "persistent", "blocks",
    "swap", "group_m", "multicast", "no_turns", "transposed", "repacked",
}  # fmt: skip


def parts(call: Call) -> int:
    """Parts slow large M down, so they are only for weights whose tiles would leave most of a card idle."""
    _, n, k = call.problem[:3]
    if call.grouping or call.problem.is_packed or n > 512:
        return 1
    return max(1, min(k // (4 * _STEP), 8 if n <= 256 else 4))


def keeps_order(call: Call, solution: Solution) -> bool:
    """Whether it may stand in for the portable kernel. That is so only where a Hopper card has shown equal bits."""
    problem, kernel, params = call.problem, solution.kernel, dict(solution.params)
    if solution.backend != "triton" or call.device.generation != 90 or not params.keys() <= _HARMLESS:
        return False
    if max(params.get("split", 1), 1) != parts(call):
        return False
    if problem.is_packed:
        return kernel == "lowbit_wide"
    is_fp8 = problem.dtype == "e4m3fn" and problem.b_major == "k" and problem.blocks in (None, Blocks(1, 128, 128, 128))
    if not (is_fp8 or call.x.dtype.itemsize == 2) or problem.wdtype != problem.dtype or problem.preshuffled:
        return False
    if is_fp8 and (kernel == "tiled" or params.get("cluster")):
        return False
    is_gluon = kernel in ("hopper", "hopper_grouped")
    if (is_fp8 or parts(call) > 1) and params.get("block_k", _STEP * is_gluon) != _STEP:
        return False
    if is_gluon:  # To add to fp32 in place it has TMA do the adding, which need not round as a thread does.
        return not (problem.accumulate and problem.outdtype == "fp32")
    tall = params.get("block_n" if kernel == "split_k" or params.get("swap") else "block_m", 0)
    return kernel in ("split_k", "tiled", "grouped") and tall >= _TALL and params.get("warps", 4) >= 4


def solutions(call: Call) -> Iterator[Solution]:
    """Best first. The last suits any call."""
    if call.device.generation == 90:
        yield from (each for each in _fastest(call) if keeps_order(call, each))
    for kernel, params in _portable(call):
        yield solution_of(kernel, params)


def _fastest(call: Call) -> Iterator[Solution]:
    """The usual defaults suit products that fill the card. For smaller ones they count on a free choice of parts."""
    problem = call.problem
    if problem.is_packed:
        repacked = as_low_bit(call)
        for params in lowbit.wide_unsplit(repacked or call):
            yield solution_of("lowbit_wide", params | {"repacked": int(repacked is not None)})
        return
    is_small = problem.m <= _FEW_ROWS or parts(call) > 1 or problem.tiles(64, 64) <= call.device.cu_num
    if is_small and not call.grouping:
        yield solution_of("hopper", _in_one_wave(call))
    yield from defaults(call)


def _in_one_wave(call: Call) -> Params:
    """The smallest tile whose blocks all run at once, or else the largest."""
    problem, split = call.problem, parts(call)
    cluster = int(split > 1 and call.x.dtype.itemsize == 2)
    units = clustered(call.device.cu_num, split) if cluster else call.device.cu_num
    widest = min(max(16, power_of_two(problem.n)), 64 if problem.m <= _FEW_ROWS else 128)
    tiles = [(height, min(width, widest)) for height, width in _HOPPER_TILES if height == 64 or problem.m > 64]
    block_m, block_n = next((tile for tile in tiles if problem.tiles(*tile) * split <= units), tiles[-1])
    return {"block_m": block_m, "block_n": block_n, "block_k": _STEP, "split": split * (split > 1), "cluster": cluster}


def _portable(call: Call) -> Iterator[tuple[str, Params]]:
    """One kernel for each kind of weights, which are its tall operand. M changes only the tile's sides."""
    problem = call.problem
    unsplit = {"split": 0, "mfma": 16 * (call.device.lanes == 64)}  # Triton would choose that by the tile.
    if problem.op == "awq":
        yield "awq", next(awq.defaults(call)) | unsplit
    elif problem.is_packed:
        yield "lowbit", next(lowbit.defaults(call)) | unsplit
    else:
        for tile in _tiles(call):
            if call.grouping:
                is_widened = call.device.is_nvidia and problem.blocks and problem.b_major == "mn"
                yield "grouped", tile | {"swap": 1, "blocks": 64, "widen": int(bool(is_widened)), "xcds": 0}
            elif (split := parts(call)) == 1:
                yield "split_k", tile
            else:
                if problem.tiles(tile["block_m"], tile["block_n"]) < call.device.cu_num // 2:
                    yield "split_k", tile | {"split": split}
                yield "split_k", tile | {"split": split, "in_turn": 1}


def _tiles(call: Call) -> Iterator[Params]:
    problem, device = call.problem, call.device
    is_radeon, is_light = device.is_amd and device.lanes == 32, call.x.dtype.itemsize == 2 and parts(call) == 1
    block_m, block_n = min(max(16, power_of_two(problem.m)), 32 if is_radeon else 64), _TALL
    if is_light and not is_radeon and problem.m > 64 and problem.tiles(128, 128) >= device.cu_num:
        block_m = block_n = 128
    if device.is_amd:
        yield amd.tile_of(call, block_m, block_n, 128)
        return
    block_k = 32 if problem.dtype == "fp32" or "fp4" in call.features else 64 if block_n > _TALL else _STEP
    tile = {"block_m": block_m, "block_n": block_n, "block_k": block_k, "warps": block_n // 16}
    tile |= nvidia.default_for(call, tile)
    if device.has_hopper_features and problem.m > 16 and problem.dtype != "fp32":
        yield tile | {"tma": 1}
    yield tile

"""What a config asks of a card, counted without running it, and the time that follows from a cost for each count."""

from typing import Any, NamedTuple

from ....core.device import Device
from ....core.elements import bits_of, cdiv
from ....core.problem import Problem, Solution
from ..configs import amd, nvidia
from ..configs.common import Params

TORCH = Solution("torch")
KERNELS = "gemv", "split_k", "tiled", "hopper"
_KIB, _MIB = 1 << 10, 1 << 20
_THREADS = 2048  # that a compute unit holds
_SHARPNESS = 4  # How well the limits on a wave overlap. At infinity only the worst would count.


class Costs(NamedTuple):
    """Microseconds for one of each count. These are a fair guess for any card, from which a fit starts."""

    launch: float = 2.5
    block: float = 0.1  # that the busiest compute unit starts
    results: float = 0.03  # 1024 of them, on that unit
    split: float = 1.0  # for a sum over parts of K
    partials: float = 0.06  # 1024 of them, in one tile's sum
    ragged: float = 0.01  # a masked step
    memory: float = 0.25  # MiB from the card's memory
    cache: float = 0.15  # MiB that all blocks fetch, some of it more than once
    padding: float = 0.5  # MiB of rows beyond M that TMA fills in, at which it is slow
    fetch: float = 0.009  # KiB that the busiest unit fetches
    products: float = 0.19  # 2**20 of rows times columns times bytes of K, padding and all, on that unit
    latency: float = 0.7  # a round trip to memory, with all of a block's stages in flight
    step: float = 0.05  # of a block's loop
    depth: float = 0.1  # KiB of K in that loop


class Wave(NamedTuple):
    """The counts of blocks that run at once. The numbers may be tensors, for many products."""

    memory: Any = 0.0
    cache: Any = 0.0
    padding: Any = 0.0
    fetch: Any = 0.0
    products: Any = 0.0
    latency: Any = 0.0
    step: Any = 0.0
    depth: Any = 0.0


class Work(NamedTuple):
    block: Any
    results: Any
    split: Any
    partials: Any
    ragged: Any
    full: Wave  # all the waves that fill the card, added up
    last: Wave


def microseconds(work: Work, costs: Costs) -> Any:
    """Within a wave the limits overlap, so that the worst nearly decides. All else adds up."""
    total = costs.launch + costs.block * work.block + costs.results * work.results + costs.ragged * work.ragged
    total = total + costs.split * work.split + costs.partials * work.partials
    for memory, cache, padding, fetch, products, latency, step, depth in (work.full, work.last):
        limits = (
            (costs.memory * memory) ** _SHARPNESS
            + (costs.cache * cache) ** _SHARPNESS
            + (costs.padding * padding) ** _SHARPNESS
            + (costs.fetch * fetch) ** _SHARPNESS
            + (costs.latency * latency) ** _SHARPNESS
            + (costs.products * products + costs.step * step + costs.depth * depth) ** _SHARPNESS
        )
        total = total + limits ** (1 / _SHARPNESS)
    return total


def is_modelled(solution: Solution) -> bool:
    """A `fixed` config is not, because as a default it would compile for every new N and K."""
    is_ours, params = solution.backend == "triton" and solution.kernel in KERNELS, dict(solution.params)
    return is_ours and {"block_m", "block_n"} <= params.keys() and not params.get("fixed")


def work_of(problem: Problem, device: Device, kernel: str, params: Params, fewer: int = 0) -> Work:
    """For a config that `is_modelled`, or torch's kernel "default". Calls have on average `fewer` rows than M."""
    m, n, k = problem[:3]
    size, units = bits_of(problem.dtype) // 8, device.cu_num
    memory = problem.batch * (size * k * (m + n) + 2 * m * n) / _MIB
    if kernel == TORCH.kernel:
        return _of_a_library(problem, units, memory)
    height, width, split = params["block_m"], params["block_n"], params.get("split") or 1
    depth = params.get("block_k", 128)
    rows, steps = min(m, height), cdiv(cdiv(k, depth), split)
    stages, residents = _pipeline(device, kernel, params, (height + width) * depth * size)
    # A lone group of warps leaves the matrix units idle while it reads a scale for each column.
    area = max(height, 96 * scales_each_column(problem)) * width
    padded = max(height - m + fewer, 0) * params.get("tma", 0)
    blocks = problem.tiles(height, width) * split
    full, rest = divmod(blocks, slots := residents * (clustered(units, split) if params.get("cluster") else units))

    def waves(count: int, together: int, length: float) -> Wave:
        each, total, along_k = count * cdiv(together, units), count * together, length * depth * size / _KIB
        fetched = (rows + width) * along_k
        return Wave(
            memory * total * length / (blocks * steps), total * fetched / _KIB, total * padded * along_k / _KIB,
            each * fetched, each * area * along_k / _KIB, count * length / max(stages - 1, 1), count * length,
            count * along_k,
        )  # fmt: skip

    parts, each, results = float(split), cdiv(blocks, units), rows * width / _KIB
    last = waves(rest > 0, rest, steps)
    if rest and params.get("stream_k"):  # The last wave's steps are shared out, but not in very short runs.
        share = min(steps, max(rest * steps / slots, steps**0.5))
        parts, last = 1 + steps / share, waves(1, round(rest * steps / share), share)
    return Work(
        each, each * results, parts > 1, (parts > 1) * parts * results, (k % depth > 0) * steps * each,
        waves(full, slots, steps), last,
    )  # fmt: skip


def clustered(units: int, size: int) -> int:
    """How many compute units can work at once in clusters, which must not straddle the card's groups of 16 or 18."""
    groups, rest = divmod(units * 10 // 11, 16)
    return units if size <= 2 else size * max(groups * (16 // size) + rest // size, 1)


def scales_each_column(problem: Problem) -> bool:
    return problem.blocks is not None and problem.blocks.b_rows % 16 != 0


def _pipeline(device: Device, kernel: str, params: Params, stage_bytes: int) -> tuple[int, int]:
    """A block's stages, and how many blocks a compute unit holds."""
    threads = params.get("warps", 4) * device.lanes
    if kernel == "gemv":  # Its one stage is in registers, of which a unit has 65,536.
        return 1, max(1, min(_THREADS // threads, 65536 // (24 * threads + stage_bytes // 4)))
    shared = amd.lds_bytes(device) if device.is_amd else nvidia.shared_bytes(device)
    stages = min(params.get("stages", 16 if kernel == "hopper" else 2), (shared - 14 * _KIB) // stage_bytes)
    most = (2 if params["block_m"] == 64 else 1) if kernel == "hopper" else _THREADS // threads
    return stages, max(1, min(most, shared // (max(stages, 1) * stage_bytes + _KIB)))


def _of_a_library(problem: Problem, units: int, memory: float) -> Work:
    """It has tiles for any shape, so that its waves are taken to be full. It splits a long K if the tiles are few."""
    m, n, k = problem[:3]
    along_k, rows, room = k * bits_of(problem.dtype) / 8 / _KIB, cdiv(m, 8) * 8, units / problem.tiles(64, 64)
    split = min(room, along_k / 2) if room >= 2 and along_k >= 5 else 1
    wave = Wave(memory, products=rows * n * along_k / _KIB / units, depth=along_k / split)
    return Work(0, m * n / _KIB / units, split > 1, 0, 0, Wave(), wave)

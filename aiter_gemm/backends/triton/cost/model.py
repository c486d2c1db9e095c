"""A card's fitted costs."""

from typing import NamedTuple

import torch

from ....core.device import Device
from ....core.elements import FP8, HALVES
from ....core.problem import Blocks, Problem, Solution
from .work import Costs

# M counts only by the next of these, so that a weight needs at most this many kernels.
STEPS = 1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256
BANDS = 1, 4, 16, 32, 64, 128, 256  # the largest M of each range that has configs and costs of its own
HALF, BLOCK_SCALED = FAMILIES = "16-bit", "block-scaled"
_LOOP_FLAGS = "tma", "warp_k", "cluster", "stream_k"


class Config(NamedTuple):
    solution: Solution  # without a split, which follows from the shape
    costs: Costs
    loads: tuple[float, float]  # the fewest and the most tiles for each compute unit, at which it is considered


class Band(NamedTuple):
    configs: tuple[Config, ...]
    torch: Costs | None = None  # if torch has the product
    least_gain: float | None = None  # that must be predicted, to leave torch. None if no prediction was good enough.


class Family(NamedTuple):
    loops: dict[str, Costs]  # for any config and any M, by `loop_of`
    bands: dict[int, Band]


class Model(NamedTuple):
    device: Device
    bandwidth: float  # of `peak_bandwidth`
    families: dict[str, Family]

    def at(self, bandwidth: float) -> "Model":
        """For a card of the same kind whose memory has another speed."""
        if not (bandwidth and self.bandwidth):
            return self

        def scaled(costs: Costs) -> Costs:
            return costs._replace(memory=costs.memory * self.bandwidth / bandwidth)

        def band_at(band: Band) -> Band:
            configs = tuple(each._replace(costs=scaled(each.costs)) for each in band.configs)
            return band._replace(configs=configs, torch=band.torch and scaled(band.torch))

        families = {
            name: Family({loop: scaled(each) for loop, each in loops.items()}, {m: band_at(bands[m]) for m in bands})
            for name, (loops, bands) in self.families.items()
        }
        return Model(self.device, bandwidth, families)


def family_of(problem: Problem) -> str | None:
    is_linear = problem.op == "gemm" and problem.batch == 1 and problem.a_major == problem.b_major == "k"
    if not is_linear or problem.preshuffled or problem.accumulate or problem.wdtype != problem.dtype:
        return None
    if problem.dtype in HALVES and problem.scale == "none":
        return HALF
    return BLOCK_SCALED if problem.dtype in FP8 and problem.blocks == Blocks(1, 128, 128, 128) else None


def loop_of(solution: Solution) -> str:
    """Configs with one kind of main loop have much the same costs."""
    return " ".join([solution.kernel, *(name for name, value in solution.params if value and name in _LOOP_FLAGS)])


def band_of(m: int) -> int | None:
    return next((most for most in BANDS if m <= most), None)


def peak_bandwidth(place: torch.device) -> float:
    """GB/s by the memory's clock and width, or 0 if they are not known. Only its ratio between two cards is used."""
    card = torch.cuda.get_device_properties(place) if place.type == "cuda" and torch.cuda.is_available() else None
    return round(getattr(card, "memory_clock_rate", 0) * getattr(card, "memory_bus_width", 0) / 4e6)

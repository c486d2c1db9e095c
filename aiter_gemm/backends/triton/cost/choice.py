"""What the cost model in force predicts for a call."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....core.call import BLOCK_SCALES, Call
from ....core.device import Device
from ....core.elements import cdiv
from ....core.epilogue import ACTIVATION, RESIDUAL
from ....core.problem import Problem, Solution
from .files import family_for
from .model import BLOCK_SCALED, HALF, STEPS, Band, Config, band_of, family_of, loop_of
from .work import KERNELS, TORCH, Costs, microseconds, work_of

_MOST_PARTS, _LEAST_PART = 16, 256  # of K
_PASS_US = 2  # to launch the pass that applies an activation or a residual to fp32 sums


class Prediction(NamedTuple):
    us: float
    solution: Solution


def ranked(call: Call) -> Sequence[Prediction]:
    """The configs that the model has for this M, fastest first. None if it was not fitted to such calls."""
    band = _band_for(call)
    return rank(band.configs, _at_step(call.problem), call.device, call.epilogue.is_gated) if band else ()


def beats_torch(call: Call) -> bool:
    """Whether the first of `ranked` is far enough ahead that such predictions came true, on weights outside the fit."""
    band, predictions = _band_for(call), ranked(call)
    if not (band and band.torch and band.least_gain is not None and predictions):
        return False
    problem = _at_step(call.problem)
    theirs = microseconds(work_of(problem, call.device, TORCH.kernel, {}), band.torch)
    return theirs + call.epilogue.has_tail * _last_pass(problem, band.torch) >= band.least_gain * predictions[0].us


def estimate(call: Call, solution: Solution) -> float:
    """Microseconds for any config at any M, less exactly. Other 8-bit products count as block-scaled ones."""
    if (
        call.problem.op != "gemm"
        or solution.kernel not in KERNELS
        or "fp4" in (call.problem.dtype, call.problem.wdtype)
    ):
        return math.inf
    family = family_for(call.device, call.place, BLOCK_SCALED if call.x.dtype.itemsize == 1 else HALF)
    costs = family.loops.get(loop_of(solution), Costs()) if family else Costs()
    return float(microseconds(work_of(call.problem, call.device, solution.kernel, dict(solution.params)), costs))


def has_model(call: Call) -> bool:
    name = family_of(call.problem)
    return bool(name and family_for(call.device, call.place, name))


def _band_for(call: Call) -> Band | None:
    name, most = family_of(call.problem), band_of(call.problem.m)
    family = family_for(call.device, call.place, name) if name and most else None
    # Triton makes its loads wide only where it knows these to be multiples of 16.
    has_wide_loads = (call.problem.k | call.x.strides[0] | call.w.strides[0]) % 16 == 0 if family else False
    if family and most and has_wide_loads and call.has_aligned_operands:
        return family.bands.get(most) if call.features <= {BLOCK_SCALES, ACTIVATION, RESIDUAL} else None
    return None


def _at_step(problem: Problem) -> Problem:
    return problem._replace(m=next(step for step in STEPS if step >= problem.m))


def _last_pass(problem: Problem, costs: Costs) -> float:
    return _PASS_US + costs.memory * 8 * problem.m * problem.n / 2**20


@functools.lru_cache(maxsize=4096)
def rank(configs: Sequence[Config], problem: Problem, device: Device, is_gated: bool = False) -> list[Prediction]:
    predictions = []
    for solution, costs, (least, most) in configs:
        params = dict(solution.params)
        tiles = problem.tiles(params["block_m"], params["block_n"])
        if not least <= tiles / device.cu_num <= most:
            continue
        for split in _splits(solution.kernel, params["block_n"], device.cu_num / tiles, cdiv(problem.k, _LEAST_PART)):
            us = microseconds(work_of(problem, device, solution.kernel, {**params, "split": split}), costs)
            if split == 1:
                predictions.append(Prediction(us, solution))
            else:  # Parts of K keep a kernel from pairing gate and up itself.
                in_parts = solution._replace(params=tuple(sorted((*solution.params, ("split", split)))))
                predictions.append(Prediction(us + is_gated * _last_pass(problem, costs), in_parts))
    return sorted(predictions)


def _splits(kernel: str, block_n: int, room: float, most: int) -> Iterator[int]:
    """None, and those that give every compute unit, or every other one, a block. `room` is in units for each tile."""
    yield 1
    if kernel == "split_k" or (kernel == "hopper" and block_n & (block_n - 1) == 0):
        yield from {min(int(load * room), most, _MOST_PARTS) for load in (0.5, 1)} - {0, 1}

"""What the cost model in force predicts for a call."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....core.call import BLOCK_SCALES, Call, step_of
from ....core.device import Device
from ....core.epilogue import ACTIVATION, RESIDUAL
from ....core.problem import Problem, Solution
from .in_force import family_for
from .model import BLOCK_SCALED, HALF, STEPS, Band, Config, Family, band_of, family_of, loop_of
from .work import TORCH, Costs, clustered, is_modelled, microseconds, work_of

_MOST_PARTS, _LEAST_PART = 16, 256  # of K
_CLUSTER_SIZES = 2, 3, 4, 6, 8
_LEAST_K = 512  # Below it the gain is a fraction of a microsecond, which does not repay compiling a kernel.
_PASS_US = 2  # to launch the pass that applies an activation or a residual to fp32 sums


class Prediction(NamedTuple):
    us: float
    solution: Solution


def ranked(call: Call) -> Sequence[Prediction]:
    """The configs that the model has for this M, fastest first. None if it was not fitted to such calls."""
    band = _band_for(call)
    return rank(band.configs, _at_step(call.problem), call.device) if band else ()


def ahead_of_torch(call: Call) -> list[Prediction]:
    """Those of `ranked` that are so far ahead that such predictions came true, on weights outside the fit."""
    band = _band_for(call)
    if not (band and band.torch and band.least_gain) or call.problem.k < _LEAST_K:
        return []
    is_limited = call.launches.blocks(call.device.cu_num) < call.device.cu_num  # The model assumes the whole card.
    ours = [each for each in ranked(call) if not (is_limited and each.solution.kernel in ("hopper", "tiled"))]
    if call.device.is_nvidia and call.problem.n % 8:  # For such results cuBLAS has only its older kernels.
        return [each for each in ours if each.solution.kernel != "hopper"]  # It declines them.
    limit = _of_torch(call.problem, call.device, band.torch) / band.least_gain
    return [each for each in ours if each.us <= limit]


def beats_two_steps(call: Call, defaults: Iterator[Solution]) -> bool | None:
    """Whether ours, at any M, is ahead of torch's sums and a pass over them. None if there is no telling."""
    problem, band, predictions = _at_step(call.problem), _band_for(call), ranked(call)
    if band and band.torch and predictions:
        ours, costs = predictions[0].us, band.torch
    elif (family := _family_for(call)) and (costs := family.loops.get(loop_of(TORCH), Costs())) != Costs():
        ours = estimate(call._replace(problem=problem), next(defaults))
    else:
        return None
    return ours <= _of_torch(problem, call.device, costs) + _last_pass(problem, costs)


def estimate(call: Call, solution: Solution) -> float:
    """Microseconds for any config at any M, less exactly. Other 8-bit products count as block-scaled ones."""
    if not is_modelled(solution):
        return math.inf
    family = family_for(call.device, call.place, BLOCK_SCALED if call.x.dtype.itemsize == 1 else HALF)
    costs = family.loops.get(loop_of(solution), Costs()) if family else Costs()
    return float(microseconds(work_of(call.problem, call.device, solution.kernel, dict(solution.params)), costs))


def in_order(call: Call, solutions: Sequence[Solution]) -> list[Solution] | None:
    """A back end's candidates, with all but the first sorted by their estimates. None if there is no model for them."""
    if not (solutions and solutions[0].backend == "triton" and _family_for(call)):
        return None
    return [solutions[0], *sorted(solutions[1:], key=functools.partial(estimate, call))]


def _family_for(call: Call) -> Family | None:
    """If the call is like those that were measured."""
    if not (name := family_of(call.problem)) or not (family := family_for(call.device, call.place, name)):
        return None
    # Triton makes its loads wide only where it knows these to be multiples of 16.
    has_wide_loads = (call.problem.k | call.x.strides[0] | call.w.strides[0]) % 16 == 0 and call.has_aligned_operands
    return family if has_wide_loads and call.features <= {BLOCK_SCALES, ACTIVATION, RESIDUAL} else None


def _band_for(call: Call) -> Band | None:
    most = band_of(call.problem.m)
    return family.bands.get(most) if most and (family := _family_for(call)) else None


def _at_step(problem: Problem) -> Problem:
    return problem._replace(m=next((step for step in STEPS if step >= problem.m), step_of(problem.m)))


def _of_torch(problem: Problem, device: Device, costs: Costs) -> float:
    return float(microseconds(work_of(problem, device, TORCH.kernel, {}), costs))


def _last_pass(problem: Problem, costs: Costs) -> float:
    return _PASS_US + costs.memory * 8 * problem.m * problem.n / 2**20


@functools.lru_cache(maxsize=4096)
def rank(configs: Sequence[Config], problem: Problem, device: Device) -> list[Prediction]:
    predictions, fewer = [], (problem.m - max((step for step in STEPS if step < problem.m), default=0)) // 2
    for solution, costs, (least, most) in configs:
        params = dict(solution.params)
        tiles = problem.tiles(params["block_m"], params["block_n"])
        if not least <= tiles / device.cu_num <= most:
            continue
        for split in splits_of(solution, problem, device.cu_num):
            us = microseconds(work_of(problem, device, solution.kernel, {**params, "split": split}, fewer), costs)
            in_parts = Solution.of(solution.backend, solution.kernel, **params, split=split)
            predictions.append(Prediction(us, in_parts if split > 1 else solution))
    return sorted(predictions)


def splits_of(solution: Solution, problem: Problem, units: int) -> set[int]:
    """None, and those that give every compute unit, or every other one, a block."""
    params = dict(solution.params)
    tiles = problem.tiles(params["block_m"], params["block_n"])
    loop, most = loop_of(solution), min(problem.k // _LEAST_PART, _MOST_PARTS)
    if solution.kernel not in ("split_k", "hopper") or "stream_k" in loop:
        return {1}
    if "cluster" in loop:
        return {*[size for size in _CLUSTER_SIZES if size <= most and size * tiles <= clustered(units, size)][-3:]}
    return {1, *(max(1, min(int(load * units) // tiles, most)) for load in (0.5, 1))}

"""Chooses a few configs for each range of M, fits their costs, and judges the result on weights that it left out."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from aiter_gemm.backends.triton.cost.model import BANDS, Band, Config, Family, Model, band_of, family_of, loop_of
from aiter_gemm.backends.triton.cost.work import TORCH, Costs, microseconds, work_of
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import Problem, Solution

from .measurements import Measured, Times
from .regression import Sample, fitted

T = TypeVar("T")
LEAST_WEIGHTS = 8  # for a range of M
_FOLDS = 4
_MOST_CONFIGS, _MOST_IN_COVER, _MOST_PORTABLE, _LEAST_TIMES = 36, 24, 6, 3
_CLOSE = 1.1  # times the best time
_LEAST_USE = 0.0003  # of the mean time, that a further config must save
_UNSERVED = 1.5  # times the best time, for a shape that no config yet serves
_CONTENDS, _OF_THE_REST = 1.2, 0.25  # The times of configs that are further behind have this weight.
_LOOP_SPREAD, _CONFIG_SPREAD = 1.0, 0.25
_GAINS = [1 + percent / 100 for percent in range(-4, 31)]
_LOSS_WEIGHT = 3  # A user minds a slower product more than a missed gain.


class Verdict(NamedTuple):
    """On shapes whose weights were left out of the fit. Ratios are geometric means."""

    family: str
    most_m: int
    weights: int
    share_of_best: float  # the speed of the config that was chosen, over that of the best one measured
    gain: float | None  # over torch, if it has the product
    worst: float | None


class _Outcome(NamedTuple):
    share_of_best: float
    predicted_gain: float | None
    gain: float | None


def fit(device: Device, measured: Measured) -> tuple[Model, list[Verdict]]:
    """A range of M with fewer than `LEAST_WEIGHTS` gets no configs."""
    families, verdicts = {}, []
    for name in sorted({str(family_of(problem)) for problem in measured.times}):
        times = {problem: each for problem, each in measured.times.items() if family_of(problem) == name}
        times = {problem: each for problem, each in times.items() if set(each) != {TORCH}}
        counts = {most: len({problem[1:3] for problem in _in_band(times, most)}) for most in BANDS}
        if not (covered := [most for most in BANDS if counts[most] >= LEAST_WEIGHTS]):
            continue
        family, outcomes = _family(device, times, covered), _left_out(device, times, covered)
        for most in covered:
            if not outcomes[most]:
                del family.bands[most]
                continue
            least_gain, gains = _least_gain(outcomes[most])
            family.bands[most] = family.bands[most]._replace(least_gain=least_gain)
            share = statistics.geometric_mean(each.share_of_best for each in outcomes[most])
            gain = statistics.geometric_mean(gains) if gains else None
            verdicts.append(Verdict(name, most, counts[most], share, gain, min(gains, default=None)))
        families[name] = family
    return Model(device, measured.bandwidth, families), verdicts


def _in_band(times: Times, most: int) -> Times:
    return {problem: each for problem, each in times.items() if band_of(problem.m) == most}


def _unsplit(solution: Solution) -> Solution:
    """Also without the default number of warps, which one config may name and its twin not."""
    return solution._replace(
        params=tuple(each for each in solution.params if each[0] != "split" and each != ("warps", 4))
    )


def _samples(device: Device, times: Times, key: Callable[[Solution], T]) -> dict[T, list[Sample]]:
    samples: dict[T, list[Sample]] = {}
    for problem, each in times.items():
        best = min(each.values())
        for solution, us in each.items():
            work = work_of(problem, device, solution.kernel, dict(solution.params))
            weight = 1 if us <= _CONTENDS * best or solution == TORCH else _OF_THE_REST
            samples.setdefault(key(solution), []).append(Sample(work, us, weight))
    return samples


def _family(device: Device, times: Times, covered: Sequence[int]) -> Family:
    loops = {loop: fitted(samples, Costs(), _LOOP_SPREAD) for loop, samples in _samples(device, times, loop_of).items()}
    bands = {most: _band(device, _in_band(times, most), loops) for most in covered}
    return Family(loops, bands)


def _band(device: Device, times: Times, loops: dict[str, Costs]) -> Band:
    near = {
        loop: fitted(samples, loops[loop], _CONFIG_SPREAD) for loop, samples in _samples(device, times, loop_of).items()
    }
    samples, configs, ours = _samples(device, times, _unsplit), [], _without(TORCH.kernel, times)
    # The portable kernels get a cover of their own, for what `hopper` declines: an odd N, or a Triton without Gluon.
    covers = *_few_that_cover(ours, _MOST_IN_COVER), *_few_that_cover(_without("hopper", ours), _MOST_PORTABLE)
    for solution in list(dict.fromkeys([*covers, *_often_close(ours)]))[:_MOST_CONFIGS]:
        costs = fitted(samples[solution], near[loop_of(solution)], _CONFIG_SPREAD)
        configs.append(Config(solution, costs, _loads(device, times, solution)))
    return Band(tuple(configs), near.get(loop_of(TORCH)))


def _without(kernel: str, times: Times) -> Times:
    others = {
        problem: {solution: us for solution, us in each.items() if solution.kernel != kernel}
        for problem, each in times.items()
    }
    return {problem: each for problem, each in others.items() if each}


def _few_that_cover(times: Times, most: int) -> Iterator[Solution]:
    """Each in turn is the one that adds most to the speed of those before it."""
    behind: dict[Solution, dict[Problem, float]] = {}
    for problem, each in times.items():
        best = min(each.values())
        for solution, us in sorted(each.items(), key=lambda pair: -pair[1]):
            behind.setdefault(_unsplit(solution), {})[problem] = math.log(us / best)
    behind = {solution: each for solution, each in sorted(behind.items()) if len(each) >= _LEAST_TIMES}
    so_far = dict.fromkeys(times, math.log(_UNSERVED))
    for _ in range(min(most, len(behind))):
        saving, solution = max(
            (sum(max(0.0, so_far[problem] - lag) for problem, lag in lags.items()), solution)
            for solution, lags in behind.items()
        )
        if saving < _LEAST_USE * len(times):
            return
        so_far |= {problem: min(lag, so_far[problem]) for problem, lag in behind.pop(solution).items()}
        yield solution


def _often_close(times: Times) -> list[Solution]:
    """A tile that never won may still be the best at an N between those measured, where it fills one wave."""
    counts: Counter[Solution] = Counter()
    for each in times.values():
        limit = _CLOSE * min(each.values())
        counts.update(sorted({_unsplit(solution) for solution, us in each.items() if us <= limit}))
    return [solution for solution, count in counts.most_common() if count >= _LEAST_TIMES]


def _loads(device: Device, times: Times, solution: Solution) -> tuple[float, float]:
    """A config is not trusted far from where it was measured, unless no narrower or wider weights were."""
    params = dict(solution.params)
    loads = {problem: problem.tiles(params["block_m"], params["block_n"]) / device.cu_num for problem in times}
    own = [loads[problem] for problem, each in times.items() if solution in map(_unsplit, each)]
    least = 0.0 if min(own) <= 2 * min(loads.values()) else round(min(own) / 1.25, 3)
    return least, 1e9 if 2 * max(own) >= max(loads.values()) else round(max(own) * 1.25, 3)


def _left_out(device: Device, times: Times, covered: Sequence[int]) -> dict[int, list[_Outcome]]:
    fold_of = {weights: at % _FOLDS for at, weights in enumerate(sorted({problem[1:3] for problem in times}))}
    outcomes: dict[int, list[_Outcome]] = {most: [] for most in covered}
    for fold in range(_FOLDS):
        others = {problem: each for problem, each in times.items() if fold_of[problem[1:3]] != fold}
        for most, band in _family(device, others, covered).bands.items():
            judged = (problem for problem in _in_band(times, most) if problem not in others)
            outcomes[most] += filter(None, (_outcome(device, problem, times[problem], band) for problem in judged))
    return outcomes


def _outcome(device: Device, problem: Problem, times: dict[Solution, float], band: Band) -> _Outcome | None:
    """Of choosing among those of the band's configs that were measured."""
    costs = {config.solution: config.costs for config in band.configs} | ({TORCH: band.torch} if band.torch else {})
    predicted = {
        solution: microseconds(work_of(problem, device, solution.kernel, dict(solution.params)), known)
        for solution in times
        if (known := costs.get(_unsplit(solution)))
    }
    of_torch = predicted.pop(TORCH, None)
    if not predicted:
        return None
    chosen = min(predicted, key=predicted.__getitem__)
    share = min(us for solution, us in times.items() if solution != TORCH) / times[chosen]
    return _Outcome(share, of_torch and of_torch / predicted[chosen], of_torch and times[TORCH] / times[chosen])


def _least_gain(outcomes: Sequence[_Outcome]) -> tuple[float | None, list[float]]:
    """The prediction from which leaving torch pays best, if it ever does, and each shape's gain by that rule."""
    pairs = [(each.predicted_gain, each.gain) for each in outcomes if each.predicted_gain and each.gain]

    def gains(least: float) -> list[float]:
        return [gain if predicted >= least else 1.0 for predicted, gain in pairs]

    def worth(least: float) -> float:
        return sum(math.log(gain) * (_LOSS_WEIGHT if gain < 1 else 1) for gain in gains(least))

    best = max(reversed(_GAINS), key=worth)
    return (round(best, 2), gains(best)) if worth(best) > 0 else (None, gains(math.inf))

"""A row for torch hides the default rule's kernel, so torch must have beaten that kernel beyond noise.

The search asks that only of torch's rivals. On a card that is busy with other work, none of them can show it.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.pytorch.ops import is_native
from aiter_gemm.core.backend import Backend
from aiter_gemm.core.problem import Solution
from aiter_gemm.dispatch.select import by_default
from aiter_gemm.ops.describe import call_of
from aiter_gemm.tables.rows import Evidence, Row, Shape
from aiter_gemm.testing import products
from aiter_gemm.testing.timer import ratios, timer_for

from ..benchmark.baseline import for_timing, plan_product
from ..tuning.schedule import Scheduler
from ..tuning.search import Running, Skipped, Trial, beats_noise, search
from ..tuning.workers import Worker

_ROUNDS = 16
_TORCH = Solution("torch")
_NO_ROOM = Skipped("it cannot fit in memory")


def search_keeping_default(
    shape: Shape, place: torch.device, backends: Sequence[Backend], known: dict[Solution, Trial]
) -> Iterator[Running | Trial | Skipped | Row]:
    trials, outcome = dict(known), None
    for event in search(shape, place, backends, known):
        if isinstance(event, Trial):
            trials[event.solution] = event
        if isinstance(event, Row) and event.solution == _TORCH:
            outcome = event
        else:
            yield event
    if outcome is not None:  # The search has let go of its tensors by now.
        yield Running(None)
        try:
            with products.torch_precision(shape.problem):
                verdict = _against_default(outcome, shape, place, trials)
        except torch.OutOfMemoryError:
            verdict = _NO_ROOM
        yield verdict


def _against_default(row: Row, shape: Shape, place: torch.device, trials: dict[Solution, Trial]) -> Row | Skipped:
    default = by_default(products.call_for(shape, place)).solution
    if default in trials and "out of memory" in trials[default].detail:  # Another program may have taken it.
        return _NO_ROOM
    if default == _TORCH or default not in trials or trials[default].verdict != "ok":
        return row
    inputs = products.make_operands(shape, place)
    timed = for_timing(inputs)
    call = call_of(inputs)._replace(has_out=timed.out is not None)
    timer = timer_for(products.weights_of(inputs), products.flops(shape.problem))
    sides = (plan_product(BACKENDS[each.backend].prepare(call, each), timed) for each in (default, _TORCH))
    defaults, torchs = timer.race([timer.load(side) for side in sides], _ROUNDS)
    if beats_noise(ratios(defaults, torchs)):
        return row
    # The race has decided nothing, so the row makes no claim against the product that it was raced with.
    torch_us = None if is_native(call) else row.evidence.torch_us
    evidence = Evidence(round(statistics.median(defaults), 2), torch_us, round(trials[default].err or 0.0, 2))
    return row._replace(solution=default, evidence=evidence)


class _Worker(Worker):
    def submit(self, task: Any, job: Callable[..., Any], *arguments: Any) -> None:
        super().submit(task, search_keeping_default, *arguments)


class WarmupScheduler(Scheduler):
    def __init__(self, place: torch.device, backends: Sequence[Backend], timeout: float, cores: int) -> None:
        super().__init__([place], backends, timeout, cores)
        self._workers = [_Worker(timeout)]

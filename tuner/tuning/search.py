"""Tunes one shape, inside a worker: screen the candidates, check and time each, then race the best against torch."""

import statistics
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import torch

from aiter_gemm.backends import BACKENDS, running_versions
from aiter_gemm.backends.pytorch.ops import is_native, may_round_twice
from aiter_gemm.backends.triton.cost.choice import in_order
from aiter_gemm.core.backend import Backend
from aiter_gemm.core.call import Call
from aiter_gemm.core.errors import Declined, Stale, Unavailable
from aiter_gemm.core.operands import Operands
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.core.scratch import reclaim_counters
from aiter_gemm.dispatch.select import by_default, prove_here
from aiter_gemm.ops.describe import call_of
from aiter_gemm.tables.index import reach
from aiter_gemm.tables.rows import Evidence, Row, Shape
from aiter_gemm.testing import products
from aiter_gemm.testing.accuracy import poisoned, same_bits
from aiter_gemm.testing.reference import reference
from aiter_gemm.testing.timer import Product, ratios, rough_timer, timer_for

from ..benchmark.baseline import for_timing, plan_product, torch_side
from ..machine import lacks_memory

MIN_GAIN = 1.02
# A back end with more candidates than this has them timed roughly first, and only the fastest checked.
SCREEN_ABOVE = 200
SHORTLIST = 32
_ROUNDS = 3
_FINALISTS = 5
_CONTENDS = 1.2  # times the best time; no noise hides a winner further back
_FINAL_ROUNDS = 16
# In this range a winner at one M has been seen to reach only 0.73 of torch's speed at an M that borrows its row.
_SENSITIVE_M = range(17, 257)
_TILE_ROWS = 16
_BORROWER_ROUNDS = 8


class Trial(NamedTuple):
    solution: Solution
    verdict: str  # "ok", "screened", "declined", "unavailable", "wrong", "failed", "crashed" or "hung"
    detail: str = ""
    us: float = float("inf")
    err: float | None = None


class Running(NamedTuple):
    """Says what is to blame if the worker dies or falls silent now."""

    solution: Solution | None


class Skipped(NamedTuple):
    reason: str


def beats_noise(gains: Sequence[float]) -> bool:
    """Whether per-round ratios show `MIN_GAIN` even after two standard errors are taken off their median."""
    middle = statistics.median(gains)
    # The median absolute deviation, scaled to a normal distribution, ignores the odd disturbed round.
    deviation = 1.4826 * statistics.median(abs(gain - middle) for gain in gains)
    return middle - 2 * 1.2533 * deviation / len(gains) ** 0.5 >= MIN_GAIN


def borrowers(problem: Problem) -> list[int]:
    """The smaller M at which to time a winner, largest first: those in its reach that least fill their last tile."""
    # An MN-major input would lose its alignment at those sizes, which says nothing about the others.
    if problem.m not in _SENSITIVE_M or problem.a_major != "k":
        return []
    sizes = range(_SENSITIVE_M.start, problem.m, _TILE_ROWS)
    return [m for m in reversed(sizes) if reach(problem._replace(m=m))[1] >= problem.m]


def search(
    shape: Shape, place: torch.device, backends: Sequence[Backend], known: dict[Solution, Trial]
) -> Iterator[Running | Trial | Skipped | Row]:
    """Ends with a `Row` or `Skipped`. Candidates in `known` were tried before a restart."""
    if place.type == "cuda":
        torch.cuda.set_device(place)
    # A few hundred shapes would spend them, and later splits of K would be timed with an extra fill kernel.
    reclaim_counters()
    if reason := lacks_memory(shape, place):
        yield Skipped(reason)
        return
    try:
        with products.torch_precision(shape.problem):
            yield from _Search(shape, place, backends).run(dict(known))
    except torch.OutOfMemoryError:
        yield Skipped("it cannot fit in memory")


class _Search:
    def __init__(self, shape: Shape, place: torch.device, backends: Sequence[Backend]) -> None:
        self.shape = shape
        self.inputs = products.make_operands(shape, place)
        self.timed = for_timing(self.inputs)
        self.weights = products.weights_of(self.inputs)
        self.call = call_of(self.inputs)
        self.expected = reference(self.inputs, shape.problem.tf32)
        self.timer = timer_for(self.weights, products.flops(shape.problem))
        # Where the default rule leaves torch's own product, a row must be slower than neither.
        self.default = by_default(self.call).solution
        self.baseline = Solution("torch") if is_native(self.call) else self.default
        self.challengers = [backend for backend in backends if backend.declines(self.call) is None]
        self.backends = {**BACKENDS, **{backend.name: backend for backend in self.challengers}}

    def run(self, trials: dict[Solution, Trial]) -> Iterator[Running | Trial | Skipped | Row]:
        for solution in (self.baseline, self.default):
            yield from self._attempt(solution, self._check_and_time, trials)
        for backend in self.challengers:
            yield from self._challenge(backend, trials)
        passed = sorted((trial for trial in trials.values() if trial.verdict == "ok"), key=lambda trial: trial.us)
        if not passed:
            yield Skipped("no candidate gave the right answer")
            return
        # The incumbent comes first, unless it has failed: the gains are reckoned against the first entrant.
        incumbent = [trial for trial in passed if trial.solution == self.baseline]
        finalists = [trial for trial in passed[:_FINALISTS] if trial.us <= _CONTENDS * passed[0].us]
        entrants = list(dict.fromkeys(trial.solution for trial in incumbent + finalists))
        loaded = []
        for solution in entrants:
            yield Running(solution)
            loaded.append(self.timer.load(self._product(solution, self.timed)))
        yield Running(None)
        # Where the incumbent is not torch's plain product, the row still says what that product takes.
        is_plain = not (may_round_twice(self.call) or self.shape.problem.is_encoded or self.call.grouping)
        incumbent_is_torch = bool(incumbent) and is_plain and self.baseline.backend in ("torch", "scaled_mm")
        if not incumbent_is_torch:
            loaded.append(self.timer.load(*torch_side(self.timed)))
        times: list[list[float]] = [[] for _ in loaded]
        for _ in range(_FINAL_ROUNDS // 2):
            for so_far, more in zip(times, self.timer.race(loaded, 2), strict=True):
                so_far += more
            yield Running(None)  # A sign of life, for shapes whose race outlasts the timeout.
        row = self._judge(trials, dict(zip(entrants, times, strict=False)), times[0 if incumbent_is_torch else -1])
        if incumbent_is_torch and row.solution != self.baseline:
            row = row._replace(min_m=(yield from self._least_m(row.solution)))
        yield Running(row.solution)
        try:
            prove_here(row, self.call)
        except Stale as error:  # A server would retire the row, so the others race again.
            trials[row.solution] = Trial(row.solution, "wrong", str(error))
            yield trials[row.solution]
            yield from self.run(trials)
            return
        except Declined:  # There is no verdict, and the server holds the trial itself.
            pass
        yield row

    def _least_m(self, winner: Solution) -> Generator[Running, None, int]:
        """The smallest M timed above the largest at which the winner loses to torch, or 0 if it never does."""
        least = self.shape.problem.m
        for m in borrowers(self.shape.problem):
            yield Running(winner)
            if self._loses_at(m, winner):
                return least
            least = m
        return 0

    def _loses_at(self, m: int, winner: Solution) -> bool:
        x, addend = self.inputs.x, self.inputs.addend
        inputs = self.inputs._replace(x=x[..., :m, :], addend=None if addend is None else addend[..., :m, :])
        call, timed = call_of(inputs), for_timing(inputs)
        try:
            sides = [self._product(solution, timed, call) for solution in (winner, self.baseline)]
        except Declined:
            return False
        return beats_noise(ratios(*self.timer.race([self.timer.load(side) for side in sides], _BORROWER_ROUNDS)))

    def _challenge(self, backend: Backend, trials: dict[Solution, Trial]) -> Iterator[Running | Trial]:
        # Listing runs the vendor's code too. If that kills the worker, only this back end is lost.
        listing = Solution(backend.name, "listing")
        if listing in trials:
            return
        yield Running(listing)
        try:
            candidates = backend.candidates(self.call)
        except Declined as error:
            yield Trial(listing, "unavailable" if isinstance(error, Unavailable) else "declined", str(error))
            return
        yield Running(None)
        candidates = in_order(self.call, candidates) or candidates
        if len(candidates) <= SCREEN_ABOVE:
            for solution in candidates:
                yield from self._attempt(solution, self._check_and_time, trials)
            return
        yield from self._screen(candidates, trials)
        # A wrong kernel is often the fastest, so the shortlist is of those that pass.
        passed = 0
        for solution in sorted(
            candidates, key=lambda solution: (trials[solution].verdict != "ok", trials[solution].us)
        ):
            if passed < SHORTLIST and trials[solution].verdict == "screened":
                del trials[solution]
                yield from self._attempt(solution, self._check_and_time, trials)
            passed += trials[solution].verdict == "ok"

    def _screen(self, candidates: Sequence[Solution], trials: dict[Solution, Trial]) -> Iterator[Running | Trial]:
        measure, best = rough_timer(self.weights), float("inf")

        def roughly(solution: Solution) -> Trial:
            return Trial(solution, "screened", us=measure(self._product(solution, self.timed), best))

        for solution in candidates:
            yield from self._attempt(solution, roughly, trials)
            best = min(best, trials[solution].us)

    def _attempt(
        self, solution: Solution, trial: Callable[[Solution], Trial], trials: dict[Solution, Trial]
    ) -> Iterator[Running | Trial]:
        if solution in trials:
            return
        yield Running(solution)
        try:
            trials[solution] = trial(solution)
        except Declined as error:
            trials[solution] = Trial(solution, "declined", str(error))
        except Exception as error:
            trials[solution] = Trial(solution, "failed", survivable(error, self.call.place))
        yield trials[solution]

    def _product(self, solution: Solution, operands: Operands, call: Call | None = None) -> Product:
        call = (call or self.call)._replace(has_out=operands.out is not None)
        return plan_product(self.backends[solution.backend].prepare(call, solution), operands)

    def _check_and_time(self, solution: Solution) -> Trial:
        call, inputs, weights = self.call, self.inputs, self.weights
        plan = self.backends[solution.backend].prepare(call, solution)

        def with_poison() -> Operands:
            """Memory that torch hands out may still hold the last candidate's right answer."""
            return inputs._replace(out=poisoned(call.shape, call.y.dtype, call.place))

        def fresh_result() -> torch.Tensor:
            return plan(with_poison() if call.grouping else inputs)  # Groups have no result of their own.

        written = ([] if call.grouping else [with_poison()]) + ([for_timing(inputs)] if call.epilogue.addend else [])
        result = fresh_result()
        err = max(map(self.expected.error, (result, *(self._product(solution, each)(*weights) for each in written))))
        if err > 1:
            return Trial(solution, "wrong", f"an element is off by {err:.3g} times the error allowed", err=err)
        if not same_bits(result, fresh_result()):
            return Trial(solution, "wrong", "two runs gave different bits", err=err)
        us = statistics.median(self.timer.race([self.timer.load(self._product(solution, self.timed))], _ROUNDS)[0])
        return Trial(solution, "ok", us=us, err=err)

    def _judge(
        self, trials: dict[Solution, Trial], times: dict[Solution, list[float]], torch_times: list[float]
    ) -> Row:
        first = next(iter(times.values()))
        gains = {solution: ratios(first, each) for solution, each in times.items()}
        if self.baseline in gains:
            gains = {
                solution: each for solution, each in gains.items() if solution == self.baseline or beats_noise(each)
            }
        winner = max(gains, key=lambda solution: statistics.median(gains[solution]))
        problem, device = self.shape.problem, self.call.device
        torch_us = statistics.median(torch_times)
        us = torch_us / statistics.median(ratios(torch_times, times[winner]))
        evidence = Evidence(
            us=round(us, 2),
            torch_us=round(torch_us, 2),
            err=round(trials[winner].err or 0.0, 2),
            tflops=round(products.flops(problem) / us / 1e6, 2),
            bw=round(products.bytes_moved(problem) / us / 1e3, 1),
        )
        return Row(device, problem, winner, running_versions(self.call.place), evidence, self.shape.lda, self.shape.ldb)


def survivable(error: Exception, place: torch.device) -> str:
    """The error's summary. Raises instead if the fault has ruined the GPU's context, which ends this worker."""
    if place.type == "cuda":
        torch.cuda.synchronize()
    return summary(error)


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"

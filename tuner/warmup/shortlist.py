"""A handful of each back end's candidates."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

from aiter_gemm.backends.triton.cost.choice import in_order
from aiter_gemm.core.backend import Backend
from aiter_gemm.core.call import Call
from aiter_gemm.core.device import Device
from aiter_gemm.core.errors import Declined
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.tables.rows import Row

from ..tuning.narrowed import Narrowed
from . import prospects

# How many are tried beside the default. rocBLAS lists its solutions by number, so its first are no better than any.
_BESIDE_DEFAULT = {"triton": 6, "rocblas": 0}
_OF_A_LIBRARY = 3
_SIMILAR = 2  # times M, and times N, either way

Wins = Counter[Solution]


def wins_near(problem: Problem, device: Device, rows: Iterable[Row]) -> Wins:
    """How often each configuration of ours has won a product of this kind and a similar size, on this architecture."""

    def is_similar(other: Problem) -> bool:
        is_near = all(max(sizes) <= _SIMILAR * min(sizes) for sizes in zip(problem[:2], other[:2], strict=True))
        return is_near and (other.op, other.wdtype, other.scale) == (problem.op, problem.wdtype, problem.scale)

    ours = (row for row in rows if row.solution.backend == "triton" and row.device.arch == device.arch)
    return Counter(_unsplit(row.solution) for row in ours if is_similar(row.problem))


def _unsplit(solution: Solution) -> Solution:
    """The number of parts of K follows from the weight's shape, so it does not carry over to another."""
    return solution._replace(params=tuple(each for each in solution.params if each[0] != "split"))


def best_few(solutions: Sequence[Solution], problem: Problem, wins: Wins) -> list[Solution]:
    """The first, and a few of the rest: past winners, and then the kernels in turn, each in its own order."""
    if not solutions:
        return []
    first, *rest = solutions
    count = _BESIDE_DEFAULT.get(first.backend, _OF_A_LIBRARY)
    if first.backend != "triton":
        return [first, *rest[:count]]
    taken, rank = Counter[str](), {}
    for solution in rest:
        rank[solution] = -wins[_unsplit(solution)], taken[solution.kernel] // prospects.turns(solution.kernel, problem)
        taken[solution.kernel] += 1
    return [first, *sorted(rank, key=rank.__getitem__)[:count]]


class Shortlisted(Narrowed):
    """A back end with only its default and a few other candidates: the cost model's best, or else its `best_few`."""

    def __init__(self, backend: Backend, wins: Mapping[Problem, Wins]) -> None:
        super().__init__(backend)
        self._wins = wins

    def candidates(self, call: Call) -> list[Solution]:
        solutions = self._backend.candidates(call)
        with contextlib.suppress(Declined):
            # Ours start with their default. A library's list need not.
            if solutions and self._backend.name != "triton":
                solutions = list(dict.fromkeys([self._backend.default(call), *solutions]))
        return self._few(solutions, call)

    def builds(self, call: Call) -> dict[Solution, Hashable]:
        builds = self._backend.builds(call)
        return {solution: builds[solution] for solution in self._few(list(builds), call)}

    def _few(self, solutions: Sequence[Solution], call: Call) -> list[Solution]:
        if predicted := in_order(call, solutions):
            return predicted[: 1 + _BESIDE_DEFAULT["triton"]]
        return best_few(solutions, call.problem, self._wins.get(call.problem, Wins()))

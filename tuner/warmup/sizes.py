"""Which rows a warm-up lacks, the most valuable first."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

from aiter_gemm.backends import running_version
from aiter_gemm.core.call import EXACT_UP_TO_M, Call
from aiter_gemm.core.errors import Declined, Stale
from aiter_gemm.core.problem import BY_IDS, K_GROUPED, Problem
from aiter_gemm.dispatch import state
from aiter_gemm.dispatch.recording import shape_of
from aiter_gemm.dispatch.select import prepare_row, staleness
from aiter_gemm.ops.warmup import Weight
from aiter_gemm.tables.index import family_and_size
from aiter_gemm.tables.rows import Row, Shape

from ..tuning import importance
from . import prospects

_STEPS = (1, 4, 8, 16, 32, 64, 128, 256)  # fewer than the tuner's; no row is counted on to serve across one
_ROUND_M = 16


def missing(weights: Sequence[Weight], sizes: Sequence[int] | None, own_first: bool = False) -> list[Shape]:
    """Ordered by the time for each token, so that every weight's decoding comes before any long prefill.

    With `own_first`, the rows that would serve the samples themselves come before all others.
    """
    worth, urgent = defaultdict[Shape, float](float), set()
    for weight in weights:
        low, high = importance.lenders(weight.sample.problem, _STEPS)
        for call in _without_rows(weight, _usual(weight.sample) if sizes is None else sorted(set(sizes))):
            problem = call.problem
            for_a_token = importance.estimate(problem, call.device) / family_and_size(problem)[1]
            worth[shape_of(call)] += weight.layers * for_a_token * prospects.odds(problem)
            if own_first and low <= family_and_size(problem)[1] <= high:
                urgent.add(problem)
    # Two layouts of one problem would share a row.
    shapes: dict[Problem, Shape] = {}
    for shape in sorted(worth, key=lambda shape: (shape.problem not in urgent, -worth[shape])):
        shapes.setdefault(shape.problem, shape)
    return list(shapes.values())


def _usual(sample: Call) -> list[int]:
    """Those of decoding, and the sample's own. Padded groups and groups of K are never so small."""
    own = family_and_size(sample.problem)[1]
    return [own] if sample.problem.op in (BY_IDS, K_GROUPED) else sorted({own, *range(1, EXACT_UP_TO_M + 1)})


def _without_rows(weight: Weight, sizes: Sequence[int]) -> Iterator[Call]:
    """As few calls as will do, whose rows would serve the sizes that no row of this card serves yet."""
    problem, last = weight.sample.problem, 0
    for at, size in enumerate(sizes):
        sized = problem._replace(k=size) if problem.op == K_GROUPED else problem._replace(m=size)
        low, high = importance.lenders(sized, _STEPS)
        if low <= last <= high:
            continue
        if not (last := _size_of_row(weight.call_at(size))):
            # The furthest that can serve it serves the most. A ragged M would favour kernels that suit only itself.
            last = max(sizes[at : bisect_right(sizes, high)], key=lambda each: (each % _ROUND_M == 0, each))
            yield weight.call_at(last)


def _size_of_row(call: Call) -> int:
    """Of this card's row for the call, or 0."""
    low, high = importance.lenders(call.problem, _STEPS)
    for source, row in state.index().lookup(call.device, call.problem, lambda name: running_version(name, call.place)):
        size = family_and_size(row.problem)[1]
        if source != "sibling" and low <= size <= high and not _is_stale(row, call):
            return size
    return 0


def _is_stale(row: Row, call: Call) -> bool:
    """A row that only the tensors' layout rules out is not, as a new one could fare the same at every start."""
    if row.solution.backend == "triton":  # Compiling it would spend the budget, and tell nothing more.
        return staleness(row, call.place) is not None
    try:
        prepare_row(row, call)
    except Declined as error:
        return isinstance(error, Stale)
    return False

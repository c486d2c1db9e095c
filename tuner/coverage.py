"""Which row serves each shape, and coverage, which `tune` and `report` both give.

Coverage is the share of the time in products that the card's own rows serve, at the call's M or a nearby one. Every
call's time is estimated from its bytes and FLOPs, as a call with no row has no other, and measured times are on
another scale.
"""

from collections.abc import Callable, Sequence

from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.backend import Backend
from aiter_gemm.core.device import Device
from aiter_gemm.dispatch.select import staleness
from aiter_gemm.tables.aiter import is_aiter_only
from aiter_gemm.tables.index import Index
from aiter_gemm.tables.rows import Row, Shape

from .tuning.importance import cost

OWN = "exact", "neighbour"  # the sources that count


def newest(library: str) -> str:
    """Stands for a library's version on a machine that is not this one."""
    return f"{library}-999999999"


def staleness_anywhere(row: Row) -> str | None:
    """Why the row is of no use to this release, whatever is or is not installed here."""
    backend = BACKENDS.get(row.solution.backend)
    if backend is None or is_aiter_only(row.solution):
        return staleness(row, None)
    return Backend.invalid(backend, row.solution)


def served_by(
    index: Index,
    card: Device,
    shape: Shape,
    running: Callable[[str], str] = newest,
    serves: Callable[[Row, Shape], bool] = lambda row, shape: not staleness_anywhere(row),
) -> tuple[str, Row | None]:
    """The source, as in `explain`, and the row."""
    for source, row in index.lookup(card, shape.problem, running):
        if row.turns_away(shape.problem):
            break
        if serves(row, shape):
            return source, row
    return "default", None


def sentence(sources: Sequence[tuple[Shape, str]], card: Device) -> str:
    total = sum(cost(shape, card) for shape, _ in sources)
    share = sum(cost(shape, card) for shape, source in sources if source in OWN) / (total or 1)
    return f"Coverage is {percent(share)} of the estimated time in products."


def percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    return "under 0.1%" if 0 < share < 0.0005 else "over 99.9%" if 0.9995 <= share < 1 - 1e-12 else f"{share:.1%}"

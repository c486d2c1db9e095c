"""`aiter-gemm tune --from`: a short search, among the solutions that have won elsewhere."""

from collections.abc import Hashable, Sequence

from aiter_gemm.core.backend import Backend
from aiter_gemm.core.call import Call
from aiter_gemm.core.problem import Solution
from aiter_gemm.tables.index import family_and_size
from aiter_gemm.tables.rows import Row

from .narrowed import Narrowed

_REACH = 2  # times the call's size, either way


class Seeded(Narrowed):
    """A back end whose candidates are those of some rows for the same weights and a similar M, on any card."""

    def __init__(self, backend: Backend, rows: Sequence[Row]) -> None:
        super().__init__(backend)
        self._families: dict[Hashable, list[tuple[int, Solution]]] = {}
        for row in rows:
            family, size = family_and_size(row.problem)
            self._families.setdefault(family, []).append((size, row.solution))

    def _seeds(self, call: Call) -> list[Solution] | None:
        """None where no row is near, so that the shape gets the whole search."""
        (family, size), backend = family_and_size(call.problem), self._backend
        near = {each: 0 for at, each in self._families.get(family, ()) if max(size, at) <= _REACH * min(size, at)}
        return [each for each in near if each.backend == backend.name and not backend.invalid(each)] if near else None

    def candidates(self, call: Call) -> list[Solution]:
        seeds = self._seeds(call)
        return self._backend.candidates(call) if seeds is None else seeds

    def builds(self, call: Call, solutions: Sequence[Solution] | None = None) -> dict[Solution, Hashable]:
        return self._backend.builds(call, self._seeds(call))

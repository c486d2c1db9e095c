"""`aiter-gemm tune --from`: a short search, among the solutions that have won elsewhere."""

from collections.abc import Hashable, Sequence
from typing import Any

from aiter_gemm.core.backend import Backend
from aiter_gemm.core.call import Call
from aiter_gemm.core.problem import Solution
from aiter_gemm.tables.index import family_and_size
from aiter_gemm.tables.rows import Row

_REACH = 2  # times the call's size, either way


class Seeded:
    """A back end whose candidates are those of some rows for the same weights and a similar M, on any card."""

    def __init__(self, backend: Backend, rows: Sequence[Row]) -> None:
        self._backend = backend
        self._families: dict[Hashable, list[tuple[int, Solution]]] = {}
        for row in rows:
            family, size = family_and_size(row.problem)
            solutions = self._families.setdefault(family, [])
            if row.solution.backend == backend.name and backend.invalid(row.solution) is None:
                solutions.append((size, row.solution))

    def __getattr__(self, name: str) -> Any:
        # Unpickling looks for methods before there is a back end to ask.
        return getattr(object.__getattribute__(self, "_backend"), name)

    def _seeds(self, call: Call) -> list[Solution] | None:
        """None for weights that the rows do not have, which get the whole search."""
        family, size = family_and_size(call.problem)
        if (known := self._families.get(family)) is None:
            return None
        return list(dict.fromkeys(each for other, each in known if max(size, other) <= _REACH * min(size, other)))

    def candidates(self, call: Call) -> list[Solution]:
        seeds = self._seeds(call)
        return self._backend.candidates(call) if seeds is None else seeds

    def builds(self, call: Call, solutions: Sequence[Solution] | None = None) -> dict[Solution, Hashable]:
        return self._backend.builds(call, self._seeds(call))

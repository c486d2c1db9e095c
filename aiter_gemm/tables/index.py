"""Finds the rows that may serve a problem, in order of preference."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

from ..core.device import Device
from ..core.problem import Problem
from .rows import Row, Table

_SMALL_M = 256


def neighbourhood(m: int) -> tuple[int, int]:
    """The least and greatest M of a row that may serve `m`.

    A kernel tuned for more rows only has some to spare. One tuned for fewer may need a second pass over the
    weights, which matters until the product is large.
    """
    if m <= _SMALL_M:
        return m, max(16, 2 * m)
    return (m - m // 8 if m > 2 * _SMALL_M else m), m + m // 4


def is_same_card(row_device: Device, device: Device) -> bool:
    return row_device[:2] == device[:2] and row_device.name.lower() in ("", device.name.lower())


class Index:
    """Immutable once built. Earlier tables take precedence, and within a table earlier lines."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables
        self._families: dict[tuple[Any, ...], list[tuple[int, int, Row]]] = {}
        for rank, table in enumerate(tables):
            for row in table.rows:
                family = self._families.setdefault((row.device.arch, row.problem[1:]), [])
                family.append((row.problem.m, rank, row))
        for family in self._families.values():
            family.sort(key=_m_of)

    def lookup(self, device: Device, problem: Problem) -> Iterator[tuple[str, Row]]:
        """Rows with their source: "exact", "neighbour" or "sibling"."""
        family = self._families.get((device.arch, problem[1:]), [])
        low, high = neighbourhood(problem.m)

        def preference(entry: tuple[int, int, Row]) -> tuple[int, ...]:
            m, rank, row = entry
            sibling = not is_same_card(row.device, device)
            other_size = row.device.cu_num != device.cu_num
            distance = m < problem.m, abs(m - problem.m)
            return sibling, m != problem.m, rank, other_size, *distance, not row.device.name, row.line

        nearby = family[bisect_left(family, low, key=_m_of) : bisect_right(family, high, key=_m_of)]
        for m, _, row in sorted(nearby, key=preference):
            if not is_same_card(row.device, device):
                yield "sibling", row
            else:
                yield "exact" if m == problem.m else "neighbour", row


def _m_of(entry: tuple[int, int, Row]) -> int:
    return entry[0]

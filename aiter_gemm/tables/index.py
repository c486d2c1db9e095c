"""Finds the rows that may serve a problem, in order of preference."""

import itertools
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..core.device import ANY_AMD, Device
from ..core.problem import K_GROUPED, Problem
from .rows import Row, Table
from .versions import nearest_first

_SMALL_M = 256
_size_of = operator.itemgetter(0)  # of an entry in a family


def reach(problem: Problem) -> tuple[int, int]:
    """The least and greatest size of a row that may serve the problem.

    A kernel tuned for more rows only has some to spare. One tuned for fewer may need a second pass over the
    weights, which matters until the product is large.
    """
    m = family_and_size(problem)[1]
    if problem.is_grouped:  # The size of a group is only a mean, so a row on either side of it serves as well.
        return m - m // 3, m + max(m // 2, 16 - m)
    if m <= _SMALL_M:
        return m, max(16, 2 * m)
    return (m - m // 8 if m > 2 * _SMALL_M else m), m + m // 4


def family_and_size(problem: Problem) -> tuple[tuple[Any, ...], int]:
    """What a neighbour shares, and the size in which it may differ: the one that changes from call to call."""
    return ((*problem[:2], *problem[3:]), problem.k) if problem.op == K_GROUPED else (problem[1:], problem.m)


def is_same_card(row_device: Device, device: Device) -> bool:
    """Whatever a row leaves unsaid about its card matches."""
    return (
        (row_device.arch == device.arch or (row_device.arch == ANY_AMD and device.is_amd))
        and device.has_units(row_device.cu_num)
        and row_device.name.lower() in ("", device.name.lower())
    )


def may_serve(row_device: Device, device: Device) -> bool:
    return row_device.arch == device.arch or is_same_card(row_device, device)


class Index:
    """Immutable. Earlier tables take precedence, and within a table nearer versions, then earlier lines."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables
        self._families: dict[tuple[Any, ...], list[tuple[int, int, Row]]] = {}
        for rank, table in enumerate(tables):
            for row in table.rows:
                kind, size = family_and_size(row.problem)
                self._families.setdefault((row.device.arch, kind), []).append((size, rank, row))
        for family in self._families.values():
            family.sort(key=_size_of)

    def lookup(
        self, device: Device, problem: Problem, running: Callable[[str], str] = lambda name: ""
    ) -> Iterator[tuple[str, Row]]:
        """Rows with their source: "exact", "neighbour" or "sibling". The caller must heed `Row.turns_away`.

        `running` gives a library's version by its name, and is asked only where that decides between rows.
        """
        size = family_and_size(problem)[1]
        low, high = reach(problem)

        def preference(entry: tuple[int, int, Row]) -> tuple[int, ...]:
            m, rank, row = entry
            sibling = not is_same_card(row.device, device)
            other_size = row.device.cu_num != device.cu_num
            other_major = row.problem.s_major != problem.s_major
            distance = m < size and not problem.is_grouped, abs(m - size)
            return sibling, m != size, rank, other_size, *distance, other_major, not row.device.name

        nearby = []
        for family in self._families_for(device, problem):
            nearby += family[bisect_left(family, low, key=_size_of) : bisect_right(family, high, key=_size_of)]
        for (is_sibling, is_neighbour, *_), tied in itertools.groupby(sorted(nearby, key=preference), preference):
            rows = sorted((row for _, _, row in tied if may_serve(row.device, device)), key=lambda row: row.line)
            source = "sibling" if is_sibling else "neighbour" if is_neighbour else "exact"
            yield from ((source, row) for row in nearest_first(rows, running))

    def sizes(self, device: Device, problem: Problem) -> set[int]:
        """Those at which the problem has rows."""
        return {size for family in self._families_for(device, problem) for size, _, _ in family}

    def _families_for(self, device: Device, problem: Problem) -> Iterator[list[tuple[int, int, Row]]]:
        for arch, kind in itertools.product((device.arch, ANY_AMD), _equivalents(problem)):
            yield self._families.get((arch, family_and_size(kind)[0]), [])


def _equivalents(problem: Problem) -> list[Problem]:
    """Block scales of a single row or column have both majors, and the grouped kernels take either alike."""
    blocks = problem.blocks
    if blocks and (problem.is_grouped or problem.m <= blocks.a_rows or problem.k <= blocks.a_depth):
        return [problem._replace(s_major=major) for major in ("k", "mn")]
    return [problem]

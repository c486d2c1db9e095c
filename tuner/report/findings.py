"""What the tables in force say about one card, and about a recording on it."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from aiter_gemm.backends import running_version
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import Problem
from aiter_gemm.dispatch.select import staleness
from aiter_gemm.tables.index import Index, family_and_size, is_same_card, may_serve
from aiter_gemm.tables.rows import Row, Shape
from aiter_gemm.tables.versions import nearest_first
from aiter_gemm.testing import products

from .. import coverage, machine
from ..shapes import for_device
from ..table_tools import fault_of
from ..tuning.importance import cost, estimate, width_of


class Use(NamedTuple):
    """A recorded shape, and the microseconds that all its calls take."""

    shape: Shape
    source: str  # as in `explain`
    rough_us: float  # from bytes and FLOPs, by which coverage goes
    torch_us: float = 0
    us: float = 0
    is_timed: bool = False


class Roofs(NamedTuple):
    bytes_per_us: float
    flops_per_us: dict[int, float]  # by the bits of an input element
    is_measured: bool = False


class Findings(NamedTuple):
    card: Device
    is_here: bool  # whether it is this machine's
    rows: list[Row]  # the card's own that are in force; with a recording, those for its weights
    stale: list[tuple[Row, str]]
    uses: list[Use]
    roofs: Roofs | None


def examine(index: Index, card: Device, place: torch.device | None, shapes: Sequence[Shape]) -> Findings:
    """With shapes, only the rows for their weights count, but any stale row is listed.

    `place` has the card. Without one, nothing that is installed here plays a part.
    """
    shapes = for_device(shapes, card.arch)
    running = coverage.newest if place is None else functools.partial(running_version, place=place)
    faults: dict[Row, str] = {}
    rivals: dict[Problem, list[Row]] = {}
    families = {family_and_size(shape.problem)[0] for shape in shapes}
    for row in (row for table in index.tables for row in table.rows if may_serve(row.device, card)):
        if reason := coverage.staleness_anywhere(row) if place is None else staleness(row, place):
            faults[row] = f"stale: {reason}"
        elif is_same_card(row.device, card):
            rivals.setdefault(row.problem, []).append(row)
    # The earliest table wins, and within it the nearest versions.
    rows = [nearest_first([row for row in each if row.file == each[0].file], running)[0] for each in rivals.values()]

    declined: dict[Row, str] = {}

    def serves(row: Row, shape: Shape) -> bool:
        """This compiles the row's kernel, so only the rows that a recorded shape would use are asked."""
        if row in faults:
            return False
        if place and (fault := fault_of(row._replace(problem=shape.problem, lda=shape.lda, ldb=shape.ldb), place)):
            declined.setdefault(row, fault if row.problem == shape.problem else f"{fault} (for {shape.problem})")
            return False
        return True

    uses = [_use(shape, card, *coverage.served_by(index, card, shape, running, serves)) for shape in shapes]
    shown = [row for row in rows if not shapes or family_and_size(row.problem)[0] in families]
    roofs = _roofs([row for row in shown if row.evidence.plausible_us], rows, place)
    return Findings(card, place is not None, shown, [*faults.items(), *declined.items()], uses, roofs)


def _use(shape: Shape, card: Device, source: str, row: Row | None) -> Use:
    rough = cost(shape, card)
    # Another card's times say nothing certain about this one.
    if row is None or source == "sibling" or not (gain := row.evidence.gain) or not row.evidence.us:
        return Use(shape, source, rough)
    us = row.evidence.us * rough / estimate(row.problem, card)
    return Use(shape, source, rough, us * gain, us, is_timed=True)


def _roofs(timed: Sequence[Row], rows: Iterable[Row], place: torch.device | None) -> Roofs | None:
    """The best rates that any of `rows` reaches at the widths of the `timed` ones, or that `place` does now."""
    if not timed:
        return None
    bandwidth, peaks = 0.0, {width_of(row.problem): 0.0 for row in timed}
    for row in rows:
        if (us := row.evidence.plausible_us) and (width := width_of(row.problem)) in peaks:
            bandwidth = max(bandwidth, products.bytes_moved(row.problem) / us)
            peaks[width] = max(peaks[width], products.flops(row.problem) / us)
    with contextlib.suppress(torch.OutOfMemoryError):  # A server may have the card.
        if place is not None:
            return _raised_by_measuring(bandwidth, dict(peaks), timed, place)
    return Roofs(bandwidth, peaks)


def _raised_by_measuring(bandwidth: float, peaks: dict[int, float], rows: Sequence[Row], place: torch.device) -> Roofs:
    for problem in {row.problem[3:]: row.problem for row in rows}.values():
        if not products.unsupported(Shape(problem), place):
            with products.torch_precision(problem):
                peaks[width_of(problem)] = max(peaks[width_of(problem)], machine.peak_flops(problem, place))
    return Roofs(max(bandwidth, machine.copy_bandwidth(place)), peaks, is_measured=True)

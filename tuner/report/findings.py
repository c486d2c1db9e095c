"""What the tables in force say about one card, and about a recording on it."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from aiter_gemm.backends import running_version
from aiter_gemm.core.device import Device, identify
from aiter_gemm.core.problem import Problem
from aiter_gemm.dispatch.select import staleness
from aiter_gemm.tables.index import Index, family_and_size, is_same_card, may_serve
from aiter_gemm.tables.rows import Row, Shape
from aiter_gemm.testing import products

from .. import machine
from ..shapes import for_device
from ..table_tools import fault_of
from ..tuning.importance import cost, estimate, width_of


class Use(NamedTuple):
    """A recorded shape, and the microseconds that all its calls take."""

    shape: Shape
    source: str  # as in `explain`
    torch_us: float
    us: float
    is_timed: bool  # Otherwise both times are the same rough estimate.


class Roofs(NamedTuple):
    bytes_per_us: float
    flops_per_us: dict[int, float]  # by the bits of an input element
    is_measured: bool = False


class Findings(NamedTuple):
    card: Device
    is_here: bool  # whether this machine has the card
    rows: list[Row]  # the card's own that are in force; with a recording, those for its weights
    stale: list[tuple[Row, str]]
    uses: list[Use]
    roofs: Roofs | None


def examine(index: Index, card: Device, place: torch.device, shapes: Sequence[Shape]) -> Findings:
    """With shapes, only the rows for their weights count, but any stale row is listed."""
    is_here, shapes = card == identify(place), for_device(shapes, card.arch)
    faults: dict[Row, str] = {}
    rows: dict[Problem, Row] = {}
    families = {family_and_size(shape.problem)[0] for shape in shapes}
    for row in (row for table in index.tables for row in table.rows if may_serve(row.device, card)):
        if reason := staleness(row, place if is_here else None):
            faults[row] = f"stale: {reason}"
        elif is_same_card(row.device, card):
            rows.setdefault(row.problem, row)

    declined: dict[Row, str] = {}
    running = functools.partial(running_version, place=place)

    def serves(row: Row, shape: Shape) -> bool:
        """This compiles the row's kernel, so only the rows that a recorded shape would use are asked."""
        if row in faults:
            return False
        if is_here and (fault := fault_of(row._replace(problem=shape.problem, lda=shape.lda, ldb=shape.ldb), place)):
            declined.setdefault(row, fault if row.problem == shape.problem else f"{fault} (for {shape.problem})")
            return False
        return True

    def served_by(shape: Shape) -> tuple[str, Row | None]:
        for source, row in index.lookup(card, shape.problem, running):
            if row.turns_away(shape.problem):
                break
            if serves(row, shape):
                return source, row
        return "default", None

    uses = [_use(shape, card, *served_by(shape)) for shape in shapes]
    shown = [row for row in rows.values() if not shapes or family_and_size(row.problem)[0] in families]
    roofs = _roofs([row for row in shown if row.evidence.plausible_us], rows.values(), place if is_here else None)
    return Findings(card, is_here, shown, [*faults.items(), *declined.items()], uses, roofs)


def _use(shape: Shape, card: Device, source: str, row: Row | None) -> Use:
    rough = cost(shape, card)
    # Another card's times say nothing certain about this one.
    if row is None or source == "sibling" or not (gain := row.evidence.gain) or not row.evidence.us:
        return Use(shape, source, rough, rough, False)
    us = row.evidence.us * rough / estimate(row.problem, card)
    return Use(shape, source, us * gain, us, True)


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

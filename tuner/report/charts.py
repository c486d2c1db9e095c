"""Line and scatter charts on logarithmic axes, as SVG that stands alone."""

import math
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from markupsafe import Markup

from aiter_gemm.core.elements import cdiv

from .rendering import render

COLOURS = (
    "#0072b2", "#d55e00", "#009e73", "#8e44ad", "#b8860b", "#cc79a7", "#56b4e9", "#7f4f24", "#555555", "#6b8e23",
)  # fmt: skip
_MAX_TICKS = 14
_WIDTH, _LEGEND_AT, _TITLE_AT = 860, 690, 64  # in pixels, as in the template


class Point(NamedTuple):
    x: float
    y: float
    label: str = ""  # shown on hover; a point without one has no marker


class Series(NamedTuple):
    name: str
    colour: str
    points: Sequence[Point]
    line: str = "solid"  # or "dashed", or "none"

    def placed(self, x_of: Callable[[float], float], y_of: Callable[[float], float]) -> list[Point]:
        return [Point(x_of(x), y_of(y), label) for x, y, label in self.points]


class Axis(NamedTuple):
    title: str
    ticks: Sequence[float]  # the first and last are its ends
    unit: str = ""

    def placing(self, start: float, end: float) -> Callable[[float], float]:
        low, high = math.log(self.ticks[0]), math.log(self.ticks[-1])
        return lambda value: start + (end - start) * (math.log(value) - low) / (high - low)

    def labelled(self) -> Iterator[tuple[float, str]]:
        for tick in self.ticks[:: cdiv(len(self.ticks), _MAX_TICKS)]:
            yield tick, f"{tick:,.0f}{self.unit}" if 1000 <= tick < 1e7 else f"{tick:g}{self.unit}"


class Chart(NamedTuple):
    svg: Markup
    series: Sequence[Series]

    def __str__(self) -> str:
        return str(self.svg)


def powers(base: int, values: Sequence[float]) -> list[float]:
    """Those that span the values."""
    low, high = math.floor(math.log(min(values), base) + 1e-9), math.ceil(math.log(max(values), base) - 1e-9)
    return [float(base) ** power for power in range(low, max(high, low + 1) + 1)]


def ratios(values: Sequence[float]) -> list[float]:
    """Round figures that span the values and 1, with room for the markers."""
    low, high = min(*values, 1) / 1.02, max(*values, 1) * 1.02
    usual = (0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4, 6, 8)
    if low < usual[0] or high > usual[-1]:
        return powers(2, (low, high))
    first, last = max(each for each in usual if each <= low), min(each for each in usual if each >= high)
    return [each for each in usual if first <= each <= last]


def _width(text: str, size: int) -> float:
    """Generous, as the reader's browser chooses the font."""
    is_wide = (letter in "MWmw@%" or unicodedata.east_asian_width(letter) in "WF" for letter in text)
    return size * sum(1.05 if each else 0.64 for each in is_wide)


def chart(title: str, across: Axis, up: Axis, series: Sequence[Series], level: float | None = None) -> Chart:
    ends = _TITLE_AT + _width(title, 15), *(_LEGEND_AT + _width(each.name, 12) for each in series)
    width = math.ceil(max(_WIDTH, *ends))
    svg = render("chart.svg", title=title, across=across, up=up, series=series, level=level, width=width)
    return Chart(Markup(svg), series)

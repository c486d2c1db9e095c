"""Line and scatter charts on logarithmic axes, as SVG that stands alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from aiter_gemm.core.elements import cdiv

from .markup import Markup, tag

COLOURS = (
    "#0072b2", "#d55e00", "#009e73", "#8e44ad", "#b8860b", "#cc79a7", "#56b4e9", "#7f4f24", "#555555", "#6b8e23",
)  # fmt: skip
_WIDTH, _HEIGHT = 860, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 64.0, 640.0, 40.0, 332.0
_MAX_TICKS = 14


class Point(NamedTuple):
    x: float
    y: float
    label: str = ""  # shown on hover; a point without one has no marker


class Series(NamedTuple):
    name: str
    colour: str
    points: Sequence[Point]
    line: str = "solid"  # or "dashed", or "none"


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


def chart(title: str, across: Axis, up: Axis, series: Sequence[Series], level: float | None = None) -> Markup:
    """`level` is a value of y whose grid line stands out."""
    x_of, y_of = across.placing(_LEFT, _RIGHT), up.placing(_BOTTOM, _TOP)
    middle = (_TOP + _BOTTOM) / 2
    parts = [
        tag("rect", width=_WIDTH, height=_HEIGHT, fill="white"),
        tag("text", title, x=_LEFT, y=22, font_size=14, font_weight="bold"),
        tag("text", across.title, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 10, text_anchor="middle"),
        tag("text", up.title, transform=f"translate(14 {middle}) rotate(-90)", text_anchor="middle"),
    ]
    for tick, label in across.labelled():
        parts.append(tag("line", x1=x_of(tick), x2=x_of(tick), y1=_TOP, y2=_BOTTOM, stroke="#e6e6e6"))
        parts.append(tag("text", label, x=x_of(tick), y=_BOTTOM + 17, text_anchor="middle"))
    for tick, label in up.labelled():
        stroke = "#333" if tick == level else "#e6e6e6"
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y_of(tick), y2=y_of(tick), stroke=stroke))
        parts.append(tag("text", label, x=_LEFT - 8, y=y_of(tick) + 4, text_anchor="end"))
    for position, each in enumerate(series):
        y = _TOP + 6 + 20 * position
        parts += _marks(each, [(x_of(point.x), y_of(point.y), point.label) for point in each.points])
        parts += _marks(
            each, [(_RIGHT + 22, y, ""), (_RIGHT + 32, y, each.points[0].label and each.name), (_RIGHT + 42, y, "")]
        )
        parts.append(tag("text", each.name, x=_RIGHT + 50, y=y + 4))
    return tag(
        "svg", *parts, xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", width=_WIDTH, role="img",
        aria_label=title, font_family="sans-serif", font_size=12, fill="#222",
    )  # fmt: skip


def _marks(series: Series, places: Sequence[tuple[float, float, str]]) -> Iterator[Markup]:
    if series.line != "none":
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y, _ in places)
        dashes = "6 4" if series.line == "dashed" else None
        yield tag("polyline", points=path, fill="none", stroke=series.colour, stroke_width=1.5, stroke_dasharray=dashes)
    for x, y, label in places:
        if label:
            yield tag("circle", tag("title", label), cx=x, cy=y, r=3, fill=series.colour, fill_opacity=0.8)

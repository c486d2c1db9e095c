"""HTML and SVG, built so that text is escaped unless it was made here."""

import html
from collections.abc import Iterable, Sequence

from ..output import printable


class Markup(str):
    pass


def joined(parts: Iterable[object]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else html.escape(printable(part)) for part in parts))


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """An underscore in an attribute's name stands for a hyphen, or at the end for nothing."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{joined([f"{value:.1f}" if isinstance(value, float) else value])}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{joined(children)}</{name}>")


class Cell(Markup):
    """A whole `td`, for `table` to take as it is."""


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    """A column whose name starts with ">" is right-aligned."""
    sides = ["number" if name.startswith(">") else None for name in columns]
    head = tag("tr", *(tag("th", name.lstrip(">"), class_=side) for name, side in zip(columns, sides, strict=True)))
    body = (
        tag(
            "tr", *(c if isinstance(c, Cell) else tag("td", c, class_=side) for c, side in zip(row, sides, strict=True))
        )
        for row in rows
    )
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), class_="scroll")

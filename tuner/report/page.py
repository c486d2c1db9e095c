"""The report's page: one file, with no script and nothing to fetch."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from . import plots
from .findings import Findings, Use, gain_of
from .markup import Markup, joined, table, tag

OPENING = "<!DOCTYPE html>\n<!-- aiter-gemm report -->\n"
_LISTED = 100  # lines in a table that could be of any length
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: white; max-width: 960px; margin: 2em auto;
       padding: 0 1em; overflow-wrap: anywhere }
h2 { margin-top: 1.8em; border-bottom: 1px solid #ccc }
h3 { margin-bottom: .3em }
svg { max-width: 100%; height: auto; display: block }
nav a { margin-right: 1em }
.lead { font-size: 1.15em }
.scroll { overflow-x: auto; margin: .8em 0 }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: 3px 8px; text-align: left; border-bottom: 1px solid #e6e6e6 }
td:first-child, th { white-space: nowrap }
.number { text-align: right; white-space: nowrap }
.winner { text-align: right; font-size: 11px; padding: 2px 4px; border: 1px solid white }
.winner small { display: block; font-size: 12px; font-weight: bold }
"""
_SOURCES = {
    "exact": "A row for this very shape",
    "neighbour": "A row at a nearby M",
    "sibling": "A row from another card",
    "default": "No row",
}
_NO_RECORDING = "This needs call counts: give a recording with -i."


def duration(us: float) -> str:
    size, unit = next(((size, unit) for size, unit in ((1e6, "s"), (1e3, "ms")) if abs(us) >= size), (1, "us"))
    return f"{us / size:,.2f} {unit}"


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else ""


def verdict(findings: Findings) -> str:
    """The page in a sentence or two."""
    if findings.uses:
        lent = sum(use.shape.calls for use in findings.uses if use.source == "sibling")
        others = f" Another card's rows serve {lent:,} calls, with a gain that is unknown on this one." * bool(lent)
        return _forecast(findings.uses) + others
    if gains := [gain for row in findings.rows if (gain := gain_of(row))]:
        return (
            f"{len(gains):,} rows are {statistics.geometric_mean(gains):.2f}x torch as a geometric mean, from "
            f"{min(gains):.2f}x to {max(gains):.2f}x."
        )
    return "No row in force gives both its own time and torch's."


def _forecast(uses: Sequence[Use]) -> str:
    timed = [use for use in uses if use.is_timed and use.shape.calls]
    if not timed:
        return "No row that was timed on this card serves a call, so no saving can be estimated. Tune the shapes."
    calls, every = (sum(use.shape.calls for use in each) for each in (timed, uses))
    before, after = sum(use.torch_us for use in timed), sum(use.us for use in timed)
    rest = sum(use.us for use in uses if not use.is_timed)
    whole = (
        f" They are an estimated {before / (before + rest):.0%} of the time in products, so over all the calls expect "
        f"about {(before + rest) / (after + rest):.2f}x."
    )
    return (
        f"Timed rows serve {calls:,} of the {every:,} calls. Those should take {duration(after)} where torch takes "
        f"{duration(before)}: a saving of {duration(before - after)}, or {before / after:.2f}x.{whole * bool(rest)}"
    )


def render(findings: Findings, inputs: Sequence[str]) -> str:
    title, kinds = f"Matrix products on {_name(findings)}", plots.by_kind(findings.rows)
    sections = {
        "Expected saving": _saving(findings.uses),
        "Coverage": _coverage(findings.uses),
        "Speed-up against M": _speed_ups(findings, kinds),
        "Roofline": _roofline(findings),
        "Which back end won where": _winners(findings, kinds),
        "Stale rows": _stale(findings),
    }
    files = Counter(row.file for row in findings.rows)
    body = [
        tag("h1", title),
        tag("p", verdict(findings), class_="lead"),
        tag("nav", *(tag("a", name, href=f"#part{number}") for number, name in enumerate(sections))),
        *(
            tag("section", tag("h2", name), *parts, id=f"part{number}")
            for number, (name, parts) in enumerate(sections.items())
        ),
        tag("h2", "Sources"),
        tag(
            "ul",
            tag("li", findings.card),
            *(tag("li", f"Calls from {name}") for name in inputs),
            *(tag("li", f"{count:,} rows from {name}") for name, count in files.items()),
        ),
    ]
    head = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
    )
    page = tag("head", head, tag("title", title), tag("style", Markup(_STYLE))), tag("body", *body)
    return f"{OPENING}{tag('html', *page, lang='en')}\n"


def _listing(columns: Sequence[str], lines: Sequence[Sequence[object]]) -> Markup:
    rest = [tag("p", f"There are {len(lines) - _LISTED:,} more.")] if len(lines) > _LISTED else []
    return joined([table(columns, lines[:_LISTED]), *rest])


def _saving(uses: Sequence[Use]) -> Iterator[Markup]:
    weights: dict[str, list[Use]] = {}
    for use in uses:
        if use.is_timed and use.shape.calls:
            weights.setdefault(f"{plots.weight_of(use.shape.problem)}, {plots.kind_of(use.shape.problem)}", []).append(
                use
            )
    if not weights:
        yield tag("p", "None, as no timed row serves a call." if uses else _NO_RECORDING)
        return
    lines = []
    for name, each in sorted(weights.items(), key=lambda item: sum(use.us - use.torch_us for use in item[1])):
        before, after = sum(use.torch_us for use in each), sum(use.us for use in each)
        borrowed = sum(use.us for use in each if use.source != "exact")
        lines.append((
            name, f"{sum(use.shape.calls for use in each):,}", *map(duration, (before, after, before - after)),
            f"{before / after:.2f}x", _share(borrowed, after),
        ))  # fmt: skip
    yield _listing(("Weight", ">Calls", ">torch", ">Tuned", ">Saving", ">Speed-up", ">From borrowed rows"), lines)
    yield tag(
        "p",
        "This is a forecast from the tuner's timings, for the products alone: the whole model gains less. A borrowed "
        "row's times are scaled to the real M. A call in a captured graph was counted once, however often it ran. "
        "Where the host cannot keep the GPU busy, host time decides instead.",
    )


def _coverage(uses: Sequence[Use]) -> Iterator[Markup]:
    if not uses:
        yield tag("p", _NO_RECORDING)
        return
    calls, time = sum(use.shape.calls for use in uses), sum(use.torch_us for use in uses)
    lines = []
    for source, words in _SOURCES.items():
        each = [use for use in uses if use.source == source]
        count = sum(use.shape.calls for use in each)
        shares = _share(count, calls), _share(sum(use.torch_us for use in each), time)
        lines.append((words, f"{len(each):,}", f"{count:,}", *shares))
    yield table(("Served by", ">Shapes", ">Calls", ">Share of calls", ">Share of time"), lines)
    if not all(use.is_timed for use in uses):
        yield tag(
            "p", "Where no row of this card gives a time, it is a rough estimate from the shape's bytes and FLOPs."
        )
    if missed := sorted((use for use in uses if use.source == "default"), key=lambda use: -use.us):
        yield tag("h3", "Shapes with no row, costliest first")
        yield _listing(
            ("M x N x K", ">Calls", ">Share of time"),
            [(use.shape.problem, f"{use.shape.calls:,}", _share(use.us, time)) for use in missed],
        )


def _speed_ups(findings: Findings, kinds: dict[str, plots.Weights]) -> Iterator[Markup]:
    charts = [each for kind, weights in kinds.items() for each in plots.speed_ups(kind, weights, _name(findings))]
    if not charts:
        yield tag("p", f"No row {_scope(findings)} gives both times.")
        return
    yield tag("p", "Each point is a row, as the tuner timed it. Where torch lacks a format, its nearest one stands in.")
    yield from charts


def _roofline(findings: Findings) -> Iterator[Markup]:
    if findings.roofs is None:
        yield tag("p", f"No row {_scope(findings)} gives its time.")
        return
    measured = ", or those of a copy and of torch's large product, timed for this page" * findings.roofs.is_measured
    slope = findings.roofs.bytes_per_us / 1e3
    yield tag("p", f"The roofs are the best rates among the card's rows{measured}. Their slope is {slope:,.0f} GB/s.")
    yield plots.roofline(findings.rows, findings.roofs, _name(findings))


def _winners(findings: Findings, kinds: dict[str, plots.Weights]) -> Iterator[Markup]:
    wins = Counter(row.solution.backend for row in findings.rows).most_common()
    yield tag(
        "p",
        f"Winners of the rows {_scope(findings)}: {', '.join(f'{name} {count:,}' for name, count in wins) or 'none'}.",
    )
    for kind, weights in kinds.items():
        yield joined([tag("h3", kind), plots.winners(weights)])


def _stale(findings: Findings) -> Iterator[Markup]:
    if findings.stale:
        yield tag(
            "p", f"Serving passes over {len(findings.stale):,} rows. Tuning their shapes again replaces stale ones."
        )
        yield _listing(("Shape", "Cause", "Row"), [(row.problem, why, row.where) for row, why in findings.stale])
    else:
        yield tag("p", "None was found.")
    if not findings.is_here:
        yield tag("p", "Library versions were not compared, because this machine lacks the card.")


def _scope(findings: Findings) -> str:
    return "for the recorded weights" if findings.uses else "of this card"


def _name(findings: Findings) -> str:
    return findings.card.name or findings.card.arch

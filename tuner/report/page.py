"""The report's page: one file, with no script and nothing to fetch."""

import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from . import plots
from .findings import Findings, Use
from .rendering import duration, render

OPENING = "<!DOCTYPE html>\n<!-- aiter-gemm report -->\n"  # of the template; such a file may be replaced


def page_text(findings: Findings, inputs: Sequence[Path]) -> str:
    card_name, kinds = findings.card.name or findings.card.arch, plots.by_kind(findings.rows)
    wins = Counter(row.solution.backend for row in findings.rows)
    return render(
        "page.html",
        **findings._asdict(),
        card_name=card_name,
        verdict=verdict(findings),
        savings=_by_weight(findings.uses),
        speed_ups=[chart for kind, weights in kinds.items() for chart in plots.speed_ups(kind, weights, card_name)],
        wins=[f"{name} {count:,}" for name, count in wins.most_common()],
        kinds=kinds,
        plots=plots,
        inputs=inputs,
        files=Counter(row.file for row in findings.rows),
    )


def _by_weight(uses: Sequence[Use]) -> list[tuple[str, list[Use]]]:
    """The weights that timed rows serve, with the greatest saving first."""
    weights: dict[str, list[Use]] = {}
    for use in uses:
        if use.is_timed and use.shape.calls:
            problem = use.shape.problem
            weights.setdefault(f"{plots.weight_of(problem)}, {plots.kind_of(problem)}", []).append(use)
    return sorted(weights.items(), key=lambda item: sum(use.us - use.torch_us for use in item[1]))


def verdict(findings: Findings) -> str:
    """The page in a sentence or two."""
    if findings.uses:
        lent = sum(use.shape.calls for use in findings.uses if use.source == "sibling")
        others = f" Another card's rows serve {lent:,} calls, with a gain that is unknown on this one." * bool(lent)
        return _forecast(findings.uses) + others
    if gains := [gain for row in findings.rows if (gain := row.evidence.gain)]:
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

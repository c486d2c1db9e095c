"""The report's page: one file, with no script and nothing to fetch."""

import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from aiter_gemm.core.wording import counted

from .. import coverage
from ..shapes import briefly, layers_of
from . import plots
from .findings import Findings, Use
from .rendering import duration, render

OPENING = "<!DOCTYPE html>\n<!-- aiter-gemm report -->\n"  # of the template; such a file may be replaced


def page_text(findings: Findings, inputs: Sequence[Path], model: str | None = None) -> str:
    card_name, kinds = findings.card.name or findings.card.arch, plots.by_kind(findings.rows)
    wins = Counter(row.solution.backend for row in findings.rows)
    layers = _layers_by_weight(findings.uses)
    speed_ups = [plots.speed_ups(kind, each, card_name, layers.get(kind)) for kind, each in kinds.items()]
    return render(
        "page.html",
        **findings._asdict(),
        card_name=card_name,
        verdict=verdict(findings),
        savings=_by_weight(findings.uses),
        speed_ups=[chart for charts in speed_ups for chart in charts],
        layers=layers,
        model=model,
        wins=[f"{name} {count:,}" for name, count in wins.most_common()],
        kinds=kinds,
        plots=plots,
        inputs=inputs,
        files=Counter(row.file for row in findings.rows),
    )


def _layers_by_weight(uses: Sequence[Use]) -> dict[str, dict[str, tuple[str, ...]]]:
    """By kind and weight, as in `plots.by_kind`."""
    kinds: dict[str, dict[str, tuple[str, ...]]] = {}
    for shape in (use.shape for use in uses if use.shape.layers):
        weights, weight = kinds.setdefault(plots.kind_of(shape.problem), {}), plots.weight_of(shape.problem)
        weights[weight] = tuple(dict.fromkeys(weights.get(weight, ()) + shape.layers))
    return kinds


def _by_weight(uses: Sequence[Use]) -> list[tuple[str, str, list[Use]]]:
    """The weights that timed rows serve and their layers, with the greatest saving first."""
    weights: dict[str, list[Use]] = {}
    for use in uses:
        if use.is_timed and use.shape.calls:
            problem = use.shape.problem
            weights.setdefault(f"{plots.weight_of(problem)}, {plots.kind_of(problem)}", []).append(use)
    named = ((weight, briefly(layers_of(use.shape for use in each)), each) for weight, each in weights.items())
    return sorted(named, key=lambda item: sum(use.us - use.torch_us for use in item[2]))


def verdict(findings: Findings) -> str:
    """The page in a sentence or two."""
    if findings.uses:
        lent = sum(use.shape.calls for use in findings.uses if use.source == "sibling")
        others = f" Another card's rows serve {counted(lent, 'call')}, with a gain that is unknown on this one."
        covered = coverage.sentence([use[:2] for use in findings.uses], findings.card)
        return f"{covered} {_forecast(findings.uses)}{others * bool(lent)}"
    if gains := [gain for row in findings.rows if (gain := row.evidence.gain)]:
        spread = f" as a geometric mean, from {min(gains):.2f}x to {max(gains):.2f}x" * (len(gains) > 1)
        return f"{counted(len(gains), 'row is', 'rows are')} {statistics.geometric_mean(gains):.2f}x torch{spread}."
    return "No row in force gives both its own time and torch's."


def _forecast(uses: Sequence[Use]) -> str:
    timed = [use for use in uses if use.is_timed and use.shape.calls]
    if not timed:
        return "No row that was timed on this card serves a call, so no saving can be estimated. Tune the shapes."
    calls, every = (sum(use.shape.calls for use in each) for each in (timed, uses))
    before, after = sum(use.torch_us for use in timed), sum(use.us for use in timed)
    share = sum(use.rough_us for use in timed) / sum(use.rough_us for use in uses)
    whole = f" Over all the calls, expect about {1 / (share * after / before + 1 - share):.2f}x." * (calls < every)
    return (
        f"Timed rows serve {calls:,} of {counted(every, 'call')}, and should take {duration(after)} where torch takes "
        f"{duration(before)}: a saving of {duration(before - after)}, or {before / after:.2f}x.{whole}"
    )

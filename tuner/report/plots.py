"""The report's pictures of rows: speed-up against M, and the roofline."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.elements import cdiv
from aiter_gemm.core.problem import K_GROUPED, Problem
from aiter_gemm.tables.index import family_and_size
from aiter_gemm.tables.rows import Row
from aiter_gemm.testing import products

from ..shapes import briefly
from .charts import COLOURS, Axis, Chart, Point, Series, chart, powers, ratios
from .findings import Roofs

Weights = dict[str, dict[int, Row]]  # rows by weight shape, and then by M


def kind_of(problem: Problem) -> str:
    """The problem in words, without its sizes."""
    return str(problem._replace(m=0, n=0, k=0, batch=1, bias=False)).replace("0x0x0 ", "")


def weight_of(problem: Problem) -> str:
    sizes = problem[:2] if problem.op == K_GROUPED else problem[1:3]
    return f"{sizes[0]} x {sizes[1]}{f', B={problem.batch}' * (problem.batch > 1)}{', bias' * problem.bias}"


def by_kind(rows: Iterable[Row]) -> dict[str, Weights]:
    """The kinds with the most rows come first."""
    kinds: dict[str, Weights] = {}
    for row in sorted(rows, key=lambda row: (row.problem.n, row.problem.k, row.problem)):
        weights = kinds.setdefault(kind_of(row.problem), {})
        weights.setdefault(weight_of(row.problem), {})[family_and_size(row.problem)[1]] = row
    return dict(sorted(kinds.items(), key=lambda item: -sum(map(len, item[1].values()))))


def backend_colour(name: str) -> str:
    names = list(BACKENDS)
    return "#777777" if name == "torch" or name not in names else COLOURS[names.index(name) - 1]


def names_of_sizes(weights: Weights) -> tuple[str, str]:
    """That of the size which varies from call to call, and those of the others."""
    problem = next(row.problem for rows in weights.values() for row in rows.values())
    return ("K", "M x N") if problem.op == K_GROUPED else ("M", "N x K")


def _label(row: Row) -> str:
    gain = row.evidence.gain
    return f"{row.problem}: {row.solution.brief}, {row.evidence.us} us{f', {gain:.2f}x torch' if gain else ''}"


def _with_layers(weight: str, layers: Sequence[str]) -> str:
    """The tables have the names in full."""
    ends = list(dict.fromkeys(name.rpartition(".")[2] for name in layers))
    return f"{weight} ({briefly(ends, most=2)})" if ends else weight


def speed_ups(
    kind: str, weights: Weights, card: str, layers: Mapping[str, Sequence[str]] | None = None
) -> Iterator[Chart]:
    """As many charts as it takes to give each weight a colour of its own."""
    size, others = names_of_sizes(weights)
    points = {
        name: [Point(at, gain, _label(row)) for at, row in sorted(rows.items()) if (gain := row.evidence.gain)]
        for name, rows in weights.items()
    }
    names = [name for name in points if points[name]]
    legend = {name: _with_layers(name, (layers or {}).get(name, ())) for name in names}
    count = cdiv(len(names), len(COLOURS))
    for part in range(count):
        shown = names[part * len(names) // count : (part + 1) * len(names) // count]
        xs, ys, _ = zip(*(point for name in shown for point in points[name]), strict=True)
        yield chart(
            f"{kind} on {card}, by weight shape ({others})",
            Axis(size, powers(2, xs)),
            Axis("speed-up over torch", ratios(ys), "x"),
            [Series(legend[name], colour, points[name]) for name, colour in zip(shown, COLOURS, strict=False)],
            level=1,
        )


def roofline(rows: Sequence[Row], roofs: Roofs, card: str) -> Chart:
    points: dict[str, list[Point]] = {}
    for row in rows:
        if us := row.evidence.plausible_us:
            flops = products.flops(row.problem)
            point = Point(flops / products.bytes_moved(row.problem), flops / us / 1e6, _label(row))
            points.setdefault(row.solution.backend, []).append(point)
    series = [Series(name, backend_colour(name), each, "none") for name, each in points.items()]
    ridges = {bits: peak / roofs.bytes_per_us for bits, peak in sorted(roofs.flops_per_us.items())}
    across = powers(4, [*(point.x for each in series for point in each.points), *ridges.values()])
    for (bits, ridge), colour in zip(ridges.items(), ("#000000", "#888888", "#c0392b"), strict=False):
        corners = [Point(x, min(x, ridge) * roofs.bytes_per_us / 1e6) for x in (across[0], ridge, across[-1])]
        series.append(Series(f"{bits}-bit roof, {corners[-1].y:.4g} TFLOP/s", colour, corners, "dashed"))
    up = powers(10, [point.y for each in series for point in each.points])
    return chart(f"Roofline of {card}", Axis("FLOPs a byte", across), Axis("TFLOP/s", up), series)

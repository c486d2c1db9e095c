"""From call counts to a few rows that serve them all, the most valuable first."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

from aiter_gemm.core.device import Device
from aiter_gemm.core.elements import bits_of
from aiter_gemm.core.problem import Problem
from aiter_gemm.tables.index import family_and_size, reach
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing import products

from ..shapes import standing_for

# The best kernel or tile tends to change just above these M, so no row is counted on to serve across one.
_STEPS = (1, 2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 256)
# An M with this share of its weight's time gets a row of its own.
_OWN_ROW = 0.1

Served = list[tuple[Shape, Shape]]  # each shape, after the shape whose row will serve it


def width_of(problem: Problem) -> int:
    """The bits at which the matrix units multiply it."""
    return max(bits_of(problem.dtype), 8)


def estimate(problem: Problem, device: Device) -> float:
    """Microseconds a call on a typical GPU or CPU, for weighing shapes against each other."""
    start, bandwidth, flops = (3, 3e6, 7e8) if device.is_gpu else (5, 3e4, 3e5)
    rate = flops * 16 / width_of(problem)
    return start + max(products.bytes_moved(problem) / bandwidth, products.flops(problem) / rate)


def cost(shape: Shape, device: Device) -> float:
    return shape.calls * estimate(shape.problem, device)


def rows_for(counted: Sequence[Shape], listed: Sequence[Shape], saved: Iterable[Shape], device: Device) -> Served:
    """Pairs each shape with the one whose row will serve it.

    Every shape in `listed` has its own row. A shape in `counted` may be left to another's, or to one already `saved`.
    """
    recorded = {shape.problem: shape for shape in counted}  # whose strides are the newer
    settled = *(recorded.get(each.problem, each) for each in saved), *listed
    given = _by_family(shape._replace(calls=0) for shape in settled)
    served = [(shape._replace(calls=0), shape) for shape in listed]
    for family, shapes in _by_family(counted).items():
        served += _cover(shapes, given.get(family, {}), device)
    return served


def totals(served: Served, device: Device) -> dict[Shape, float]:
    """Each row's shape, with the calls and layers that it serves, and the estimated time of those."""
    shapes: dict[Shape, list[Shape]] = {}
    for row, shape in served:
        shapes.setdefault(row, []).append(shape)
    return {standing_for(row, each): sum(cost(shape, device) for shape in each) for row, each in shapes.items()}


def _by_family(shapes: Iterable[Shape]) -> dict[tuple[object, ...], dict[int, Shape]]:
    families: dict[tuple[object, ...], dict[int, Shape]] = {}
    for shape in shapes:
        family, size = family_and_size(shape.problem)
        families.setdefault(family, {})[size] = shape
    return families


def _cover(shapes: dict[int, Shape], given: dict[int, Shape], device: Device) -> Served:
    """For the shapes of one weight."""
    sizes, total = sorted(shapes), sum(cost(shape, device) for shape in shapes.values())
    rows = {size for size in sizes if cost(shapes[size], device) >= _OWN_ROW * total > 0} | set(given)
    for size in sizes:
        low, high = lenders(shapes[size].problem)
        if not any(low <= row <= high for row in rows):
            # The furthest that can serve it also serves the most of those still to come.
            rows.add(sizes[bisect_left(sizes, high + 1) - 1])
    ordered, served = sorted(rows), []
    for size, shape in shapes.items():
        low, high = lenders(shape.problem)
        at = bisect_left(ordered, size)
        nearby = [row for row in ordered[max(at - 1, 0) : at + 1] if low <= row <= high]
        # As in serving, a group takes the nearest row, and any other product prefers one above.
        row = min(nearby, key=lambda row: abs(row - size)) if shape.problem.is_grouped else nearby[-1]
        served.append((given.get(row) or shapes[row]._replace(calls=0), shape))
    return served


def lenders(problem: Problem, steps: Sequence[int] = _STEPS) -> tuple[int, int]:
    """The least and greatest size of a row that is counted on to serve the problem."""
    low, high = reach(problem)
    if problem.is_grouped or problem.m > steps[-1]:
        return low, high
    return low, min(high, steps[bisect_left(steps, problem.m)])

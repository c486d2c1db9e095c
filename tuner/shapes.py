"""Gathers shapes from files, folders and the shipped suites."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from aiter_gemm.core.errors import InputError
from aiter_gemm.tables import sources
from aiter_gemm.tables.read import read_shapes
from aiter_gemm.tables.rows import Shape

BENCHMARK_SUITES = ("aiter", "decode", "mid", "prefill", "fp8")


def from_suite(name: str) -> list[Shape]:
    shipped = sources.shipped_folder()
    suites = {path.stem: path for path in sources.files_in(shipped / "suites")} if shipped else {}
    if name not in suites:
        raise InputError(f"there is no suite {name!r}; expected one of {', '.join(suites)}")
    return read_shapes(suites[name])


def from_files(paths: Sequence[Path]) -> list[Shape]:
    shapes = [shape for path in sources.expand(paths) for shape in read_shapes(path)]
    if paths and not shapes:
        raise InputError(f"{', '.join(map(str, paths))}: no shapes found")
    return shapes


def gather(paths: Sequence[Path], suites: Sequence[str]) -> list[Shape]:
    return from_files(paths) + [shape for name in suites for shape in from_suite(name)]


def distinct(shapes: Iterable[Shape]) -> list[Shape]:
    """Each shape once, in order of first appearance, with its calls added up."""
    calls: dict[Shape, int] = {}
    for shape in shapes:
        key = shape._replace(calls=0)
        calls[key] = calls.get(key, 0) + shape.calls
    return [shape._replace(calls=count) for shape, count in calls.items()]


def for_device(shapes: Iterable[Shape], arch: str) -> list[Shape]:
    """One shape for each table key on this architecture, in the layout that is called most."""
    layouts: dict[object, list[Shape]] = {}
    for shape in distinct(shape._replace(problem=shape.problem.on(arch)) for shape in shapes):
        layouts.setdefault(shape.problem, []).append(shape)
    return [
        max(each, key=lambda shape: shape.calls)._replace(calls=sum(shape.calls for shape in each))
        for each in layouts.values()
    ]

"""Gathers shapes from files, folders and the shipped suites."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from aiter_gemm.core.elements import FLOAT_NAMES, is_scaled_anyway
from aiter_gemm.core.errors import InputError
from aiter_gemm.tables import sources
from aiter_gemm.tables.read import read_shape_list, read_shapes
from aiter_gemm.tables.rows import Shape

BENCHMARK_SUITES = (
    "aiter", "decode", "mid", "prefill", "fp8", "rowwise", "blockscale", "awq", "lowbit", "gemm", "grouped",
)  # fmt: skip


def from_suite(name: str) -> list[Shape]:
    shipped = sources.shipped_folder()
    suites = {path.stem: path for path in sources.files_in(shipped / "suites")} if shipped else {}
    if name not in suites:
        raise InputError(f"there is no suite {name!r}; expected one of {', '.join(suites)}")
    return read_shapes(suites[name])


def from_files(paths: Sequence[Path]) -> list[Shape]:
    return [shape for shapes, _ in lists_in(paths) for shape in shapes]


def lists_in(paths: Sequence[Path]) -> list[tuple[list[Shape], bool]]:
    """Each file's shapes, and whether it counts their calls."""
    lists = [read_shape_list(path) for path in sources.expand(paths, (".csv", ".log", ".yaml", ".yml"))]
    if paths and not any(shapes for shapes, _ in lists):
        raise InputError(f"{', '.join(map(str, paths))}: no shapes found")
    return lists


def gather(paths: Sequence[Path], suites: Sequence[str]) -> list[Shape]:
    return from_files(paths) + [shape for name in suites for shape in from_suite(name)]


def overridden(
    shapes: Iterable[Shape], dtype: str | None, outdtype: str | None, both_biases: bool, preshuffle: bool
) -> list[Shape]:
    """The shapes as the command line's options change them."""
    changed = []
    for shape in shapes:
        problem = shape.problem
        if dtype is not None:
            # A result that had the operands' type keeps following it, and a scale that came with fp8 goes with it.
            follows = problem.outdtype == problem.dtype
            scale = "none" if problem.scale == "tensor" and is_scaled_anyway(problem.dtype) else problem.scale
            problem = problem._replace(
                dtype=dtype, wdtype=dtype, tf32=problem.tf32 and dtype == "fp32",
                outdtype=dtype if follows and dtype in FLOAT_NAMES else problem.outdtype,
                scale="tensor" if scale == "none" and is_scaled_anyway(dtype) else scale,
            )  # fmt: skip
        problem = problem._replace(outdtype=outdtype or problem.outdtype, preshuffled=preshuffle or problem.preshuffled)
        biases = (False, True) if both_biases else (problem.bias,)
        changed += [shape._replace(problem=problem._replace(bias=bias)) for bias in biases]
    return changed


def layers_of(shapes: Iterable[Shape]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for shape in shapes for name in shape.layers))


def layer_cell(shape: Shape) -> str | None:
    return briefly(shape.layers) or None


def briefly(names: Sequence[str], most: int = 3) -> str:
    """A list may name each block's layer by itself."""
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def standing_for(shape: Shape, shapes: Sequence[Shape]) -> Shape:
    """The shape, with the calls and the layers of them all."""
    return shape._replace(calls=sum(each.calls for each in shapes), layers=layers_of(shapes))


def distinct(shapes: Iterable[Shape]) -> list[Shape]:
    """Each shape once, in order of first appearance, with its calls added up."""
    alike: dict[object, list[Shape]] = {}
    for shape in shapes:
        alike.setdefault(shape[:3], []).append(shape)
    return [standing_for(each[0], each) for each in alike.values()]


def for_device(shapes: Iterable[Shape], arch: str) -> list[Shape]:
    """One shape for each table key on this architecture, in the layout that is called most."""
    layouts: dict[object, list[Shape]] = {}
    for shape in distinct(shape._replace(problem=shape.problem.on(arch)) for shape in shapes):
        layouts.setdefault(shape.problem, []).append(shape)
    return [standing_for(max(each, key=lambda shape: shape.calls), each) for each in layouts.values()]

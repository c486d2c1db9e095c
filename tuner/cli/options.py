"""Options that several commands take, and the checks on their values."""

from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from aiter_gemm import load_tables
from aiter_gemm.core.errors import InputError
from aiter_gemm.tables import cells, sources
from aiter_gemm.tables.read import read_whole_table

from ..output import require_writable
from ..shapes import BENCHMARK_SUITES

Files = Annotated[list[Path], typer.Argument(metavar="FILE...", help="CSV files, or folders of them.")]
Inputs = Annotated[
    list[Path] | None,
    typer.Option("-i", "--input", help="A shape list, table or log, or a folder of them. Repeatable."),
]
Suites = Annotated[
    list[str] | None,
    typer.Option("--suite", help=f"A shipped shape list: {', '.join(BENCHMARK_SUITES)}, demo, ... Repeatable."),
]
Tables = Annotated[list[Path] | None, typer.Option("--table", help="A table to put ahead of the rest. Repeatable.")]
DeviceName = Annotated[str | None, typer.Option("--device", help="cpu, cuda or cuda:N. Default: a GPU, if any.")]


class Major(Enum):
    k = "k"
    mn = "mn"


def recipe_named(name: str) -> str:
    try:
        return cells.recipe(name)
    except ValueError as error:
        raise InputError(f"--recipe is {name!r}; {error}") from None


def dtype_named(name: str, option: str) -> str:
    try:
        return cells.dtype(name)
    except ValueError as error:
        raise InputError(f"{option} is {name!r}; {error}") from None


def require_own_kind(path: Path | None, option: str, opening: str) -> None:
    """A report may replace or extend an earlier one, which starts with `opening`, but no other file."""
    if path is not None:
        require_writable(path, option)
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(opening)) not in (b"", opening.encode()):
                    raise InputError(f"{option} {path}: this file holds something else; name another")


def load_whole(tables: Sequence[Path] | None) -> None:
    """Serving skips a bad row, but a command stops on it."""
    for path in sources.expand(tables or []):
        read_whole_table(path)
    load_tables(*tables or [])

"""Options that several commands take."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Argument, Option

from aiter_gemm.core.errors import InputError
from aiter_gemm.tables import sources

from ..shapes import BENCHMARK_SUITES

T = TypeVar("T")

Files = Annotated[list[Path], Argument(metavar="FILE...", help="CSV files, or folders of them.")]
Inputs = Annotated[
    list[Path] | None,
    Option("-i", "--input", metavar="FILE", help="A shape list, table or log, or a folder of them. Repeatable."),
]
Suites = Annotated[
    list[str] | None,
    Option(
        "--suite", metavar="NAME", help=f"A shipped shape list: {', '.join(BENCHMARK_SUITES)}, demo, ... Repeatable."
    ),
]
Tables = Annotated[
    list[Path] | None, Option("--table", metavar="TABLE", help="A table to put ahead of the rest. Repeatable.")
]
DeviceName = Annotated[
    str | None, Option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N. Default: a GPU, if any.")
]


def output_path(path: Path | None) -> Path | None:
    """An option's callback. A shell leaves the "~" in --output=~/file as it is."""
    return None if path is None else sources.with_home(path)


def parsed(option: str, text: str, parse: Callable[[str], T]) -> T:
    """`parse` raises a `ValueError` that says what it expected."""
    try:
        return parse(text)
    except ValueError as error:
        raise InputError(f"{option} is {text!r}; {error}") from None


def duration(text: str) -> float:
    """In seconds."""
    found = re.fullmatch(r"(\d+\.?\d*) ?(s?|m|min|h)", text.strip().lower())
    if not found or not float(found[1]):
        raise ValueError("expected a time such as 90s, 5m or 1.5h, or a number of seconds")
    return float(found[1]) * {"m": 60, "h": 3600}.get(found[2][:1], 1)

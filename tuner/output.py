"""Terminal output. Results go to stdout and everything else to stderr; no text is read as markup."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from aiter_gemm.core.errors import InputError
from aiter_gemm.core.warning import printable
from aiter_gemm.tables.files import descriptor_named

errors = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: object) -> None:
    errors.print(printable(message))


def show(message: object) -> None:
    print(printable(message), flush=True)


def as_ratio(value: float | None) -> str | None:
    return None if value is None else f"{value:.2f}x"


def show_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """A column whose name starts with ">" is right-aligned, and one that holds only None is left out."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    filled = [at for at in range(len(columns)) if any(row[at] is not None for row in rows)]
    for name in (columns[at] for at in filled):
        table.add_column(name.lstrip(">"), justify="right" if name.startswith(">") else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(_cell(row[at]) for at in filled))
    show(f"\n{title}")
    # Wide, because a figure that is cut short is worse than a line that wraps.
    Console(markup=False, highlight=False, emoji=False, width=400).print(table)


def _cell(value: object) -> str:
    return "" if value is None else f"{value:.2f}" if isinstance(value, float) else printable(value)


def leaving_stdout_to(*paths: Path | None) -> contextlib.AbstractContextManager[object]:
    """Where one of a command's files is its standard output, what it shows goes to stderr."""
    is_taken = any(path is not None and descriptor_named(path) == 1 for path in paths)
    return contextlib.redirect_stdout(sys.stderr) if is_taken else contextlib.nullcontext()


def require_writable(path: Path, option: str, opening: str = "") -> None:
    """Finds out before the work is done, and not after. Missing folders are created.

    A report may replace or extend an earlier one, which starts with `opening`, but no other file.
    """
    if descriptor_named(path) is not None and path.exists():
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{option} {path}: cannot create its folder ({error.strerror})") from None
    if path.is_dir():
        raise InputError(f"{option} {path}: this is a folder; expected a file")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"{option} {path}: permission denied")
    if opening and path.is_file():
        with path.open("rb") as file:
            if file.read(len(opening)) not in (b"", opening.encode()):
                raise InputError(f"{option} {path}: this file holds something else; name another")

"""The shapes that a start with `aiter-gemm run --tune` has had its budget for, and that still have no row.

Without these notes, a model that needs more than the budget would spend it again at every start.
"""

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path

import torch

from aiter_gemm.backends import running_versions
from aiter_gemm.core.device import identify
from aiter_gemm.tables.rows import Shape


def untried(shapes: Iterable[Shape], table: Path, place: torch.device, budget: float) -> list[Shape]:
    """Those that have not had so large a budget."""
    tried = set()
    with contextlib.suppress(OSError):
        for line in _notes(table).read_text(errors="replace").splitlines():
            name, _, seconds = line.partition(" ")
            with contextlib.suppress(ValueError):
                tried |= {name} if float(seconds) >= budget else set()
    return [shape for shape in shapes if not tried or _name(shape, table, place) not in tried]


def note(shapes: Iterable[Shape], table: Path, place: torch.device, budget: float) -> None:
    if lines := "".join(f"{_name(shape, table, place)} {budget!r}\n" for shape in shapes):
        with _notes(table).open("ab", buffering=0) as file:  # One write, as other ranks may be writing too.
            file.write(lines.encode())


def _notes(table: Path) -> Path:
    return table.with_name(f".{table.name}.tried")


def _name(shape: Shape, table: Path, place: torch.device) -> str:
    """A new library, or the loss of the table, deserves a new attempt."""
    facts = tuple(shape.problem), tuple(identify(place)), running_versions(place), table.exists()
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

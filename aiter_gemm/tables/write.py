"""Tables and shape lists to files. A reader sees the old table or the new one, never a part."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..core.errors import InputError
from ..core.problem import Problem
from .cells import DTYPE_CELLS, as_text
from .files import is_stream, locked, replace_file, write_file
from .read import read_whole_table
from .rewriting import require_lasting_text, require_our_format
from .rows import COLUMNS, FORMAT_VERSION, Row, Shape, Table
from .versions import conflict

_ALWAYS_LISTED = ("M", "N", "K", "bias", "dtype", "outdtype", "scaleAB")


def _problem_cells(problem: Problem, lda: int, ldb: int) -> dict[str, Any]:
    return {
        "M": problem.m, "N": problem.n, "K": problem.k, "bias": problem.bias,
        "dtype": DTYPE_CELLS[problem.dtype], "outdtype": DTYPE_CELLS[problem.outdtype],
        "scaleAB": problem.scale != "none", "op": problem.op, "B": problem.batch,
        "wdtype": DTYPE_CELLS[problem.wdtype] if problem.wdtype != problem.dtype else "",
        "recipe": "" if problem.scale in ("none", "tensor") else problem.scale,
        "amajor": problem.a_major, "bmajor": problem.b_major, "smajor": problem.s_major, "tf32": problem.tf32,
        "accumulate": problem.accumulate, "bpreshuffle": problem.preshuffled, "lda": lda or "", "ldb": ldb or "",
    }  # fmt: skip


def _row_cells(row: Row) -> dict[str, Any]:
    params = dict(row.solution.params)
    return {
        **dict(row.extras),
        "format": FORMAT_VERSION, "gfx": row.device.arch, "cu_num": row.device.cu_num, "device": row.device.name,
        **_problem_cells(row.problem, row.lda, row.ldb),
        "libtype": row.solution.backend, "kernelName": row.solution.kernel, "solidx": params.pop("solidx", ""),
        "params": " ".join(f"{name}={value}" for name, value in params.items()), "libver": row.libver,
        "min_M": row.min_m or "",
        **{name: "" if value is None else value for name, value in row.evidence._asdict().items()},
    }  # fmt: skip


def _csv(columns: Sequence[str], records: Iterable[dict[str, Any]], notes: Iterable[str] = ()) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    # Unquoted, so that other tools see the "#". A spreadsheet will therefore split the note into cells.
    text.writelines("# " + re.sub(r'([,;\t]"?)(?=[=+@-])', r"\1'", note) + "\n" for note in notes)
    writer.writerow(map(as_text, columns))
    writer.writerows([as_text(str(record.get(name, ""))) for name in columns] for record in records)
    return text.getvalue()


def shapes_text(shapes: Iterable[Shape]) -> str:
    """A shape list with the usual columns, and any other that some shape needs."""
    usual = {**_problem_cells(Problem(1, 1, 1), 0, 0), "calls": 1, "layer": ""}
    records = [{**_problem_cells(*each[:3]), "calls": each.calls, "layer": ", ".join(each.layers)} for each in shapes]
    columns = [name for name in usual if name in _ALWAYS_LISTED or any(each[name] != usual[name] for each in records)]
    return _csv(columns, records)


def recording_text(shapes: Iterable[Shape]) -> str:
    """A shape list with every column, so that any row can be appended to it."""
    columns = ["format", *_problem_cells(Problem(1, 1, 1), 0, 0), "calls"]
    cells = ({"format": FORMAT_VERSION, **_problem_cells(*shape[:3]), "calls": shape.calls} for shape in shapes)
    return _csv(columns, cells)


def table_text(table: Table) -> str:
    """Sorted with M last, so that the rows for one weight stand together and diffs stay small."""
    rows = sorted(table.rows, key=lambda row: (row.device, row.problem[3:], row.problem[1:3], row.problem.m))
    return _csv([*COLUMNS, *table.extra_columns], map(_row_cells, rows), table.notes)


class RowSet:
    """Finds the row that makes another useless."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._positions: dict[Any, list[int]] = {}

    def add(self, row: Row) -> None:
        self._positions.setdefault(row.key, []).append(len(self.rows))
        self.rows.append(row)

    def hiding(self, row: Row, earlier_tables: int = 0, in_any_version: bool = False) -> int | None:
        """The position of a row with this one's key, that names no other versions.

        The first `earlier_tables` rows also hide it if they name no card, and may do so `in_any_version`.
        """
        unnamed = self._positions.get((row.device._replace(name=""), row.problem), ())
        for at in (*self._positions.get(row.key, ()), *(at for at in unnamed if at < earlier_tables)):
            if (in_any_version and at < earlier_tables) or not conflict(self.rows[at].libver, row.libver):
                return at
        return None


def merge(tables: Sequence[Table]) -> Table:
    """For each key the first table's rows, as in serving. Other rows for it lend cells of unknown columns."""
    kept = RowSet()
    for table in tables:
        earlier = len(kept.rows)
        for row in table.rows:
            if (at := kept.hiding(row, earlier, in_any_version=True)) is None:
                kept.add(row)
            elif row.extras:
                extras = dict(row.extras) | dict(kept.rows[at].extras)
                kept.rows[at] = kept.rows[at]._replace(extras=tuple(extras.items()))
    notes = list(dict.fromkeys(note for table in tables for note in table.notes))
    columns = list(dict.fromkeys(name for table in tables for name in table.extra_columns))
    return Table("", kept.rows, [], notes, columns)


def read_existing(path: Path) -> Table:
    """The table that a write to `path` would add to."""
    if path.exists() and not is_stream(path) and (path.is_dir() or path.stat().st_size):
        return read_whole_table(path)
    return Table(str(path), [])


def require_updatable(path: Path) -> None:
    """Raises what `update_table` would about the file's content, before any work is done."""
    if not is_stream(path):
        require_lasting_text([read_existing(path)])
        require_our_format(path)


def update_table(path: Path, new: Table, keep_other_versions: bool = True, convert: bool = False) -> None:
    """Adds rows to the table at `path`, replacing those with the same key and keeping everything else.

    A table in aiter's format is refused, unless it is to be converted. A stream gets the new rows alone.
    """
    try:
        if is_stream(path):
            return write_file(path, table_text(new))
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with locked(target):
            old = read_existing(path)
            if not convert:
                require_our_format(path)
            require_lasting_text([old, new])
            added, replaced, untouched = RowSet(), list[Row](), list[Row]()
            for row in new.rows:
                added.add(row)
            for row in old.rows:
                is_hidden = added.hiding(row, len(new.rows), not keep_other_versions) is not None
                (replaced if is_hidden else untouched).append(row)
            merged = merge([new, old._replace(rows=replaced)])
            replace_file(target, table_text(merged._replace(rows=merged.rows + untouched)))
    except OSError as error:
        raise InputError(f"{path}: cannot write the table ({error.strerror or error})") from None

"""Loading, checking, merging and converting the tables that a command names."""

import functools
import itertools
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch

from aiter_gemm import load_tables
from aiter_gemm.backends import running_version
from aiter_gemm.core.device import Device, identify
from aiter_gemm.core.errors import Declined, Stale
from aiter_gemm.core.wording import counted
from aiter_gemm.dispatch.select import prepare_row, staleness
from aiter_gemm.tables import sources
from aiter_gemm.tables.aiter import is_aiter_only
from aiter_gemm.tables.index import is_same_card, may_serve
from aiter_gemm.tables.read import read_table, read_whole_table
from aiter_gemm.tables.rewriting import is_aiters, require_lasting_text
from aiter_gemm.tables.rows import Row, Shape, Table
from aiter_gemm.tables.versions import conflict, nearest_first
from aiter_gemm.tables.write import RowSet, merge, read_existing, require_updatable, table_text, update_table
from aiter_gemm.testing import products

from .output import require_writable, say, show


def load_whole(tables: Sequence[Path]) -> None:
    """Serving skips a bad row, but a command stops on it."""
    for path in sources.expand(tables):
        read_whole_table(path)
    load_tables(*tables)


def check(files: Sequence[Path], place: torch.device) -> bool:
    """Names each row that is bad, stale, declined or for another card. Returns whether none is at fault."""
    device = identify(place)
    seen = RowSet()
    clean = True
    for table in map(read_table, files):
        faults = list(table.errors)
        foreign: dict[Device, list[int]] = {}
        outranked = _for_other_versions(table.rows, place)
        for row in table.rows:
            if (at := seen.hiding(row)) is not None:
                if (first := seen.rows[at]).file == row.file:
                    faults.append(f"{row.where}: duplicate: line {first.line} has the same key, and wins")
                else:
                    show(f"{row.where}: note: {first.where} has the same key, and wins")
            seen.add(row)
            if not is_aiter_only(row.solution) and (fault := fault_of(row, place, row not in outranked)):
                faults.append(f"{row.where}: {fault}")
            if not is_same_card(row.device, device):
                foreign.setdefault(row.device, []).append(row.line)
        for fault in faults:
            show(fault)
        for other, lines in foreign.items():
            use = "used only where this card has no row" if may_serve(other, device) else "not used here"
            show(f"{table.file}:{_spans(lines)}: note: tuned for {other}, not {device}; {use}")
        if count := sum(is_aiter_only(row.solution) for row in table.rows):
            rows = counted(count, "row names a kernel", "rows name kernels")
            show(f"{table.file}: note: {rows} that only aiter has; such rows serve as shapes to tune")
        backends = Counter(row.solution.backend for row in table.rows)
        counts = "".join(f", {count} {name}" for name, count in backends.most_common())
        verdict = counted(len(faults), "fault") if faults else "no faults"
        show(f"{table.file}: {counted(len(table.rows), 'row')}{counts}; {verdict}")
        clean = clean and not faults
    return clean


def _for_other_versions(rows: Sequence[Row], place: torch.device) -> set[Row]:
    """Those beside which the table has a row that was measured with nearer versions."""
    by_key: dict[object, list[Row]] = {}
    for row in rows:
        by_key.setdefault(row.key, []).append(row)
    running = functools.partial(running_version, place=place)
    nearest = {key: nearest_first(rivals, running)[0] for key, rivals in by_key.items()}
    return {row for row in rows if conflict(row.libver, nearest[row.key].libver)}


def fault_of(row: Row, place: torch.device, is_wanted: bool = True) -> str | None:
    """Whether a row is stale or declined, and why. For a row that may serve here, this compiles its kernel."""
    applies = is_wanted and may_serve(row.device, identify(place))
    shape = Shape(row.problem, row.lda, row.ldb)
    try:
        if reason := staleness(row, place if applies else None):
            raise Stale(reason)
        if applies and not products.unsupported(shape, place):
            prepare_row(row, products.call_for(shape, place))
    except Declined as error:
        return f"{'stale' if isinstance(error, Stale) else 'declined'}: {error}"
    return None


def _spans(lines: Sequence[int]) -> str:
    """Rising line numbers in the form "2-5,9"."""
    # Within a run, a line's number and its position rise together.
    runs = ([line for _, line in run] for _, run in itertools.groupby(enumerate(lines), lambda each: each[1] - each[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def merge_files(files: Sequence[Path], target: Path | None) -> None:
    tables = [read_whole_table(path) for path in files]
    require_lasting_text(tables if target is None else [*tables, read_existing(target)])
    merged = merge(tables)
    if target is None:
        print(table_text(merged), end="")
    else:
        require_updatable(target)
        require_writable(target, "--output")
        update_table(target, merged, keep_other_versions=False)
    shadowed = sum(len(table.rows) for table in tables) - len(merged.rows)
    say(f"Merged {counted(len(merged.rows), 'row')}; {shadowed} more had the key of an earlier row.")


def convert(path: Path) -> None:
    """Rewrites a table of aiter's in our format, and keeps the original beside it."""
    require_lasting_text([read_whole_table(path)])
    if not is_aiters(path):
        say(f"{path} is not in aiter's format, and is left as it is.")
        return
    require_writable(path, "the table")
    for number in itertools.count():
        backup = path.with_name(f"{path.name}.bak{number or ''}")
        if not backup.exists():
            shutil.copy2(path, backup)
        if backup.is_file() and backup.read_bytes() == path.read_bytes():
            break
    update_table(path, Table("", []), convert=True)
    say(f"{path} is now in aiter_gemm's format. The original is kept as {backup}.")

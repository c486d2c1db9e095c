"""Refuses a rewrite that would harm a file: one in aiter's format, or one whose text would not survive."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from ..core.errors import InputError
from .rows import Table
from .text import column_key, has_raw_bytes, read_lines, sheet_of

_CURE = 'save it as UTF-8 ("CSV UTF-8" in a spreadsheet, or `iconv -f ITS_ENCODING -t UTF-8`)'
# In GBK or Shift JIS, a character can end in the byte of "|", or have the bytes of a Unicode space.
_MAY_BE_A_CHARACTER = re.compile(r"[^\S\x00-\x7f]")
_MAY_END_A_CHARACTER = re.compile(r"[^\x00-\x7f]\|")


def is_aiters(path: Path) -> bool:
    """Whether a table is laid out as aiter's tuners write it, so that aiter may still be reading it."""
    if not path.is_file() or not path.stat().st_size:
        return False
    keys = set(map(column_key, sheet_of(path, read_lines(path)).header))
    return "format" not in keys and not keys.isdisjoint(("solidx", "kernelid"))


def require_our_format(path: Path) -> None:
    if is_aiters(path):
        raise InputError(
            f"{path}: this table is in aiter's format, and aiter could not use it with our rows; write to another "
            f"file, or if aiter no longer reads it, run `aiter-gemm table convert {shlex.quote(str(path))}` first"
        )


def require_lasting_text(tables: Sequence[Table]) -> None:
    """Text in an unknown encoding is written back byte for byte, so it can share a file only with ASCII."""
    texts = [_beyond_ascii(table) for table in tables]
    unknown = [(table, own) for table, own in zip(tables, texts, strict=True) if any(map(has_raw_bytes, own))]
    everything = set[str]().union(*texts)
    if unknown and not any(own == everything for _, own in unknown):
        table, own = unknown[0]
        others = [other.file for other, theirs in zip(tables, texts, strict=True) if theirs - own and other.file]
        raise InputError(
            f"{table.file}: this file is not UTF-8, so its text cannot share a table with that of "
            f"{', '.join(others) or 'the other rows'}; {_CURE}"
        )
    for table, _ in unknown:
        if table.file and not _splits_cleanly(Path(table.file)):
            raise InputError(f"{table.file}: this file is not UTF-8, and rewriting could change its text; {_CURE}")


def _beyond_ascii(table: Table) -> set[str]:
    texts = {*table.notes, *table.extra_columns}
    for row in table.rows:
        texts.update((row.device.arch, row.device.name, *row.solution[:2], row.libver), dict(row.extras).values())
    return {text for text in texts if not text.isascii()}


def _splits_cleanly(path: Path) -> bool:
    if not path.is_file():  # A pipe cannot be read again.
        return False
    lines = read_lines(path)
    has_bars = sheet_of(path, lines).delimiter == "|"
    return not any(
        _MAY_BE_A_CHARACTER.search(line) or (has_bars and _MAY_END_A_CHARACTER.search(line)) for line in lines
    )

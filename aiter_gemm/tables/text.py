"""From the bytes of a CSV file, however it was saved, to a header and numbered rows of cells."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..core.errors import InputError
from .rows import COLUMNS

MAX_BYTES = 256 << 20
MAX_ROWS = 1_000_000
HEADER_WITHIN = 1000  # lines
DELIMITERS = ",;\t|"
ARCHIVE_OPENINGS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")  # zip or xlsx, xls, gzip
_SPREADSHEET_ERROR = re.compile(r'\s*"?#(N/A|[A-Z/0]+[!?])"?\s*[,;\t|]')


class Sheet(NamedTuple):
    file: str
    delimiter: str
    header: list[str]
    header_line: int
    rows: Iterator[tuple[int, list[str]]]  # line number and cells
    notes: list[str]  # grows as `rows` is read


def column_key(name: str) -> str:
    """A header cell without its case, spaces or punctuation between words."""
    return re.sub(r"[\s_\-\ufeff\udca0]", "", name).lower()


KNOWN_KEYS = {column_key(name): name for name in COLUMNS}


class NoHeader(InputError):
    pass


def _decoded(data: bytes) -> str:
    """No guess is made at a code page: all that we interpret is ASCII, and other bytes stay as they are."""
    encoding = json.detect_encoding(data)
    return data.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "strict")


def has_raw_bytes(text: str) -> bool:
    """Whether some of the text was not Unicode in its file."""
    return re.search(r"[\udc80-\udcff]", text) is not None


def read_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: larger than {MAX_BYTES >> 20} MiB; split the file")
    if data.startswith(ARCHIVE_OPENINGS):
        raise InputError(f"{path}: this is a workbook or an archive; save it as CSV")
    # Rotating a log that is in use leaves a hole of zeros in it.
    is_log = path.suffix.lower() == ".log"
    try:
        text = _decoded(data.lstrip(b"\0") if is_log and data.startswith(b"\0\0") else data)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not valid {error.encoding} at byte {error.start}; save it as UTF-8") from None
    if is_log:
        text = text.replace("\0", "")
    if "\0" in text:
        raise InputError(f"{path}: this is not a text file; if it holds a table, save it as CSV in UTF-8")
    # Lines can end in two returns when a file has been converted twice, and in Ctrl-Z on old systems.
    lines = re.sub(r"\r(?:\r*\n)?", "\n", text.rstrip("\x1a")).split("\n")
    if len(lines) > MAX_ROWS + HEADER_WITHIN:
        raise _too_many_rows(path)
    return lines


def sheet_of(path: Path, lines: list[str]) -> Sheet:
    position, delimiter, header = _find_header(path, lines)
    if len(lines) - lines.count("") - position - 1 > MAX_ROWS:
        raise _too_many_rows(path)
    notes = [note for line in lines[:position] if (note := _note(line, delimiter))]
    rows = _rows(path, lines, position + 1, delimiter, header, notes)
    return Sheet(str(path), delimiter, header, position + 1, rows, notes)


def _too_many_rows(path: Path) -> InputError:
    return InputError(f"{path}: more than {MAX_ROWS:,} rows; split the file")


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    near_miss = ""
    for position, line in enumerate(lines[:HEADER_WITHIN]):
        for delimiter in () if line.lstrip().startswith("#") else DELIMITERS:
            cells = _split(line, delimiter)
            missing = sorted({"m", "n", "k"} - {column_key(cell) for cell in cells})
            if not missing:
                return position, delimiter, [cell.strip() for cell in cells]
            if len(missing) == 1 and not near_miss:
                near_miss = f"{path}:{position + 1}: the header has no column {missing[0].upper()}"
    if not any(line.strip() for line in lines):
        raise NoHeader(f"{path}: the file is empty; expected a header with the columns M, N and K")
    raise NoHeader(near_miss or f"{path}: found no header with the columns M, N and K")


def _note(line: str, delimiter: str) -> str:
    """The text of a title or comment, less the quotes and empty cells that a spreadsheet adds."""
    text = line.strip().rstrip(delimiter + " ")
    if text.startswith('"'):
        text = delimiter.join(_split(text, delimiter)).rstrip(delimiter)
    return "" if re.fullmatch(r"sep=.?|```\w*", text, re.IGNORECASE) else text.lstrip("#").strip()


def _rows(
    path: Path, lines: list[str], start: int, delimiter: str, header: list[str], notes: list[str]
) -> Iterator[tuple[int, list[str]]]:
    number = start
    between_rows = True

    def without_comments() -> Iterator[str]:
        nonlocal number, between_rows
        for line in lines[start:]:
            number += 1
            # Comments are set aside before parsing, because a quote in one would swallow the rows below.
            if between_rows and "#" in line and line.lstrip(' \t"').startswith("#") and not is_row(line):
                notes.extend(filter(None, [_note(line, delimiter)]))
            elif not (between_rows and line.startswith("```")):
                between_rows = False
                yield line + "\n"

    def is_row(line: str) -> bool:
        """A spreadsheet's error, or "#3" in a column of the user's own, does not start a comment."""
        if _SPREADSHEET_ERROR.match(line):
            return True
        cells = _split(line, delimiter)
        return first_is_free and len(cells) == len(header) and cells[0].strip()[1:].isdigit()

    keys = [column_key(cell) for cell in header]
    sizes = [keys.index(name) for name in "mnk"]
    first_is_free = keys[0] not in KNOWN_KEYS
    # Windows-1252's no-break space is padding too, in the columns that hold no text of the user's.
    is_padded = any("\udca0" in line for line in lines)
    ours = {at for at, key in enumerate(keys) if key in KNOWN_KEYS and key not in ("device", "kernelname", "libver")}
    try:
        for cells in csv.reader(without_comments(), delimiter=delimiter, skipinitialspace=True, strict=True):
            between_rows = True
            if is_padded:
                cells = [cell.strip(" \udca0") if at in ours else cell for at, cell in enumerate(cells)]
            # Files that were joined end to end repeat their header.
            repeated = len(cells) > sizes[0] and cells[sizes[0]][:1] > "9" and list(map(column_key, cells)) == keys
            if not repeated and any(map(str.strip, cells)):
                yield number, cells
    except csv.Error as error:
        raise InputError(f"{path}:{number}: {error}; is a quote left open?") from None

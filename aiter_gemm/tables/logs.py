"""Finds and counts the shapes in other tools' output. Memory grows with the distinct shapes, and not with the lines."""

import csv
import functools
import itertools
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..core.errors import InputError, TableWarning
from ..core.wording import counted
from . import aiter, blas, log_lines, tunableop
from .aiter_log import Lookup
from .rows import Shape
from .text import DELIMITERS, HEADER_WITHIN, MAX_ROWS, column_key

MAX_SHAPES = 1_000_000
_MAX_ENTRY = 8192  # characters
_MAX_REASONS = 20
_PARSERS: dict[str, Callable[[str], Shape | Lookup]] = {
    "tunableop": tunableop.from_key, "command": blas.from_command, "yaml": blas.from_yaml, "aiter": Lookup.parse,
}  # fmt: skip
# How each kind of entry starts. Several processes may write to one log, so a line can hold more than one.
_STARTS = re.compile(
    rf"(?P<tunableop>\b(?:scaled)?gemm[a-z]{{0,30}}tunableop_)|(?P<command>{log_lines.COMMAND}\s+(?:--?[a-z]|\\))"
    r"|(?P<yaml>-\s+\{(?=[^{}]*?(?:transa|rocblas_function)['\"]?:|[^{}]*?function['\"]?:\s+['\"]?matmul))"
    r"|(?P<aiter>shape\s+(?:is\s+)?[bm]:\d)"
)
_HEADER = re.compile(r"k[\s\"]{0,20}(?:[,;\t|]|$)")
_BLAS_ROW = re.compile(r"[ntc] ?, ?[ntc] ?, ?\d")
_LONE_KEY = re.compile(r"\b[nt]{2}_\d+_\d+_\d+_")
_PREAMBLE = re.compile(r"\W?validator\W+pt_version")


class _Header(NamedTuple):
    delimiter: str
    titles: list[str]
    is_blas: bool

    @classmethod
    def of(cls, line: str) -> "_Header | None":
        for delimiter in DELIMITERS if _HEADER.search(line) else "":
            if line.count(delimiter) >= 2:
                titles = list(map(column_key, _cells(line, delimiter)))
                if {"m", "n", "k"} <= set(titles):
                    is_blas = blas.is_header(titles)
                    return cls(delimiter, list(map(blas.key, titles)) if is_blas else titles, is_blas)
        return None

    def has_row(self, line: str) -> bool:
        found = dict(zip(self.titles, _cells(line, self.delimiter), strict=False))
        return all(re.fullmatch(r"\d[\d\s.,'e+]*", found.get(name, "")) for name in "mnk")


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        first, *others = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except (csv.Error, ValueError):
        return []
    # hipblaslt-bench numbers its headers, as in "[0]:transA", and a launcher may add a rank.
    return [cell.strip() for cell in (first[max(first.rfind("]"), first.rfind(":")) + 1 :], *others)]


def _entries(line: str) -> Iterator[tuple[str, str]]:
    """The kind and the text of each."""
    if not ("shape" in line or "-bench" in line or "tunableop_" in line or "{" in line):
        return
    # TunableOp can repeat a row's product as YAML.
    starts = [each for each in _STARTS.finditer(line) if not line.endswith("blas_params: ", 0, each.start())]
    for start, end in zip(starts, [*(each.start() for each in starts[1:]), len(line)], strict=False):
        yield str(start.lastgroup), " ".join(line[start.start() : end].split())[:_MAX_ENTRY]


def is_log(path: Path, lines: Iterable[str]) -> bool:
    """Whether a file is another tool's output, and not a table. An idle rank leaves a log with no entry."""
    header, is_empty, is_named_log = None, True, path.suffix.lower() in (".log", ".yaml", ".yml")
    has_entries = False
    for number, line in log_lines.statements(lines):
        is_empty, is_early = False, number <= HEADER_WITHIN
        if header and number > MAX_ROWS + HEADER_WITHIN:
            return False
        if not (header or is_early) and (is_named_log or has_entries):
            return True
        if not header and (found := _Header.of(line)):
            if found.is_blas:
                return True
            # A table's title may quote the command that it came from.
            if path.suffix.lower() == ".csv" and {"libtype", "format"} & set(found.titles):
                return False
            header = found if is_early else None
        elif any(_entries(line)):
            has_entries |= not (header and header.has_row(line))
        elif not header:
            has_entries |= bool(_BLAS_ROW.match(line) or _PREAMBLE.match(line))
        if header and has_entries:
            return True
    return not header and (has_entries or is_named_log or (is_empty and path.name.startswith("tunableop")))


class _Tally:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.calls: Counter[Shape | Lookup] = Counter()
        self.counts_calls = False
        self._first_lines: dict[Lookup, int] = {}
        self._results: dict[Shape, None] = {}
        self._commanded: defaultdict[tuple[int, ...], set[str]] = defaultdict(set)  # the dtypes run at each size
        self._header: _Header | None = None
        self._skipped: dict[str, tuple[int, int]] = {}  # the first line and the count, by reason
        self._parse = functools.lru_cache(4096)(lambda kind, text: _PARSERS[kind](text))

    def read(self, number: int, line: str) -> None:
        entries = list(_entries(line))
        for kind, text in entries:
            try:
                self._add(number, kind, self._parse(kind, text))
            except ValueError as error:
                self._skip(number, str(error))
        if not entries:
            try:
                self._read_csv(line)
            except ValueError as error:
                self._skip(number, str(error))
        if len(self.calls) + len(self._results) > MAX_SHAPES:
            raise InputError(f"{self.path}:{number}: more than {MAX_SHAPES:,} distinct shapes; split the file")

    def _add(self, number: int, kind: str, entry: Shape | Lookup) -> None:
        self.counts_calls = True
        if isinstance(entry, Lookup):
            self.calls[entry] += 1
            self._first_lines.setdefault(entry, number)
            return
        self.calls[entry if entry.calls == 1 else entry._replace(calls=1)] += entry.calls
        if kind in ("command", "yaml"):
            self._commanded[entry.problem[:3]].add(entry.problem.dtype)

    def _read_csv(self, line: str) -> None:
        if header := _Header.of(line):
            self._header = header
        elif (header := self._header) and not header.is_blas and header.has_row(line):
            raise ValueError("a row of a table inside a log; save the table as a file of its own")
        elif given := self._blas_row(line):
            self._add_result(given)
        elif "_ld_" in line and _LONE_KEY.search(line):
            raise ValueError("a key of TunableOp's with no operation that we know")

    def _blas_row(self, line: str) -> blas.Arguments | None:
        if (header := self._header) and header.delimiter in line and header.is_blas:
            row = _cells(line, header.delimiter)
            given = dict(zip(header.titles, row, strict=False))
            if given.get("transa") in ("n", "t", "c") or (len(row) == len(header.titles) and header.has_row(line)):
                if len(row) == len(header.titles):
                    return blas.from_cells(header.titles, row, header.delimiter)
                if "inputtype" not in given or len(row) not in blas.OVERRIDE_COLUMNS:
                    raise ValueError(f"{counted(len(row), 'cell')} where the header has {len(header.titles)}")
        if not _BLAS_ROW.match(line):
            return None
        if len(row := _cells(line, ",")) not in blas.OVERRIDE_COLUMNS:
            raise ValueError("a row of BLAS arguments with no header")
        return blas.from_cells(blas.OVERRIDE_COLUMNS[len(row)], row, ",")

    def _add_result(self, given: blas.Arguments) -> None:
        """A bench prints a row for each solution that it tries, so rows are not calls, and may repeat a command."""
        dtypes = self._commanded.get(blas.sizes(given), ())
        if dtypes and not blas.has_operand_types(given):
            return
        shape = blas.from_arguments(given)
        if "callcount" in given:
            self._add(0, "row", shape)
        elif shape.problem.dtype not in dtypes:
            self._results[shape] = None

    def _skip(self, number: int, reason: str, count: int = 1) -> None:
        if reason not in self._skipped and len(self._skipped) >= _MAX_REASONS:
            reason = "for other reasons"
        first, before = self._skipped.get(reason, (number, 0))
        self._skipped[reason] = first, before + count

    def shapes(self) -> list[Shape]:
        kernels = defaultdict(set)
        for lookup in self._first_lines:
            kernels[lookup.table].add(lookup.kernel)
        families = {table: aiter.Families(table, names) for table, names in kernels.items()}
        calls: Counter[Shape] = Counter()
        for entry, count in self.calls.items():
            if isinstance(entry, Shape):
                calls[entry] += count
                continue
            try:
                calls[entry.shape(families[entry.table])] += count
            except ValueError as error:
                self._skip(self._first_lines[entry], str(error), count)
        calls.update(shape for shape in self._results if shape not in calls)
        # A product with no elements needs no kernel.
        return [each._replace(calls=n) for each, n in calls.items() if all(each.problem[:3]) and each.problem.batch]

    def complaints(self) -> list[str]:
        return [
            f"{self.path}:{first}: skipped: {reason}" + f" ({count:,} entries)" * (count > 1)
            for reason, (first, count) in sorted(self._skipped.items(), key=lambda each: each[1])
        ]


def lines_of(path: Path) -> tuple[Iterator[str], bool]:
    """A file's lines as a stream, and whether it is a log."""
    if path.is_file():
        return log_lines.stream(path), is_log(path, log_lines.stream(path))
    # A pipe can be read only once, so the lines that decide are kept.
    lines, copy = itertools.tee(log_lines.stream(path))
    return lines, is_log(path, itertools.islice(copy, MAX_ROWS))


def shapes_in_log(path: Path, lines: Iterable[str]) -> tuple[list[Shape], bool]:
    """The shapes, and whether their calls are counted. Other lines are passed over, as a log holds much else."""
    tally = _Tally(path)
    for number, line in log_lines.statements(lines):
        tally.read(number, line)
    shapes = tally.shapes()
    if complaints := tally.complaints():
        warnings.warn("\n".join(complaints), TableWarning, stacklevel=2)
    return shapes, tally.counts_calls or not shapes

"""Tables and shape lists from files. Errors name the file, line, column and cause."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from ..core.device import ANY_AMD, Device
from ..core.elements import FLOAT_NAMES, is_scaled_anyway
from ..core.errors import InputError
from ..core.problem import Problem, Solution
from . import aiter, cells, logs
from .rows import FORMAT_VERSION, OPERATIONS, Evidence, Row, Shape, Table, dense_strides
from .text import KNOWN_KEYS, NoHeader, Sheet, column_key, read_lines, sheet_of

T = TypeVar("T")
_REQUIRED: Any = object()
_KIND_COLUMNS = (
    "format", "op", "B", "bias", "dtype", "wdtype", "outdtype", "scaleAB", "recipe", "amajor", "bmajor", "smajor",
    "tf32", "accumulate", "bpreshuffle", "lda", "ldb",
)  # fmt: skip
_DEVICE_COLUMNS = ("gfx", "cu_num", "device")
_SOLUTION_COLUMNS = ("libtype", "kernelName", "solidx", "params", "libver", "min_M")
_COUNT_ALIASES = {"calls": "calls", "count": "calls"}


class _BadRow(Exception):
    pass


class _Parser:
    """Rows repeat most of their cells, so each group of columns is parsed once for each distinct spelling."""

    def __init__(self, sheet: Sheet) -> None:
        self.sheet = sheet
        self.width = len(sheet.header)
        self.positions: dict[str, int] = {}
        self.extras: dict[str, int] = {}  # the positions of unknown columns
        for position, title in enumerate(sheet.header):
            name = KNOWN_KEYS.get(column_key(title))
            if name in self.positions:
                raise InputError(f"{sheet.file}:{sheet.header_line}: the header has column {name} twice")
            if name is not None:
                self.positions[name] = position
                continue
            title = cells.text(title)
            while title in self.extras or not title:
                title = f"{title or 'unnamed'}_{position + 1}"
            self.extras[title] = position
        self.implied: dict[str, str] = {}  # the cells of absent columns
        self._adopt_aiters_conventions()
        self._last_needed = max(self.positions.values())
        self._sizes, self._evidence = self._getter(("M", "N", "K")), self._getter(Evidence._fields)
        self._kinds = self._remembering(_KIND_COLUMNS, self._kind)
        self._devices_and_kinds = self._remembering((*_DEVICE_COLUMNS, *_KIND_COLUMNS), self._device_and_kind)
        self._solutions = self._remembering(_SOLUTION_COLUMNS, self._solution)

    def adopt(self, aliases: dict[str, str]) -> None:
        """Takes unknown columns, by their `column_key`, for known ones that are absent."""
        for title in list(self.extras):
            if (name := aliases.get(column_key(title))) and name not in self.positions:
                self.positions[name] = self.extras.pop(title)

    def _adopt_aiters_conventions(self) -> None:
        sheet, has_dtype, keys = self.sheet, "dtype" in self.positions, set(map(column_key, self.extras))
        self.adopt(aiter.ALIASES)
        if "kernelid" in keys or ("solidx" in self.positions and "format" not in self.positions):
            self.implied |= {"gfx": ANY_AMD, "cu_num": "0"} | ({"libtype": "ck"} if "kernelid" in keys else {})
        if has_dtype:
            return
        first = list(itertools.islice(sheet.rows, 1))
        self.sheet = sheet._replace(rows=itertools.chain(first, sheet.rows))
        at = self.positions.get("kernelName", self.width) if "kernelid" in keys else self.width
        kernels = [name for _, row in first for name in row[at : min(at + 1, self.width)]]
        family = aiter.family_cells(sheet.file, *kernels, "a8w8" * ("qdtypew" in keys))
        if not family and "kernelid" in keys:
            raise InputError(
                f"{sheet.file}: this is one of aiter's quantized or batched tables, but nothing says which; give it "
                "aiter's name for it, such as a8w8_blockscale_tuned_gemm.csv, or add a dtype column"
            )
        self.implied |= family

    def _getter(self, columns: Iterable[str]) -> Callable[[list[str]], Any]:
        # Absent columns read the empty cell that `each` appends.
        return itemgetter(*(self.positions.get(name, self.width) for name in columns))

    def _remembering(self, columns: Iterable[str], parse: Callable[[list[str]], T]) -> Callable[[list[str]], T]:
        spelling_of = self._getter(columns)
        seen: dict[Any, T] = {}
        return lambda row: seen.get(spelling := spelling_of(row)) or seen.setdefault(spelling, parse(row))

    def each(self, parse: Callable[[list[str], int], T]) -> tuple[list[T], list[str]]:
        """The rows that can be parsed, and an error for each of the others."""
        parsed, errors = [], []
        for line, row in self.sheet.rows:
            try:
                if len(row) != self.width:
                    if len(row) <= self._last_needed or any(map(str.strip, row[self.width :])):
                        raise _BadRow(f"{len(row)} cells where the header has {self.width}")
                    row = (row + [""] * self.width)[: self.width]
                row.append("")
                parsed.append(parse(row, line))
            except _BadRow as error:
                errors.append(f"{self.sheet.file}:{line}: {error}")
        return parsed, errors

    def _cell(self, row: list[str], column: str, parse: Callable[[str], T], default: T = _REQUIRED) -> T:
        cell = row[self.positions[column]] if column in self.positions else self.implied.get(column, "")
        if default is not _REQUIRED and cells.is_missing(cell):
            return default
        try:
            if not cell.strip():
                raise ValueError("expected a value")
            return parse(cell)
        except ValueError as error:
            raise _BadRow(f"column {column} is {cell.strip()[:80]!r}; {error}") from None

    def _integer(self, row: list[str], column: str, low: int, default: Any = _REQUIRED) -> Any:
        return self._cell(row, column, lambda cell: cells.integer(cell, self.sheet.delimiter, low), default)

    def _mnk(self, row: list[str]) -> tuple[int, int, int]:
        m, n, k = self._sizes(row)
        digits = m + n + k
        if digits.isascii() and digits.isdigit() and len(digits) < 19 and m and n and k:
            sizes = int(m), int(n), int(k)
            if all(sizes):
                return sizes
        return self._integer(row, "M", 1), self._integer(row, "N", 1), self._integer(row, "K", 1)

    def _kind(self, row: list[str]) -> Shape:
        """The shape, less its sizes."""
        version = self._integer(row, "format", 1, FORMAT_VERSION)
        if version > FORMAT_VERSION:
            raise _BadRow(f"column format is {version}, but this release reads only {FORMAT_VERSION}; upgrade")
        dtype = self._cell(row, "dtype", cells.dtype, "bf16")
        bias, scaled, tf32, accumulate, preshuffled = (
            self._cell(row, name, cells.boolean, False)
            for name in ("bias", "scaleAB", "tf32", "accumulate", "bpreshuffle")
        )
        a_major, b_major, s_major = (
            self._cell(row, name, lambda cell: cells.one_of(cell, ("k", "mn")), "k")
            for name in ("amajor", "bmajor", "smajor")
        )
        scaled = scaled or is_scaled_anyway(dtype)
        problem = Problem(
            0, 0, 0, dtype,
            wdtype=self._cell(row, "wdtype", cells.dtype, dtype),
            outdtype=self._cell(row, "outdtype", cells.dtype, dtype if dtype in FLOAT_NAMES else "bf16"),
            scale=self._cell(row, "recipe", cells.recipe, "tensor" if scaled else "none"),
            op=self._cell(row, "op", lambda cell: cells.one_of(cell, OPERATIONS), "gemm"),
            batch=self._integer(row, "B", 1, 1),
            bias=bias, a_major=a_major, b_major=b_major, tf32=tf32 and dtype == "fp32",
            accumulate=accumulate, preshuffled=preshuffled, s_major=s_major,
        )  # fmt: skip
        return Shape(problem, self._integer(row, "lda", 0, 0), self._integer(row, "ldb", 0, 0))

    def _device_and_kind(self, row: list[str]) -> tuple[Device, tuple[Any, ...], int, int]:
        kind = self._kind(row)
        arch = self._cell(row, "gfx", cells.text).lower().split(":")[0]
        name = " ".join(self._cell(row, "device", cells.text, "").split())
        return Device(arch, self._integer(row, "cu_num", 0), name), kind.problem.on(arch)[3:], kind.lda, kind.ldb

    def _solution(self, row: list[str]) -> tuple[Solution, str, int]:
        params: dict[str, int] = self._cell(row, "params", cells.parameters, {})
        if (index := self._integer(row, "solidx", -(2**31), None)) is not None:
            params["solidx"] = index
        backend = self._cell(row, "libtype", cells.text).lower()
        kernel = self._cell(row, "kernelName", cells.text, "default")
        solution = aiter.in_our_terms(Solution(backend, kernel, tuple(sorted(params.items()))))
        return solution, self._cell(row, "libver", cells.text, ""), self._integer(row, "min_M", 0, 0)

    def _measurements(self, row: list[str]) -> Evidence:
        try:
            # Only NaN differs from itself.
            return Evidence._make([v if cell and (v := float(cell)) == v else None for cell in self._evidence(row)])
        except ValueError:
            parse = functools.partial(cells.measurement, delimiter=self.sheet.delimiter)
            return Evidence._make([self._cell(row, name, parse, None) for name in Evidence._fields])

    def row(self, row: list[str], line: int) -> Row:
        device, kind, lda, ldb = self._devices_and_kinds(row)
        solution, libver, min_m = self._solutions(row)
        extras = tuple([(title, cells.text(row[at])) for title, at in self.extras.items() if row[at]])
        problem = Problem._make(self._mnk(row) + kind)
        if min_m > problem.m:
            raise _BadRow(f"column min_M is {min_m}; expected at most M, which is {problem.m}, or nothing")
        evidence = self._measurements(row)
        return Row(device, problem, solution, libver, evidence, lda, ldb, min_m, extras, self.sheet.file, line)

    def shape(self, row: list[str], line: int) -> Shape:
        kind = self._kinds(row)
        problem = Problem._make(self._mnk(row) + kind.problem[3:])
        for column, stride, dense in zip(("lda", "ldb"), (kind.lda, kind.ldb), dense_strides(problem), strict=True):
            if 0 < stride < dense:
                raise _BadRow(f"column {column} is {stride}; expected at least {dense}, or nothing")
        return Shape.laid_out(problem, kind.lda, kind.ldb)._replace(calls=self._integer(row, "calls", 0, 1))


def read_table(path: Path) -> Table:
    """Every row that can be read, and an error for each that cannot. Raises if the whole file is unusable."""
    sheet = _sheet_or_log(path)
    if not isinstance(sheet, Sheet):
        raise InputError(f"{path}: this is a log or a TunableOp file; `aiter-gemm tune` makes a table from its shapes")
    parser = _Parser(sheet)
    if missing := [name for name in ("gfx", "cu_num", "libtype") if name not in {*parser.positions, *parser.implied}]:
        raise InputError(
            f"{path}:{sheet.header_line}: not a tuning table, as the header lacks {', '.join(missing)}; "
            "`aiter-gemm tune` makes a table from a shape list"
        )
    rows, errors = parser.each(parser.row)
    filled = {title for row in rows for title, _ in row.extras}
    titles = [title for title, position in parser.extras.items() if sheet.header[position] or title in filled]
    return Table(str(path), rows, errors, sheet.notes, titles)


def read_whole_table(path: Path) -> Table:
    table = read_table(path)
    _refuse(table.errors)
    return table


def read_shapes(path: Path) -> list[Shape]:
    """From a shape list, a table, a recording, or another tool's log."""
    return read_shape_list(path)[0]


def read_shape_list(path: Path) -> tuple[list[Shape], bool]:
    """The shapes, and whether the file counts their calls."""
    sheet = _sheet_or_log(path)
    if not isinstance(sheet, Sheet):
        return logs.shapes_in_log(path, sheet), True
    parser = _Parser(sheet)
    parser.adopt(_COUNT_ALIASES)
    shapes, errors = parser.each(parser.shape)
    _refuse(errors)
    return shapes, "calls" in parser.positions


def _sheet_or_log(path: Path) -> Sheet | list[str]:
    lines = read_lines(path)
    try:
        return sheet_of(path, lines)
    except NoHeader:
        if logs.is_log(path, lines):
            return lines
        raise


def _refuse(errors: Sequence[str]) -> None:
    if errors:
        more = [f"and {len(errors) - 10} more"] if len(errors) > 10 else []
        raise InputError("\n".join([*errors[:10], *more]))

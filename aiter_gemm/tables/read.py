"""Tables and shape lists from files. Errors name the file, line, column and cause."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from ..core.device import ANY_AMD, Device
from ..core.elements import FLOAT_NAMES, is_scaled_anyway
from ..core.errors import InputError, TableWarning
from ..core.problem import Problem, Solution
from ..core.wording import counted
from . import aiter, blas, cells, columns, logs
from .rows import FORMAT_VERSION, OPERATIONS, Evidence, Row, Shape, Table, dense_strides
from .text import KNOWN_KEYS, MAX_ROWS, NoHeader, Sheet, column_key, read_lines, sheet_of

T = TypeVar("T")
_REQUIRED: Any = object()
_KIND_COLUMNS = (
    "format", "op", "B", "bias", "dtype", "wdtype", "outdtype", "scaleAB", "recipe", "amajor", "bmajor", "smajor",
    "tf32", "accumulate", "bpreshuffle", "lda", "ldb", "group_size", "bits", "w_scale_block",
)  # fmt: skip
_KEY_COLUMNS = _KIND_COLUMNS[1:-3]
_NO_FAMILY = (
    "this is one of aiter's quantized or batched tables, but nothing says which; give it aiter's name for it, such as "
    "a8w8_blockscale_tuned_gemm.csv, or add a dtype column"
)
_SCALE_BLOCKS = "128x128", "32x32", "1x32", "1x128"  # of the weights, in aiter's tables for E8M0 scales
_DEVICE_COLUMNS = ("gfx", "cu_num", "device")
_SOLUTION_COLUMNS = ("libtype", "kernelName", "solidx", "params", "libver", "min_M")
_TABLE_COLUMNS = ("format", "libtype")


class _BadRow(Exception):
    pass


class _Parser:
    """Rows repeat most of their cells, so each group of columns is parsed once for each distinct spelling."""

    def __init__(self, sheet: Sheet, for_shapes: bool = False) -> None:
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
        self._families: aiter.Families | None = None
        self._adopt_aiters_conventions()
        self._last_needed = max(self.positions.values())
        if for_shapes:
            self.adopt({"calls": "calls"})
            self.adopt({alias: name for alias, name in columns.ALIASES.items() if name == "calls"})
        self._is_list = {*self.positions, *self.implied}.isdisjoint(_TABLE_COLUMNS)
        if not self._is_list:
            self._name_lookalikes()
        elif for_shapes:
            self._adopt_users_names()
        self._find_families()
        own = {columns.key(title): at for title, at in self.extras.items()}
        self._layer = next((own[name] for name in columns.LAYER if name in own), self.width)
        # Where a kernel's name tells the family, rows that differ in nothing else are of different kinds.
        kind_columns = (*_KIND_COLUMNS, "kernelName") if self._families else _KIND_COLUMNS
        self._sizes, self._evidence = self._getter(("M", "N", "K")), self._getter(Evidence._fields)
        self._kinds = self._remembering(kind_columns, self._kind)
        self._devices_and_kinds = self._remembering((*_DEVICE_COLUMNS, *kind_columns), self._device_and_kind)
        self._solutions = self._remembering(_SOLUTION_COLUMNS, self._solution)

    def adopt(self, aliases: dict[str, str]) -> None:
        """Takes unknown columns, by their `columns.key`, for known ones that are absent."""
        for title in list(self.extras):
            if (name := aliases.get(columns.key(title))) and name not in self.positions:
                self.positions[name] = self.extras.pop(title)

    def _adopt_aiters_conventions(self) -> None:
        keys = set(map(column_key, self.extras))
        self._has_weight_type = "qdtypew" in keys and "dtype" not in self.positions
        self._names_kernels = "kernelid" in keys
        self._is_awq = aiter.is_awq(self.sheet.file) and self.positions.keys().isdisjoint(("format", "op", "recipe"))
        self.adopt(aiter.ALIASES | (aiter.AWQ_ALIASES if self._is_awq else {}))
        if self._names_kernels or ("solidx" in self.positions and "format" not in self.positions):
            self.implied |= {"gfx": ANY_AMD, "cu_num": "0"} | ({"libtype": "ck"} if self._names_kernels else {})

    def _find_families(self) -> None:
        says_type = "dtype" in self.positions and not self._has_weight_type
        is_tuned_by_aiter = self._names_kernels and "format" not in self.positions
        if not self._is_awq and (aiter.is_awq(self.sheet.file) or (says_type and not is_tuned_by_aiter)):
            return
        kernels = {self._kernel(row) for row in self._peek(None)} if self._names_kernels else set()
        families = aiter.Families(self.sheet.file, kernels)
        if any(families.of(kernel, self._has_weight_type) for kernel in kernels or [""]):
            self._families = families
        elif self._names_kernels and not says_type:
            raise InputError(f"{self.sheet.file}: {_NO_FAMILY}")

    def _peek(self, count: int | None) -> list[list[str]]:
        rows = list(itertools.islice(self.sheet.rows, count))
        self.sheet = self.sheet._replace(rows=itertools.chain(rows, self.sheet.rows))
        return [row for _, row in rows]

    def _kernel(self, row: list[str]) -> str:
        at = self.positions.get("kernelName", len(row))
        return row[at].strip() if self._names_kernels and at < len(row) else ""

    def _adopt_users_names(self) -> None:
        """In a shape list, a column that could change the shapes is understood or refused."""
        first = dict(enumerate(next(iter(self._peek(1)), [])))
        is_typed = any(columns.holds_a_type(first.get(at, "")) for t, at in self.extras.items() if t.lower() == "type")
        self.adopt(columns.ALIASES | ({"type": "dtype"} if is_typed else {}))
        if unclear := [
            repr(title) for title, at in self.extras.items() if columns.could_matter(title, first.get(at, ""))
        ]:
            raise InputError(
                f"{self.sheet.file}:{self.sheet.header_line}: column {', '.join(unclear)} could change what a shape "
                f"means; say it with one of {', '.join(_KEY_COLUMNS)}, or start its name with 'note' to have it ignored"
            )

    def _name_lookalikes(self) -> None:
        """A table's key is in our columns alone, whatever the user's own are called."""
        for title in () if "format" in self.positions else self.extras:
            if (name := columns.ALIASES.get(columns.key(title))) in _KEY_COLUMNS and name not in self.positions:
                where = f"{self.sheet.file}:{self.sheet.header_line}"
                message = f"{where}: column {title!r} is no part of a table's key; if it should be, name it {name}"
                warnings.warn(message, TableWarning, stacklevel=2)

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
                        raise _BadRow(f"{counted(len(row), 'cell')} where the header has {self.width}")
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
            title = self.sheet.header[self.positions[column]] if column in self.positions else column
            column = column if column_key(title) == column_key(column) else title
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

    def _family(self, row: list[str]) -> aiter.Family:
        if self._families is None:
            return aiter.Family()
        if (family := self._families.of(self._kernel(row), self._has_weight_type)) is None:
            raise _BadRow(_NO_FAMILY)
        if block := self._cell(row, "w_scale_block", lambda cell: cells.one_of(cell, _SCALE_BLOCKS), ""):
            return family._replace(recipe=f"1x{block.partition('x')[2]}/{block}/ue8m0")
        if not self._is_awq:
            return family
        self._cell(row, "bits", lambda cell: cells.integer(cell, self.sheet.delimiter, 4, 4), 4)
        group_size = self._integer(row, "group_size", 1, None)
        return family._replace(recipe=f"none/1x{group_size}") if group_size else family

    def _kind(self, row: list[str]) -> Shape:
        """The shape, less its sizes."""
        version = self._integer(row, "format", 1, FORMAT_VERSION)
        if version > FORMAT_VERSION:
            raise _BadRow(f"column format is {version}, but this release reads only {FORMAT_VERSION}; upgrade")
        family = self._family(row)
        dtype = self._cell(row, "dtype", cells.dtype, family.dtype)
        bias, scaled, tf32, accumulate = (
            self._cell(row, name, cells.boolean, False) for name in ("bias", "scaleAB", "tf32", "accumulate")
        )
        if (preshuffled := self._cell(row, "bpreshuffle", cells.boolean, family.preshuffled)) is None:
            raise _BadRow("the kernel takes plain or shuffled weights; add a bpreshuffle column that says which")
        a_major, b_major, s_major = (
            self._cell(row, name, lambda cell: cells.one_of(cell, ("k", "mn")), default)
            for name, default in (("amajor", "k"), ("bmajor", "k"), ("smajor", family.s_major(preshuffled)))
        )
        scaled = scaled or is_scaled_anyway(dtype)
        problem = Problem(
            0, 0, 0, dtype,
            wdtype=self._cell(row, "wdtype", cells.dtype, family.wdtype or dtype),
            outdtype=self._cell(row, "outdtype", cells.dtype, dtype if dtype in FLOAT_NAMES else "bf16"),
            scale=self._cell(row, "recipe", cells.recipe, family.recipe or ("tensor" if scaled else "none")),
            op=self._cell(row, "op", lambda cell: cells.one_of(cell, OPERATIONS), family.op),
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
        if self._is_list and any(columns.is_total(row[at]) for at in self.extras.values()):
            raise _BadRow("this row adds up the others, and is no shape; delete it, or put # before it")
        kind = self._kinds(row)
        problem = Problem._make(self._mnk(row) + kind.problem[3:])
        for column, stride, dense in zip(("lda", "ldb"), (kind.lda, kind.ldb), dense_strides(problem), strict=True):
            if 0 < stride < dense:
                raise _BadRow(f"column {column} is {stride}; expected at least {dense}, or nothing")
        layers = tuple(filter(None, " ".join(cells.text(row[self._layer]).split()).split(", ")))
        calls = self._integer(row, "calls", 0, 1)
        return Shape.laid_out(problem, kind.lda, kind.ldb)._replace(calls=calls, layers=layers)


def read_table(path: Path) -> Table:
    """Every row that can be read, and an error for each that cannot. Raises if the whole file is unusable."""
    sheet = _tables_sheet(path)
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
    lines, is_log = logs.lines_of(path)
    if is_log:
        return logs.shapes_in_log(path, lines)
    whole = read_lines(path) if path.is_file() else list(itertools.islice(lines, 2 * MAX_ROWS + 1))
    if len(whole) > 2 * MAX_ROWS:
        raise InputError(f"{path}: more than {MAX_ROWS:,} rows; split the file")
    parser = _Parser(sheet_of(path, whole), for_shapes=True)
    shapes, errors = parser.each(parser.shape)
    _refuse(errors)
    return shapes, "calls" in parser.positions


def _tables_sheet(path: Path) -> Sheet:
    lines = read_lines(path)
    try:
        sheet = sheet_of(path, lines)
        if not blas.is_header(sheet.header):
            return sheet
    except NoHeader:
        if not logs.is_log(path, lines):
            raise
    raise InputError(f"{path}: this is a log or another tool's file; `aiter-gemm tune` makes a table from its shapes")


def _refuse(errors: Sequence[str]) -> None:
    if errors:
        more = [f"and {len(errors) - 10} more"] if len(errors) > 10 else []
        raise InputError("\n".join([*errors[:10], *more]))

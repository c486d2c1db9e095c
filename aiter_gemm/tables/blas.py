"""Shapes from the arguments of hipBLASLt and rocBLAS, whether given as a command, as YAML or as a row of CSV.

Both are column-major. Their m is our N, their n our M, and their A our weights. All text here is in lower case.
"""

import contextlib
import re
from collections.abc import Collection

from ..core.elements import ANY_FP8, is_scaled_anyway
from ..core.problem import Problem
from . import cells
from .rows import Shape
from .text import column_key

Arguments = dict[str, str]

# f8_r has meant fnuz in older versions and OCP in newer ones, so it is taken as the card's own format.
_TYPES = {
    "f32_r": "fp32", "s": "fp32", "f16_r": "fp16", "fp16_r": "fp16", "h": "fp16", "bf16_r": "bf16",
    "f8_r": ANY_FP8, "f8_fnuz_r": "e4m3fnuz", "bf8_r": "e5m2", "bf8_fnuz_r": "e5m2fnuz",
    "i8_r": "int8", "i32_r": "int32", "f4_r": "fp4",
}  # fmt: skip
_OFF = ("0", "false", "none", "invalid")
_SCALES = {
    **dict.fromkeys(_OFF, "none"),
    **dict.fromkeys(("", "s", "1", "true", "scalar", "f32_r"), "tensor"),
    **dict.fromkeys(("v", "2", "vector"), "row"),
    **dict.fromkeys(("3", "1001"), "1x32/1x32/ue8m0"),
}
_SYNONYMS = {
    "sizem": "m", "sizen": "n", "sizek": "k", "transposea": "transa", "transposeb": "transb", "batch": "batchcount",
    "r": "precision", "f": "function", "rocblasfunction": "function", "outputtype": "dtype",
    "calls": "callcount", "count": "callcount",
}  # fmt: skip
_BEYOND_TABLES = {
    "groupedgemm": "a grouped product of hipBLASLt's",
    "gradient": "a gradient's epilogue",
    "swizzleb": "a shuffled input",
    "computeinputtypea": "operands that are cast inside the product",
    "computeinputtypeb": "operands that are cast inside the product",
}
_PRODUCT = re.compile(r"matmul|(rocblas_)?(?P<type>[hsdcz])?gemm(_strided)?(?P<batched>_batched)?(_ex3?)?(_64)?")
_OVERRIDE_START = ("transa", "transb", "m", "n", "batchcount", "k", "alpha", "beta", "lda", "ldb", "ldc")
_OVERRIDE_END = ("inputtype", "dtype", "computetype", "solutionindex")
# rocBLAS tells its two layouts apart by their number of cells, and needs no header.
OVERRIDE_COLUMNS = {
    15: [*_OVERRIDE_START, *_OVERRIDE_END],
    18: [*_OVERRIDE_START, "stridea", "strideb", "stridec", *_OVERRIDE_END],
}


def key(name: str) -> str:
    """One spelling for an argument, which commands, YAML and headers each name in their own way."""
    name = column_key(name)
    return _SYNONYMS.get(name, name)


def is_header(titles: Collection[str]) -> bool:
    keys = set(map(key, titles))
    return keys >= {"transa", "transb", "m", "n", "k", "lda", "ldb"} and not keys & {"libtype", "format"}


def laid_out(problem: Problem, ops: str, lda: int, ldb: int) -> Shape:
    """`ops` is the transposition of A and of B."""
    problem = problem._replace(b_major="mn" if ops[0] == "n" else "k", a_major="k" if ops[1] == "n" else "mn")
    return Shape.laid_out(problem, ldb, lda)


def named(name: str, names: dict[str, str]) -> str:
    if name not in names:
        raise ValueError(f"tables have no type or scaling {name[:80]!r}")
    return names[name]


def from_command(entry: str) -> Shape:
    command = re.split(r"[;|>&]| #", entry, maxsplit=1)[0].rstrip()
    if command.endswith("\\"):
        raise ValueError("the command is cut short")
    # A value may be absent or negative.
    flags = re.findall(r"(?<!\S)--?([a-z]\w*)(?:[ =]+(?!--?[a-z])(\S+))?", command)
    given = {key(name): value.strip("'\"`") for name, value in flags}
    is_rocblas = entry.startswith("rocblas")
    if is_rocblas and "function" not in given:
        raise ValueError("the command has no -f")
    # A library logs every type. Where one is absent from its line, the default would hide that the end is lost.
    is_logged = "_ex" in given["function"] if is_rocblas else next(iter(given), "") == "apimethod"
    return from_arguments(given if is_logged else {"precision": "f32_r" if is_rocblas else "f16_r", **given})


def from_yaml(entry: str) -> Shape:
    mapping, brace, _ = re.sub("['\"]", "", entry).partition("}")
    if not brace:
        raise ValueError("the entry is cut short")
    pairs = re.findall(r"\b(\w+) ?: ?([^,]*)", mapping)
    return from_arguments({key(name): value.strip() for name, value in pairs})


def from_cells(titles: list[str], row: list[str], delimiter: str) -> Arguments:
    """Whole numbers lose what a spreadsheet adds to them, so that a switch of 0.0 is off."""
    given = {title: cell for title, cell in zip(titles, row, strict=True) if cell}
    for title, cell in given.items():
        if cell[0].isdigit() and not cell.isdigit():
            with contextlib.suppress(ValueError):
                given[title] = str(cells.integer(cell, delimiter, 0))
    return given


def sizes(given: Arguments) -> tuple[int, int, int]:
    """Our M, N and K."""
    return _size(given, "n"), _size(given, "m"), _size(given, "k")


def has_operand_types(given: Arguments) -> bool:
    return not given.keys().isdisjoint(("atype", "inputtype", "precision"))


def from_arguments(given: Arguments) -> Shape:
    function = given.get("function", "matmul")
    if (product := _PRODUCT.fullmatch(function)) is None:
        raise ValueError(f"tables have no operation {function[:80]!r}")
    for name, meaning in _BEYOND_TABLES.items():
        if _is_on(given, name):
            raise ValueError(f"tables cannot describe {meaning}")
    m, n, k = sizes(given)
    common = product["type"] or given.get("inputtype") or given.get("precision")
    wdtype, dtype, outdtype = (_type(given, operand, common) for operand in "abd")
    recipes = {named(given.get(name, "0"), _SCALES) for name in ("scalea", "scaleb")} - {"none"}
    fine = recipes - {"tensor"}
    compute = given.get("computetype", "")
    problem = Problem(
        m, n, k, dtype, wdtype, outdtype,
        bias=_is_on(given, "biasvector"),
        scale=min(fine) if fine else "tensor" if recipes or is_scaled_anyway(dtype) else "none",
        tf32=dtype == "fp32" and (compute in ("x", "xf32_r", "c_xf32_r") or given.get("mathmode") == "1"),
        batch=_size(given, "batchcount", 1) if function == "matmul" or product["batched"] else 1,
        accumulate=bool(cells.measurement(given.get("beta", "0"), " ")), preshuffled=_is_on(given, "swizzlea"),
    )  # fmt: skip
    ops = "".join(cells.one_of(given.get(name, "n"), ("n", "t", "c")) for name in ("transa", "transb"))
    shape = laid_out(problem, ops, _size(given, "lda", 0), _size(given, "ldb", 0))
    return shape._replace(calls=_size(given, "callcount", 1))


def _is_on(given: Arguments, name: str) -> bool:
    return given.get(name, "0") not in _OFF


def _type(given: Arguments, operand: str, common: str | None) -> str:
    if not (name := given.get(f"{operand}type", common)):
        raise ValueError(f"the entry has no {operand}_type")
    return named(name, _TYPES)


def _size(given: Arguments, name: str, default: int | None = None) -> int:
    if name not in given:
        if default is None:
            raise ValueError(f"the entry has no {name}")
        return default
    try:
        return cells.integer(given[name], ",", 0)
    except ValueError as error:
        raise ValueError(f"{name} is {given[name][:80]!r}; {error}") from None

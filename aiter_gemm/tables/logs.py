"""Shapes from other tools' output: TunableOp's files, hipblaslt-bench lines, and aiter's log.

The first two speak column-major BLAS. Their m is our N, their n our M, and their A our weights.
"""

import re
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from ..core.elements import ANY_FP8, is_scaled_anyway
from ..core.errors import InputError, TableWarning
from ..core.problem import Problem
from . import aiter, cells
from .rows import Shape


class _NoSuchOperation(Exception):
    """The line is sound, but a table cannot describe its product."""


_TUNABLEOP_TYPES = {
    "float": "fp32", "tf32": "fp32", "half": "fp16", "bfloat16": "bf16", "float8_e4m3fn": "e4m3fn",
    "float8_e4m3fnuz": "e4m3fnuz", "float8_e5m2": "e5m2", "float8_e5m2fnuz": "e5m2fnuz",
}  # fmt: skip
_TUNABLEOP = re.compile(
    r"(?P<op>scaledgemm|gemm|gemmandbias|gemmstridedbatched)tunableop_(?P<types>\S+?)_(?P<ops>[nt]{2})\W+"
    r"(?P=ops)_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)(_b_(?P<batch>\d+))?(_ld_(?P<lda>\d+)_(?P<ldb>\d+)_\d+)?"
    r"(_rw_(?P<rowwise>[01])_bias_(?P<bias>none|float|half|bfloat16))?(?!\w)",
    re.ASCII,
)
# f8_r has meant fnuz in older versions and OCP in newer ones, so it is taken as the card's own format.
_BENCH_TYPES = {
    "f32_r": "fp32", "f16_r": "fp16", "bf16_r": "bf16", "f8_r": ANY_FP8, "f8_fnuz_r": "e4m3fnuz", "bf8_r": "e5m2",
    "bf8_fnuz_r": "e5m2fnuz", "i8_r": "int8", "i32_r": "int32", "f4_r": "fp4",
}  # fmt: skip
_BENCH_SCALES = {
    "0": "none",
    "": "tensor",
    "s": "tensor",
    "1": "tensor",
    "v": "row",
    "2": "row",
    "3": "1x32/1x32/ue8m0",
}
_AITER_SIZES = re.compile(r"(?:b:(\d+), )?m:(\d+), n:(\d+), k:(\d+)[ ,]", re.ASCII)


def _blas_shape(problem: Problem, ops: str, lda: int, ldb: int) -> Shape:
    """`ops` is the transposition of A and of B."""
    problem = problem._replace(b_major="mn" if ops[0] == "n" else "k", a_major="k" if ops[1] == "n" else "mn")
    return Shape.laid_out(problem, ldb, lda)


def _type(name: str, names: dict[str, str]) -> str:
    if name not in names:
        raise _NoSuchOperation(f"tables have no type or scaling {name[:80]!r}")
    return names[name]


def _tunableop(entry: str) -> Shape:
    found = _TUNABLEOP.match(entry)
    if found is None:
        raise ValueError("expected an operation and its sizes, as in GemmTunableOp_Half_TN,tn_128_4_64")
    types = [_type(name, _TUNABLEOP_TYPES) for name in re.split(r"_(?!e\dm\d)", found["types"])]
    is_scaled = found["op"] == "scaledgemm"
    if len(types) != (3 if is_scaled else 1):
        raise ValueError(f"expected {'three types' if is_scaled else 'one type'} in the operation's name")
    wdtype, dtype, outdtype = types if is_scaled else types * 3
    problem = Problem(
        int(found["n"]), int(found["m"]), int(found["k"]), dtype, wdtype, outdtype,
        bias=found["op"] == "gemmandbias" or found["bias"] not in (None, "none"),
        scale="row" if found["rowwise"] == "1" else "tensor" if is_scaled else "none",
        tf32=found["types"] == "tf32", batch=int(found["batch"] or 1),
    )  # fmt: skip
    return _blas_shape(problem, found["ops"], int(found["lda"] or 0), int(found["ldb"] or 0))


def _bench(entry: str) -> Shape:
    # A value may be absent or negative.
    flags = dict(re.findall(r"(?<!\S)--?([a-z]\w*)(?:[ =]+(?!--?[a-z])(\S+))?", entry))

    def flag(*names: str, default: str | None = None) -> str:
        value = next((flags[name] for name in names if name in flags), default)
        if value is None:
            raise ValueError(f"the line has no {'-' * min(2, len(names[0]))}{names[0]}")
        return str(value)

    def size(*names: str, default: str | None = None) -> int:
        if not (value := flag(*names, default=default)).isdecimal():
            raise ValueError(f"{names[0]} is {value[:80]!r}; expected a whole number")
        return int(value)

    wdtype, dtype, outdtype = (_type(flag(f"{each}_type", "precision", "r"), _BENCH_TYPES) for each in "abd")
    recipes = {_type(flag(name, default="0"), _BENCH_SCALES) for name in ("scalea", "scaleb")} - {"none"}
    fine = recipes - {"tensor"}
    problem = Problem(
        size("n", "sizen"), size("m", "sizem"), size("k", "sizek"), dtype, wdtype, outdtype,
        bias="bias_vector" in flags,
        scale=min(fine) if fine else "tensor" if recipes or is_scaled_anyway(dtype) else "none",
        tf32=dtype == "fp32" and flags.get("compute_type") == "xf32_r", batch=size("batch_count", default="1"),
        accumulate=bool(cells.measurement(flag("beta", default="0"), " ")), preshuffled="swizzlea" in flags,
    )  # fmt: skip
    ops = "".join(cells.one_of(flag(name, default="n"), ("n", "t", "c")) for name in ("transa", "transb"))
    return _blas_shape(problem, ops, size("lda", default="0"), size("ldb", default="0"))


def _aiter(entry: str) -> Shape:
    sizes = _AITER_SIZES.search(entry)
    table = re.search(r" in (\S+?)[\s,!]", entry)
    if sizes is None or table is None:
        raise ValueError("the line is cut short")
    # What follows the table's name is not the entry's, and may be another process's.
    said = dict(re.findall(r"(\w+)[=:]'?(?!none)([\w.]+)", entry[: table.start()]))
    batch, m, n, k = (int(each or 1) for each in sizes.groups())
    implied: dict[str, str] = {}
    if "dtype" not in said and "dtype is bf16" not in entry:
        # Older lines name a library where newer ones name the table.
        is_a8w8 = table[1] in ("ckgemm", "asmgemm") or "q_dtype_w" in said
        implied = aiter.family_cells(table[1], "a8w8" * is_a8w8)
        if not (implied or re.search(r"(^|/)tuned_gemm\.csv|bf16[^/]*$", table[1])):
            raise ValueError(f"neither the line nor the name {table[1][:80]} gives a dtype")
    dtype = cells.dtype(said.get("dtype") or said.get("q_dtype_w") or implied.get("dtype", "bf16"))
    is_scaled = cells.boolean(said.get("scaleab", "false")) or is_scaled_anyway(dtype)
    problem = Problem(
        m, n, k, dtype, dtype, cells.dtype(said.get("otype", "fp16" if dtype == "fp16" else "bf16")),
        cells.boolean(said.get("bias", "false")),
        scale=implied.get("recipe", "tensor" if is_scaled else "none"), batch=batch,
        preshuffled=cells.boolean(said.get("bpreshuffle") or implied.get("bpreshuffle", "false")),
        s_major=implied.get("smajor", "k"),
    )  # fmt: skip
    return Shape(problem)


# How each kind of entry starts. Several processes may write to one log, so a line can hold more than one.
_PARSERS: dict[str, Callable[[str], Shape]] = {"tunableop": _tunableop, "bench": _bench, "aiter": _aiter}
_STARTS = re.compile(
    r"(?P<tunableop>\b(?:scaled)?gemm[a-z]*tunableop_)|(?P<bench>hipblaslt-bench -)|(?P<aiter>shape (?:is )?[bm]:)"
)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def _plain(line: str) -> str:
    """Without what a terminal or a web page has added."""
    return " ".join(_COLOUR.sub("", line).lower().split())


def is_log(path: Path, lines: list[str]) -> bool:
    """Even one with no entry, as each idle rank leaves."""
    if path.suffix.lower() == ".log" or (path.name.startswith("tunableop") and not any(lines)):
        return True
    return any(_STARTS.search(line) or re.match(r"validator\W+pt_version", line) for line in map(_plain, lines))


def shapes_in_log(path: Path, lines: list[str]) -> list[Shape]:
    """Each entry counts as one call. Other lines are passed over, as a server's log holds much else."""
    counts: Counter[tuple[str, str]] = Counter()
    first_lines: dict[tuple[str, str], int] = {}
    for number, line in enumerate(map(_plain, lines), 1):
        starts = [] if line.startswith("#") else list(_STARTS.finditer(line))
        for start, end in zip(starts, [*(each.start() for each in starts[1:]), len(line)], strict=False):
            entry = str(start.lastgroup), line[start.start() : end]
            counts[entry] += 1
            first_lines.setdefault(entry, number)
    shapes, skipped = [], []
    for (kind, text), count in counts.items():
        where = f"{path}:{first_lines[kind, text]}"
        try:
            shape = _PARSERS[kind](text)
            if max(shape.problem[:3]) >= 2**63:
                raise ValueError("a size is too large")
        except (ValueError, _NoSuchOperation) as error:
            # TunableOp's files are data. A log is whatever was printed, and may well end in mid-line.
            if kind == "tunableop" and path.suffix.lower() == ".csv" and isinstance(error, ValueError):
                raise InputError(f"{where}: {error}") from None
            skipped += [f"{where}: skipped: {error}"] * count
            continue
        if all(shape.problem[:3]) and shape.problem.batch:
            shapes.append(shape._replace(calls=count))
    if skipped:
        more = f" ({len(skipped)} lines were skipped in all)" if len(skipped) > 1 else ""
        warnings.warn(f"{skipped[0]}{more}", TableWarning, stacklevel=2)
    return shapes

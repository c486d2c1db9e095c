"""Single cells to values. Every parser raises `ValueError` with what it expected, and evaluates nothing."""

import math
import re
from collections.abc import Collection
from decimal import Decimal

from ..core.elements import ANY_FP8

# How tables spell each element type; the torch name is also aiter's.
DTYPE_CELLS = {
    "bf16": "torch.bfloat16", "fp16": "torch.float16", "fp32": "torch.float32",
    "e4m3fn": "torch.float8_e4m3fn", "e4m3fnuz": "torch.float8_e4m3fnuz",
    "e5m2": "torch.float8_e5m2", "e5m2fnuz": "torch.float8_e5m2fnuz",
    "int8": "torch.int8", "int32": "torch.int32", "int4": "int4", "fp4": "fp4", ANY_FP8: ANY_FP8,
}  # fmt: skip
_DTYPES = {
    **{name: name for name in DTYPE_CELLS},
    **{cell.removeprefix("torch."): name for name, cell in DTYPE_CELLS.items()},
    "half": "fp16", "f16": "fp16", "float": "fp32", "f32": "fp32", "i8": "int8", "i32": "int32", "f8": ANY_FP8,
}  # fmt: skip
_TRUE = ("true", "t", "yes", "y", "1", "1.0", "1,0", "wahr", "vrai", "verdadero", "vero")
_FALSE = ("false", "f", "no", "n", "0", "0.0", "0,0", "falsch", "faux", "falso")
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
# The last two are Windows-1252's no-break space and apostrophe.
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[ \u00a0\u202f'\u2019_\udca0\udc92](?=\d{3}(\D|$))")
_BLOCKS = r"(none|[1-9]\d*x[1-9]\d*)"
_RECIPE = re.compile(rf"tensor|row|{_BLOCKS}/{_BLOCKS}(/ue8m0)?", re.ASCII)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def integer(cell: str, delimiter: str, low: int, high: int = 2**63 - 1) -> int:
    text = _SPACED_THOUSANDS.sub("", cell.strip().lstrip("'"))
    if grouped := re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*", text, re.ASCII):
        # "4,096" is a whole number only if it means thousands, but "1.000" is one either way.
        certain = grouped[2] is not None or (grouped[1], delimiter) == (",", ",")
        if not certain and text.endswith("000"):
            raise ValueError(f"this could be {text[:-4]} or {text[:-4]}000; write it without a separator")
        if certain or (grouped[1], delimiter) != (".", ","):
            text = text.replace(grouped[1], "")
    text = _with_decimal_point(text)
    if not _NUMBER.fullmatch(text) or (value := Decimal(text)) != value.to_integral_value():
        raise ValueError("expected a whole number")
    if not low <= value <= high:
        raise ValueError(f"expected at least {low}" if value < low else f"expected at most {high}")
    return int(value)


def measurement(cell: str, delimiter: str) -> float | None:
    if is_missing(cell):
        return None
    text = _SPACED_THOUSANDS.sub("", cell.strip().lstrip("'"))
    if delimiter == "," and re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text):
        text = text.replace(",", "")
    text = _with_decimal_point(text)
    if text.lower() == "inf":
        return math.inf
    if not _NUMBER.fullmatch(text):
        raise ValueError("expected a number")
    return float(text)


def _with_decimal_point(text: str) -> str:
    if re.fullmatch(r"\d{1,3}(,\d{3})+\.\d*", text):
        return text.replace(",", "")
    if re.fullmatch(r"\d{1,3}(\.\d{3})+,\d*", text):
        text = text.replace(".", "")
    return text.replace(",", ".")


def boolean(cell: str) -> bool:
    text = cell.strip().lower()
    if text not in _TRUE and text not in _FALSE:
        raise ValueError("expected True or False")
    return text in _TRUE


def dtype(cell: str, among: Collection[str] = DTYPE_CELLS) -> str:
    name = _DTYPES.get(cell.strip().lower().removeprefix("torch.").removeprefix("dtypes."), "")
    if name not in among:
        raise ValueError(f"expected one of {', '.join(among)}, or its torch name")
    return name


def one_of(cell: str, choices: tuple[str, ...]) -> str:
    text = cell.strip().lower()
    if text not in choices:
        raise ValueError(f"expected one of {', '.join(choices)}")
    return text


def recipe(cell: str) -> str:
    text = cell.strip().lower()
    if not _RECIPE.fullmatch(text):
        raise ValueError("expected tensor, row, or the scale blocks of A and B, such as 1x128/128x128")
    return text


def parameters(cell: str) -> dict[str, int]:
    params: dict[str, int] = {}
    for word in cell.lower().split():
        match = re.fullmatch(r"([a-z_][a-z0-9_]*)=(-?\d{1,18})", word, re.ASCII)
        if match is None or match[1] in params:
            raise ValueError("expected distinct words of the form name=integer")
        params[match[1]] = int(match[2])
    return params


def text(cell: str) -> str:
    """Undoes `as_text`."""
    cell = cell.strip()
    return cell[1:] if cell.startswith("'") and cell.lstrip("'").startswith(_FORMULA_STARTS) else cell


def as_text(value: str) -> str:
    """A cell that a spreadsheet will show, and not run as a formula."""
    is_formula = value.lstrip("'").startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value

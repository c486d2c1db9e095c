"""Shapes from the lines, in lower case, that aiter logs when it looks in a table."""

import re
from typing import NamedTuple

from ..core.elements import is_scaled_anyway
from ..core.problem import Problem
from . import aiter, cells
from .rows import Shape

_SIZES = re.compile(r"(?:b:(\d+), )?m:(\d+), n:(\d+), k:(\d+)[ ,]", re.ASCII)
_TABLE = re.compile(r" (?:in|from) ([^,!]{1,4096}?)(?: ?[,!]|(?<=\.csv) )")
_KERNEL = re.compile(r"kernel ?name(?: is |': ')(\w+)")
_SAID = re.compile(r"\b(dtype|otype|q_dtype_w|bias|scaleab|bpreshuffle)[=:]'?(?!none)([\w.]+)")
_TGEMM_TABLE = re.compile(r"(^|/)tuned_gemm\.csv|bf16[^/]*$")


class Lookup(NamedTuple):
    """What one line says. Its family may be known only from other lines about the same table."""

    sizes: tuple[int, ...]
    said: tuple[tuple[str, str], ...]
    table: str
    kernel: str

    @classmethod
    def parse(cls, entry: str) -> "Lookup":
        sizes, table = _SIZES.search(entry), _TABLE.search(entry)
        if sizes is None or table is None:
            raise ValueError("the line is cut short")
        # Settings after the table's name are not the entry's, and may be another process's.
        said = dict(_SAID.findall(entry[: table.start()]))
        # Only tgemm's lines name a library straight after the table.
        if "dtype is bf16" in entry or entry.startswith(" libtype is ", table.end()):
            said.setdefault("q_dtype_w" if "q_dtype_w" in said else "dtype", "bf16")
        kernel = _KERNEL.search(entry)
        numbers = tuple(cells.integer(each or "1", ",", 0) for each in sizes.groups())
        return cls(numbers, tuple(said.items()), table[1], kernel[1] if kernel else "")

    def shape(self, families: aiter.Families) -> Shape:
        said, family = dict(self.said), aiter.Family()
        if "dtype" not in said:
            # Older lines name a library where newer ones name the table.
            is_a8w8 = self.table in ("ckgemm", "asmgemm") or "q_dtype_w" in said
            found = families.of(self.kernel, is_a8w8)
            if not (found or _TGEMM_TABLE.search(self.table)):
                raise ValueError(f"neither the line nor the name {self.table[:80]} gives a dtype")
            family = found or family
        dtype = cells.dtype(said.get("dtype") or said.get("q_dtype_w") or family.dtype)
        is_scaled = cells.boolean(said.get("scaleab", "false")) or is_scaled_anyway(dtype)
        preshuffled = cells.boolean(said["bpreshuffle"]) if "bpreshuffle" in said else family.is_shuffled()
        batch, m, n, k = self.sizes
        problem = Problem(
            m, n, k, dtype, family.wdtype or dtype,
            cells.dtype(said.get("otype", "fp16" if dtype == "fp16" else "bf16")),
            cells.boolean(said.get("bias", "false")),
            scale=family.recipe or ("tensor" if is_scaled else "none"), op=family.op, batch=batch,
            preshuffled=preshuffled, s_major=family.s_major(preshuffled),
        )  # fmt: skip
        return Shape(problem)

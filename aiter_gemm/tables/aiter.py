"""What aiter's files mean where they differ from ours."""

import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

from ..core.problem import Solution

# Columns under aiter's names, by their `column_key`. They stand in only where ours is absent.
ALIASES = {"soltimes": "us", "qdtypew": "dtype", "wscaleblock": "w_scale_block"}
_LIBTYPES = ("asm", "ck", "cktile", "flydsl", "gluon", "opus", "skinny")
# What aiter writes as the kernel's name, where a back end has just one.
_PLACEHOLDERS = ("default", "native", "torch", "rocblas")


def is_aiter_only(solution: Solution) -> bool:
    """Whether a row names a kernel that only aiter has. Its Triton rows have an index, and no configuration."""
    if solution.backend == "triton":
        return solution.kernel in ("auto", "triton") or "solidx" in dict(solution.params)
    return solution.backend in _LIBTYPES


def in_our_terms(solution: Solution) -> Solution:
    if solution.backend not in ("torch", "rocblas") or solution.kernel not in _PLACEHOLDERS:
        return solution
    params = [each for each in solution.params if solution.backend == "rocblas" or each[0] != "solidx"]
    return Solution(solution.backend, params=tuple(params))


class Family(NamedTuple):
    """What a row of one of aiter's quantized or batched files leaves unsaid."""

    dtype: str = "bf16"
    recipe: str = ""
    preshuffled: bool | None = False  # None if nothing tells
    op: str = "gemm"
    wdtype: str = ""
    has_row_major_scales: bool = False  # even with shuffled weights

    def is_shuffled(self) -> bool:
        if self.preshuffled is None:
            raise ValueError("the kernel takes plain or shuffled weights, and nothing says which these are")
        return self.preshuffled

    def s_major(self, preshuffled: bool) -> str:
        return "mn" if preshuffled and self.recipe.startswith("1x128/") and not self.has_row_major_scales else "k"


AWQ = Family("fp16", "none/1x128", op="awq", wdtype="int4")
AWQ_ALIASES = {"groupsize": "group_size", "bits": "bits", "wbit": "bits", "wbits": "bits", "weightbits": "bits"}
_ROW_SCALED = Family("", "row")  # Its dtype follows from the layout.
# The first pattern that is found in the name of a kernel or a file decides.
_FAMILIES = (
    (r"tuned_awq_?gemm|awq_?(gemm_)?(un)?tuned_gemm|awq_?gemm_(un)?tuned", AWQ),
    (r"a4w4|f4gemm", Family("fp4", "1x32/1x32/ue8m0")),
    (r"^(?=.*(bmm|batched)).*mx(scale|fp8)", Family("fp8", "1x128/128x128/ue8m0", has_row_major_scales=True)),
    (r"^(?=.*a8w8).*mxscale", Family("fp8", "1x128/128x128/ue8m0")),
    (r"^(?=.*(a8w8|fp8gemm)).*(blockscale|_bs_)|mxfp8_128", Family("fp8", "1x128/128x128")),
    (r"i8gemm", Family("int8", "row")),
    (r"a8w8|flydsl_bpreshuf", _ROW_SCALED),
    (r"^(?=.*bf16).*batched", Family()),
)


def _family(name: str) -> Family | None:
    return next((family for pattern, family in _FAMILIES if re.search(pattern, name)), None)


def _takes_shuffled(kernel: str) -> bool | None:
    if "preshuf" in kernel:
        return not re.search(r"no_?b?preshuf", kernel)
    # The first have one name for both layouts.
    return None if "blockscale_cktile" in kernel or "_bmm_" in kernel or not _family(kernel) else "a4w4" in kernel


def is_awq(file: str) -> bool:
    return _family(PurePath(file.lower()).name) == AWQ


class Families:
    """Only names tell the families apart.

    A row's own kernel is believed first, then the file's other kernels if they agree, and last the file's name, which
    people change.
    """

    def __init__(self, file: str, kernels: Iterable[str]) -> None:
        name, kernels = PurePath(file.lower()).name, {kernel.lower() for kernel in kernels}
        named = _family(name)
        families = set(filter(None, map(_family, kernels)))
        layouts = set(map(_takes_shuffled, kernels)) - {None}
        self._family = families.pop() if len(families) == 1 else named
        by_name = "preshuffle" in name or "a4w4" in name or (False if named else None)  # as aiter's tuner takes them
        self._shuffled = layouts.pop() if len(layouts) == 1 else by_name

    def of(self, kernel: str, is_a8w8: bool = False) -> Family | None:
        kernel = kernel.lower()
        family = _family(kernel) or self._family
        shuffled = self._shuffled if (own := _takes_shuffled(kernel)) is None else own
        if shuffled is None and "_bmm_" in kernel:  # aiter keeps the shuffled ones in a file whose name says so.
            shuffled = False
        if family is None and is_a8w8:
            family, shuffled = _ROW_SCALED, bool(shuffled)
        if family is None:
            return None
        return family._replace(dtype=family.dtype or ("fp8" if shuffled else "int8"), preshuffled=shuffled)

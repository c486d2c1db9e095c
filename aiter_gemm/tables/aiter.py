"""What aiter's files mean where they differ from ours."""

from pathlib import PurePath

from ..core.problem import Solution

# Columns under aiter's names, by their `column_key`. They stand in only where ours is absent.
ALIASES = {"soltimes": "us", "qdtypew": "dtype"}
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


def family_cells(*hints: str) -> dict[str, str]:
    """The cells that a file of one of aiter's quantized or batched families leaves unsaid.

    Only names tell the families apart: the file's, or failing that a kernel's.
    """
    for name in (PurePath(hint.lower()).name for hint in hints):
        is_shuffled = "preshuffle" in name
        if "a4w4" in name or "f4gemm" in name:
            cells = {"dtype": "fp4", "recipe": "1x32/1x32/ue8m0"}
        elif "a8w8" in name and "blockscale" in name:
            cells = {"dtype": "fp8", "recipe": "1x128/128x128" + "/ue8m0" * ("mxscale" in name)}
            cells["smajor"] = "mn" if is_shuffled else "k"
        elif "a8w8" in name:
            cells = {"dtype": "fp8" if is_shuffled else "int8", "recipe": "row"}
        elif "bf16" in name and "batched" in name:
            cells = {"dtype": "bf16"}
        else:
            continue
        return {**cells, "bpreshuffle": str(is_shuffled)}
    return {}

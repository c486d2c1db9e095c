"""The format's table key, and its name in `Operands`, which also says how the bytes are packed.

`w` is all of the weights, as `packing` lays them out.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.elements import FLOAT_NAMES, FP8, HALVES, TORCH_TYPES, cdiv
from ...core.operands import Operands
from ...core.problem import BY_ENDS, Problem
from ..base import Format
from ..maker import Maker
from .packing import SCALE_TYPES, STEP, STRIP, Packing, Parts, packed, rounded, row_scales

CODES = "int4", "int8", "fp4", *FP8


def name_of(packing: Packing, n: int) -> str:
    codes, depth, scales, has_zeros, has_row_scales = packing
    return f"{LowBit.name} {codes} {depth} {scales} {has_zeros:d} {has_row_scales:d} {n}"


@functools.lru_cache(4096)
def parsed(name: str) -> tuple[Packing, int]:
    """The packing, and N."""
    _, codes, depth, scales, has_zeros, has_row_scales, n = name.split()
    return Packing(codes, int(depth), scales, has_zeros == "1", has_row_scales == "1"), int(n)


def weights(stored: Tensor, name: str, k: int, dtype: torch.dtype) -> Tensor:
    """But for their row scales."""
    return rounded(stored, *parsed(name), k, dtype)


def problem_for(plain: Problem, codes: str, group: int | None = None) -> Problem:
    """The key of a product, dense or grouped, once its weights have these `CODES`.

    `group` is the elements of K that share a scale: 32 for MXFP4, 16 for NVFP4, and None for a whole row or tensor.
    """
    depth = plain.k if group is None and codes in FP8 else math.gcd(group or STEP, STEP)
    op = plain.op if plain.is_grouped else LowBit.name
    return plain._replace(op=op, wdtype=codes, scale=f"none/1x{max(depth, 1)}", b_major="k")


def usual_packing(problem: Problem) -> Packing:
    """That of most checkpoints with this key. The others differ only in the scales' type and in zero points."""
    codes, depth = problem.wdtype, problem.group_size
    if codes in FP8:
        return Packing(codes, STEP, "none", False, True) if depth == problem.k else Packing(codes, depth, "fp32")
    if codes == "fp4":
        return Packing(codes, depth, "e4m3fn", False, True) if depth == 16 else Packing(codes, depth, "e8m0")
    return Packing(codes, depth, problem.dtype, True)


class LowBit(Format):
    name = "lowbit"

    def holds(self, problem: Problem) -> bool:
        return problem.op == self.name or (problem.is_grouped and problem.is_packed)

    def check(self, name: str, operands: Operands) -> None:
        packing, n = parsed(operands.format)
        checks.require_dtype(name, operands.w, (torch.uint8,))
        shape = *operands.w.shape[:-2], cdiv(n, STRIP), packing.width(operands.x.shape[-1])
        checks.require_shape(name, operands.w, shape)

    def rows(self, operands: Operands) -> int:
        return parsed(operands.format)[1]

    def problem(self, plain: Problem, operands: Operands) -> Problem:
        packing, _ = parsed(operands.format)
        return problem_for(plain, packing.codes, packing.depth if packing.scale_size else None)

    def plain(self, problem: Problem) -> Problem:
        return problem._replace(op=problem.op if problem.is_grouped else "gemm", wdtype=problem.dtype, scale="none")

    def dequantize(self, operands: Operands) -> Tensor:
        return weights(operands.w, operands.format, operands.x.shape[-1], operands.x.dtype)

    def keeps_row_scales(self, name: str) -> bool:
        return parsed(name)[0].has_row_scales

    def with_weights(self, operands: Operands, weights: Tensor) -> Operands:
        scales = row_scales(operands.w, self.rows(operands)) if self.keeps_row_scales(operands.format) else None
        return operands._replace(w=weights, scale_b=scales, format="")

    def unsupported(self, problem: Problem) -> str | None:
        group = problem.scale.removeprefix("none/1x")
        if (
            problem.dtype in HALVES and problem.wdtype in CODES and problem.outdtype in FLOAT_NAMES
            and group.isdecimal() and (STEP % int(group) == 0 or (problem.wdtype in FP8 and int(group) == problem.k))
            and (problem.op == BY_ENDS or problem.batch == 1) and problem.op in (BY_ENDS, self.name)
            and (problem.outdtype == problem.dtype or not problem.is_grouped)
            and not (problem.accumulate or problem.preshuffled or problem.b_major != "k")
        ):  # fmt: skip
            return None
        return (
            f"low-bit weights are one of {', '.join(CODES)}, with an fp16 or bf16 input and a recipe such as "
            f"none/1x32 whose group divides {STEP}, or for fp8 is K; their groups are {BY_ENDS}"
        )

    def make(self, make: Maker, plain: Any) -> Operands:
        problem, packing = make.problem, usual_packing(make.problem)
        rows = (problem.batch, problem.n) if problem.is_grouped else (problem.n,)
        groups = cdiv(problem.k, packing.depth)

        def integers(columns: int) -> Tensor:
            return make.values("int8", *rows, columns).view(torch.uint8) >> 8 - packing.bits

        is_fp8 = packing.codes in TORCH_TYPES
        scales = make.scales(*rows, groups, about=2**-6 if packing.codes == "int8" else 0.25)
        parts = Parts(
            make.values(packing.codes, *rows, problem.k).view(torch.uint8) if is_fp8 else integers(problem.k),
            scales.to(SCALE_TYPES[packing.scales]) if packing.scale_size else None,
            integers(groups) if packing.has_zeros else None,
            make.scales(*rows) if packing.has_row_scales else None,
        )
        return plain._replace(w=packed(parts, packing), format=name_of(packing, problem.n))

"""AWQ's 4-bit weights, as checkpoints hold them.

`w` is int32 `[K, N / 8]`, `scale_b` is `[K / G, N]` for groups of G rows, and `zeros` is int32 `[K / G, N / 8]`.
"""

from typing import Any

import torch
from torch import Tensor

from ..core import checks
from ..core.elements import HALVES
from ..core.operands import Operands
from ..core.problem import Problem
from .base import Format
from .maker import Maker

_NIBBLES = 0, 4, 1, 5, 2, 6, 3, 7  # that hold a word's eight columns


def integers(words: Tensor) -> Tensor:
    """int8, with eight times the last dimension."""
    return torch.stack([(words >> 4 * nibble & 15).to(torch.int8) for nibble in _NIBBLES], -1).flatten(-2)


def weights(qweight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """`[K, N]`, rounded once to the type of the scales."""
    (groups, n), k = scales.shape, len(qweight)
    differences = integers(qweight).reshape(groups, k // max(groups, 1), n) - integers(zeros)[:, None]
    return (differences * scales[:, None]).reshape(k, n)


class Awq(Format):
    name = "awq"

    def check(self, name: str, operands: Any) -> None:
        qweight, scales, zeros = operands.w, operands.scale_b, operands.zeros
        checks.require_dtype(name, qweight, (torch.int32,))
        checks.require_dtype("scales", scales, (torch.float16, torch.bfloat16))
        checks.require_dtype("zeros", zeros, (torch.int32,))
        checks.require_rank(name, qweight, (2,), "[K, N / 8]")
        k, words = qweight.shape
        groups = scales.shape[0] if scales.dim() == 2 else -1
        if groups < 0 or scales.shape[1] != 8 * words or (k % groups if groups else k):
            raise ValueError(
                f"scales has shape {list(scales.shape)}; expected [K / G, {8 * words}], for a group size G that "
                f"divides K = {k}, because {name} has shape [{k}, {words}]"
            )
        checks.require_shape("zeros", zeros, (groups, words), ", a word for each eight scales")

    def rows(self, operands: Operands) -> int:
        return 8 * operands.w.shape[1]

    def problem(self, plain: Problem, operands: Any) -> Problem:
        group = plain.k // max(len(operands.scale_b), 1) or 1
        return plain._replace(op=self.name, wdtype="int4", scale=f"none/1x{group}", b_major="k")

    def plain(self, problem: Problem) -> Problem:
        return problem._replace(op="gemm", wdtype=problem.dtype, scale="none", b_major="mn")

    def dequantize(self, operands: Any) -> Tensor:
        return weights(operands.w, operands.scale_b, operands.zeros).t()

    def unsupported(self, problem: Problem) -> str | None:
        group = problem.scale.removeprefix("none/1x")
        usual = Problem(*problem[:4], "int4", problem.dtype, problem.bias, problem.scale, problem.a_major, op=self.name)
        is_usual = problem == usual and problem.dtype in HALVES and group.isdecimal()
        if is_usual and problem.n % 8 == problem.k % int(group) == 0:
            return None
        return (
            "awq needs fp16 or bf16 for the input and the result, int4 weights, N a multiple of 8, and a recipe such "
            "as none/1x128 whose group divides K"
        )

    def make(self, make: Maker, plain: Operands) -> Operands:
        _, n, k = make.problem[:3]
        groups = k // make.problem.group_size
        qweight, zeros = (make.values("int4", rows, n // 8) for rows in (k, groups))
        scales = make.scales(groups, n, about=0.1).to(plain.x.dtype)
        return plain._replace(w=qweight, scale_b=scales, zeros=zeros, format=self.name)

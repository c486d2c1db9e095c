"""The one description of each product that a table can name: whether it exists, its inputs, and its cost."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ..core.call import Call
from ..core.device import identify
from ..core.elements import FLOAT_NAMES, FP8, HALVES, TORCH_TYPES, bits_of
from ..core.operands import AWQ, Operands
from ..core.problem import Problem
from ..core.settings import reduces_fp32_precision
from ..formats.shuffled import GROUP_ROWS, K_MULTIPLE
from ..ops.describe import call_of
from ..ops.shuffle import shuffle_weight
from ..tables.rows import Shape
from . import groups
from .reference import CHUNK
from .tensors import Maker, pairs_of


def unsupported(shape: Shape, place: torch.device) -> str | None:
    """Why this problem, which a table can describe, is not one that any public function meets."""
    problem = shape.problem
    if problem.is_grouped and (reason := groups.unsupported(problem)):
        return reason
    judged = problem._replace(batch=1) if problem.is_grouped else problem
    if reason := (_not_awq if problem.op == AWQ else _not_in_blocks if "/" in problem.scale else _not_dense)(judged):
        return reason
    if problem.preshuffled and (
        problem.n % GROUP_ROWS or problem.k % K_MULTIPLE or shape.ldb or problem.b_major != "k" or problem.batch > 1
    ):
        return f"shuffled weights are one contiguous matrix, with N a multiple of {GROUP_ROWS} and K of {K_MULTIPLE}"
    if problem.s_major != "k" and not problem.blocks:
        return "smajor is only for block scales"
    if problem.tf32 and place.type != "cuda":
        return "tf32 needs a GPU"
    if bytes_to_check(shape) >= 2**60:
        return "it cannot fit in memory"
    return None


def _not_dense(problem: Problem) -> str | None:
    if (
        problem.dtype not in (*TORCH_TYPES, "int8")
        or problem.wdtype != problem.dtype
        or problem.outdtype not in TORCH_TYPES
    ):
        return f"without block scales, both operands are int8 or one of {', '.join(TORCH_TYPES)}, and so is the result"
    is_plain = problem.outdtype in FLOAT_NAMES and not problem.bias and problem.dtype != "int8"
    if problem.batch > 1 and not (is_plain and problem.scale == "none"):
        return f"batches are only for {', '.join(FLOAT_NAMES)}, with no bias or scales"
    if problem.accumulate and not (is_plain and problem.scale == ("tensor" if problem.dtype in FP8 else "none")):
        return f"accumulation is into {', '.join(FLOAT_NAMES)}, with no bias, int8 or scales other than block scales"
    return None


def _not_in_blocks(problem: Problem) -> str | None:
    formats, blocks = {problem.dtype, problem.wdtype}, problem.blocks
    if not blocks or not formats <= {*FP8, "fp4"} or formats == {*FP8} or problem.outdtype not in FLOAT_NAMES:
        return f"block scales are for two operands in fp4 or one fp8 format, and a result in {', '.join(FLOAT_NAMES)}"
    if problem.batch > 1 or problem.bias or (problem.preshuffled and problem.wdtype == "fp4"):
        return "block-scaled products have no batches, bias or shuffled fp4"
    sides = (problem.dtype, problem.a_major, problem.m), (problem.wdtype, problem.b_major, problem.n)
    if any(dtype == "fp4" and (problem.k if major == "k" else rows) % 2 for dtype, major, rows in sides):
        return "fp4 values come in pairs"
    if problem.scale.endswith("ue8m0") and 1 not in (blocks.a_rows, blocks.b_rows):
        return "packed UE8M0 scales are for blocks of one row"
    return None


def _not_awq(problem: Problem) -> str | None:
    group = problem.scale.removeprefix("none/1x")
    usual = Problem(*problem[:4], "int4", problem.dtype, problem.bias, problem.scale, problem.a_major, op=AWQ)
    if (
        problem != usual
        or problem.dtype not in HALVES
        or not group.isdecimal()
        or problem.n % 8
        or problem.k % int(group)
    ):
        return (
            "awq needs fp16 or bf16 for the input and the result, int4 weights, N a multiple of 8, and a recipe such "
            "as none/1x128 whose group divides K"
        )
    return None


def make_operands(shape: Shape, place: torch.device, seed: int = 0) -> Operands:
    """Random data, laid out as the shape says."""
    problem = shape.problem
    m, n, k = problem[:3]
    if problem.is_grouped:
        return groups.make_operands(shape, place, seed)
    make, batch = Maker(problem, place, seed), (problem.batch,) if problem.batch > 1 else ()
    # What is added is as large as the sums, so that a missing or misplaced one cannot hide in their rounding.
    bias_type = (
        problem.dtype if problem.dtype in FLOAT_NAMES else problem.outdtype if problem.outdtype in HALVES else "bf16"
    )
    bias = make.values(bias_type, n, size=k**0.5) if problem.bias else None
    addend = make.values(problem.outdtype, *batch, m, n, size=k**0.5) if problem.accumulate else None
    x, otype = make.matrix(problem.dtype, (*batch, m, k), problem.a_major, shape.lda), TORCH_TYPES[problem.outdtype]
    if problem.op == AWQ:
        count = k // problem.group_size
        qweight, zeros = (make.values("int4", rows, n // 8) for rows in (k, count))
        return Operands(
            x, qweight, bias, otype, None, make.scales(count, n, about=0.1).to(otype), zeros=zeros, recipe=AWQ
        )
    w = make.matrix(problem.wdtype, (*batch, n, k), problem.b_major, shape.ldb)
    unit = 1 / 64 if problem.dtype == "int8" else 1
    scale_a = scale_b = None
    if blocks := problem.blocks:
        scale_a = make.block_scales((m, k), *blocks[:2], problem.s_major)
        scale_b = make.block_scales((n, k), *blocks[2:], problem.s_major if blocks.b_rows == 1 else "k")
    elif problem.scale == "row":
        scale_a, scale_b = make.scales(m, 1, about=unit / 2), make.scales(n, about=unit / 2)
    elif problem.scale == "tensor" and not problem.accumulate:
        scale_a, scale_b = (torch.tensor([value * unit], device=place) for value in (0.37, 0.81))
    x_pairs, w_pairs = pairs_of(problem)
    return Operands(
        x, shuffle_weight(w) if problem.preshuffled else w, bias, otype, scale_a, scale_b, addend=addend,
        recipe=problem.scale.removesuffix("/ue8m0") if blocks else "", x_pairs=x_pairs, w_pairs=w_pairs,
        shuffled=problem.preshuffled,
    )  # fmt: skip


def call_for(shape: Shape, place: torch.device) -> Call:
    """The call that `make_operands` leads to, without allocating anything."""
    call = call_of(make_operands(shape, torch.device("meta")))
    return call._replace(problem=call.problem._replace(tf32=shape.problem.tf32), device=identify(place), place=place)


def weights_of(operands: Operands) -> tuple[Tensor, ...]:
    """What a model has one of for each layer, and so finds cold: the weights, and their scales if there are many."""
    has_many = operands.scale_b is not None and operands.scale_b.numel() > 1
    return tuple(
        each for each in (operands.w, operands.scale_b if has_many else None, operands.zeros) if each is not None
    )


def with_weights(operands: Operands, *weights: Tensor) -> Operands:
    return operands._replace(**dict(zip(("w", "scale_b", "zeros"), weights, strict=False)))  # type: ignore[arg-type]


def flops(problem: Problem) -> int:
    return 2 * problem.batch * problem.m * problem.n * problem.k


def bytes_moved(problem: Problem) -> int:
    """Without the scales."""
    m, n, k = problem[:3]
    results = m * n * bits_of(problem.outdtype) * (1 + problem.accumulate)
    return problem.batch * (m * k * bits_of(problem.dtype) + n * k * bits_of(problem.wdtype) + results) // 8


def bytes_to_check(shape: Shape) -> int:
    """A generous figure for the memory that making inputs and checking a result takes."""
    problem = shape.problem
    m, n, k = problem[:3]
    x = problem.batch * max(m * k, shape.lda * (m if problem.a_major == "k" else k))
    w = problem.batch * max(n * k, shape.ldb * (n if problem.b_major == "k" else k))
    return groups.buffer_bytes(problem) + 32 * x + 16 * w + 32 * min(w, CHUNK) + 64 * problem.batch * m * n


@contextlib.contextmanager
def torch_precision(problem: Problem) -> Iterator[None]:
    """Sets torch's TF32 switch as the problem says. For the commands' own processes, never for serving."""
    before = reduces_fp32_precision("cuda")
    torch.backends.cuda.matmul.allow_tf32 = problem.tf32
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before

"""The one description of each product that a table can name: whether it exists, its inputs, and its cost."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ..core.call import Call
from ..core.device import identify
from ..core.elements import FLOAT_NAMES, FP8, HALVES, TORCH_TYPES, bits_of, cdiv
from ..core.operands import Operands
from ..core.problem import Problem
from ..core.settings import reduces_fp32_precision
from ..formats import blocks, exponents, format_of
from ..formats.maker import Maker, pairs_of
from ..ops.describe import call_of
from ..tables.rows import Shape
from . import groups
from .reference import CHUNK


def unsupported(shape: Shape, place: torch.device) -> str | None:
    """Why this problem, which a table can describe, is not one that any public function meets."""
    problem = shape.problem
    if problem.is_grouped and (reason := groups.unsupported(problem)):
        return reason
    judged = problem._replace(batch=1) if problem.is_grouped else problem
    if stored := format_of(problem):
        if reason := stored.unsupported(problem) or ("ldb is only for plain weights" if shape.ldb else None):
            return reason
        judged = stored.plain(judged)._replace(preshuffled=problem.preshuffled)
    if reason := (blocks.unsupported if "/" in judged.scale else _not_dense)(judged):
        return reason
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
    if problem.batch > 1 and not _is_batch(problem):
        return "batches are floats with no scales, or 8 bits with row scales; fp32 has no bias, and no result is fp8"
    if problem.accumulate and not (is_plain and problem.scale == ("tensor" if problem.dtype in FP8 else "none")):
        return f"accumulation is into {', '.join(FLOAT_NAMES)}, with no bias, int8 or scales other than block scales"
    return None


def _is_batch(problem: Problem) -> bool:
    is_narrow = problem.dtype not in FLOAT_NAMES
    if problem.outdtype not in FLOAT_NAMES or (problem.bias and problem.dtype == "fp32"):
        return False
    return problem.scale == ("row" if is_narrow else "none")


def make_operands(shape: Shape, place: torch.device, seed: int = 0) -> Operands:
    """Random data, laid out as the shape says."""
    problem = shape.problem
    m, n, k = problem[:3]
    if problem.is_grouped:
        return groups.make_operands(shape, place, seed)
    make, batch = Maker(problem, place, seed), (problem.batch,) if problem.batch > 1 else ()
    across = (*batch, 1, n) if batch else (n,)
    # What is added is as large as the sums, so that a missing or misplaced one cannot hide in their rounding.
    bias_type = (
        problem.dtype if problem.dtype in FLOAT_NAMES else problem.outdtype if problem.outdtype in HALVES else "bf16"
    )
    bias = make.values(bias_type, *across, size=k**0.5) if problem.bias else None
    addend = make.values(problem.outdtype, *batch, m, n, size=k**0.5) if problem.accumulate else None
    x, otype = make.matrix(problem.dtype, (*batch, m, k), problem.a_major, shape.lda), TORCH_TYPES[problem.outdtype]
    stored = format_of(problem)
    if stored and problem.is_packed:
        return stored.make(make, Operands(x, x, bias, otype))
    w = make.matrix(problem.wdtype, (*batch, n, k), problem.b_major, shape.ldb)
    unit = 1 / 64 if problem.dtype == "int8" else 1
    scale_a = scale_b = None
    if block := problem.blocks:
        scale_a = make.block_scales((m, k), *block[:2], problem.s_major)
        scale_b = make.block_scales((n, k), *block[2:], problem.s_major if block.b_rows == 1 else "k")
        if batch or (problem.dtype == problem.wdtype == "fp4" and (problem.bias or problem.preshuffled)):
            scale_a, scale_b = _exponents(make, (*batch, m), *block[:2]), _exponents(make, (*batch, n), *block[2:])
    elif problem.scale == "row":
        scale_a, scale_b = make.scales(*batch, m, 1, about=unit / 2), make.scales(*across, about=unit / 2)
    elif problem.scale == "tensor" and not problem.accumulate:
        scale_a, scale_b = (torch.tensor([value * unit], device=place) for value in (0.37, 0.81))
    x_pairs, w_pairs = pairs_of(problem)
    operands = Operands(
        x, w, bias, otype, scale_a, scale_b, addend=addend, x_pairs=x_pairs, w_pairs=w_pairs,
        recipe=problem.scale.removesuffix("/ue8m0") if block else "",
    )  # fmt: skip
    return stored.make(make, operands) if stored else operands


def _exponents(make: Maker, rows: tuple[int, ...], height: int, depth: int) -> Tensor:
    """Block scales as the only functions for this problem take them: bytes, which for MXFP4 are shuffled."""
    scales = make.scales(*rows[:-1], cdiv(rows[-1], height), cdiv(make.problem.k, depth))
    held = (scales.view(torch.int32) >> 23).to(torch.uint8)
    if make.problem.batch == 1:
        return exponents.shuffled(held)
    return held.mT.contiguous().mT if make.problem.s_major == "mn" and height == 1 else held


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

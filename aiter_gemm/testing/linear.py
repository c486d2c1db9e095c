"""The one description of `tgemm.mm`: its inputs, its reference, and its cost."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..core.call import Call
from ..core.device import identify
from ..core.elements import FP8, HALVES, TORCH_TYPES
from ..core.problem import Problem
from ..core.settings import reduces_fp32_precision
from ..core.shuffle import GROUP_ROWS, K_MULTIPLE, unshuffled
from ..ops.describe import describe
from ..ops.shuffle import shuffle_weight
from ..tables.rows import Shape
from .accuracy import Expected, rounded_once, summing_error

_REFERENCE_CHUNK = 2**27  # elements of the weights that are widened at a time


class Inputs(NamedTuple):
    """The arguments of `tgemm.mm`, in order."""

    inp: torch.Tensor
    weights: torch.Tensor
    bias: torch.Tensor | None = None
    otype: torch.dtype | None = None
    scale_a: torch.Tensor | None = None
    scale_b: torch.Tensor | None = None
    scale_c: torch.Tensor | None = None


def unsupported(shape: Shape, place: torch.device) -> str | None:
    """Why this problem, which a table can describe, is not one that `tgemm.mm` meets."""
    problem = shape.problem
    if problem.op != "gemm" or problem.batch != 1 or problem.accumulate:
        return "only plain products can be run: no batches, groups or accumulation"
    if problem.dtype not in TORCH_TYPES or problem.outdtype not in TORCH_TYPES or problem.wdtype != problem.dtype:
        return f"tgemm.mm needs operands of one dtype, and takes and gives only {', '.join(TORCH_TYPES)}"
    if problem.scale not in ("none", "tensor"):
        return "tgemm.mm takes only per-tensor scales"
    if problem.preshuffled and (
        problem.n % GROUP_ROWS or problem.k % K_MULTIPLE or shape.ldb or problem.b_major != "k"
    ):
        return f"shuffled weights are contiguous, with N a multiple of {GROUP_ROWS} and K of {K_MULTIPLE}"
    if problem.tf32 and place.type != "cuda":
        return "tf32 needs a GPU"
    if bytes_to_check(shape) >= 2**60:
        return "it cannot fit in memory"
    return None


def make_inputs(shape: Shape, place: torch.device, seed: int = 0) -> Inputs:
    """Normal random data, laid out as the shape says."""
    problem = shape.problem
    generator = None if place.type == "meta" else torch.Generator(place).manual_seed(seed)

    def matrix(rows: int, major: str, stride: int) -> torch.Tensor:
        outer, inner = (rows, problem.k) if major == "k" else (problem.k, rows)
        values = torch.randn((outer, stride or inner), generator=generator, device=place)
        stored = values.to(TORCH_TYPES[problem.dtype])[:, :inner]
        return stored if major == "k" else stored.t()

    bias = None
    if problem.bias:
        name = problem.dtype if problem.dtype not in FP8 else problem.outdtype if problem.outdtype in HALVES else "bf16"
        # As large as the sums, so that a missing or misplaced bias cannot hide in their rounding.
        bias = (torch.randn(problem.n, generator=generator, device=place) * problem.k**0.5).to(TORCH_TYPES[name])
    scale_a, scale_b = (
        torch.tensor([value], device=place) if problem.scale == "tensor" else None for value in (0.37, 0.81)
    )
    x, w = matrix(problem.m, problem.a_major, shape.lda), matrix(problem.n, problem.b_major, shape.ldb)
    return Inputs(
        x, shuffle_weight(w) if problem.preshuffled else w, bias, TORCH_TYPES[problem.outdtype], scale_a, scale_b
    )


def call_for(shape: Shape, place: torch.device) -> Call:
    """The call that `make_inputs` leads to, without allocating anything."""
    call = describe(*make_inputs(shape, torch.device("meta")), None)
    return call._replace(problem=call.problem._replace(tf32=shape.problem.tf32), device=identify(place), place=place)


def reference(inputs: Inputs, tf32: bool = False) -> Expected:
    x, w = inputs.inp.detach().double(), inputs.weights.detach()
    if getattr(inputs.weights, "is_shuffled", False):
        w = unshuffled(w)
    a, b, c = (1.0 if scale is None else float(scale.detach()) for scale in inputs[4:])  # type: ignore[attr-defined]
    k = w.shape[1]
    sums, spread = (x.new_empty((*x.shape[:-1], len(w))) for _ in range(2))
    rows = max(1, _REFERENCE_CHUNK // max(k, 1))
    for start in range(0, len(w), rows):
        part = w[start : start + rows].double()
        sums[..., start : start + rows] = x @ part.t()
        spread[..., start : start + rows] = x.square() @ part.square().t()
    # A running total wanders from the straight line to its end by about the root of its terms' squares.
    slack = spread.sqrt_().mul_(2).add_(sums.abs()).mul_(summing_error(k, w.dtype, tf32) * abs(a * b))
    sums *= a * b
    if inputs.bias is not None:
        sums += inputs.bias.detach().double()
        slack += inputs.bias.detach().double().abs() * 2.0**-22
    return rounded_once(sums.mul_(c), slack.mul_(abs(c)), inputs.otype or w.dtype)


def flops(problem: Problem) -> int:
    return 2 * problem.m * problem.n * problem.k


def bytes_moved(problem: Problem) -> int:
    m, n, k = problem[:3]
    return (m + n) * k * TORCH_TYPES[problem.dtype].itemsize + m * n * TORCH_TYPES[problem.outdtype].itemsize


def bytes_to_check(shape: Shape) -> int:
    """A generous figure for the memory that making inputs and checking a result takes."""
    m, n, k = shape.problem[:3]
    x = max(m * k, shape.lda * (m if shape.problem.a_major == "k" else k))
    w = max(n * k, shape.ldb * (n if shape.problem.b_major == "k" else k))
    return 20 * x + 8 * w + 16 * min(w, _REFERENCE_CHUNK) + 56 * m * n


@contextlib.contextmanager
def torch_precision(problem: Problem) -> Iterator[None]:
    """Sets torch's TF32 switch as the problem says. For the commands' own processes, never for serving."""
    before = reduces_fp32_precision("cuda")
    torch.backends.cuda.matmul.allow_tf32 = problem.tf32
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before

"""A short suite, in which each contender races torch by the benchmark's method."""

import importlib
import importlib.util
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.errors import Declined
from aiter_gemm.core.operands import Operands
from aiter_gemm.core.problem import MASKED, Problem
from aiter_gemm.dispatch import state
from aiter_gemm.dispatch.select import prepare
from aiter_gemm.ops.describe import call_of
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing import products
from aiter_gemm.testing.reference import reference
from aiter_gemm.testing.timer import Product, ratios, timer_for

from ..benchmark.baseline import plan_product, torch_side
from ..benchmark.public import public_product
from ..doctor.checkup import Finding
from ..machine import lacks_memory
from .products import with_result

SERVED, KERNEL, AITER = "as served", "our default kernel", "aiter"
_ROUNDS = 10
_BLOCKS = "1x128/128x128"
_ON_A_GPU = (
    *(Problem(m, n, k) for n, k in ((6144, 4096), (256, 7168)) for m in (1, 16, 128, 4096)),
    *(Problem(m, 6144, 4096, "fp8", "fp8", scale=scale) for scale in ("row", _BLOCKS) for m in (16, 4096)),
    Problem(16, 6144, 4096, "fp16", "int4", "fp16", scale="none/1x128", op="awq"),
    Problem(32, 4096, 2048, op=MASKED, batch=8),
)
_ON_A_CPU = Problem(1, 1024, 1024), Problem(64, 1024, 1024)


class Timing(NamedTuple):
    torch_us: float
    us: float
    ratio: float  # the median of the rounds'
    route: str


def suite(place: torch.device, arch: str) -> list[Problem]:
    return [problem.on(arch) for problem in (_ON_A_GPU if place.type == "cuda" else _ON_A_CPU)]


def has_aiter() -> bool:
    """Without importing it, which may compile for minutes."""
    return importlib.util.find_spec("aiter") is not None


def _served(operands: Operands) -> tuple[Product, str]:
    choice = state.select(call_of(operands))
    return public_product(operands), f"{choice.solution.brief} ({choice.source})"


def _default_kernel(operands: Operands) -> tuple[Product, str]:
    plan, solution = prepare(BACKENDS["triton"], call_of(operands))
    return plan_product(plan, operands), solution.kernel


def _aiters(operands: Operands) -> tuple[Product, str]:
    x, problem = operands.x, call_of(operands).problem
    if problem.op != "gemm":
        raise Declined("only its dense products are timed")
    try:
        aiter, tuned = (importlib.import_module(name) for name in ("aiter", "aiter.tuned_gemm"))
    except ImportError as error:  # Another package has the same name.
        raise Declined(f"it cannot be imported ({error})") from None
    if problem.scale == "none":
        return lambda w: tuned.tgemm.mm(x, w), "tgemm.mm"
    if problem.blocks:
        return lambda w, b: aiter.gemm_a8w8_blockscale(x, w, operands.scale_a, b), "gemm_a8w8_blockscale"
    return lambda w, b: aiter.gemm_a8w8(x, w, operands.scale_a, b.view(-1, 1)), "gemm_a8w8"


_CONTENDERS: dict[str, Callable[[Operands], tuple[Product, str]]] = {
    SERVED: _served,
    KERNEL: _default_kernel,
    AITER: _aiters,
}


def race(contender: str, problem: Problem, place: torch.device) -> Iterator[Timing | Finding]:
    """The result is checked first. aiter promises less accuracy, so it is timed whatever its error."""
    if reason := lacks_memory(Shape(problem), place):
        raise Declined(reason)
    inputs = products.make_operands(Shape(problem), place)
    operands, weights = with_result(inputs), products.weights_of(inputs)
    product, route = _CONTENDERS[contender](operands)
    result = product(*weights)
    error = reference(inputs).error(result if operands.out is None or contender == AITER else operands.out)
    if error <= 1 or contender == AITER:
        timer = timer_for(weights, products.flops(problem))
        theirs, ours = timer.race([timer.load(*torch_side(operands)), timer.load(product)], _ROUNDS)
        yield Timing(statistics.median(theirs), statistics.median(ours), statistics.median(ratios(theirs, ours)), route)
    wrong = Finding("wrong", f"an element is off by {error:.3g} times the error allowed, with {route}")
    yield Finding("right") if error <= 1 else wrong

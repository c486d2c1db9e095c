"""The products that are checked, and the ways to compute them that `doctor` does not try."""

from collections.abc import Iterator

import torch

from aiter_gemm.core.backend import Backend
from aiter_gemm.core.call import Call
from aiter_gemm.core.elements import TORCH_TYPES
from aiter_gemm.core.operands import Operands
from aiter_gemm.core.problem import BY_ENDS, BY_IDS, K_GROUPED, Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of, result_shape
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing.accuracy import poisoned, same_bits
from aiter_gemm.testing.products import make_operands
from aiter_gemm.testing.reference import reference
from aiter_gemm.testing.timer import captured

from ..benchmark.baseline import for_timing
from ..benchmark.public import public_call
from ..doctor import checkup
from ..doctor.checkup import Finding
from ..tuning.narrowed import Narrowed

_BLOCKS = "1x128/128x128"
# Beyond doctor's: sizes at which the kernels for many rows serve, and the remaining pairs of format and layout.
_MORE = (
    Problem(2000, 2304, 320, bias=True),
    Problem(264, 256, 512, a_major="mn", b_major="mn"),
    Problem(2000, 2304, 384, "fp8", "fp8", scale="row"),
    Problem(2000, 2304, 384, "int8", "int8", scale="row"),
    Problem(16, 512, 1024, "fp8", "fp8", scale="row", preshuffled=True),
    Problem(16, 512, 1024, "fp8", "fp8", scale=_BLOCKS),
    Problem(64, 512, 1024, "fp8", "fp8", scale=_BLOCKS, s_major="mn", preshuffled=True),
    Problem(2000, 2304, 384, "fp8", "fp8", scale=_BLOCKS, s_major="mn"),
    Problem(48, 256, 1024, "fp4", "fp4", scale="1x32/1x32/ue8m0"),
    Problem(48, 256, 1024, "fp4", "fp4", scale="1x32/1x32/ue8m0", preshuffled=True),
    Problem(24, 256, 512, bias=True, batch=3),
    Problem(24, 256, 512, "int8", "int8", bias=True, scale="row", batch=3),
    Problem(24, 256, 512, "fp8", "fp8", scale=f"{_BLOCKS}/ue8m0", batch=3),
    Problem(100, 512, 1024, "bf16", "int4", bias=True, scale="none/1x128", op="awq"),
    Problem(5, 512, 1024, "fp16", "int4", "fp16", bias=True, scale="none/1x128", op="lowbit"),
    Problem(100, 512, 512, "bf16", "e4m3fn", scale="none/1x512", op="lowbit"),
    Problem(5, 256, 512, "bf16", "fp4", scale="none/1x32", op=BY_ENDS, batch=3),
    Problem(200, 256, 512, "fp8", "fp8", scale=_BLOCKS, op=BY_IDS, batch=3),
    Problem(256, 384, 512, outdtype="fp32", a_major="mn", b_major="mn", op=K_GROUPED, batch=3, accumulate=True),
)


def problems(arch: str) -> list[Problem]:
    return list(dict.fromkeys(problem.on(arch) for problem in (*checkup.PROBLEMS, *_MORE)))


class Only(Narrowed):
    """A back end with one solution, so that a crash can be laid to one kernel."""

    def __init__(self, backend: Backend, solution: Solution) -> None:
        super().__init__(backend)
        self._solution = solution

    def default(self, call: Call) -> Solution:
        return self._solution

    def candidates(self, call: Call) -> list[Solution]:
        return [self._solution]


def with_result(inputs: Operands) -> Operands:
    """For `public_call`: where the function writes a tensor, a new one, which is the addend or else all NaN."""
    if inputs.recipe or (inputs.groups and not inputs.format):
        otype = TORCH_TYPES[call_of(inputs).problem.outdtype]
        inputs = inputs._replace(out=poisoned(result_shape(inputs), otype, inputs.x.device))
    return for_timing(inputs)


def check_public_call(problem: Problem, place: torch.device) -> Iterator[Finding]:
    """As a program makes it, with the tables in force: eagerly, and then from a graph."""
    inputs = make_operands(Shape(problem), place)
    expected, eager, replayed, rehearsed = reference(inputs), *(with_result(inputs) for _ in range(3))
    result = public_call(eager)()
    result = result if eager.out is None else eager.out
    solution = state.select(call_of(eager)).solution
    if (error := expected.error(result)) > 1:
        yield Finding("wrong", f"an element is off by {error:.3g} times the error allowed, with {solution}")
        return
    if place.type == "cuda":
        graph, again = captured(public_call(replayed), public_call(rehearsed))
        if replayed.out is None:
            again.fill_(float("nan"))
        graph.replay()
        if not same_bits(result, again if replayed.out is None else replayed.out):
            yield Finding("wrong", f"a second run in a graph gave other bits, with {solution}")
            return
    yield Finding("right", solution.brief)

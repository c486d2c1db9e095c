"""What `doctor` runs in its child processes: each back end against the reference, and the tables' rows."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from aiter_gemm.backends.triton.modules import cannot_run, kernels
from aiter_gemm.backends.triton.registry import KERNELS
from aiter_gemm.backends.triton.trials import why_off
from aiter_gemm.core.backend import Backend
from aiter_gemm.core.call import Call, Plan
from aiter_gemm.core.device import identify
from aiter_gemm.core.errors import Declined, NotBuilt, Unavailable
from aiter_gemm.core.operands import Operands
from aiter_gemm.core.problem import BY_ENDS, BY_IDS, K_GROUPED, MASKED, Problem, Solution
from aiter_gemm.core.torch_internals import gpu_calls
from aiter_gemm.core.trials import verdicts
from aiter_gemm.dispatch.select import prepare, staleness
from aiter_gemm.ops.describe import call_of
from aiter_gemm.tables.aiter import is_aiter_only
from aiter_gemm.tables.index import is_same_card, may_serve
from aiter_gemm.tables.rows import Row, Shape
from aiter_gemm.testing import products
from aiter_gemm.testing.accuracy import poisoned, same_bits
from aiter_gemm.testing.reference import reference
from aiter_gemm.testing.timer import captured

from ..benchmark.baseline import plan_product
from ..table_tools import fault_of
from ..tuning.search import survivable

# Between them these reach every feature of a call, and sizes at which kernels split K and tile M.
PROBLEMS = (
    Problem(1, 256, 4096),
    Problem(16, 576, 7168, bias=True),
    Problem(300, 1024, 512, "fp16", "fp16", "fp16"),
    Problem(33, 256, 2048, outdtype="fp32"),
    Problem(7, 250, 1001, bias=True),
    Problem(16, 128, 512, "fp32", "fp32", "fp32"),
    Problem(16, 512, 4096, "fp8", "fp8", bias=True, scale="tensor"),
    Problem(16, 512, 4096, preshuffled=True),
    Problem(128, 512, 1024, "fp8", "fp8", scale="tensor", preshuffled=True),
    Problem(40, 256, 512, outdtype="fp32", b_major="mn", batch=3, accumulate=True),
    Problem(16, 512, 1024, "fp8", "fp8", scale="row"),
    Problem(16, 512, 1024, "int8", "int8", bias=True, scale="row"),
    Problem(200, 576, 1024, "fp8", "fp8", scale="1x128/128x128", s_major="mn"),
    Problem(16, 256, 1024, "fp8", "fp4", scale="1x128/1x32/ue8m0"),
    Problem(5, 512, 1024, "fp16", "int4", "fp16", scale="none/1x128", op="awq"),
    Problem(200, 256, 512, op=BY_IDS, batch=3),
    Problem(200, 256, 512, b_major="mn", op=BY_ENDS, batch=2),
    Problem(20, 256, 512, "fp8", "fp8", scale="1x128/128x128", op=MASKED, batch=4),
    Problem(256, 384, 512, "fp8", "fp8", "fp32", scale="1x128/1x128", op=K_GROUPED, batch=3, accumulate=True),
)


class Finding(NamedTuple):
    verdict: str  # "right", "declined", "unavailable", "wrong", "failed", "crashed" or "hung"
    detail: str = ""
    usable_rows: int = 0  # of a table


def check_backend(backend: Backend, problem: Problem, place: torch.device) -> Iterator[Finding]:
    if place.type == "cuda":
        torch.cuda.set_device(place)
    try:
        yield _check(backend, products.make_operands(Shape(problem), place))
    except Declined as error:
        yield Finding("unavailable" if isinstance(error, Unavailable | NotBuilt) else "declined", str(error))
    except Exception as error:
        yield Finding("failed", survivable(error, place))


def _check(backend: Backend, inputs: Operands) -> Finding:
    """The back end's default, and one of the solutions that only a table row would reach."""
    call = call_of(inputs)._replace(has_out=True)
    chosen = [prepare(backend, call)]
    for solution in backend.candidates(call)[1:2]:
        with contextlib.suppress(Declined):
            chosen.append(prepare(backend, call, solution))
    faults = (_fault(plan, solution, call, inputs) for plan, solution in chosen)
    return next(filter(None, faults), Finding("right"))


def _fault(plan: Plan, solution: Solution, call: Call, inputs: Operands) -> Finding | None:
    outputs = [poisoned(call.shape, call.y.dtype, call.place) for _ in range(2)]
    first, second = (plan_product(plan, inputs._replace(out=out)) for out in outputs)
    first(inputs.w)
    if (error := reference(inputs).error(outputs[0])) > 1:
        return Finding("wrong", f"an element is off by {error:.3g} times the error allowed, with {solution}")
    if is_captured := call.place.type == "cuda":
        graph, _ = captured(lambda: second(inputs.w), lambda: first(inputs.w))
        graph.replay()
    else:
        second(inputs.w)
    if not same_bits(*outputs):
        return Finding("wrong", f"a second run{' in a graph' * is_captured} gave other bits, with {solution}")
    return None


def library_version(backend: Backend, place: torch.device) -> Iterator[Finding]:
    try:
        yield Finding("right", backend.version(place))
    except Declined as error:
        yield Finding("unavailable", str(error))


def try_features(place: torch.device) -> Iterator[Finding]:
    """Runs every trial of a private or experimental interface, and gives a line for each."""
    device = identify(place)
    if place.type == "cuda":
        torch.cuda.set_device(place)
        gpu_calls(place)
        if not cannot_run(device, place, torch.float32):
            kernels("launching.launcher").why_not_direct(device, place)
            for kernel in KERNELS.values():
                if kernel.trial and device.generation == 90:
                    why_off(kernel, device, place)
    lines = (f"off {feature}: {reason}" if reason else f"on {feature}" for (feature, _), reason in verdicts.items())
    yield Finding("right", "\n".join(lines))


def count_rows(rows: list[Row], place: torch.device) -> Iterator[Finding | None]:
    """How a table's rows stand on this device, in words."""
    device, faults = identify(place), []
    for row in rows:
        faults.append(_why_unused(row, place))
        if device.is_amd:
            yield None  # A sign of life, as each row may have had a trial.
    counts = Counter(
        fault or ("for this card" if is_same_card(row.device, device) else f"borrowed from {row.device}")
        for row, fault in zip(rows, faults, strict=True)
    )
    words = "; ".join(f"{count} {standing}" for standing, count in counts.most_common())
    yield Finding("right", words or "no rows", faults.count(None))


def _why_unused(row: Row, place: torch.device) -> str | None:
    if is_aiter_only(row.solution):
        return "for kernels that only aiter has"
    if not may_serve(row.device, identify(place)):
        return f"for another card, {row.device}"
    # Compiling every Triton row would take minutes, and a vendor's library answers far sooner.
    fault = staleness(row, place) if row.solution.backend == "triton" else fault_of(row, place)
    return "unusable (`aiter-gemm table check` says why)" if fault else None

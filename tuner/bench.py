"""`aiter-gemm bench`: the public call against torch, with the tables that are in force."""

import contextlib
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import linear as torch_linear

from aiter_gemm import tgemm
from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.call import Call
from aiter_gemm.core.device import as_current, identify
from aiter_gemm.core.errors import Declined
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.dispatch.select import prepare
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing import linear
from aiter_gemm.testing.accuracy import poisoned
from aiter_gemm.testing.timer import host_microseconds, ratios, timer_for

from . import machine, output
from .baseline import torch_product
from .output import say, show
from .shapes import for_device

_ROUNDS = 20
_HOST_ROUNDS = 21
_TINY = Shape(Problem(16, 64, 256))


def bench(suites: dict[str, list[Shape]], place: torch.device) -> dict[str, Any]:
    """Prints as it goes, and returns the whole report."""
    device = identify(place)
    report: dict[str, Any] = {
        "device": {"name": device.name, "gfx": device.arch, "cu_num": device.cu_num},
        "versions": {"torch": str(torch.__version__), **machine.library_versions(place)},
        "suites": {},
    }
    with as_current(place):
        for name, shapes in suites.items():
            report["suites"][name] = run_suite(for_device(shapes, device.arch), place)
            _show_suite(f"{name} on {device}", report["suites"][name])
        report["host"] = _host_times(place)
    output.show_table(
        f"Eager host time, {_TINY.problem}",
        ("route", ">F.linear us", ">ours us", ">ours / F.linear"),
        (
            (each["route"], f"{each['torch_us']:.1f}", f"{each['us']:.1f}", f"{each['share']:.2f}x")
            for each in report["host"]
        ),
    )
    return report


def is_clean(report: dict[str, Any]) -> bool:
    return not any(suite["skipped"] or suite["wrong"] for suite in report["suites"].values())


def run_suite(shapes: Sequence[Shape], place: torch.device) -> dict[str, Any]:
    results, skipped = [], {}
    for shape in shapes:
        reason = linear.unsupported(shape, place) or machine.lacks_memory(shape, place)
        if reason is None:
            try:
                with linear.torch_precision(shape.problem):
                    results.append(_measure(shape, place))
                continue
            except torch.OutOfMemoryError:
                reason = "it cannot fit in memory"
        skipped[str(shape.problem)] = reason
        say(f"Skipped {shape.problem}: {reason}")
    gains = [each["ratio"] for each in results]
    total = sum(each["calls"] * each["us"] for each in results)
    return {
        "geomean": statistics.geometric_mean(gains) if gains else None,
        "worst": min(gains, default=None),
        "weighted": sum(each["calls"] * each["us"] * each["ratio"] for each in results) / total if total else None,
        "wrong": [each["shape"] for each in results if not each["correct"]],
        "skipped": skipped,
        "results": results,
    }


def _measure(shape: Shape, place: torch.device) -> dict[str, Any]:
    problem = shape.problem
    floor = machine.floor_microseconds(problem, place)
    inputs = linear.make_inputs(shape, place, seed=1)
    expected = linear.reference(inputs, problem.tf32)
    out = poisoned((problem.m, problem.n), inputs.otype or inputs.inp.dtype, place)
    correct = expected.error(tgemm.mm(*inputs, out=out)) <= 1 and expected.error(tgemm.mm(*inputs)) <= 1
    timer = timer_for(inputs.weights, linear.flops(problem))
    sides = [
        timer.load(torch_product(inputs)),
        timer.load(lambda weights: tgemm.mm(inputs.inp, weights, *inputs[2:])),
    ]
    theirs, ours = timer.race(sides, _ROUNDS)
    route = tgemm.explain(*inputs)
    return {
        "shape": str(problem), "M": problem.m, "N": problem.n, "K": problem.k, "calls": shape.calls,
        "torch_us": statistics.median(theirs), "us": statistics.median(ours),
        "ratio": statistics.median(ratios(theirs, ours)),
        "floor_us": floor, "floor_share": floor / statistics.median(ours),
        "backend": route.backend, "kernel": route.solution.kernel, "solution": str(route.solution),
        "route": route.solution.brief, "source": route.source, "correct": correct,
    }  # fmt: skip


def _show_suite(title: str, suite: dict[str, Any]) -> None:
    if not suite["results"]:
        return
    output.show_table(
        title,
        ("shape (MxNxK)", ">torch us", ">ours us", ">ratio", "back end", "source", ">floor"),
        (
            (
                each["shape"], f"{each['torch_us']:.2f}", f"{each['us']:.2f}", f"{each['ratio']:.2f}x",
                each["route"], each["source"],
                f"{each['floor_share']:.0%}",
            )
            for each in suite["results"]
        ),
    )  # fmt: skip
    worst = min(suite["results"], key=lambda each: each["ratio"])
    show(f"Geometric mean {suite['geomean']:.3f}x; worst {worst['ratio']:.3f}x, at {worst['shape']}.")
    if suite["weighted"] and len({each["calls"] for each in suite["results"]}) > 1:
        show(f"{suite['weighted']:.3f}x in total time, weighted by calls.")
    for name in suite["wrong"]:
        show(f"WRONG RESULT at {name}.")


def _routes(call: Call) -> dict[str, Solution]:
    """Each back end's default, and the Triton launches that take the most host work."""
    routes = {}
    split = Solution.of("triton", "split_k", block_k=64, split=2)
    with_descriptors = Solution.of("triton", "split_k", block_k=64, split=2, tma=1)
    for name, backend, solution in (
        *((name, backend, None) for name, backend in BACKENDS.items()),
        ("triton, split K", BACKENDS["triton"], split),
        ("triton, split K, TMA", BACKENDS["triton"], with_descriptors),
    ):
        with contextlib.suppress(Declined):
            routes[name] = prepare(backend, call, solution)[1]
    return routes


def _host_times(place: torch.device) -> list[dict[str, Any]]:
    x, w = linear.make_inputs(_TINY, place)[:2]
    results = []
    for name, solution in _routes(linear.call_for(_TINY, place)).items():
        theirs, ours = [], []
        with state.forcing(solution):
            for _ in range(_HOST_ROUNDS):
                theirs.append(host_microseconds(lambda: torch_linear(x, w), place))
                ours.append(host_microseconds(lambda: tgemm.mm(x, w), place))
        results.append(
            {
                "route": name, "torch_us": statistics.median(theirs), "us": statistics.median(ours),
                "share": statistics.median(ratios(ours, theirs)),
            }
        )  # fmt: skip
    return results

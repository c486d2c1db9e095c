"""`aiter-gemm bench`: the public call against torch, with the tables that are in force."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch

from aiter_gemm.core.device import as_current, identify
from aiter_gemm.core.elements import TORCH_TYPES
from aiter_gemm.core.problem import K_GROUPED, Problem
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of, result_shape
from aiter_gemm.ops.path import as_checked, run
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing import products
from aiter_gemm.testing.accuracy import poisoned
from aiter_gemm.testing.reference import reference
from aiter_gemm.testing.timer import ratios, timer_for

from .. import machine
from ..output import as_ratio, say, show, show_table
from ..shapes import for_device
from . import host
from .baseline import deep_gemm_side, for_timing, torch_side
from .public import public_call, public_product

_COLUMNS = "shape (MxNxK)", ">torch us", ">ours us", ">ratio", ">DeepGEMM us", ">ratio", "back end", "source", ">floor"
_ROUNDS = 20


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
        report["host"] = host.host_times(place)
    lines = [(each["route"], each["torch_us"], each["us"], as_ratio(each["share"])) for each in report["host"]]
    show_table(f"Eager host time, {host.TINY}", ("route", ">F.linear us", ">ours us", ">ours / F.linear"), lines)
    return report


def is_clean(report: dict[str, Any]) -> bool:
    return not any(suite["skipped"] or suite["wrong"] for suite in report["suites"].values())


def run_suite(shapes: Sequence[Shape], place: torch.device) -> dict[str, Any]:
    results, skipped = [], {}
    for shape in shapes:
        reason = products.unsupported(shape, place) or machine.lacks_memory(shape, place)
        if reason is None:
            try:
                with products.torch_precision(shape.problem):
                    results.append(_measure(shape, place))
                continue
            except torch.OutOfMemoryError:
                reason = "it cannot fit in memory"
        skipped[str(shape.problem)] = reason
        say(f"Skipped {shape.problem}: {reason}")
    gains = [each["ratio"] for each in results]
    over_peer = [each["deep_gemm_ratio"] for each in results if each["deep_gemm_ratio"]]
    total = sum(each["calls"] * each["us"] for each in results)
    return {
        "geomean": statistics.geometric_mean(gains) if gains else None,
        "worst": min(gains, default=None),
        "deep_gemm_geomean": statistics.geometric_mean(over_peer) if over_peer else None,
        "weighted": sum(each["calls"] * each["us"] * each["ratio"] for each in results) / total if total else None,
        "wrong": [each["shape"] for each in results if not each["correct"]],
        "skipped": skipped,
        "results": results,
    }


def _measure(shape: Shape, place: torch.device) -> dict[str, Any]:
    problem = shape.problem
    floor = machine.floor_microseconds(problem, place)
    inputs = products.make_operands(shape, place, seed=1)
    expected = reference(inputs, problem.tf32)
    out = poisoned(result_shape(inputs), TORCH_TYPES[problem.outdtype], place)
    correct = expected.error(run(as_checked, inputs._replace(out=out))) <= 1
    timed = for_timing(inputs._replace(out=out.fill_(float("nan")) if problem.blocks or inputs.groups else None))
    result: Any = public_call(timed)()
    correct = correct and expected.error(result if timed.out is None else timed.out) <= 1
    timer = timer_for(products.weights_of(inputs), products.flops(problem))
    peer = deep_gemm_side(timed, problem)
    sides = torch_side(timed), (public_product(timed),), peer
    theirs, ours, *peers = timer.race([timer.load(*side) for side in sides if side], _ROUNDS)
    route = state.select(call_of(timed)).explanation()
    return {
        "shape": str(problem), "kind": _kind(problem), "M": problem.m, "N": problem.n, "K": problem.k,
        "calls": shape.calls, "torch_us": statistics.median(theirs), "us": statistics.median(ours),
        "ratio": statistics.median(ratios(theirs, ours)),
        "deep_gemm_us": statistics.median(peers[0]) if peers else None,
        "deep_gemm_ratio": statistics.median(ratios(peers[0], ours)) if peers else None,
        "floor_us": floor, "floor_share": floor / statistics.median(ours),
        "backend": route.backend, "kernel": route.solution.kernel, "solution": str(route.solution),
        "route": route.solution.brief, "source": route.source, "correct": correct,
    }  # fmt: skip


def _kind(problem: Problem) -> str:
    """Shapes of one kind share a mean against DeepGEMM."""
    if not problem.is_grouped:
        return f"at M = {problem.m}"
    has_few = problem.op != K_GROUPED and problem.m <= 32
    return f"for {problem.op} in {problem.dtype}{' with few rows' * has_few}"


def _show_suite(title: str, suite: dict[str, Any]) -> None:
    if not suite["results"]:
        return
    lines, over_peer = [], dict[str, list[float]]()
    for each in suite["results"]:
        times = each["torch_us"], each["us"], as_ratio(each["ratio"])
        peer = each["deep_gemm_us"], as_ratio(each["deep_gemm_ratio"])
        lines.append((each["shape"], *times, *peer, each["route"], each["source"], f"{each['floor_share']:.0%}"))
        if each["deep_gemm_ratio"]:
            over_peer.setdefault(each["kind"], []).append(each["deep_gemm_ratio"])
    show_table(title, _COLUMNS, lines)
    worst = min(suite["results"], key=lambda each: each["ratio"])
    show(f"Geometric mean {suite['geomean']:.3f}x; worst {worst['ratio']:.3f}x, at {worst['shape']}.")
    if over_peer:
        means = (f"{statistics.geometric_mean(gains):.3f}x {kind}" for kind, gains in over_peer.items())
        show(f"Against DeepGEMM: {'; '.join(means)}.")
    if suite["weighted"] and len({each["calls"] for each in suite["results"]}) > 1:
        show(f"{suite['weighted']:.3f}x in total time, weighted by calls.")
    for name in suite["wrong"]:
        show(f"WRONG RESULT at {name}.")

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
from ..shapes import for_device, layer_cell
from . import host
from .baseline import Side, deep_gemm_side, for_timing, torch_side
from .humming import humming_side
from .public import public_call, public_product

# By the name that starts their keys in a report. No product has more than one.
_PEERS = {"deep_gemm": ("DeepGEMM", deep_gemm_side), "humming": ("Humming", humming_side)}
_ROUNDS = 20
_MOST_KINDS = 8  # A suite with more values of M than this is summed up by ranges of them.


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
    over_peers = {name: [each[f"{name}_ratio"] for each in results if each[f"{name}_ratio"]] for name in _PEERS}
    total = sum(each["calls"] * each["us"] for each in results)
    return {
        "geomean": statistics.geometric_mean(gains) if gains else None,
        "worst": min(gains, default=None),
        **{f"{name}_geomean": statistics.geometric_mean(each) if each else None for name, each in over_peers.items()},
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
    timed = for_timing(
        inputs._replace(out=out.fill_(float("nan")) if problem.blocks or inputs.out is not None else None)
    )
    result: Any = public_call(timed)()
    correct = correct and expected.error(result if timed.out is None else timed.out) <= 1
    timer = timer_for(products.weights_of(inputs), products.flops(problem))
    offered = {name: side for name, (_, side_of) in _PEERS.items() if (side := side_of(timed, problem))}
    sides = torch_side(timed), Side(public_product(timed)), *offered.values()
    theirs, ours, *others = timer.race([timer.load(*side) for side in sides], _ROUNDS)
    peers = dict(zip(offered, others, strict=True))
    route = state.select(call_of(timed)).explanation()
    return {
        "shape": str(problem), "kind": _kind(problem), "M": problem.m, "N": problem.n, "K": problem.k,
        "range": _range(problem), "layer": layer_cell(shape), "calls": shape.calls,
        "torch_us": statistics.median(theirs), "us": statistics.median(ours),
        "ratio": statistics.median(ratios(theirs, ours)),
        **{f"{name}_us": statistics.median(peers[name]) if name in peers else None for name in _PEERS},
        **{f"{name}_ratio": statistics.median(ratios(peers[name], ours)) if name in peers else None for name in _PEERS},
        "floor_us": floor, "floor_share": floor / statistics.median(ours),
        "backend": route.backend, "kernel": route.solution.kernel, "solution": str(route.solution),
        "route": route.solution.brief, "source": route.source, "correct": correct,
    }  # fmt: skip


def _kind(problem: Problem) -> str:
    """Shapes of one kind share a mean against a peer."""
    if not problem.is_grouped:
        return f"at M = {problem.m}" + f" in {problem.wdtype}" * problem.is_packed
    has_few = problem.op != K_GROUPED and problem.m <= 32
    return f"for {problem.op} in {problem.dtype}{' with few rows' * has_few}"


def _range(problem: Problem) -> str:
    sizes = "up to 16" if problem.m <= 16 else "17 to 256" if problem.m <= 256 else "above 256"
    return f"{problem.wdtype}, M {sizes}"


def _show_ranges(results: Sequence[dict[str, Any]], peer: str) -> None:
    lines = []
    for name in dict.fromkeys(each["range"] for each in results):
        for rival, key in (("torch", "ratio"), (_PEERS[peer][0], f"{peer}_ratio")):
            if gains := [each[key] for each in results if each["range"] == name and each[key]]:
                lines.append(
                    (name, rival, len(gains), as_ratio(statistics.geometric_mean(gains)), as_ratio(min(gains)))
                )
    show_table("By range", ("products", "against", ">shapes", ">geometric mean", ">worst"), lines)


def _show_suite(title: str, suite: dict[str, Any]) -> None:
    if not suite["results"]:
        return
    lines, over_peer = [], dict[str, list[float]]()
    key = "humming" if suite["humming_geomean"] and not suite["deep_gemm_geomean"] else "deep_gemm"
    for each in suite["results"]:
        times = each["torch_us"], each["us"], as_ratio(each["ratio"])
        peer = each[f"{key}_us"], as_ratio(each[f"{key}_ratio"])
        shape = f"{each['shape']}  {each['layer']}" if each["layer"] else each["shape"]
        lines.append((shape, *times, *peer, each["route"], each["source"], f"{each['floor_share']:.0%}"))
        if each[f"{key}_ratio"]:
            over_peer.setdefault(each["kind"], []).append(each[f"{key}_ratio"])
    of_times = ">torch us", ">ours us", ">ratio", f">{_PEERS[key][0]} us", ">ratio"
    show_table(title, ("shape (MxNxK)", *of_times, "back end", "source", ">floor"), lines)
    worst = min(suite["results"], key=lambda each: each["ratio"])
    show(f"Geometric mean {suite['geomean']:.3f}x; worst {worst['ratio']:.3f}x, at {worst['shape']}.")
    if len({each["M"] for each in suite["results"]}) > _MOST_KINDS:
        _show_ranges(suite["results"], key)
    elif over_peer:
        means = (f"{statistics.geometric_mean(gains):.3f}x {kind}" for kind, gains in over_peer.items())
        show(f"Against {_PEERS[key][0]}: {'; '.join(means)}.")
    if suite["weighted"] and len({each["calls"] for each in suite["results"]}) > 1:
        show(f"{suite['weighted']:.3f}x in total time, weighted by calls.")
    for name in suite["wrong"]:
        show(f"WRONG RESULT at {name}.")

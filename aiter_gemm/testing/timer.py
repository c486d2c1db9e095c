"""Times a product as a model's decode step meets it: weights cold, and another kernel just before."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ..core.operands import span

Weights = tuple[torch.Tensor, ...]
Product = Callable[..., Any]  # takes the weights, one argument each

_CACHES_TO_OUTGROW = 4
_MAX_COPIES = 512
_PASS_MICROSECONDS = 1000
_CPU_PASS_SECONDS = 0.01
_ROUGH_CALLS = 4
_DELAY_BYTES = 256 << 20  # Reading these takes any GPU longer than a host takes to launch a product.
_EVENT_MICROSECONDS = 10  # what a pair of events may add to one call


def rotation_bytes(place: torch.device) -> int:
    """How much the copies of the weights should total, to be several times the last-level cache."""
    if place.type == "cuda":
        # AMD's 256 MiB L3 is not among the properties that torch reports.
        cache = 256 << 20 if torch.version.hip else torch.cuda.get_device_properties(place).L2_cache_size
        return _CACHES_TO_OUTGROW * cache
    level_3 = Path("/sys/devices/system/cpu/cpu0/cache/index3/size")
    size = level_3.read_text().strip() if level_3.exists() else ""
    cache = int(size[:-1]) << 10 if size.endswith("K") else 32 << 20
    return min(_CACHES_TO_OUTGROW * cache, 1 << 30)


def replica(tensor: torch.Tensor) -> torch.Tensor:
    """A copy at another address, with the same strides and attributes, such as `is_shuffled`."""
    stored = tensor.detach().as_strided((span(tensor),), (1,))
    copy = stored.clone().as_strided(tensor.shape, tensor.stride())
    vars(copy).update(vars(tensor))
    return copy.requires_grad_(tensor.requires_grad)


def _copies(weights: Weights) -> list[Weights]:
    count = min(_MAX_COPIES, -(-rotation_bytes(weights[0].device) // weights[0].nbytes))
    return [weights, *(tuple(map(replica, weights)) for _ in range(count - 1))]


def alternating(count: int, rounds: int) -> list[int]:
    """Forwards, then backwards, so that a drifting clock favours no position."""
    return [side for turn in range(rounds) for side in range(count)[:: -1 if turn % 2 else 1]]


class CpuTimer:
    def __init__(self, weights: Weights) -> None:
        self._weights = itertools.cycle(_copies(weights))

    def load(self, product: Product, weights: Weights | None = None) -> Any:
        copies = self._weights if weights is None else itertools.cycle(_copies(weights))
        product(*next(copies))
        once = _wall_microseconds(product, copies, 1) * 1e-6
        return product, copies, max(1, min(200, round(_CPU_PASS_SECONDS / once)))

    def race(self, loaded: Sequence[Any], rounds: int) -> list[list[float]]:
        times: list[list[float]] = [[] for _ in loaded]
        for side in alternating(len(loaded), rounds):
            times[side].append(_wall_microseconds(*loaded[side]))
        return times


class GpuTimer:
    """Replays graphs in which a tiny elementwise kernel precedes each call, and subtracts a graph of those.

    A bare chain of products would let their launches overlap in a way that a model does not.
    """

    def __init__(self, weights: Weights, flops: int) -> None:
        first = weights[0]
        rough_microseconds = 4 + max(first.nbytes / 3e6, flops / 7e8)
        self._least_calls = min(64, max(4, int(_PASS_MICROSECONDS / rough_microseconds)))
        self._weights = self._rotation(weights)
        self._stream = _capture_stream(first.device)
        self._pool = torch.cuda.graph_pool_handle()
        self._tiny = first.new_zeros(256, dtype=torch.float32)
        self._sweep = first.new_zeros(rotation_bytes(first.device) // 4, dtype=torch.float32)
        self._spacers = self.load(lambda *weights: None)

    def _rotation(self, weights: Weights) -> list[Weights]:
        copies = _copies(weights)
        return copies * -(-self._least_calls // len(copies))

    def load(self, product: Product, weights: Weights | None = None) -> Any:
        rotation = self._weights if weights is None else self._rotation(weights)
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._tiny.add_(1)
            product(*rotation[0])
            self._stream.synchronize()
            # `torch.cuda.graph` would also empty the allocator's cache, which takes longer than the timing.
            graph.capture_begin(pool=self._pool)
            try:
                for each in rotation:
                    self._tiny.add_(1)
                    product(*each)
            finally:
                graph.capture_end()
        return graph, rotation, product  # A graph keeps none of its inputs alive.

    def race(self, loaded: Sequence[Any], rounds: int) -> list[list[float]]:
        """Microseconds a call, for each graph in each round."""
        graphs, rotations, _ = zip(*loaded, self._spacers, strict=True)
        order = alternating(len(graphs), rounds)
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in order]
        for side, (start, end) in zip(order, events, strict=True):
            # Whatever ran before, each timed replay follows a cleared cache and one replay of itself.
            # That also keeps the GPU busy while the host queues the launch.
            self._sweep.sum()
            graphs[side].replay()
            start.record()
            graphs[side].replay()
            end.record()
        events[-1][1].synchronize()
        times: list[list[float]] = [[] for _ in graphs]
        for side, (start, end) in zip(order, events, strict=True):
            times[side].append(start.elapsed_time(end) * 1000 / len(rotations[side]))
        spacer = statistics.median(times.pop())
        return [[max(each - spacer, 0.01) for each in side] for side in times]


def rough_timer(weights: Weights) -> Callable[[Product, float], float]:
    """Microseconds a call, from a few eager ones: enough to tell a contender from the thousands that are not.

    The function takes the best time so far, and gives up early on a product that is far behind it.
    """
    copies = itertools.cycle(_copies(weights))
    if is_gpu := weights[0].is_cuda:
        sweep = weights[0].new_zeros(_DELAY_BYTES // 4, dtype=torch.float32)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def run(product: Product, calls: int) -> float:
        if not is_gpu:
            return _wall_microseconds(product, copies, calls)
        # The GPU must stay busy until the host has queued every call, or the launches would be what is timed.
        for _ in range(1 + calls):
            sweep.sum()
        start.record()
        for each in itertools.islice(copies, calls):
            product(*each)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / calls

    def measure(product: Product, best: float) -> float:
        product(*weights)  # A first launch loads code.
        # A hiccup on the host can only lengthen a time, so every verdict takes two runs.
        hopeless = 2 * best + _EVENT_MICROSECONDS
        if run(product, 1) > hopeless and (again := run(product, 1)) > hopeless:
            return again
        return min(run(product, _ROUGH_CALLS) for _ in range(2))

    return measure


def _wall_microseconds(product: Product, weights: Iterator[Weights], calls: int) -> float:
    start = time.perf_counter()
    for each in itertools.islice(weights, calls):
        product(*each)
    return (time.perf_counter() - start) / calls * 1e6


@functools.cache
def _capture_stream(place: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(place)


def captured(work: Callable[[], Any], rehearsal: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """A graph of `work`, and its result. On ROCm, torch's BLAS must first have met the capturing stream."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.device("cuda", torch.cuda.current_device()))
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        rehearsal()
    with torch.cuda.graph(graph, stream=stream):
        return graph, work()


def timer_for(weights: Weights, flops: int) -> CpuTimer | GpuTimer:
    """`load` readies a product, with other weights if it has its own; `race` times loaded products in alternation."""
    return GpuTimer(weights, flops) if weights[0].is_cuda else CpuTimer(weights)


def ratios(baseline: Sequence[float], other: Sequence[float]) -> list[float]:
    """How many times as fast `other` was in each round."""
    return [theirs / ours for theirs, ours in zip(baseline, other, strict=True)]


def host_microseconds(call: Callable[[], Any], place: torch.device, calls: int = 500) -> float:
    """Wall time a call over a long eager loop. The product must be small enough for the GPU to keep up."""
    call()
    if place.type == "cuda":
        torch.cuda.synchronize(place)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    if place.type == "cuda":
        torch.cuda.synchronize(place)
    return (time.perf_counter() - start) / calls * 1e6

"""Times a product as a model's decode step meets it: weights cold, and another kernel just before."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

Product = Callable[[torch.Tensor], Any]  # takes the weights

_CACHES_TO_OUTGROW = 4
_MAX_COPIES = 512
_PASS_MICROSECONDS = 1000
_CPU_PASS_SECONDS = 0.01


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


def _copies(weights: torch.Tensor) -> list[torch.Tensor]:
    count = min(_MAX_COPIES, -(-rotation_bytes(weights.device) // weights.nbytes))
    more = [weights.new_empty_strided(weights.shape, weights.stride()).copy_(weights) for _ in range(count - 1)]
    return [weights, *more]


def _alternating(count: int, rounds: int) -> list[int]:
    """Forwards, then backwards, so that a drifting clock favours no position."""
    return [side for turn in range(rounds) for side in range(count)[:: -1 if turn % 2 else 1]]


class CpuTimer:
    def __init__(self, weights: torch.Tensor) -> None:
        self._weights = itertools.cycle(_copies(weights))

    def load(self, product: Product) -> Any:
        product(next(self._weights))
        once = self._run(product, 1) * 1e-6
        return product, max(1, min(200, round(_CPU_PASS_SECONDS / once)))

    def race(self, loaded: Sequence[Any], rounds: int) -> list[list[float]]:
        times: list[list[float]] = [[] for _ in loaded]
        for side in _alternating(len(loaded), rounds):
            times[side].append(self._run(*loaded[side]))
        return times

    def _run(self, product: Product, calls: int) -> float:
        start = time.perf_counter()
        for weights in itertools.islice(self._weights, calls):
            product(weights)
        return (time.perf_counter() - start) / calls * 1e6


class GpuTimer:
    """Replays graphs in which a tiny elementwise kernel precedes each call, and subtracts a graph of those.

    A bare chain of products would let their launches overlap in a way that a model does not.
    """

    def __init__(self, weights: torch.Tensor, flops: int) -> None:
        copies = _copies(weights)
        rough_microseconds = 4 + max(weights.nbytes / 3e6, flops / 7e8)
        calls = min(64, max(4, int(_PASS_MICROSECONDS / rough_microseconds)))
        self._weights = copies * -(-calls // len(copies))
        self._stream = _capture_stream(weights.device)
        self._pool = torch.cuda.graph_pool_handle()
        self._tiny = weights.new_zeros(256, dtype=torch.float32)
        self._sweep = weights.new_zeros(rotation_bytes(weights.device) // 4, dtype=torch.float32)
        self._spacers = self.load(lambda weights: None)

    def load(self, product: Product) -> Any:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._tiny.add_(1)
            product(self._weights[0])
            self._stream.synchronize()
            # `torch.cuda.graph` would also empty the allocator's cache, which takes longer than the timing.
            graph.capture_begin(pool=self._pool)
            try:
                for weights in self._weights:
                    self._tiny.add_(1)
                    product(weights)
            finally:
                graph.capture_end()
        return graph

    def race(self, loaded: Sequence[Any], rounds: int) -> list[list[float]]:
        """Microseconds a call, for each graph in each round."""
        graphs = [*loaded, self._spacers]
        order = _alternating(len(graphs), rounds)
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
            times[side].append(start.elapsed_time(end) * 1000 / len(self._weights))
        spacer = statistics.median(times.pop())
        return [[max(each - spacer, 0.01) for each in side] for side in times]


@functools.cache
def _capture_stream(place: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(place)


def timer_for(weights: torch.Tensor, flops: int) -> CpuTimer | GpuTimer:
    """`load` readies a product; `race` times loaded products in alternation."""
    return GpuTimer(weights, flops) if weights.is_cuda else CpuTimer(weights)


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

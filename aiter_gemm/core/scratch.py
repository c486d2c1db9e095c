"""The only device memory that the runtime keeps: workspaces and split-K counters.

Launches that can overlap must not share either. Eager launches on one stream cannot overlap, so each stream has
one set. Triton and the vendor libraries do not share one, because a library's product may be two kernels and
another thread's launch could land between them. Graphs captured on one stream can later be replayed at the same
time, so a captured launch takes its workspace from the graph's own pool, and each capture has counters of its own.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch

from .libraries import open_loaded
from .threads import in_new_thread
from .transfers import wait_for_stream

WORKSPACE_BYTES = 32 << 20
MAX_COUNTERS = 512
# Kernels leave counters at zero, so a capture that borrows from this reserve needs no node to clear them.
# Nothing tells us when a graph dies; once the reserve is spent, captured launches clear their own.
_RESERVE_CAPTURES = 4096

Scratch = tuple[torch.Tensor, torch.Tensor]  # an fp32 workspace, and int32 counters that are all zero


class Pool(NamedTuple):
    """Whose launches share a workspace on each stream, and its size in bytes."""

    owner: str
    capacity: int = WORKSPACE_BYTES


class DeviceScratch:
    def __init__(self, place: torch.device, capacity: int) -> None:
        self._place = place
        self._capacity = capacity
        self._lock = threading.Lock()
        self.by_stream: dict[int, Scratch] = {}
        self._reserve: torch.Tensor | None = None
        self._lent = 0
        self._last_capture: dict[int, tuple[int, torch.Tensor]] = {}

    def for_capture(self, stream: int, workspace_bytes: int, counters: int) -> Scratch:
        """Memory for one launch on `stream`, the current stream of the current device, which is being captured."""
        workspace = torch.empty(-(-workspace_bytes // 4), dtype=torch.float32, device=self._place)
        return workspace, self._captured_counters(stream) if counters else workspace

    def held_bytes(self) -> int:
        tensors = [tensor for pair in list(self.by_stream.values()) for tensor in pair]
        return sum(tensor.nbytes for tensor in [*tensors, self._reserve] if tensor is not None)

    def reclaim(self) -> None:
        with self._lock:
            self._lent = 0

    def open(self, stream: int, with_reserve: bool) -> Scratch:
        """The memory for eager launches on `stream`, which `by_stream` has from then on."""

        def allocate() -> Scratch:
            if with_reserve and self._reserve is None:
                self._reserve = self._zeros(_RESERVE_CAPTURES, MAX_COUNTERS)
            workspace = torch.empty(self._capacity // 4, dtype=torch.float32, device=self._place)
            counters = self._zeros(MAX_COUNTERS)
            wait_for_stream(self._place)
            return workspace, counters

        with self._lock:
            if stream not in self.by_stream:
                # The caller's thread may be routing allocations to a pool that is later recycled, as
                # torch.compile's graphs and `use_mem_pool` do. A new thread allocates normally.
                self.by_stream[stream] = in_new_thread(allocate)
            return self.by_stream[stream]

    def _captured_counters(self, stream: int) -> torch.Tensor:
        capture = capture_id(stream)
        with self._lock:
            last = self._last_capture.get(stream)
            if last is not None and last[0] == capture:
                return last[1]
            if capture is None or self._reserve is None or self._lent == len(self._reserve):
                return self._zeros(MAX_COUNTERS)
            counters = self._reserve[self._lent]
            self._lent += 1
            self._last_capture[stream] = capture, counters
            return counters

    def _zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self._place)


_devices: dict[tuple[torch.device, Pool], DeviceScratch] = {}


def scratch_on(place: torch.device, pool: Pool) -> DeviceScratch:
    return _devices.get((place, pool)) or _devices.setdefault((place, pool), DeviceScratch(place, pool.capacity))


def held_bytes() -> int:
    return sum(scratch.held_bytes() for scratch in list(_devices.values()))


def reclaim_counters() -> None:
    """Refills the reserves. Only for a process that will never again replay a graph that it has captured."""
    for scratch in list(_devices.values()):
        scratch.reclaim()


@functools.cache
def _capture_query() -> Callable[..., int] | None:
    stem, prefix = ("libamdhip64", "hip") if torch.version.hip else ("libcudart", "cuda")
    query = getattr(open_loaded(stem), f"{prefix}StreamGetCaptureInfo", None)
    if query is not None:
        # Stream, status and id, then up to four optional outputs, depending on the runtime's version.
        query.argtypes = [ctypes.c_void_p] * 7
    return query


def capture_id(stream: int) -> int | None:
    """A number that no other capture in this process has; None outside capture, or if the runtime will not say."""
    query = _capture_query()
    status, capture = ctypes.c_int(), ctypes.c_uint64()
    if query is None or query(stream, ctypes.byref(status), ctypes.byref(capture), None, None, None, None):
        return None
    return capture.value if status.value == 1 else None

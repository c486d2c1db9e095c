"""Memory that refuses any access outside what a kernel was given."""

import ctypes

import numpy as np


class Fault(Exception):
    """What a card would answer with a memory fault, a hang or garbage."""


class Memory:
    """A space of its own that starts at address 0, as LDS is."""

    def __init__(self, name, array):
        self.name, self.bytes, self._views = name, array.reshape(-1).view(np.uint8), {}

    def read(self, addresses, size):
        """A row of `size` bytes for each address."""
        return self._runs(size)[self._checked(addresses, size)].view(np.uint8).reshape(-1, size)

    def write(self, addresses, rows):
        runs = self._runs(size := rows.shape[1])
        runs[self._checked(addresses, size)] = np.ascontiguousarray(rows).view(runs.dtype)[:, 0]

    def _runs(self, size):
        """An element of `size` bytes at every address."""
        if size not in self._views:
            self._views[size] = np.ndarray(max(len(self.bytes) - size + 1, 0), f"V{size}", self.bytes, strides=1)
        return self._views[size]

    def _checked(self, addresses, size):
        self._refuse(addresses, size, addresses.view(np.uint64) >= len(self._runs(size)))
        return addresses

    def _refuse(self, addresses, size, is_outside):
        if np.count_nonzero(is_outside):
            raise Fault(f"{size} bytes at {addresses[is_outside][0]:#x} are outside {self.name}")


class HostMemory(Memory):
    """Some ranges of this process's own addresses."""

    def __init__(self, ranges):
        self._starts, ends = np.array(sorted(ranges), np.int64).T.copy()
        self._ends = np.append(0, np.maximum.accumulate(ends))
        self._first = int(self._starts[0])
        span = (ctypes.c_uint8 * (int(self._ends[-1]) - self._first)).from_address(self._first)
        super().__init__("the kernel's tensors", np.frombuffer(span, np.uint8))

    def _checked(self, addresses, size):
        self._refuse(
            addresses,
            size,
            (addresses + size).view(np.uint64)
            > self._ends[self._starts.searchsorted(addresses, "right")].view(np.uint64),
        )
        return addresses - self._first

"""Counts for the summary of `aiter-gemm run`.

Each process maps a file of its own in the run's folder, and counts straight into it. So a process that is killed
loses no count, but for at most a batch of `unsaved`.
"""

import atexit
import contextlib
import functools
import mmap
import os
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

import torch
from torch.overrides import has_torch_function_unary

from ..core import environment
from ..core.call import Inlined, Plan
from ..core.operands import Operands
from ..core.threads import after_fork

FOLDER_VARIABLE = "AITER_GEMM_RUN"
# What is counted: calls by their back end, calls by why torch has them, the same two for places in a compiled
# graph, and layers by why they keep their own code.
ROUTED, LEFT, COMPILED, LEFT_COMPILED, LAYERS = "routed", "left", "compiled", "left compiled", "layers"
_COUNT_BYTES, _RECORD_BYTES, _RECORDS = 8, 512, 256

# A count in the file costs a microsecond when the caches are cold. So layers count their calls to torch here, and
# `save` them when there are as many as the second number: at first each call, and later a batch.
unsaved = [0, 1]
_BATCH, _EXACT_UP_TO = 64, 10_000

_cells: dict[tuple[str, str], memoryview] = {}
_lock = threading.Lock()


def folder() -> str:
    """The run's, or nothing outside a run."""
    return environment.text(FOLDER_VARIABLE)


def cell(kind: str, text: str) -> memoryview:
    """Its one element is the count. Outside a run, or if there is no room for it, nobody reads that."""
    with _lock:
        if (kind, text) not in _cells:
            start = len(_cells) * _RECORD_BYTES
            record = _memory()[start : start + _RECORD_BYTES] or memoryview(bytearray(_RECORD_BYTES))
            label = f"{kind}\t{text}".encode(errors="replace")[: _RECORD_BYTES - _COUNT_BYTES]
            record[_COUNT_BYTES : _COUNT_BYTES + len(label)] = label
            _cells[kind, text] = record[:_COUNT_BYTES].cast("Q")
        return _cells[kind, text]


@atexit.register
def save() -> None:
    count, unsaved[0] = unsaved[0], 0
    if count:
        calls = cell(ROUTED, "torch")
        calls[0] += count
        unsaved[1] = 1 if calls[0] < _EXACT_UP_TO and folder() else _BATCH


@functools.cache
def _memory() -> memoryview:
    if place := folder():
        with contextlib.suppress(OSError, ValueError):  # A worker may outlive the run, or be on another host.
            descriptor, _ = tempfile.mkstemp(".counts", dir=place)
            with os.fdopen(descriptor, "r+b") as file:
                file.write(bytes(_RECORDS * _RECORD_BYTES))  # On a full disk, a store into a hole would be fatal.
                file.flush()
                return memoryview(mmap.mmap(descriptor, 0))
    return memoryview(b"")


def counting(plan: Plan, backend: str) -> Plan:
    """`plan`, counted as routed, and with all that it offers to the cache's entries."""
    calls = cell(ROUTED, backend)

    def counted(operands: Operands) -> torch.Tensor:
        calls[0] += 1
        if not has_torch_function_unary(operands.x):
            return plan(operands)
        with torch._C.DisableTorchFunction():  # A mode would hand the back end's `linear` to the run's hook.
            return plan(operands)

    vars(counted).update({"eager": plan} | getattr(plan, "__dict__", {}))
    if inlined := vars(counted).get("inlined"):
        *steps, last = inlined.lines  # An earlier line may leave the call to `counted`.
        vars(counted)["inlined"] = Inlined((*steps, "calls[0] += 1", last), inlined.values | {"calls": calls})
    return counted


def totals(place: Path) -> dict[str, Counter[str]]:
    """Of all the processes of a run, by kind and text."""
    found = {kind: Counter[str]() for kind in (ROUTED, LEFT, COMPILED, LEFT_COMPILED, LAYERS)}
    for path in sorted(place.glob("*.counts")):
        data = path.read_bytes()
        for start in range(0, len(data), _RECORD_BYTES):
            count, label = data[start : start + _COUNT_BYTES], data[start + _COUNT_BYTES : start + _RECORD_BYTES]
            kind, _, text = label.rstrip(b"\0").decode(errors="replace").partition("\t")
            if kind in found and any(count):
                found[kind][text] += int.from_bytes(count, sys.byteorder)
    return found


@after_fork
def forget() -> None:
    """Later cells lie in a new file. Whoever holds an earlier one must drop it."""
    global _lock
    _lock = threading.Lock()
    unsaved[:] = 0, 1
    _cells.clear()
    _memory.cache_clear()

"""`--tune` for a program that does not say where its warm-up ends.

Its warm-up is its first pass through its weights. The program is paused once, at the first of these: a weight is
used again, a graph is about to be captured, a socket is about to listen, or the program ends well.
"""

import atexit
import contextlib
import socket
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

import torch

from ...core.operands import Operands
from ...core.torch_internals import is_transformed
from ...dispatch import tally
from ...formats.tensor import FormattedTensor
from ...ops import linear
from ...ops.entry import is_in_memory
from ...ops.operator import unwrapped
from ...ops.warmup import Weight
from . import session
from .preceding import precede
from .sketch import sketch

_MOST_CALLS = 50_000  # A program that computes its weights for each call never uses one again.
_NETWORKS = socket.AF_INET, socket.AF_INET6  # Processes of one program talk through other sockets.

is_on = False
_calls = 0
_ran_in_loop = False
_met: dict[Any, Weight] = {}
_used: weakref.WeakKeyDictionary[Any, set[Any]] = weakref.WeakKeyDictionary()  # the offsets in each storage


def begin() -> None:
    global is_on
    is_on = True
    atexit.register(lambda: stop() if hasattr(sys, "last_value") else _end())  # An exception has left that name.
    precede(torch.cuda.CUDAGraph, "capture_begin", lambda graph: _end() if _met else None)
    precede(socket.socket, "listen", _before_listening)
    precede(socket.socket, "accept", lambda each: _note_serving() if is_on and each.family in _NETWORKS else None)


def stop() -> None:
    global is_on, _ran_in_loop
    is_on = _ran_in_loop = False
    _met.clear()
    _used.clear()


def see(x: Any, weights: Any, bias: Any = None) -> None:
    """For each eager call while `is_on`."""
    global _calls
    _calls += 1
    if not session.tunes_first_pass():
        return stop()
    if (weight := _described(x, weights, bias)) is not None:
        stored = weights.parts()[0] if isinstance(weights, FormattedTensor) else weights
        offsets = _used.setdefault(stored.untyped_storage(), set())
        if stored.storage_offset() in offsets and _met:
            return _end(rows=weight.sample.problem.m)
        offsets.add(stored.storage_offset())
        meet(weight)
    if _calls >= _MOST_CALLS:
        _end()


def meet(weight: Weight) -> None:
    global _ran_in_loop
    if is_on and all(weight.sample.problem[:3]):
        _ran_in_loop |= _is_in_loop()
        known = _met.get(key := (weight.sample.problem, weight.sample.place))
        _met[key] = known._replace(layers=known.layers + 1) if known else weight


def _described(x: Any, weights: Any, bias: Any) -> Weight | None:
    is_formatted = isinstance(weights, FormattedTensor)
    tensors = [x, *[weights] * (not is_formatted), *[bias] * (bias is not None)]
    if is_transformed() or not is_in_memory(tensors):
        return None
    with contextlib.suppress(TypeError, ValueError), torch.no_grad():
        if is_formatted:
            return Weight.of(unwrapped(linear.check(Operands(x.detach(), weights, bias))))
        return sketch(x, weights, bias)
    return None


def _before_listening(server: socket.socket) -> None:
    """asyncio's servers start to listen inside their loop, wherever the model has run."""
    if _met and server.family in _NETWORKS:
        _end(by_model=False)


def _end(rows: int = 0, by_model: bool = True) -> None:
    """`rows` is the M of the second pass, which is a decoder's batch. Every weight is about to meet it."""
    weights, in_loop = list(_met.values()), _is_in_loop() if by_model else _ran_in_loop
    stop()
    if not weights or not session.tunes_first_pass():
        return
    if reason := _why_serving(in_loop):
        print(f"aiter_gemm: not tuning, as {reason}. Use --record, and then `aiter-gemm tune`.", file=sys.stderr)
        return
    # A few layers on the host must not spend the budget of a model on the card.
    weights = [each for each in weights if each.sample.place.type == "cuda"] or weights
    if rows:
        weights += [each._replace(sample=each.call_at(rows)) for each in weights]
    session.tune(weights, None, own_first=True)


def _is_in_loop() -> bool:
    asyncio = sys.modules.get("asyncio")
    return bool(asyncio and asyncio._get_running_loop())


def _why_serving(in_loop: bool) -> str | None:
    if tally.folder() and Path(tally.folder(), "serving").exists():
        return "the program already takes connections"
    if threading.current_thread() is not threading.main_thread() or in_loop:
        return "the model runs in a thread or an event loop, and so may be serving requests"
    return None


def _note_serving() -> None:
    """For all the run's processes, as one may take the requests that another computes."""
    if tally.folder():
        with contextlib.suppress(OSError):
            Path(tally.folder(), "serving").touch()

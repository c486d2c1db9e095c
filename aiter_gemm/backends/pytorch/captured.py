"""Makes a plan that calls torch's BLAS safe to capture.

torch cannot make a thread's BLAS handle during a capture. And on NVIDIA before 2.15, all graphs that are captured on
one stream share a workspace, so two that are replayed at once spoil each other's sums. Such a capture gets the same
cuBLASLt kernel with a workspace of its own. If there is none, the graphs take turns.
"""

import contextlib
import functools
import threading
import time
from pathlib import Path

import torch
from torch import Tensor
from torch.cuda import is_current_stream_capturing

from ...core.call import Call, Plan
from ...core.errors import Declined
from ...core.operands import Operands, span, tensors_of
from ...core.torch_internals import keeps_blas_workspaces
from ...core.transfers import to_host, wait_for_stream
from ..capture import aside
from ..vendor.cublaslt import CublasLt

_LARGEST_SAMPLE = 2**26  # elements of weights. Larger ones are read where they are.
_LIBRARY = CublasLt()
_started = threading.local()


def safe_to_capture(plan: Plan, call: Call) -> Plan:
    if call.place.type != "cuda":
        return plan
    for_graphs: list[Plan] = []

    def guarded(operands: Operands) -> Tensor:
        if not is_current_stream_capturing():
            return plan(operands)
        if not for_graphs:
            for_graphs.append(_for_graphs(plan, call, operands))
        return for_graphs[0](operands)

    vars(guarded)["eager"] = plan
    return guarded


def _for_graphs(plan: Plan, call: Call, operands: Operands) -> Plan:
    if _shares_workspace(call) and not _LIBRARY.declines(call):
        with contextlib.suppress(Declined, torch.OutOfMemoryError):
            return _twin(plan, call, operands)
    return taking_turns(plan, call)


def _shares_workspace(call: Call) -> bool:
    return call.device.is_nvidia and keeps_blas_workspaces()


def taking_turns(plan: Plan, call: Call) -> Plan:
    """As `safe_to_capture`, but a graph always has the plan's own kernels."""

    def captured(operands: Operands) -> Tensor:
        if call.place.type != "cuda" or not is_current_stream_capturing():
            return plan(operands)
        start_blas(call.place)
        if not _shares_workspace(call):
            return plan(operands)
        turn, stream = _turn_on(call.place), torch.cuda.current_stream(call.place)
        stream.wait_event(turn)
        y = plan(operands)
        turn.record(stream)
        return y

    return captured


def _twin(plan: Plan, call: Call, operands: Operands) -> Plan:
    """The library's solution that gives torch's bits, so that a graph gives those of an eager call."""
    solutions = _LIBRARY.suggestions(call)

    def find() -> Plan:
        sample = _sample_like(operands)
        wanted = plan(sample).clone(memory_format=torch.contiguous_format).view(torch.uint8)
        for solution in solutions:
            with contextlib.suppress(Declined):
                result = _LIBRARY.prepare_alone(call, solution)(sample).contiguous().view(torch.uint8)
                if to_host((result == wanted).all()):
                    return _LIBRARY.prepare(call, solution)
        wait_for_stream(call.place)
        raise Declined("no solution gives torch's bits")

    return aside(call.place, find)


def _sample_like(operands: Operands) -> Operands:
    """During a capture the real tensors need not hold values."""

    def like(tensor: Tensor) -> Tensor:
        values = torch.arange(1, span(tensor) + 1, dtype=torch.float32, device=tensor.device).sin_()
        return values.to(tensor.dtype).as_strided(tensor.shape, tensor.stride())

    tensors = tensors_of(operands).items()
    made = {
        name: each.detach() if name == "w" and span(each) > _LARGEST_SAMPLE else like(each) for name, each in tensors
    }
    return operands._replace(**made)  # type: ignore[arg-type]


def start_blas(place: torch.device) -> None:
    """A thread that ends hands its handle back, and this one then takes it."""

    def start() -> Path:
        square = torch.zeros((16, 16), dtype=torch.float16, device=place)
        torch.addmm(square[0], torch.mm(square, square), square)
        wait_for_stream(place)
        return Path(f"/proc/self/task/{threading.get_native_id()}")

    if str(place) not in vars(_started):
        task = aside(place, start)
        while task.exists():  # Joining a thread does not wait for its C++ destructors.
            time.sleep(1e-4)
        vars(_started)[str(place)] = True


@functools.cache
def _turn_on(place: torch.device) -> torch.cuda.Event:
    """An external event is a node of each graph, and so orders one graph after another."""
    event = torch.cuda.Event(external=True)
    aside(place, event.record)
    return event

"""aiter's timing decorators. They time any function; `timer` is the method behind our own figures."""

import functools
import inspect
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, tensorboard_trace_handler

from ..core.device import as_current
from .timer import captured, replica, rotation_bytes

_TRACE_FOLDER = "aiter_logs"


def perftest(
    num_iters: int = 101,
    num_warmup: int = 2,
    testGraph: bool = False,
    num_rotate_args: int = 0,
    needTrace: bool = False,
    use_cuda_event: bool = False,
) -> Callable[[Callable[..., Any]], Callable[..., tuple[Any, float]]]:
    """Makes a function return its result and its mean time in microseconds.

    On a GPU that is the time of its kernels, without the gaps between them. On a CPU it is wall time.

    Args:
        testGraph: Time the replay of a captured graph.
        num_rotate_args: Copies of the tensor arguments to cycle through. By default, enough to outgrow the cache.
        needTrace: Save the profiler's trace under `./aiter_logs`.
        use_cuda_event: Time each call between two events, which includes its launch.
    """
    if type(num_iters) is not int or num_iters < 1:
        hint = "; write @perftest(), with the parentheses" if callable(num_iters) else ""
        raise ValueError(f"num_iters is {num_iters!r}; expected a positive integer{hint}")

    def decorate(func: Callable[..., Any]) -> Callable[..., tuple[Any, float]]:
        @functools.wraps(func)
        def timed(*args: Any, **kwargs: Any) -> tuple[Any, float]:
            tensors: dict[int, torch.Tensor] = {}
            _mapped((args, kwargs), lambda tensor: tensors.setdefault(id(tensor), tensor))
            place = _place(list(tensors.values()))
            count = min(num_iters, num_rotate_args if num_rotate_args > 0 else _sets_needed(tensors, place))
            sets = [(args, kwargs), *(_copied((args, kwargs), tensors) for _ in range(count - 1))]

            def run(turns: int = num_iters) -> Any:
                result = None
                for turn in reversed(range(turns)):  # The last call gets the caller's own tensors.
                    positional, named = sets[turn % count]
                    result = func(*positional, **named)
                return result

            with as_current(place):
                for _ in range(max(num_warmup, 1)):
                    run(1)
                if place.type != "cuda":
                    result, total = _wall_time(run)
                elif use_cuda_event:
                    result, total = _event_time(lambda: run(1), num_iters)
                else:
                    result, total = _kernel_time(_replaying(run) if testGraph else run, needTrace)
            return result, total / num_iters

        return timed

    return decorate


def run_perftest(func: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    """Times one function once. Keywords that `perftest` takes go to it, and the others to the function."""
    options = {name: kwargs.pop(name) for name in inspect.signature(perftest).parameters if name in kwargs}
    return perftest(**options)(func)(*args, **kwargs)


def benchmark() -> Callable[[Callable[..., Any]], Callable[..., dict[str, Any]]]:
    """Makes a function return one record: its arguments by name, updated with the dict that it returns."""

    def decorate(func: Callable[..., Any]) -> Callable[..., dict[str, Any]]:
        @functools.wraps(func)
        def recorded(*args: Any, **kwargs: Any) -> dict[str, Any]:
            arguments = inspect.signature(func).bind(*args, **kwargs)
            arguments.apply_defaults()
            return {**arguments.arguments, **(func(*args, **kwargs) or {})}

        return recorded

    return decorate


def _mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(_mapped(each, change) for each in value)
    return {key: _mapped(each, change) for key, each in value.items()} if type(value) is dict else value


def _copied(arguments: Any, tensors: dict[int, torch.Tensor]) -> Any:
    copies = {key: replica(tensor) for key, tensor in tensors.items()}
    return _mapped(arguments, lambda tensor: copies[id(tensor)])


def _place(tensors: list[torch.Tensor]) -> torch.device:
    """A function with no tensor arguments is taken to use the GPU, if there is one."""
    if not tensors and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))


def _sets_needed(tensors: dict[int, torch.Tensor], place: torch.device) -> int:
    size = max(1, sum(tensor.nbytes for tensor in tensors.values()))
    wanted = -(-rotation_bytes(place) // size)
    return min(wanted, 1 + torch.cuda.mem_get_info(place)[0] // 2 // size) if place.type == "cuda" else wanted


def _wall_time(run: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return run(), (time.perf_counter() - start) * 1e6


def _event_time(run: Callable[[], Any], times: int) -> tuple[Any, float]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    result, total = None, 0.0
    for _ in range(times):
        start.record()
        result = run()
        end.record()
        end.synchronize()
        total += start.elapsed_time(end) * 1000
    return result, total


def _replaying(run: Callable[..., Any]) -> Callable[[], Any]:
    graph, result = captured(run, lambda: run(1))

    def replay() -> Any:
        graph.replay()
        return result

    return replay


def _kernel_time(run: Callable[[], Any], save_trace: bool) -> tuple[Any, float]:
    handler = tensorboard_trace_handler(f"{_TRACE_FOLDER}/gpu_id_{torch.cuda.current_device()}") if save_trace else None
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], on_trace_ready=handler) as trace:
        result, elapsed = _event_time(run, 1)
    on_gpu = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    # Where the profiler may not watch the GPU, the time between two events is the best there is.
    return result, sum(event.device_time for event in on_gpu if not event.is_user_annotation) or elapsed

"""Imports our kernels, and with them Triton, only when one is first needed."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from ...core.call import Call
from ...core.device import Device, as_current
from ...core.errors import Declined, NotBuilt, cause_of
from ...core.torch_internals import gpu_calls
from ...core.warning import warn_once

if TYPE_CHECKING:
    from ...kernels.launching.launch import Launch, Runner

MAX_SIZE = 2**30  # Tile indices are 32 bits wide; addresses are not.


@functools.cache
def kernels(path: str) -> ModuleType:
    """A module of `aiter_gemm.kernels`."""
    return importlib.import_module(f"...kernels.{path}", __package__)


@functools.cache
def unavailable() -> str | None:
    """The kernels in `hopper` do not count, as only some releases of Triton can import them."""
    try:
        for package in ("launching", "portable", "layout"):
            for module in pkgutil.iter_modules(kernels(package).__path__):
                kernels(f"{package}.{module.name}")
    except Exception as error:  # A broken installation raises more than `ImportError`.
        return f"Triton cannot be imported ({cause_of(error)})"
    return None


def is_interpreted() -> bool:
    return kernels("launching.launch").INTERPRETED


def cannot_run(device: Device, place: torch.device, result: torch.dtype) -> str | None:
    """Why no kernel of ours can give a result of this type there."""
    if reason := unavailable():
        return reason
    if is_interpreted():
        rounds_badly = result.is_floating_point and result not in (torch.float16, torch.float32)
        return "Triton's interpreter needs CPU tensors, and rounds only to fp16" * (place.type != "cpu" or rounds_badly)
    return None if device.is_amd or device.generation >= 80 else f"triton does not run on {device.arch}"


def bound(launch: "Launch", device: Device, place: torch.device) -> "Runner":
    """Compiles and loads, or raises `Declined`."""
    try:
        with as_current(place):
            return kernels("launching.launcher").bind(launch, device, place)
    except Declined:
        raise
    except Exception as error:  # The compiler raises many types, and nothing has been launched yet.
        raise not_built(f"Triton cannot build our kernels ({cause_of(error)})") from error


def bound_pass(path: str, call: Call, *arguments: Any) -> Callable[..., None]:
    """A function of tensors that runs the launch which the function at `path` makes of `arguments`."""
    module, function = path.rsplit(".", 1)
    run = bound(getattr(kernels(module), function)(*arguments), call.device, call.place)
    current_stream = gpu_calls(call.place)[1]

    def on_the_stream(*tensors: torch.Tensor) -> None:
        with as_current(call.place):
            run(current_stream(call.place.index), *tensors)

    return on_the_stream


def not_built(reason: str) -> NotBuilt:
    """One cause usually stops many kernels, so a process warns only of the first."""
    warn_once(NotBuilt, f"{reason}. Results stay right, but may come more slowly; `aiter-gemm doctor` says more.")
    return NotBuilt(reason)

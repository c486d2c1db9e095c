"""Imports our kernels, and with them Triton, only when one is first needed."""

import functools
import importlib
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from ..core.device import Device, as_current
from ..core.errors import Declined

if TYPE_CHECKING:
    from ..kernels.launch import Launch, Runner

MAX_SIZE = 2**30  # Tile indices are 32 bits wide; addresses are not.


@functools.cache
def kernels(name: str) -> ModuleType:
    return importlib.import_module(f"..kernels.{name}", __package__)


@functools.cache
def unavailable() -> str | None:
    try:
        version = kernels("triton_internals").VERSION
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    return None if tuple(map(int, version.split("."))) >= (3, 5) else f"Triton {version} is older than 3.5"


def cannot_run(device: Device, place: torch.device, result: torch.dtype) -> str | None:
    """Why no kernel of ours can give a result of this type there."""
    if reason := unavailable():
        return reason
    if kernels("launch").INTERPRETED:
        rounds_badly = result.is_floating_point and result not in (torch.float16, torch.float32)
        return "Triton's interpreter needs CPU tensors, and rounds only to fp16" * (place.type != "cpu" or rounds_badly)
    return None if device.is_amd or device.generation >= 80 else f"triton does not run on {device.arch}"


def bound(launch: "Launch", device: Device, place: torch.device) -> "Runner":
    """Compiles and loads, or raises `Declined`."""
    try:
        with as_current(place):
            return kernels("triton_internals").bind(launch, device, place)  # type: ignore[no-any-return]
    except Exception as error:  # The compiler raises many types, and nothing has been launched yet.
        detail = str(error).strip().splitlines() or [type(error).__name__]
        raise Declined(f"the kernel did not compile or load: {detail[-1]}") from error

"""Imports our kernels, and with them Triton, only when one is first needed."""

import functools
import importlib
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from ...core.device import Device, as_current
from ...core.errors import Declined, NotBuilt, cause_of
from ...core.warning import warn_once

if TYPE_CHECKING:
    from ...kernels.launching.launch import Launch, Runner

MAX_SIZE = 2**30  # Tile indices are 32 bits wide; addresses are not.
_PORTABLE = "launcher", "gemv", "split_k", "tiled", "grouped", "awq", "casts", "transposes", "packed_scales"
_PATHS = {
    "launch": "launching.launch",
    "compiler": "launching.compiler",
    "driver": "launching.driver",
    "launcher": "launching.launcher",
    "gemv": "portable.gemv",
    "split_k": "portable.split_k",
    "tiled": "portable.tiled",
    "grouped": "portable.grouped",
    "awq": "portable.awq",
    "hopper": "hopper.dense",
    "hopper_grouped": "hopper.grouped",
    "awq_pairs": "hopper.awq_pairs",
    "casts": "layout.casts",
    "transposes": "layout.transposes",
    "packed_scales": "layout.packed_scales",
}


@functools.cache
def kernels(name: str) -> ModuleType:
    return importlib.import_module(f"...kernels.{_PATHS[name]}", __package__)


@functools.cache
def unavailable() -> str | None:
    try:
        for name in _PORTABLE:
            kernels(name)
    except Exception as error:  # A broken installation raises more than `ImportError`.
        return f"Triton cannot be imported ({cause_of(error)})"
    return None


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
            return kernels("launcher").bind(launch, device, place)
    except Declined:
        raise
    except Exception as error:  # The compiler raises many types, and nothing has been launched yet.
        raise not_built(f"Triton cannot build our kernels ({cause_of(error)})") from error


def not_built(reason: str) -> NotBuilt:
    """One cause usually stops many kernels, so a process warns only of the first."""
    warn_once(NotBuilt, f"{reason}. Results stay right, but may come more slowly; `aiter-gemm doctor` says more.")
    return NotBuilt(reason)

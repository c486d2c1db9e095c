"""The parts of Gluon whose names differ between Triton 3.6 and later releases."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _first(owner: Any, *names: str) -> Any:
    return next(getattr(owner, name) for name in names if hasattr(owner, name))


barrier = _first(gl, "barrier", "thread_barrier")
reinterpret = _first(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
load_by_tma = _first(tma, "async_load", "async_copy_global_to_shared")
load_later = _first(async_copy, "async_load", "async_copy_global_to_shared")

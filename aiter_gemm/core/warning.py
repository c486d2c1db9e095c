"""Warnings that are given once."""

import threading
import warnings
from collections.abc import Hashable

from .errors import TableWarning

_warned: set[Hashable] = set()
_lock = threading.Lock()


def warn_once(topic: Hashable, message: str) -> None:
    with _lock:
        is_new = topic not in _warned
        _warned.add(topic)
    if is_new:
        warnings.warn(f"aiter_gemm: {message}", TableWarning, stacklevel=2)


def forget_warnings() -> None:
    with _lock:
        _warned.clear()

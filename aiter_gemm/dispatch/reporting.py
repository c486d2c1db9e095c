"""Counts, warnings and the log. Only a call that needs a new plan comes here."""

import functools
import logging
import threading
import warnings
from collections import Counter
from collections.abc import Hashable

from ..core import environment
from ..core.errors import TableWarning

counts: Counter[tuple[str, str]] = Counter()
_warned: set[Hashable] = set()
_lock = threading.Lock()


def count(group: str, name: str, amount: int = 1) -> None:
    with _lock:
        counts[group, name] += amount


def counted(group: str) -> dict[str, int]:
    with _lock:
        return {name: amount for (each, name), amount in counts.items() if each == group}


def warn_once(topic: Hashable, message: str) -> None:
    with _lock:
        is_new = topic not in _warned
        _warned.add(topic)
    if is_new:
        warnings.warn(f"aiter_gemm: {message}", TableWarning, stacklevel=2)


@functools.cache
def logger() -> logging.Logger:
    log = logging.getLogger("aiter_gemm")
    if environment.is_on("AITER_GEMM_LOG") or environment.is_on("AITER_LOG_TUNED_CONFIG"):
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("aiter_gemm: %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.DEBUG)
        log.propagate = False
    return log


def reset() -> None:
    with _lock:
        counts.clear()
        _warned.clear()

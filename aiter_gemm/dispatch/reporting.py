"""Counts and the log. Only a call that needs a new plan comes here."""

import functools
import logging
import threading
from collections import Counter

from ..core import environment
from ..core.warning import forget_warnings

counts: Counter[tuple[str, str]] = Counter()
_lock = threading.Lock()


def count(group: str, name: str, amount: int = 1) -> None:
    with _lock:
        counts[group, name] += amount


def counted(group: str) -> dict[str, int]:
    with _lock:
        return {name: amount for (each, name), amount in counts.items() if each == group}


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
    forget_warnings()

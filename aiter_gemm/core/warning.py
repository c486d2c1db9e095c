"""Warnings that are given once."""

import functools
import logging
import threading
import warnings
from collections.abc import Hashable

from . import environment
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

"""Warnings that are given once, and the log. Both are plain text."""

import functools
import logging
import re
import threading
import warnings
from collections.abc import Hashable

from . import environment
from .errors import TableWarning
from .threads import after_fork

_warned: set[Hashable] = set()
_lock = threading.Lock()


@after_fork
def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


def printable(text: object) -> str:
    """Control characters from a user's file or a compiler must not drive a terminal, nor raw bytes break a log."""
    colourless = re.sub(r"\x1b\[[\d;]*[mK]", "", str(text))
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", colourless)


def warn_once(topic: Hashable, message: str) -> None:
    with _lock:
        is_new = topic not in _warned
        _warned.add(topic)
    if is_new:
        warnings.warn(f"aiter_gemm: {printable(message)}", TableWarning, stacklevel=2)


def forget_warnings() -> None:
    with _lock:
        _warned.clear()


def _as_plain_text(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


@functools.cache
def logger() -> logging.Logger:
    log = logging.getLogger("aiter_gemm")
    log.addFilter(_as_plain_text)
    if environment.is_on("AITER_GEMM_LOG") or environment.is_on("AITER_LOG_TUNED_CONFIG"):
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("aiter_gemm: %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.DEBUG)
        log.propagate = False
    return log

"""Whatever leans on a private or experimental interface is tried once, and used if it passes, on any version."""

import threading
from collections.abc import Callable

import torch

from .errors import Unavailable, cause_of
from .threads import after_fork

verdicts: dict[tuple[str, torch.device | None], str | None] = {}  # why each feature is turned off there, if it is
_lock = threading.RLock()


@after_fork
def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


def why_fails(feature: str, place: torch.device | None, trial: Callable[[], str | None]) -> str | None:
    """`trial` returns its complaint, or raises it. With memory full there is no verdict, and this raises `Declined`."""
    key = feature, place
    if key not in verdicts:
        with _lock:
            if key not in verdicts:
                try:
                    verdicts[key] = trial()
                except (torch.OutOfMemoryError, Unavailable):
                    raise Unavailable(f"there is too little device memory to try {feature}") from None
                except Exception as error:
                    verdicts[key] = cause_of(error)
    return verdicts[key]

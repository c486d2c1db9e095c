"""Start-up work, which allocates and waits, while the caller's stream may be capturing a graph."""

from collections.abc import Callable
from typing import TypeVar

import torch

from ..core.device import identify
from ..kernels.launching.driver import driver_for

T = TypeVar("T")


def is_capturing(place: torch.device) -> bool:
    with torch.cuda.device(place):
        return torch.cuda.is_current_stream_capturing()


def aside(place: torch.device, work: Callable[[], T]) -> T:
    """In a thread and on a stream that the capture does not see."""
    return driver_for(identify(place)).aside(place, work)

"""The devices that one run of the tuner uses, all of one kind."""

import abc
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import torch

from aiter_gemm.core.backend import Backend
from aiter_gemm.core.device import Device, identify
from aiter_gemm.tables.rows import Shape

from ..machine import usable_cores
from .schedule import Event, Scheduler

T = TypeVar("T")


class Pool(abc.ABC):
    device: Device
    size: int

    @abc.abstractmethod
    def ask(self, question: Callable[..., T], *arguments: Any) -> T:
        """`question(place, *arguments)`, in a process that has one of the devices."""

    @abc.abstractmethod
    def tune(
        self, shapes: Sequence[Shape], backends: Sequence[Backend], timeout: float
    ) -> Generator[list[Event], None, None]:
        """Starts the shapes in order. Several times a second it yields what has happened; closing it stops the work."""


class Local(Pool):
    def __init__(self, places: Sequence[torch.device]) -> None:
        self.places, self.device, self.size = places, identify(places[0]), len(places)

    def ask(self, question: Callable[..., T], *arguments: Any) -> T:
        return question(self.places[0], *arguments)

    def tune(
        self, shapes: Sequence[Shape], backends: Sequence[Backend], timeout: float
    ) -> Generator[list[Event], None, None]:
        scheduler = Scheduler(self.places, backends, timeout, usable_cores())
        scheduler.upcoming += shapes
        try:
            while scheduler.is_busy:
                yield scheduler.advance()
        finally:
            scheduler.stop()

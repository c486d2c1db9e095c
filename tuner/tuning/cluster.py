"""Tuning on a Ray cluster. Each device has an actor that runs the same scheduler and workers as a local run.

Only the driver writes the table, as each row reaches it, so the loss of an actor or a node costs no finished row.
"""

import contextlib
import logging
import socket
import time
import urllib.parse
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
import torch
from ray.exceptions import RayError, RayTaskError

from aiter_gemm.core.backend import Backend
from aiter_gemm.core.device import Device, identify
from aiter_gemm.core.errors import InputError
from aiter_gemm.core.wording import counted
from aiter_gemm.tables.rows import Shape

from .. import machine
from ..output import say
from .pool import Pool, T
from .schedule import Event, Finished, Scheduler
from .search import Skipped, summary

_START_SECONDS = 120  # beyond the timeout, for Ray to place an actor and for it to import torch
_GATHER_SECONDS = 20  # for the other actors, once the first is ready
_SHAPES_HELD = 3  # so that the next shapes compile while one is timed
_MAX_LOSSES = 3


class _Identity(NamedTuple):
    """What must be alike, for the rows to be."""

    device: Device
    versions: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.device} with {', '.join(self.versions)}"


class _Actor:
    def __init__(self, kind: str, neighbours: dict[str, int]) -> None:
        """`neighbours` is the most actors that each node may have."""
        self._kind = kind
        self._cores = machine.usable_cores() // max(neighbours.get(ray.get_runtime_context().get_node_id(), 1), 1)
        self._scheduler: Scheduler | None = None

    def ask(self, question: Callable[..., T], *arguments: Any) -> T:
        return question(machine.places(self._kind)[0], *arguments)  # Ray shows an actor only its own GPU.

    def advance(self, shapes: Sequence[Shape], backends: Sequence[Backend], timeout: float) -> list[Finished]:
        self._scheduler = self._scheduler or Scheduler(machine.places(self._kind)[:1], backends, timeout, self._cores)
        self._scheduler.upcoming += shapes
        return [event for event in self._scheduler.advance() if isinstance(event, Finished)]


def _introduce(place: torch.device) -> tuple[str, _Identity]:
    versions = f"torch {torch.__version__}", *machine.library_versions(place).values()
    return f"the worker on {ray.util.get_node_ip_address()}", _Identity(identify(place), versions)


@dataclass(eq=False)
class _Slot:
    """A claim on one device of the cluster, and the actor that holds it now."""

    name: str = ""
    actor: Any = None
    identity: _Identity | None = None  # None while the actor is starting
    call: Any = None
    called_at: float = 0.0
    shapes: list[Shape] = field(default_factory=list)
    losses: int = 0  # since it last finished a shape

    def send(self, method: str, *arguments: Any) -> None:
        self.call, self.called_at = getattr(self.actor, method).remote(*arguments), time.monotonic()


class Cluster(Pool):
    def __init__(self, device: str | None, most: int | None, timeout: float) -> None:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        has_gpus = any(node["Resources"].get("GPU", 0) >= 1 for node in nodes)
        self._kind = (device or ("cuda" if has_gpus else "cpu")).strip().lower()
        if self._kind not in ("cpu", "cuda"):
            raise InputError(f"--device is {device!r}; with --ray, expected cpu or cuda")
        self._patience = timeout + _START_SECONDS
        # A node's CPUs are one device, since a product uses them all. Only the largest nodes can be alike.
        resource = "GPU" if self._kind == "cuda" else "CPU"
        amounts = {node["NodeID"]: int(node["Resources"].get(resource, 0)) for node in nodes}
        each = 1 if self._kind == "cuda" else max(1, *amounts.values())
        self._slots = [_Slot() for amount in amounts.values() for _ in range(amount // each)][:most]
        self._neighbours = {node: min(amount // each, len(self._slots)) for node, amount in amounts.items()}
        self._needs = {"num_cpus": 0, "num_gpus": 1} if self._kind == "cuda" else {"num_cpus": each}
        if not self._slots:
            raise InputError(f"--ray: the cluster has no {resource}")
        self._wanted: _Identity | None = None
        self._returned: list[Shape] = []
        self._last_ready = time.monotonic()
        say(f"Asking the cluster for {counted(len(self._slots), 'device')}")
        for slot in self._slots:
            self._start(slot)
        self._wanted = self._commonest()
        self.device, self.size = self._wanted.device, len(self._ready())

    def _start(self, slot: _Slot) -> None:
        """Ray puts the actor wherever a device is free, or waits until one is."""
        slot.actor = ray.remote(_Actor).options(**self._needs).remote(self._kind, self._neighbours)
        slot.name, slot.identity = "a worker that was starting", None
        slot.send("ask", _introduce)

    def _commonest(self) -> _Identity:
        enough_at = float("inf")
        while any(slot.identity is None for slot in self._slots) and time.monotonic() < enough_at:
            self._answers()
            if self._ready():
                enough_at = min(enough_at, time.monotonic() + _GATHER_SECONDS)
            elif self._is_lost():
                break
        if not (found := Counter(slot.identity for slot in self._ready() if slot.identity)):
            cause = f"were not free within {self._patience:g} s" if self._slots else "could not be used"
            raise InputError(f"--ray: the cluster's devices {cause}")
        return found.most_common(1)[0][0]

    def _ready(self) -> list[_Slot]:
        for slot in list(self._slots):
            if self._wanted and slot.identity not in (None, self._wanted):
                self._drop(slot, f"it has {slot.identity}, and the run is for {self._wanted}")
        ready = [slot for slot in self._slots if slot.identity]
        if ready:
            self._last_ready = time.monotonic()
        return ready

    def _is_lost(self) -> bool:
        return not self._ready() and (not self._slots or time.monotonic() > self._last_ready + self._patience)

    def _answers(self) -> list[tuple[_Slot, Any]]:
        """What has come back, after a short wait. Takes in actors that have started, and replaces those that died."""
        calls = {slot.call: slot for slot in self._slots if slot.call is not None}
        ray.wait(list(calls), timeout=0.2)
        done, answers = ray.wait(list(calls), num_returns=max(len(calls), 1), timeout=0)[0], []
        for call, slot in calls.items():
            if call not in done:
                if slot.identity and time.monotonic() > slot.called_at + self._patience:
                    self._replace(slot, f"no answer within {self._patience:g} s")
                continue
            slot.call = None
            try:
                answer = ray.get(call)
            except RayError as error:
                self._replace(slot, summary(error.cause if isinstance(error, RayTaskError) else error))
                continue
            if slot.identity is None:
                slot.name, slot.identity = answer
            else:
                answers.append((slot, answer))
        return answers

    def _replace(self, slot: _Slot, cause: str) -> None:
        self._returned += slot.shapes
        slot.shapes, slot.losses = [], slot.losses + 1
        if slot.identity is None or slot.losses >= _MAX_LOSSES:
            self._drop(slot, cause)
            return
        say(f"Lost {slot.name} ({cause}). Its unfinished shapes will be tuned again.")
        ray.kill(slot.actor)
        self._start(slot)

    def _drop(self, slot: _Slot, cause: str) -> None:
        say(f"Going on without {slot.name}: {cause}")
        ray.kill(slot.actor)
        self._slots.remove(slot)

    def ask(self, question: Callable[..., T], *arguments: Any) -> T:
        while not self._is_lost():
            if (ready := self._ready()) and all(slot.call is None for slot in ready):
                ready[0].send("ask", question, *arguments)
            for _, answer in self._answers():
                return answer  # type: ignore[no-any-return]
        raise InputError("--ray: no worker is left in the cluster")

    def tune(
        self, shapes: Sequence[Shape], backends: Sequence[Backend], timeout: float
    ) -> Generator[list[Event], None, None]:
        queue, losses = deque(shapes), Counter[Shape]()
        while queue or any(slot.shapes for slot in self._slots):
            if self._is_lost():
                say("No worker is left in the cluster. Finished shapes are saved; tune again to do the rest.")
                return
            ready = self._ready()
            for slot in (slot for slot in ready if slot.call is None):
                # Near the end, one slot must not hold several shapes while another has none.
                most = _SHAPES_HELD if len(queue) > _SHAPES_HELD * len(ready) else 1
                new = [queue.popleft()] if queue and len(slot.shapes) < most else []
                slot.shapes += new
                if slot.shapes:
                    slot.send("advance", new, backends, timeout)
            events: list[Event] = []
            for slot, finished in self._answers():
                for event in finished:
                    slot.shapes.remove(event.shape)
                    slot.losses = 0
                events += finished
            while self._returned:
                losses[shape := self._returned.pop()] += 1
                if losses[shape] < _MAX_LOSSES:
                    queue.appendleft(shape)
                else:
                    events.append(Finished(shape, Skipped(f"{_MAX_LOSSES} workers were lost while they held it"), []))
            yield events


@contextlib.contextmanager
def connected(address: str, device: str | None, most: int | None, timeout: float) -> Iterator[Cluster]:
    """Leaving it ends the actors, and with them their workers."""
    if address != "auto":
        _require_listener(address)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError, ImportError, RayError) as error:
        raise InputError(f"--ray {address}: cannot join the cluster ({summary(error)})") from None
    try:
        yield Cluster(device, most, timeout)
    finally:
        ray.shutdown()


def _require_listener(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f"--ray is {address!r}; expected auto, HOST:PORT or ray://HOST:PORT, for a running cluster")
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        raise InputError(f"--ray {address}: no cluster answers there ({error.strerror or error})") from None

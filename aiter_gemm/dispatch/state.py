"""What dispatch keeps for the life of a process: the tables in force and the cache of plans."""

import atexit
import contextlib
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from ..backends import backend_named
from ..core import environment, scratch, settings
from ..core.backend import Backend
from ..core.call import Call, Plan
from ..core.errors import BelowMinM, CannotFuse, InputError, NotBuilt, Stale, Unavailable
from ..core.problem import Solution
from ..core.threads import after_fork
from ..core.warning import forget_warnings, logger, printable, warn_once
from ..tables import sources
from ..tables.aiter import is_aiter_only
from ..tables.index import Index
from . import recording, tally
from .layers import Layers
from .select import AITER_ONLY, Choice, Miss, choose

MAX_PLANS = 8192
_ENTRIES_PER_KEY = 16

# entry(given) runs its plan if the operands are like those that it was made for, and otherwise gives None.
Entry = Callable[[tuple[Any, ...]], torch.Tensor | None]

# The cache. A call finds its plan through `entries`, without the lock, so that is always the same dict. When
# `_plans` is half of the limit it becomes `_older`, and whatever is not called again before the next time is dropped.
entries: dict[Hashable, tuple[Entry, ...]] = {}
# Calls that go to `F.linear` need no entry. They are known by their kind, or by the id of a living layer.
shortcuts: dict[Hashable, Any] = {}
known_layers: dict[int, Any] = {}
# Entries and shortcuts wait here while batch invariance is switched the other way. A `Call` says which it is for.
_parked: tuple[dict[Hashable, Any], dict[Hashable, Any]] = {}, {}
_plans: dict[Call, Plan] = {}
_older: dict[Call, Plan] = {}
epoch = 0  # changes with the tables, so that what was chosen under the old ones is not kept

_lock = threading.Lock()
_layers = Layers()
_counts: Counter[tuple[str, str]] = Counter()
_forced: Solution | None = None
_holders: set[Hashable] = set()  # of batch invariance: the open blocks, and the switch for the process
_has_read_environment = False


@after_fork
def _renew() -> None:
    global _lock
    _lock = threading.Lock()
    if tally.folder():  # The plans count into the parent's file.
        drop_plans()


def forced() -> Backend | Solution | None:
    name = environment.text("AITER_GEMM_BACKEND")
    return _forced or (backend_named(name, "AITER_GEMM_BACKEND") if name else None)


def index() -> Index:
    return _layers.index()


def select(call: Call) -> Choice:
    return choose(call, index(), forced())


def select_and_report(call: Call) -> Choice:
    choice = select(call)
    logger().debug("%s: %s", call.problem, choice.explanation())
    _layers.warn_of_foreign_tables(call.device)
    for miss in choice.misses:
        if not isinstance(miss.error, BelowMinM | CannotFuse):
            _report(miss, call, choice)
    if choice.row is not None and not call.device.has_units(choice.row.device.cu_num):
        warn_once(
            (choice.row.file, choice.row.device),
            f"{choice.row.where}: using rows tuned for {choice.row.device} on {call.device}; tune for this card",
        )
    return choice


def _report(miss: Miss, call: Call, choice: Choice) -> None:
    reason, is_stale = str(miss.error), isinstance(miss.error, Stale)
    with _lock:
        _counts["passed_over", "stale" if is_stale else "declined"] += 1
    if isinstance(miss.error, NotBuilt):
        return
    instead = f"Using {choice.solution.backend} for {call.problem}."
    if isinstance(miss.error, Unavailable):
        warn_once(reason, f"{reason}. Going on without that back end.")
    elif miss.row is None:
        preferred = "forced" if forced() else "preferred"
        warn_once(reason, f"the {preferred} back end declined: {reason}. {instead}")
    elif not (reason == AITER_ONLY and choice.source == "exact"):
        # Many rows go stale for one reason, which deserves one warning.
        topic = (miss.row.file, reason) if reason == AITER_ONLY else reason if is_stale else miss.row.where
        warn_once(topic, f"{miss}. {instead}")


def plan_for(call: Call) -> tuple[Plan, bool]:
    """The call's plan, and whether it lasts: one that stands in during graph capture does not."""
    global _plans, _older
    _record_if_asked()
    began, plan = epoch, _plans.get(call) or _older.get(call)
    if plan is None:
        choice = select_and_report(call)
        with _lock:
            _counts.update([("sources", choice.source), ("backends", choice.solution.backend)])
        plan = tally.counting(choice.plan, choice.solution.backend) if tally.folder() else choice.plan
        plan = recording.counting(plan, call) if recording.active else plan
        if not all(miss.lasting for miss in choice.misses):
            return plan, False
    with _lock:
        if began == epoch and call not in _plans:
            _older.pop(call, None)
            if len(_plans) >= MAX_PLANS // 2:
                _older, _plans = _plans, {}
                entries.clear()
            _plans[call] = plan
    return plan, True


def keep(key: Hashable, entry: Entry, began: int) -> None:
    """`began` is the epoch from before the entry's plan was chosen."""
    with _lock:
        if began == epoch:
            if len(entries) >= MAX_PLANS:
                entries.clear()
            entries[key] = (*entries.get(key, ())[1 - _ENTRIES_PER_KEY :], entry)


def keep_shortcut(key: Hashable, shortcut: Any, began: int) -> None:
    with _lock:
        if began == epoch:
            if len(shortcuts) >= MAX_PLANS:
                shortcuts.clear()
            shortcuts[key] = shortcut


def keep_layer(name: int, layer: Any, began: int) -> None:
    with _lock:
        if began == epoch:
            known_layers[name] = layer


def drop_plans() -> None:
    global epoch
    with _lock:
        epoch += 1
        for each in (entries, shortcuts, known_layers, _plans, _older, *_parked):
            each.clear()


@contextlib.contextmanager
def batch_invariant() -> Iterator[None]:
    """Gives a row of each product the same bits whatever M is, wherever it sits and whatever the other rows hold.

    It holds for the whole process while any thread is inside such a block. A product that cannot be made so raises
    `RuntimeError`. Graphs that are already captured keep their kernels.
    """
    _hold_invariance(holder := object(), True)
    try:
        yield
    finally:
        _hold_invariance(holder, False)


def set_batch_invariant(is_on: bool) -> None:
    """For the process. Turning it off overrides neither an open block nor the environment."""
    _hold_invariance("process", is_on)


def is_batch_invariant() -> bool:
    return settings.launches_now().is_invariant


def _hold_invariance(holder: Hashable, holds: bool) -> None:
    global epoch
    with _lock:
        (_holders.add if holds else _holders.discard)(holder)
        if settings.holds_invariant == bool(_holders):
            return
        # In this order, whoever has seen the new epoch also sees the new setting.
        settings.holds_invariant = bool(_holders)
        epoch += 1
        known_layers.clear()  # A layer that dies could not be struck from a parked copy.
        for live, parked in zip((entries, shortcuts), _parked, strict=True):
            leaving = live.copy()
            live.clear()
            live.update(parked)
            parked.clear()
            parked.update(leaving)


def load_tables(*paths: str | os.PathLike[str]) -> None:
    """Puts tables, or folders of them, ahead of all that are already in force. Earlier arguments win.

    Loading a file again rereads it. Bad rows are skipped with a warning. A path that is missing, or is not a
    table, raises `ValueError` and changes nothing. Graphs that are already captured keep their kernels.
    """
    _layers.load(paths)
    drop_plans()


@contextlib.contextmanager
def record(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Counts every product in the process by shape, into a folder that `aiter-gemm tune -i` reads.

    Any number of processes may share the folder. A call in a captured graph counts once, however often it replays.
    """
    _record_if_asked()
    recorder = recording.join(folder)
    try:
        drop_plans()
        yield
    finally:
        recording.leave(recorder)
        drop_plans()


def is_recording() -> bool:
    _record_if_asked()
    return bool(recording.active)


def _record_if_asked() -> None:
    global _has_read_environment
    with _lock:
        if _has_read_environment:
            return
        if asked := recording.asking_variable():
            try:
                recording.join(sources.recording_folder())
            except InputError as error:
                raise InputError(f"{error} (for {asked})") from None
        _has_read_environment = True
    if asked and not sources.named_recording_folder():
        # Nobody chose this folder, so nobody would know where to look.
        print(f"aiter_gemm: recording shapes in {sources.recording_folder()}", file=sys.stderr)


def ignore_recording_variables() -> None:
    """For the commands, whose own products would otherwise be added to the recording that they read."""
    global _has_read_environment
    _has_read_environment = True


@atexit.register
def _mention_an_empty_recording() -> None:
    """`aiter-gemm run` says so itself, once for all its processes."""
    if not (_has_read_environment or tally.folder()) and (remark := recording.remark_if_empty()):
        print(f"aiter_gemm: {printable(remark)}", file=sys.stderr)


def stats() -> dict[str, Any]:
    """What dispatch has done so far. It counts choices, one for each new kind of call, and not calls."""
    tables = index().tables
    passed_over = _counted("passed_over")
    return {
        "tables": {table.file: len(table.rows) for table in tables},
        "bad_rows": sum(len(table.errors) for table in tables),
        "aiter_only_rows": sum(is_aiter_only(row.solution) for table in tables for row in table.rows),
        "plans": len(_plans) + len(_older),
        "sources": _counted("sources"),
        "backends": _counted("backends"),
        "stale": passed_over.get("stale", 0),
        "declined": passed_over.get("declined", 0),
        "device_bytes": scratch.held_bytes(),
    }


def _counted(group: str) -> dict[str, int]:
    with _lock:
        return {name: amount for (each, name), amount in _counts.items() if each == group}


@contextlib.contextmanager
def forcing(solution: Solution) -> Iterator[None]:
    """Routes every call in the process to one solution; for benchmarks and tests."""
    global _forced
    previous, _forced = _forced, solution
    drop_plans()
    try:
        yield
    finally:
        _forced = previous
        drop_plans()


def reset() -> None:
    """Forgets tables, plans, counts and warnings, and ends recordings and the process's batch invariance."""
    global _layers, _has_read_environment
    while recording.active:
        recording.active.pop().close()
    _has_read_environment = False
    _layers = Layers()
    _counts.clear()
    forget_warnings()
    tally.forget()
    set_batch_invariant(False)
    drop_plans()

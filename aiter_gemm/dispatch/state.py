"""What dispatch keeps for the life of a process: the tables in force and the cache of plans."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.nn.functional import linear

from ..backends import backend_named
from ..backends.pytorch.ops import linear_plan
from ..core import environment, scratch
from ..core.backend import Backend
from ..core.call import Call, Plan
from ..core.errors import BelowMinM, InputError, NotBuilt, Stale, Unavailable
from ..core.problem import Solution
from ..core.warning import warn_once
from ..tables import sources
from ..tables.aiter import is_aiter_only
from ..tables.index import Index
from . import recording, reporting
from .layers import Layers
from .select import AITER_ONLY, Choice, Miss, choose

MAX_PLANS = 8192
_SHORTCUTS_PER_KEY = 8

# Read without the lock on every call, so these are always the same dicts.
plans: dict[Hashable, Plan] = {}
# The same plans as functions of (x, w, bias), under a coarser key, each with a guard that recognises its calls.
shortcuts: dict[Hashable, tuple[tuple[Callable[..., bool], Callable[..., torch.Tensor]], ...]] = {}
# Whether a patched layer's call may go straight to torch, by its sizes.
bypasses: dict[Hashable, bool] = {}
_lock = threading.Lock()
_layers = Layers()
_epoch = 0  # changes with the tables, so that a plan chosen under the old ones is not kept
_forced: Solution | None = None
_has_read_environment = False


def forced() -> Backend | Solution | None:
    name = environment.text("AITER_GEMM_BACKEND")
    return _forced or (backend_named(name, "AITER_GEMM_BACKEND") if name else None)


def index() -> Index:
    return _layers.index()


def select(call: Call) -> Choice:
    return choose(call, _layers.index(), forced())


def select_and_report(call: Call) -> Choice:
    choice = select(call)
    reporting.logger().debug("%s: %s", call.problem, choice.explanation())
    _layers.warn_of_foreign_tables(call.device)
    for miss in choice.misses:
        if not isinstance(miss.error, BelowMinM):
            _report(miss, call, choice)
    if choice.row is not None and choice.row.device.cu_num not in (0, call.device.cu_num):
        warn_once(
            (choice.row.file, choice.row.device),
            f"{choice.row.where}: using rows tuned for {choice.row.device} on {call.device}; tune for this card",
        )
    return choice


def _report(miss: Miss, call: Call, choice: Choice) -> None:
    reason, is_stale = str(miss.error), isinstance(miss.error, Stale)
    reporting.count("passed_over", "stale" if is_stale else "declined")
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


def make_plan(key: Hashable, call: Call, adapt: Callable[[Plan], Plan]) -> Plan:
    """Chooses a plan, and keeps it under `key` as `adapt` returns it."""
    _record_if_asked()
    epoch = _epoch
    choice = select_and_report(call)
    reporting.count("sources", choice.source)
    reporting.count("backends", choice.solution.backend)
    plan = recording.counting(adapt(choice.plan), call)
    with _lock:
        if epoch == _epoch and all(miss.lasting for miss in choice.misses):
            if len(plans) >= MAX_PLANS:
                del plans[next(iter(plans))]
                shortcuts.clear()
            plans[key] = plan
    return plan


def keep_shortcut(key: Hashable, make_guard: Callable[[], Callable[..., bool]], plan_key: Hashable) -> None:
    with _lock:
        entries = shortcuts.get(key, ())
        if plan_key in plans and len(entries) < _SHORTCUTS_PER_KEY:
            plan = plans[plan_key]
            shortcuts[key] = (*entries, (make_guard(), _with_only_bias(plan)))


def _with_only_bias(plan: Plan) -> Callable[..., torch.Tensor]:
    """Where it can be helped, without one more Python call."""
    if plan is linear_plan:
        return linear
    if hasattr(plan, "needs_only_bias"):
        return plan
    return lambda x, w, bias: plan(x, w, bias, None, None, None, None)


def keep_bypass(key: Hashable, judge: Callable[[], bool]) -> bool:
    """Keeps the verdict of `judge` under `key`. A recording, or a forced back end, must see every call."""
    _record_if_asked()
    epoch = _epoch
    verdict = not (recording.active or forced()) and judge()
    with _lock:
        if epoch == _epoch:
            if len(bypasses) >= MAX_PLANS:
                bypasses.clear()
            bypasses[key] = verdict
    return verdict


def drop_plans() -> None:
    global _epoch
    with _lock:
        _epoch += 1
        plans.clear()
        shortcuts.clear()
        bypasses.clear()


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
    recorder = recording.Recorder(folder)
    # Two recorders on one folder would count each call twice.
    _record_if_asked()
    if any(other.folder == recorder.folder for other in recording.active):
        yield
        return
    recording.active.append(recorder)
    drop_plans()
    try:
        yield
    finally:
        recording.active.remove(recorder)
        drop_plans()
        recorder.close()


def _record_if_asked() -> None:
    global _has_read_environment
    with _lock:
        if _has_read_environment:
            return
        if asked := recording.asking_variable():
            try:
                recording.active.append(recording.Recorder(sources.recording_folder()))
            except InputError as error:
                raise InputError(f"{error} (for {asked})") from None
        _has_read_environment = True
    if asked and sources.recording_folder() == sources.user_folder("recordings"):
        # Nobody chose this folder, so nobody would know where to look.
        print(f"aiter_gemm: recording shapes in {sources.recording_folder()}", file=sys.stderr)


def ignore_recording_variables() -> None:
    """For the commands, whose own products would otherwise be added to the recording that they read."""
    global _has_read_environment
    _has_read_environment = True


def stats() -> dict[str, Any]:
    """What dispatch has done so far. It counts choices, one for each new kind of call, and not calls."""
    tables = _layers.index().tables
    passed_over = reporting.counted("passed_over")
    return {
        "tables": {table.file: len(table.rows) for table in tables},
        "bad_rows": sum(len(table.errors) for table in tables),
        "aiter_only_rows": sum(is_aiter_only(row.solution) for table in tables for row in table.rows),
        "plans": len(plans),
        "sources": reporting.counted("sources"),
        "backends": reporting.counted("backends"),
        "stale": passed_over.get("stale", 0),
        "declined": passed_over.get("declined", 0),
        "device_bytes": scratch.held_bytes(),
    }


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
    """Forgets tables, plans, counts and warnings, and ends recordings."""
    global _layers, _has_read_environment
    while recording.active:
        recording.active.pop().close()
    _has_read_environment = False
    _layers = Layers()
    reporting.reset()
    drop_plans()

"""What dispatch keeps for the life of a process: the tables in force and the cache of plans."""

import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.nn.functional import linear

from ..backends import backend_named
from ..backends.torch_ops import linear_plan
from ..core import scratch
from ..core.call import Call, Plan
from ..core.problem import Solution
from . import reporting
from .layers import Layers
from .select import Choice, choose

MAX_PLANS = 8192
_SHORTCUTS_PER_KEY = 8

# Read without the lock on every call, so these are always the same dicts.
plans: dict[Hashable, Plan] = {}
# The same plans as functions of (x, w, bias), under a coarser key, each with a guard that recognises its calls.
shortcuts: dict[Hashable, tuple[tuple[Callable[..., bool], Callable[..., torch.Tensor]], ...]] = {}
_lock = threading.Lock()
_layers = Layers()
_epoch = 0  # changes with the tables, so that a plan chosen under the old ones is not kept
_forced: Solution | None = None


def select(call: Call) -> Choice:
    name = os.environ.get("AITER_GEMM_BACKEND", "").strip()
    return choose(call, _layers.index(), _forced or (backend_named(name, "AITER_GEMM_BACKEND") if name else None))


def select_and_report(call: Call) -> Choice:
    choice = select(call)
    reporting.logger().debug("%s: %s", call.problem, choice.explanation())
    _layers.warn_of_foreign_tables(call.device)
    for miss in choice.misses:
        reporting.count("passed_over", miss.kind)
        if miss.row is None:
            reporting.warn_once(miss.reason, f"the forced back end declined {call.problem}: {miss.reason}")
        else:
            # One upgrade makes many rows stale for one reason, which deserves one warning.
            topic = (miss.row.file, miss.reason) if miss.kind == "stale" else miss.row.where
            reporting.warn_once(topic, f"{miss}. Using {choice.solution.backend} for {call.problem}.")
    if choice.row is not None and choice.row.device.cu_num != call.device.cu_num:
        reporting.warn_once(
            (choice.row.file, choice.row.device),
            f"{choice.row.where}: using rows tuned for {choice.row.device} on {call.device}; tune for this card",
        )
    return choice


def make_plan(key: Hashable, call: Call, adapt: Callable[[Plan], Plan]) -> Plan:
    """Chooses a plan, and keeps it under `key` as `adapt` returns it."""
    epoch = _epoch
    choice = select_and_report(call)
    reporting.count("sources", choice.source)
    reporting.count("backends", choice.solution.backend)
    plan = adapt(choice.plan)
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
            run = linear if plan is linear_plan else lambda x, w, bias: plan(x, w, bias, None, None, None, None)
            shortcuts[key] = (*entries, (make_guard(), run))


def _drop_plans() -> None:
    global _epoch
    with _lock:
        _epoch += 1
        plans.clear()
        shortcuts.clear()


def load_tables(*paths: str | os.PathLike[str]) -> None:
    """Puts tables, or folders of them, ahead of all that are already in force. Earlier arguments win.

    Loading a file again rereads it. Bad rows are skipped with a warning. A path that is missing, or is not a
    table, raises `ValueError` and changes nothing. Graphs that are already captured keep their kernels.
    """
    _layers.load(paths)
    _drop_plans()


def stats() -> dict[str, Any]:
    """What dispatch has done so far. It counts choices, one for each new kind of call, and not calls."""
    tables = _layers.index().tables
    passed_over = reporting.counted("passed_over")
    return {
        "tables": {table.file: len(table.rows) for table in tables},
        "bad_rows": sum(len(table.errors) for table in tables),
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
    _drop_plans()
    try:
        yield
    finally:
        _forced = previous
        _drop_plans()


def reset() -> None:
    """Forgets tables, plans, counts and warnings."""
    global _layers
    _layers = Layers()
    reporting.reset()
    _drop_plans()

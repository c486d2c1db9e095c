"""The tables in force: loaded ones, then the environment's, the user's folder, aiter's, and the shipped ones."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..core.device import Device
from ..core.errors import InputError
from ..core.threads import after_fork
from ..core.warning import logger, warn_once
from ..tables import sources
from ..tables.index import Index, may_serve
from ..tables.read import read_table
from ..tables.rows import Table

_lock = threading.RLock()
_pauses: list[None] = []  # one for each thread that has turned the collector off
_changes = 0  # to the files, that this process knows of


@after_fork
def _forget_other_threads() -> None:
    """The child reads for itself any tables that were still loading."""
    global _lock
    _lock = threading.RLock()
    if _pauses:
        _pauses.clear()
        gc.enable()


def note_change_on_disk() -> None:
    """Has every table read again, but for those that were loaded by name, as the next process would read them."""
    global _changes
    with _lock:
        _changes += 1


class Layers:
    """Reads nothing until it is first asked."""

    def __init__(self) -> None:
        self._loaded: list[Table] = []
        self._environment: list[Table] = []
        self._standing: list[Table] = []  # those and the ones that nobody names, in order
        self._read_at: int | None = None  # the count of changes
        self._index: Index | None = None
        self._devices_checked: set[Device] = set()

    def load(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        """Puts tables in front of all others. If one cannot be read, nothing changes."""
        with _collector_paused():
            tables = [_read(path) for path in sources.expand(paths)]
        files = {os.path.realpath(table.file) for table in tables}
        with _lock:
            self._index = None
            self._loaded = tables + [table for table in self._loaded if os.path.realpath(table.file) not in files]
            self._devices_checked.clear()

    def index(self) -> Index:
        if (index := self._index) is not None and self._read_at == _changes:
            return index
        with _lock, _collector_paused():
            if self._read_at != _changes:
                ahead, behind = ([_read(path) for path in paths] for paths in sources.environment_paths())
                own, shipped = _read_found()
                self._index, self._environment = None, [*ahead, *behind]
                self._standing, self._read_at = [*ahead, *own, *behind, *shipped], _changes
            if self._index is None:
                self._index = Index([*self._loaded, *self._standing])
            return self._index

    def warn_of_foreign_tables(self, device: Device) -> None:
        """Someone who names a table expects it to be used."""
        with _lock:
            if device in self._devices_checked or not device.is_gpu:
                return
            self._devices_checked.add(device)
            named = [*self._loaded, *self._environment]
        cards = {row.device for table in named for row in table.rows}
        if cards and not any(may_serve(card, device) for card in cards):
            files, others = ", ".join(table.file for table in named), ", ".join(sorted(map(str, cards)))
            warn_once((files, device), f"{files}: no row is for {device}; they are for {others}")


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Rows form no cycles, and repeated sweeps over them would make loading slower than linear."""
    if not gc.isenabled():
        yield
        return
    _pauses.append(None)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        del _pauses[-1:]


def _read(path: Path) -> Table:
    table = read_table(path)
    logger().debug("read %d rows from %s", len(table.rows), path)
    if table.errors:
        others = f", and {len(table.errors) - 1} more" if len(table.errors) > 1 else ""
        warn_once(table.errors[0], f"{table.errors[0]}. Skipping this row{others}; see `aiter-gemm table check`.")
    return table


def _read_found() -> tuple[list[Table], list[Table]]:
    """The user's and the shipped ones. Nobody named these files, so one that is unusable must not stop a server."""
    if (shipped := sources.shipped_folder()) is None:
        warn_once("shipped", "this copy of the package has no `configs` folder, so no shipped table is in use")
    paths, own, ours = [], list[Table](), list[Table]()
    for folder in sources.searched_folders():
        try:
            paths += sources.files_in(folder)
        except InputError as error:
            warn_once(folder, f"{error}. Skipping its tables.")
    for path in paths:
        try:
            (ours if shipped and path.parent.parent == shipped else own).append(_read(path))
        except InputError as error:
            warn_once(path, f"{error}. Skipping this file.")
    return own, ours

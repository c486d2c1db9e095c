"""A row's `libver`: the libraries that it was measured with, as in `cublaslt-130100 triton-3.9`."""

import functools
import re
from collections.abc import Callable, Sequence

from .rows import Row


@functools.cache
def named_in(libver: str) -> dict[str, str]:
    """Each version, by its library."""
    return {word.partition("-")[0]: word for word in libver.lower().split()}


def conflict(libver: str, other: str) -> bool:
    """Whether they name two versions of one library. Only then can two rows with one key both be of use."""
    theirs = named_in(other)
    return any(theirs.get(name, version) != version for name, version in named_in(libver).items())


def nearest_first(rows: Sequence[Row], running: Callable[[str], str]) -> list[Row]:
    """By the libraries that they all name, Triton before the others. `running` gives a library's version here."""
    versions = [named_in(row.libver) for row in rows]
    shared = set.intersection(*map(set, versions)) if rows else set()
    deciding = [name for name in shared if len({each[name] for each in versions}) > 1]
    deciding.sort(key=lambda name: (name != "triton", name))
    here = [(name, version) for name in deciding if (version := running(name))]

    def distance(row: Row) -> list[tuple[int, bool]]:
        own = named_in(row.libver)
        return [(abs(_number(own[name]) - _number(version)), own[name] != version) for name, version in here]

    return sorted(rows, key=distance)


def _number(version: str) -> int:
    found = re.search(r"-(\d{1,9})(?:\.(\d{1,3}))?(?:\.(\d{1,3}))?", version)
    major, minor, patch = map(int, found.groups("0")) if found else (0, 0, 0)
    return (major * 1000 + minor) * 1000 + patch

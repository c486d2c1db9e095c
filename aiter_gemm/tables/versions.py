"""A row's `libver`: the libraries that it was measured with, as in `cublaslt-130100 triton-3.9`."""

import functools
import re
from collections.abc import Callable


@functools.cache
def named_in(libver: str) -> dict[str, str]:
    """Each version, by its library."""
    return {word.partition("-")[0]: word for word in libver.lower().split()}


def conflict(libver: str, other: str) -> bool:
    """Whether they name two versions of one library. Only then can two rows with one key both be of use."""
    theirs = named_in(other)
    return any(theirs.get(name, version) != version for name, version in named_in(libver).items())


def distance(libver: str, running: Callable[[str], str]) -> tuple[int, int]:
    """From the versions that `running` gives by library: Triton's, which matters most, and then the others'."""
    apart = {name: abs(_number(own) - _number(running(name) or own)) for name, own in named_in(libver).items()}
    return apart.pop("triton", 0), sum(apart.values())


def _number(version: str) -> int:
    found = re.search(r"-(\d{1,9})(?:\.(\d{1,3}))?(?:\.(\d{1,3}))?", version)
    major, minor, patch = map(int, found.groups("0")) if found else (0, 0, 0)
    return (major * 1000 + minor) * 1000 + patch

"""Opens the vendor libraries that torch has already loaded."""

import ctypes
import os
from pathlib import Path


def open_loaded(stem: str) -> ctypes.CDLL | None:
    """The mapped copy of `<stem>.so`. Opening by name instead could bring in a second CUDA or ROCm."""
    maps = Path("/proc/self/maps")
    for line in os.fsdecode(maps.read_bytes()).splitlines() if maps.exists() else ():
        path = line.split(maxsplit=5)[-1]
        if os.path.basename(path).startswith((f"{stem}.so", f"{stem}-")) and os.path.exists(path):
            return ctypes.CDLL(path)
    return None

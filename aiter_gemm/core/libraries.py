"""Opens the vendor libraries that torch has already loaded."""

import ctypes
import os
from pathlib import Path


def loaded_path(stem: str) -> Path | None:
    """The copy of `<stem>.so` that this process has mapped."""
    maps = Path("/proc/self/maps")
    for line in os.fsdecode(maps.read_bytes()).splitlines() if maps.exists() else ():
        path = line.split(maxsplit=5)[-1]
        if os.path.basename(path).startswith((f"{stem}.so", f"{stem}-")) and os.path.exists(path):
            return Path(path)
    return None


def open_loaded(stem: str) -> ctypes.CDLL | None:
    """Opening by name instead could bring in a second CUDA or ROCm."""
    path = loaded_path(stem)
    return ctypes.CDLL(str(path)) if path else None

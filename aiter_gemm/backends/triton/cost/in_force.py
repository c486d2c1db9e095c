"""Which cost model is in force for a card."""

import contextlib
import functools
import os
from pathlib import Path

import torch

from ....core import folders
from ....core.device import Device
from ....core.errors import InputError
from ....core.warning import warn_once
from .files import FOLDER, read_model
from .model import Family, peak_bandwidth


def found_models() -> list[Path]:
    """The user's, and then the shipped ones."""
    paths = []
    with contextlib.suppress(InputError):  # Tables have the same home, and warn of it.
        paths += folders.files_in(folders.user_folder(FOLDER), (".json",))
    shipped = folders.shipped_folder()
    return paths + (folders.files_in(shipped / FOLDER, (".json",)) if shipped else [])


def family_for(device: Device, place: torch.device, name: str) -> Family | None:
    return _in_force(device, place, os.environ.get("XDG_DATA_HOME")).get(name)


def forget_models() -> None:
    _in_force.cache_clear()


@functools.lru_cache(maxsize=64)
def _in_force(device: Device, place: torch.device, home: str | None) -> dict[str, Family]:
    """Each loop and each band comes from the first model that has it: this card's, or else one of its architecture."""
    models = []
    for path in found_models() if device.is_gpu else ():
        try:
            models.append(read_model(path))
        except InputError as error:  # Nobody named the file, so it must not stop a server.
            warn_once(path, f"{error}. Skipping this cost model; delete it, or run `aiter-gemm fit` again.")
    families: dict[str, Family] = {}
    for model in sorted(models, key=lambda model: model.device != device):
        if model.device.arch == device.arch:
            for name, (loops, bands) in model.at(peak_bandwidth(place)).families.items():
                earlier = families.get(name, Family({}, {}))
                families[name] = Family(loops | earlier.loops, bands | earlier.bands)
    return families

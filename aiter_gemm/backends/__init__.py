"""The back ends, by the name that tables use in `libtype`."""

import torch

from ..core.backend import Backend
from ..core.device import identify
from ..core.errors import Declined, InputError
from .pytorch.grouped_mm import GroupedMm
from .pytorch.ops import TorchOps
from .pytorch.scaled_mm import ScaledMm
from .triton.backend import TritonGemm
from .vendor.cublaslt import CublasLt
from .vendor.hipblaslt import HipblasLt
from .vendor.rocblas import RocBlas

BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (TorchOps(), ScaledMm(), GroupedMm(), CublasLt(), HipblasLt(), RocBlas(), TritonGemm())
}


def running_version(name: str, place: torch.device) -> str:
    """Of that back end's library, as a row's `libver` names it. Empty if it has none here."""
    backend = BACKENDS.get(name)
    try:
        return backend.version(place) if backend and backend.runs_on(identify(place)) else ""
    except Declined:
        return ""


def running_versions(place: torch.device) -> str:
    """The `libver` of a row that is measured here. Every library counts, as the winner had to beat them all."""
    return " ".join(sorted(filter(None, (running_version(name, place) for name in BACKENDS))))


def backend_named(name: str, setting: str) -> Backend:
    """The back end that a user asked for through `setting`."""
    backend = BACKENDS.get(name.strip().lower())
    if backend is None:
        raise InputError(f"{setting} names the back end {name!r}; expected one of {', '.join(BACKENDS)}")
    return backend

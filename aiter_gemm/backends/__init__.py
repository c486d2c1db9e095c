"""The back ends, by the name that tables use in `libtype`."""

from ..core.backend import Backend
from ..core.errors import InputError
from .blaslt.cublaslt import CublasLt
from .blaslt.hipblaslt import HipblasLt
from .grouped_mm import GroupedMm
from .rocblas import RocBlas
from .scaled_mm import ScaledMm
from .torch_ops import TorchOps
from .triton_gemm import TritonGemm

BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (TorchOps(), ScaledMm(), GroupedMm(), CublasLt(), HipblasLt(), RocBlas(), TritonGemm())
}


def backend_named(name: str, setting: str) -> Backend:
    """The back end that a user asked for through `setting`."""
    backend = BACKENDS.get(name.strip().lower())
    if backend is None:
        raise InputError(f"{setting} names the back end {name!r}; expected one of {', '.join(BACKENDS)}")
    return backend

import functools
import os
import sys

import pytest
import torch

from aiter_gemm.backends.passes import fused
from aiter_gemm.core import trials
from aiter_gemm.dispatch import state
from pretend import Gpu

from .borrowed import why_absent

# `support` turns Triton's interpreter on, and Triton looks when it is imported. So `scripts/check-rocm` makes this the
# first conftest.
IS_COMPILING = "support" not in sys.modules and not why_absent()
if IS_COMPILING:
    import triton  # noqa: F401

    import support  # noqa: F401

    os.environ.pop("TRITON_INTERPRET", None)

UNITS = {"gfx942": 304, "gfx950": 256, "gfx1100": 96, "gfx1201": 64}


@functools.cache
def _runtime(arch):
    """One for the process, as the launcher keeps what it has loaded."""
    from .runtime import Runtime

    return Runtime(arch)


@pytest.fixture
def allocations(monkeypatch):
    """For each address that has been taken of a tensor, the memory from its first element to its last."""
    found = {}

    def data_ptr(tensor):
        start = torch._C.TensorBase.data_ptr(tensor)
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        found[start] = start, start + (last + 1) * tensor.element_size() * bool(tensor.numel())
        return start

    monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr)
    return found


@pytest.fixture(params=UNITS)
def card(request, monkeypatch, tmp_path, allocations):
    """Makes the CPU pass for that card, and gives the runtime that executes its kernels."""
    if not IS_COMPILING:
        pytest.skip(why_absent() or "needs Triton's compiler, and so runs only under scripts/check-rocm")
    runtime, gpu = _runtime(request.param), Gpu(monkeypatch, request.param, UNITS[request.param], tmp_path)
    gpu.loaded["libamdhip64"] = runtime
    runtime.launches, runtime.allocations, runtime.backwards = [], allocations, False
    monkeypatch.setattr(fused, "_IS_ROCM", True)
    # The trial wants a stream of its own. `test_launching` runs its kernel.
    monkeypatch.setitem(trials.verdicts, ("launching through the driver", torch.device("cpu")), None)
    fused._runner.cache_clear()
    state.reset()
    torch.manual_seed(0)
    yield runtime
    gpu.forget()

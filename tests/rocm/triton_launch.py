"""Serves calls through Triton's real compiler and our own launcher, down to the stand-in runtime's launch.

It needs a process in which Triton's interpreter is off.
"""

import ctypes
import os
import struct
from pathlib import Path

import torch

from aiter_gemm import shuffle_weight, tgemm
from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.triton import backend as triton_gemm
from aiter_gemm.backends.triton import registry
from aiter_gemm.core import trials
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from aiter_gemm.ops.operation import checked_operands
from pretend import kernels_of


def check(gpu):
    gpu.loaded["libamdhip64"] = gpu.hip
    trials.verdicts["launching through the driver", torch.device("cpu")] = None  # The stand-in runs no kernel.
    w, bias = shuffle_weight(torch.ones(2048, 1024).bfloat16()), torch.ones(2048).bfloat16()
    for m in (5, 4000):
        x, out = torch.ones(m, 1024).bfloat16(), torch.ones(m, 2048).bfloat16()
        call = call_of(checked_operands(tgemm.mm, x, w, bias, out=out))
        solution = [*registry.defaults(call)][-1]
        launch = triton_gemm.describe(call, solution)
        pointers = 6 if launch.workspace_bytes else 4
        ctypes.c_int.in_dll(gpu.hip, "stand_in_parameter_count").value = pointers + 3
        BACKENDS["triton"].build(call, solution)
        binaries = sorted(Path(os.environ["TRITON_CACHE_DIR"]).rglob("*.hsaco"))
        with state.forcing(solution), gpu.on_stream(0x50):
            tgemm.warmup(w, bias, m=[m])
            loads = ctypes.c_int.in_dll(gpu.hip, "stand_in_module_loads").value
            tgemm.mm(x.clone(), w, bias, out=out.clone())  # The next call is a hit, with other addresses.
            (seen,) = kernels_of(gpu, lambda x=x, out=out: tgemm.mm(x, w, bias, out=out))
        words = struct.unpack(f"{seen.size // 8}Q", bytes(seen.arguments[: seen.size]))
        assert words[:3] == (*launch.grid, launch.options["num_warps"] * call.device.lanes) and seen.stream == 0x50
        assert list(words[3:7]) == [each.data_ptr() for each in (x, w, out, bias)]
        assert [word % 2**32 for word in words[-3:]] == [m, 2048, 1024]
        assert ctypes.c_int.in_dll(gpu.hip, "stand_in_module_loads").value == loads == 1 + (m > 5)
        # What a tuner's worker builds without a device is what the launch finds.
        assert sorted(Path(os.environ["TRITON_CACHE_DIR"]).rglob("*.hsaco")) == binaries != []
        print(seen.kernel.decode())

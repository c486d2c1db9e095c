"""Makes the CPU pass for an AMD GPU, with streams and graph capture, for as long as a monkeypatch lasts."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import threading
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch

import library_models
from aiter_gemm.backends import plans
from aiter_gemm.backends.pytorch import sums as torch_sums
from aiter_gemm.backends.vendor import backend, handles, rocblas, rocm
from aiter_gemm.backends.vendor.proofs import admission, child
from aiter_gemm.core import device, libraries, scratch, threads, torch_internals, trials

# `scripts/check-rocm` sets these. Without them, models take the libraries' place.
REAL_LIBRARIES = os.environ.get("STAND_IN_LIBRARIES")
REAL_CARD = os.environ.get("STAND_IN_ARCH"), int(os.environ.get("STAND_IN_UNITS", "0"))


class Gpu:
    def __init__(self, monkeypatch, arch, units, kernel_folder=None):
        self.arch, self.units = arch, units
        self.stream, self.free_bytes = 0, 1 << 36
        self.captures = {}  # by stream
        self.launches = []  # of library_models.Launch
        self.children = 0  # that were started for trials
        self.faults = []  # what would have crashed the process or spoilt a result
        if REAL_LIBRARIES:
            self.hip, lt, blas = (ctypes.CDLL(_real(stem)) for stem in ("libamdhip64", "libhipblaslt", "librocblas"))
        else:
            self.hip = lt = blas = None
            (kernel_folder / f"TensileLibrary_lazy_{arch}.dat").touch()
            monkeypatch.setenv("ROCBLAS_TENSILE_LIBPATH", str(kernel_folder))
        monkeypatch.setenv("ROCBLAS_USE_HIPBLASLT", "0")  # so that rocBLAS has its own kernels on every card
        self.lt = (library_models.TappedLt if lt else library_models.ModelLt)(self, lt)
        self.blas = (library_models.TappedRocblas if blas else library_models.ModelRocblas)(self, blas)
        self.loaded = {"libhipblaslt": self.lt, "librocblas": self.blas}
        self._patch(monkeypatch.setattr)
        self.forget()

    @property
    def is_capturing(self):
        return self.stream in self.captures

    @contextlib.contextmanager
    def on_stream(self, stream, capturing=False):
        previous, self.stream = self.stream, stream
        if capturing:
            self.captures[stream] = 1000 + len(self.launches)
        self._tell_the_runtime()
        try:
            yield
        finally:
            self.captures.pop(stream, None)
            self.stream = previous
            self._tell_the_runtime()

    def _tell_the_runtime(self):
        if self.hip:
            ctypes.c_int.in_dll(self.hip, "stand_in_capturing").value = bool(self.captures)

    @staticmethod
    def forget():
        child.stop()
        device.identify.cache_clear()
        rocblas._lacks_kernels.cache_clear()

    def _patch(self, patch):
        idle = SimpleNamespace(synchronize=lambda: None)
        patch(device, "platform", SimpleNamespace(machine=lambda: self.arch))
        patch(device, "os", SimpleNamespace(cpu_count=lambda: self.units))
        patch(device, "_cpu_name", lambda: "Pretend")
        patch(libraries, "open_loaded", self.loaded.get)
        patch(torch.cuda, "device", lambda place: contextlib.nullcontext())
        patch(torch.cuda, "is_current_stream_capturing", lambda: self.is_capturing)
        patch(torch.cuda, "mem_get_info", lambda place: (self.free_bytes, 1 << 36))
        patch(torch.cuda, "current_stream", lambda place: idle)
        patch(torch.cuda, "default_stream", lambda place: idle)
        patch(scratch, "capture_id", self.captures.get)
        patch(handles, "capture_id", self.captures.get)
        calls = torch_internals.GpuCalls(
            lambda: None, lambda index: self.stream, lambda shape, _, dtype: torch.full(shape, torch.nan, dtype=dtype)
        )
        patch(plans, "gpu_calls", lambda place: calls)
        for module, name in ((scratch, "_devices"), (backend, "_opened"), (backend, "_tested"), (backend, "_failed")):
            patch(module, name, {})
        patch(backend, "_confirmed", {})
        patch(rocm, "_launched", set())
        patch(admission, "_verdicts", {})
        patch(admission, "_obstacles", {})
        patch(child, "_spawn", self._fork)
        patch(threads, "threading", SimpleNamespace(Thread=ThreadThatEnds))
        patch(trials, "verdicts", dict(trials.verdicts))
        patch(torch_sums, "_widening", {})
        patch(torch.cuda, "empty_cache", lambda: None)

    def _fork(self, descriptor, output):
        """A copy of this process has the same models, damaged or not, and starts far sooner than a new one."""
        self.children += 1
        return Forked(self, descriptor, output)


class ThreadThatEnds(threading.Thread):
    """A joined thread still has to clean up in the CPU's BLAS, and a fork made meanwhile hangs in its first product."""

    def join(self):
        super().join()
        while os.path.exists(f"/proc/self/task/{self.native_id}"):
            time.sleep(1e-4)


class Forked:
    """What `proofs.child` asks of a `subprocess.Popen`."""

    def __init__(self, gpu, descriptor, output):
        self.returncode, self.pid = None, os.fork()
        if not self.pid:
            try:
                faulthandler.disable()
                torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
                os.dup2(output.fileno(), 2)
                gpu.stream = 0
                gpu.captures.clear()
                gpu._tell_the_runtime()
                child.serve(descriptor)
            except BaseException:
                os.write(2, traceback.format_exc().encode())
            finally:
                os._exit(1)

    def kill(self):
        if self.returncode is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self, seconds):
        if self.returncode is None:
            self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.returncode


class KernelLaunch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_char_p), ("stream", ctypes.c_void_p), ("size", ctypes.c_size_t),
        ("arguments", ctypes.c_ubyte * 1024),
    )  # fmt: skip


def kernels_of(gpu, work):
    """What reaches the HIP runtime during `work`."""
    count = ctypes.c_int.in_dll(gpu.hip, "stand_in_launch_count")
    count.value = 0
    work()
    return (KernelLaunch * 8).in_dll(gpu.hip, "stand_in_launches")[: count.value]


def _real(stem):
    return str(next(Path(REAL_LIBRARIES).glob(f"{stem}.so.?")))

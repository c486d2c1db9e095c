"""The devices that a command runs on, their free memory, and their measured limits."""

import functools
import os
import statistics
from pathlib import Path

import torch

from aiter_gemm.backends import BACKENDS, running_version
from aiter_gemm.core.device import identify
from aiter_gemm.core.elements import FP8
from aiter_gemm.core.errors import InputError
from aiter_gemm.core.problem import Problem
from aiter_gemm.core.wording import counted
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing import products
from aiter_gemm.testing.timer import rotation_bytes, timer_for

from .benchmark.baseline import stand_in, torch_side

TRITON_PACKAGES = "triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton"


def places(device: str | None) -> list[torch.device]:
    """The devices that `--device` names: by default every GPU, or else the CPU."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    kind, colon, index = (device or ("cuda" if count else "cpu")).strip().lower().partition(":")
    if kind == "cpu" and not colon:
        return [torch.device("cpu")]
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise InputError(f"--device is {device!r}; expected cpu, cuda or cuda:N (ROCm devices are also cuda)")
    if int(index or 0) >= count:
        raise InputError(f"--device is {device!r}, but torch {torch.__version__} sees {counted(count, 'GPU')}")
    return [torch.device("cuda", each) for each in ([int(index)] if index else range(count))]


def library_versions(place: torch.device) -> dict[str, str]:
    return {name: version for name in BACKENDS if (version := running_version(name, place))}


def torch_platform() -> str:
    """What torch was built for. HIP has version numbers of its own, and an older torch records only those."""
    if hip := torch.version.hip:
        rocm = getattr(torch.version, "rocm", None)
        return f"ROCm {rocm} (HIP {hip})" if rocm else f"HIP {hip}"
    return f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs only"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def lacks_memory(shape: Shape, place: torch.device) -> str | None:
    needed = products.bytes_to_check(shape) + 3 * rotation_bytes(place)
    if place.type == "cuda":
        torch.cuda.empty_cache()  # The last shape's graphs leave pools behind that nothing else can use.
        free = torch.cuda.mem_get_info(place)[0]
    else:
        free = _free_host_bytes()
    if needed <= free:
        return None
    return (
        f"it cannot fit in memory: checking it takes about {needed / 2**30:,.1f} GiB, and {free / 2**30:,.1f} are free"
    )


def _free_host_bytes() -> int:
    free = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    info, container_limit = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("MemAvailable:"):
            free = int(line.split()[1]) << 10
    limit = container_limit.read_text().strip() if container_limit.exists() else ""
    return min(free, int(limit)) if limit.isdecimal() else free


def floor_microseconds(problem: Problem, place: torch.device) -> float:
    """The time to move the operands at a copy's speed, or to multiply at a large product's, if longer."""
    return max(
        products.bytes_moved(problem) / copy_bandwidth(place), products.flops(problem) / peak_flops(problem, place)
    )


def peak_flops(problem: Problem, place: torch.device) -> float:
    """In a microsecond of torch's large product, in the type that is nearest to this problem's."""
    return _flops_per_microsecond(stand_in(problem, identify(place).arch).dtype, problem.tf32, place)


@functools.cache
def copy_bandwidth(place: torch.device) -> float:
    """Bytes read and written in a microsecond."""
    source = torch.rand(rotation_bytes(place) // 2, device=place)
    target = torch.empty_like(source)
    timer = timer_for((source,), 0)
    return 2 * source.nbytes / statistics.median(timer.race([timer.load(target.copy_)], 5)[0])


@functools.cache
def _flops_per_microsecond(dtype: str, tf32: bool, place: torch.device) -> float:
    size = 8192 if place.type == "cuda" else 512
    problem = Problem(size, size, size, dtype, dtype, "bf16" if dtype in FP8 else dtype, tf32=tf32)
    shape = Shape(problem._replace(scale="tensor") if dtype in FP8 else problem)
    inputs = products.make_operands(shape, place)
    timer = timer_for((inputs.w,), products.flops(problem))
    return products.flops(problem) / min(timer.race([timer.load(*torch_side(inputs))], 3)[0])

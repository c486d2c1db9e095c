"""Which card a tensor is on, in the terms that tables use."""

import functools
import os
import platform
import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import environment
from .elements import native_fp8

# The architecture of a table row that does not say which AMD GPU it is for, as aiter's older ones do not.
ANY_AMD = "gfx"


class Device(NamedTuple):
    arch: str  # "gfx942", "sm90", "x86_64"
    cu_num: int  # In a table row, 0 means any.
    name: str

    @property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm")

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def is_gpu(self) -> bool:
        return self.is_nvidia or self.is_amd

    @property
    def lanes(self) -> int:
        """Threads in a warp, which AMD calls a wave."""
        return 64 if self.arch.startswith("gfx9") else 32

    @property
    def processors(self) -> int:
        """What torch calls multiprocessors by default. On a Radeon each is a pair of compute units, a WGP."""
        return self.cu_num // 2 if _pairs_units(self.arch) else self.cu_num

    def has_units(self, count: int) -> bool:
        """Whether a row's `cu_num` fits this device. aiter's tuner writes torch's count, as ours once did."""
        return count in (0, self.cu_num, self.processors)

    @property
    def has_fp8_units(self) -> bool:
        return self.generation >= 89 or self.arch.startswith(("gfx94", "gfx95", "gfx12"))

    def multiplies_fp8(self, name: str) -> bool:
        """Whether its matrix units take this fp8 format."""
        return self.has_fp8_units and name == native_fp8(self.arch)

    @property
    def has_kpack(self) -> bool:
        """Triton's option of that name, which gfx950 dropped."""
        return self.arch.startswith(("gfx90", "gfx94"))

    @property
    def generation(self) -> int:
        """NVIDIA's compute capability, such as 90 for Hopper; 0 for any other device."""
        return int(self.arch[2:]) if self.is_nvidia else 0

    @property
    def has_hopper_features(self) -> bool:
        """TMA and dependent launch."""
        return self.generation >= 90

    @property
    def blas_rounds_once(self) -> bool:
        """Whether its library has kernels that keep split sums and a bias in fp32. NVIDIA's older ones may not."""
        return not self.is_nvidia or self.generation // 10 in (9, 10)

    def __str__(self) -> str:
        arch = "AMD" if self.arch == ANY_AMD else self.arch
        return f"{self.name or 'unnamed card'} ({arch}, {self.cu_num or 'any number of'} compute units)"


@functools.cache
def identify(place: torch.device) -> Device:
    """The device behind a torch device, which must carry its index if it is a GPU."""
    if place.type == "cuda":
        card = torch.cuda.get_device_properties(place)
        # ROCm appends feature flags, as in "gfx942:sramecc+:xnack-".
        arch = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm{card.major}{card.minor}"
        units = card.multi_processor_count * (2 if _pairs_units(arch) and _is_in_wgp_mode() else 1)
        return Device(arch, units, " ".join(card.name.split()))
    if place.type == "cpu":
        return Device(platform.machine().lower(), os.cpu_count() or 1, _cpu_name())
    return Device(place.type, 1, place.type)


def xnack_mode(place: torch.device) -> str:
    """Of an AMD GPU that has one, "xnack+" or "xnack-". Code is built for each apart."""
    flags = torch.cuda.get_device_properties(place).gcnArchName.split(":") if place.type == "cuda" else ()
    return next((flag for flag in flags if flag.startswith("xnack")), "")


def _pairs_units(arch: str) -> bool:
    """RDNA 1 to 4. HIP counts single units again from gfx1250."""
    return arch.startswith(("gfx10", "gfx11", "gfx120"))


def _is_in_wgp_mode() -> bool:
    """HIP's own switch, which is on unless it is set to something other than "true" or a non-zero number."""
    return bool(re.match(r"$|true$|[+-]?0*[1-9]", environment.text("GPU_ENABLE_WGP_MODE")))


def as_current(place: torch.device) -> AbstractContextManager[Any]:
    """Makes a GPU the current one for a while. A CPU needs nothing."""
    return torch.cuda.device(place) if place.type == "cuda" else nullcontext()


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return " ".join(line.partition(":")[2].split())
    return platform.processor() or "CPU"

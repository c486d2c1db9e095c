"""Our Triton kernels. Triton itself is imported only when one of them is first needed."""

import functools
import importlib
from collections.abc import Hashable
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from ..core.backend import Backend, bad_parameters
from ..core.call import Call, Plan
from ..core.device import as_current
from ..core.elements import FP8
from ..core.errors import Declined
from ..core.problem import Solution
from ..core.scratch import Pool
from . import triton_space
from .plans import launching_plan

if TYPE_CHECKING:
    from ..kernels.launch import Launch

_KERNELS = ("gemv", "split_k", "tiled")
_MAX_SIZE = 2**30  # Tile indices are 32 bits wide; addresses are not.


@functools.cache
def _kernels_module(name: str) -> ModuleType:
    return importlib.import_module(f"..kernels.{name}", __package__)


@functools.cache
def _unavailable() -> str | None:
    try:
        version = _kernels_module("triton_internals").VERSION
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    return None if tuple(map(int, version.split("."))) >= (3, 5) else f"Triton {version} is older than 3.5"


def describe(call: Call, solution: Solution) -> "Launch":
    return _kernels_module(solution.kernel).describe(call, **dict(solution.params))  # type: ignore[no-any-return]


class TritonGemm(Backend):
    name = "triton"

    def version(self, place: torch.device) -> str:
        return "no triton" if _unavailable() else f"triton-{_kernels_module('triton_internals').VERSION}"

    def invalid(self, solution: Solution) -> str | None:
        if solution.kernel not in _KERNELS:
            return f"triton has no kernel {solution.kernel!r}"
        return _unavailable() or bad_parameters(solution, _kernels_module(solution.kernel).PARAMETERS)

    def declines(self, call: Call) -> str | None:
        problem, device = call.problem, call.device
        if reason := _unavailable():
            return reason
        if max(problem[:3]) > _MAX_SIZE:
            return "triton needs M, N and K of at most 2**30"
        if _kernels_module("launch").INTERPRETED:
            if call.place.type != "cpu" or problem.dtype == "e4m3fnuz" or problem.outdtype not in ("fp16", "fp32"):
                return "Triton's interpreter needs CPU tensors, cannot read fnuz, and rounds only to fp16"
            return None
        if not (device.is_amd or device.generation >= 80):
            return f"triton does not run on {device.arch}"
        for name in (problem.dtype, problem.outdtype):
            if name in FP8 and not device.multiplies_fp8(name):
                return f"{device.arch} has no instructions for {name}"
        return None

    def candidates(self, call: Call) -> list[Solution]:
        return list(self._launches(call))

    def default(self, call: Call) -> Solution:
        return triton_space.default(call)

    def prepare(self, call: Call, solution: Solution) -> Plan:
        launch = describe(call, solution)
        try:
            with as_current(call.place):
                run = _kernels_module("triton_internals").bind(launch, call.device, call.place)
        except Exception as error:  # The compiler raises many types, and nothing has been launched yet.
            detail = str(error).strip().splitlines() or [type(error).__name__]
            raise Declined(f"the kernel did not compile or load: {detail[-1]}") from error
        return launching_plan(Pool(self.name), call, run, launch.workspace_bytes, counters=launch.grid[0])

    def builds(self, call: Call) -> dict[Solution, Hashable]:
        binary_of = _kernels_module("triton_internals").binary_of
        return {solution: binary_of(launch) for solution, launch in self._launches(call).items()}

    def build(self, call: Call, solution: Solution) -> None:
        _kernels_module("triton_internals").compile_ahead(describe(call, solution), call.device, call.place)

    def _launches(self, call: Call) -> dict[Solution, "Launch"]:
        launches = {}
        # The interpreter is for tests; timing it would mean nothing.
        for solution in triton_space.search_space(call) if call.place.type == "cuda" else ():
            try:
                launches[solution] = describe(call, solution)
            except Declined:
                continue
        return launches

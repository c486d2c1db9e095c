"""The Gluon kernels lean on how Triton passes parameters and lays out shared memory, so each is tried before use."""

from typing import TYPE_CHECKING

import torch

from ...core.call import Call, Grouping
from ...core.device import Device, as_current
from ...core.elements import cdiv
from ...core.epilogue import Epilogue
from ...core.operands import Operand, Operands
from ...core.problem import Problem
from ...core.trials import why_fails
from ...formats import format_of
from ...formats.maker import Maker
from ..plans import self_contained_plan
from ..self_test import wrong_elements
from .modules import kernels
from .registry import Kernel

if TYPE_CHECKING:
    from ...kernels.launching.launch import Launch


def why_off(kernel: Kernel, device: Device, place: torch.device) -> str | None:
    """The first time, this compiles the kernel and runs it."""

    def trial() -> str | None:
        launcher = kernels("launching.launcher")
        if reason := launcher.why_not_direct(device, place):
            return str(reason)
        call, launch = trial_launch(kernel, device, place)
        with as_current(place):
            run = launcher.bind_directly(launch, device, place.index)
        plan = self_contained_plan(call, run, launch.workspace_bytes, max(launch.grid[0], 2))
        driver = kernels("launching.driver").driver_for(device)
        wrong = driver.aside(place, lambda: wrong_elements(call, plan))
        return f"{wrong} elements were wrong" if wrong else None

    return why_fails(f"the Gluon kernel {kernel.name}", place, trial)


def trial_launch(kernel: Kernel, device: Device, place: torch.device) -> tuple[Call, "Launch"]:
    assert kernel.trial is not None
    call = _dense_call(kernel.trial.problem, device, place)
    return call, kernel.describe(call, **kernel.trial.params)


def _dense_call(problem: Problem, device: Device, place: torch.device) -> Call:
    m, n, k = problem[:3]

    def dense(dtype: torch.dtype, rows: int, columns: int) -> Operand:
        return Operand(dtype, (columns, 1), True, rows * columns * (problem.batch > 1))

    call, blocks = (problem, device, place, (problem.batch, m, n)), k // 128
    if stored := format_of(problem):
        meta = torch.empty(0, dtype=torch.half, device="meta")
        made = stored.make(Maker(problem, meta.device, 0), Operands(meta, meta))
        w, scales, zeros = (
            None if each is None else Operand(each.dtype, each.stride()) for each in (made.w, made.scale_b, made.zeros)
        )
        assert w is not None
        x, y = dense(torch.half, m, k), dense(torch.half, m, n)
        return Call(*call, x, w, y, scale_b=scales, zeros=zeros, format=made.format)
    return Call(
        *call, dense(torch.float8_e4m3fn, m, k), dense(torch.float8_e4m3fn, n, k), dense(torch.bfloat16, m, n),
        dense(torch.float32, m, blocks), dense(torch.float32, cdiv(n, 128), blocks),
        Epilogue(bias=Operand(torch.bfloat16, (1,)) if problem.bias else None),
        grouping=Grouping(Operand(torch.int32, (1,)), m, k, 0, blocks) if problem.is_grouped else None,
    )  # fmt: skip

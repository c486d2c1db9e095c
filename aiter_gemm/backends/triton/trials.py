"""The Gluon kernels lean on how Triton passes parameters and lays out shared memory, so each is tried before use."""

import torch

from ...core.call import Call, Grouping
from ...core.device import Device, as_current
from ...core.elements import cdiv
from ...core.epilogue import Epilogue
from ...core.operands import Operand
from ...core.problem import MASKED, Problem
from ...core.trials import why_fails
from ..plans import self_contained_plan
from ..self_test import wrong_elements
from .modules import kernels

_M, _N, _K = 200, 384, 1536  # ragged, with more than one tile, and more steps than stages
_BLOCK_SCALED = Problem(_M, _N, _K, "e4m3fn", "e4m3fn", scale="1x128/128x128")
_TRIALS: dict[str, tuple[Problem, dict[str, int]]] = {
    "hopper": (_BLOCK_SCALED._replace(bias=True), {"multicast": 1}),
    "hopper_grouped": (_BLOCK_SCALED._replace(op=MASKED, batch=2), {}),
    "awq_pairs": (Problem(5, _N, _K, "fp16", "int4", "fp16", scale="none/1x128", op="awq"), {"split": 2, "stages": 2}),
}


def why_off(kernel: str, device: Device, place: torch.device) -> str | None:
    """The first time, this compiles the kernel and runs it."""

    def trial() -> str | None:
        launcher = kernels("launcher")
        if reason := launcher.why_not_direct(device, place):
            return str(reason)
        call = trial_call(kernel, device, place)
        launch = kernels(kernel).describe(call, **_TRIALS[kernel][1])
        with as_current(place):
            run = launcher.bind_directly(launch, device, place.index)
        plan = self_contained_plan(call, run, launch.workspace_bytes, max(launch.grid[0], 2))
        wrong = kernels("driver").driver_for(device).aside(place, lambda: wrong_elements(call, plan))
        return f"{wrong} elements were wrong" if wrong else None

    return why_fails(f"the Gluon kernel {kernel}", place, trial)


def trial_call(kernel: str, device: Device, place: torch.device) -> Call:
    problem = _TRIALS[kernel][0]
    m, n, k = problem[:3]

    def dense(dtype: torch.dtype, rows: int, columns: int) -> Operand:
        return Operand(dtype, (columns, 1), True, rows * columns * (problem.batch > 1))

    call, blocks = (problem, device, place, (problem.batch, m, n)), k // 128
    if problem.op == "awq":
        x, w, y = dense(torch.half, m, k), dense(torch.int32, k, n // 8), dense(torch.half, m, n)
        return Call(*call, x, w, y, scale_b=dense(torch.half, blocks, n), zeros=dense(torch.int32, blocks, n // 8))
    return Call(
        *call, dense(torch.float8_e4m3fn, m, k), dense(torch.float8_e4m3fn, n, k), dense(torch.bfloat16, m, n),
        dense(torch.float32, m, blocks), dense(torch.float32, cdiv(n, 128), blocks),
        Epilogue(bias=Operand(torch.bfloat16, (1,)) if problem.bias else None),
        grouping=Grouping(Operand(torch.int32, (1,)), m, k, 0, blocks) if problem.is_grouped else None,
    )  # fmt: skip

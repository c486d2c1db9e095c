"""A kernel that takes one argument of every kind, and so shows whether they all arrive as they were meant to."""

import torch
import triton
import triton.language as tl

from ...core.device import Device
from ...core.transfers import to_device, to_host
from .launch import Descriptor, Launch, Pointer, Runner, Scalar

_ROWS, _COLUMNS = 8, 64
_FACTORS = 2.0, -0.5
_SMALL, _LARGE = 5, 3 << 40


@triton.jit
def _probe(
    x: tl.tensor, absent: tl.tensor, result: tl.tuple, small: tl.tensor, sizes: tl.tuple,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    first = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * ROWS
    offsets = (first + tl.arange(0, ROWS)[:, None]) * sizes[0] + tl.arange(0, COLUMNS)[None, :] * sizes[1]
    values = x.load([first, 0]) if TMA else tl.load(x + offsets)
    tl.store(result[0] + offsets, values * result[2] + result[3] * small + (sizes[2] >> 40).to(tl.float32))


def describe(device: Device) -> Launch:
    grid, tma = (3, 2), device.has_hopper_features
    matrix = Descriptor("x", torch.float32, (grid[0] * grid[1] * _ROWS, _COLUMNS), _COLUMNS, (_ROWS, _COLUMNS))
    arguments = {
        "x": matrix if tma else Pointer("x", torch.float32),
        "absent": None,
        "result": (Pointer("y", torch.float32), tl.constexpr(0.5), Scalar("alpha"), Scalar("beta")),
        "small": _SMALL,
        "sizes": (_COLUMNS, 1, _LARGE),
    }
    constants = {"ROWS": _ROWS, "COLUMNS": _COLUMNS, "TMA": tma}
    return Launch(_probe, grid, ("x", "y", "alpha", "beta"), arguments, constants, {"num_warps": 2})


def fault(launch: Launch, run: Runner, place: torch.device) -> str | None:
    x = torch.arange(launch.grid[0] * launch.grid[1] * _ROWS * _COLUMNS, dtype=torch.float32)
    given, y = to_device(x, place), torch.full_like(x, float("nan"), device=place)
    run(torch.cuda.current_stream(place).cuda_stream, given, y, *_FACTORS)
    wrong = int((to_host(y) != x * _FACTORS[0] + _FACTORS[1] * _SMALL + (_LARGE >> 40)).sum())
    return f"{wrong} elements were wrong" if wrong else None

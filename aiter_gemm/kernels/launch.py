"""A kernel launch as data, and how to run it through Triton's public interface."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime import JITFunction

from ..core.call import Call, Operand
from ..core.device import Device
from ..core.elements import FP8
from ..core.errors import Declined
from ..core.scratch import MAX_COUNTERS, WORKSPACE_BYTES

AMD_PARAMETERS: dict[str, range | tuple[int, ...]] = {
    "mfma": (16, 32),  # the matrix instruction's height and width
    "kpack": (1, 2),  # matrix instructions fed by one read of shared memory
    "waves": range(1, 9),  # that the compiler should fit into one SIMD's registers
    "xcds": range(1, 9),  # chiplets to group neighbouring tiles on
    "gather": (0, 1),  # how shuffled weights are read; see `shuffled`
}
_AMD_OPTIONS = {"mfma": "matrix_instr_nonkdim", "kpack": "kpack", "waves": "waves_per_eu"}

# run(stream, x, w, y, bias, scale_a, scale_b, scale_c, partials, counters), on the current device.
Runner = Callable[..., None]


@triton.jit
def _probe() -> None:
    """Shows what `triton.jit` makes of a function in this process."""


INTERPRETED = not isinstance(_probe, JITFunction)


class Tiles(NamedTuple):
    """A row-major matrix that the kernel reads through a tensor descriptor (TMA)."""

    dtype: torch.dtype
    shape: tuple[int, int]
    row_stride: int
    block: tuple[int, int]


class Launch(NamedTuple):
    """A kernel's arguments in three runs, as it declares them: buffers, integers, constants."""

    kernel: Any
    grid: tuple[int, int]
    buffers: tuple[Operand | Tiles | None, ...]
    sizes: dict[str, int]
    constants: dict[str, Any]
    options: dict[str, Any]
    workspace_bytes: int


def product_launch(
    kernel: Any, call: Call, grid: tuple[int, int], block: tuple[int, int, int],
    warps: int, stages: int, pdl: int, tma: int, amd: dict[str, int],
    *, partial_sums: int = 0, sizes: dict[str, int] | None = None, constants: dict[str, Any] | None = None,
) -> Launch:  # fmt: skip
    """The arguments that all product kernels share, followed by a kernel's own `sizes` and `constants`."""
    m, n, k = call.problem[:3]
    block_m, block_n, block_k = block
    if pdl and not call.device.has_hopper_features:
        raise Declined("pdl needs an NVIDIA GPU of sm90 or later")
    if grid[0] * call.device.lanes * warps >= 2**31:
        raise Declined("the grid is too large")
    if partial_sums and (grid[0] > MAX_COUNTERS or 4 * partial_sums > WORKSPACE_BYTES):
        raise Declined(f"the partial sums of {grid[0]} tiles in {grid[1]} parts do not fit in the workspace")
    x: Operand | Tiles = call.x
    w: Operand | Tiles = call.w
    if tma:
        if not (call.device.has_hopper_features or INTERPRETED):
            raise Declined("tma needs an NVIDIA GPU of sm90 or later")
        if not call.has_aligned_operands or call.problem.preshuffled:
            raise Declined("tma needs row-major operands whose rows start on 16 bytes")
        x = Tiles(call.x.dtype, (m, k), call.x.strides[0], (block_m, block_k))
        w = Tiles(call.w.dtype, (n, k), call.w.strides[0], (block_n, block_k))
    scratch = (Operand(torch.float32, ()), Operand(torch.int32, ())) if partial_sums else (None, None)
    return Launch(
        kernel,
        grid,
        buffers=(x, w, call.y, call.bias, *call.scales, *scratch),
        sizes={
            "M": m, "N": n, "K": k,
            "stride_x_m": call.x.strides[0], "stride_x_k": call.x.strides[1],
            "stride_w_n": call.w.strides[0], "stride_w_k": call.w.strides[1],
            "stride_y_m": call.y.strides[0], "stride_y_n": call.y.strides[1],
            "stride_bias": call.bias.strides[0] if call.bias else 1,
            **(sizes or {}),
        },
        constants={
            "BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k, "EVEN_K": k % block_k == 0,
            "LIMIT": torch.finfo(call.y.dtype).max if call.problem.outdtype in FP8 else None,
            "PRECISION": _precision(call),
            "PDL": bool(pdl), "TMA": bool(tma),
            "SHUFFLE": ("gather" if amd.get("gather") else "stretch") if call.problem.preshuffled else None,
            "XCDS": amd.get("xcds", 1),
            **(constants or {}),
        },
        options={
            "num_warps": warps, "num_stages": stages, **({"launch_pdl": True} if pdl else {}),
            **_amd_options(call.device, amd),
        },
        workspace_bytes=4 * partial_sums,
    )  # fmt: skip


def _amd_options(device: Device, params: dict[str, int]) -> dict[str, int]:
    options = {option: params[name] for name, option in _AMD_OPTIONS.items() if name in params}
    if options and not device.is_amd:
        raise Declined("mfma, kpack and waves need an AMD GPU")
    if params.get("kpack", 1) > 1 and not device.has_kpack:
        raise Declined(f"{device.arch} has no kpack")
    return options


def _precision(call: Call) -> str:
    if INTERPRETED:
        return "interpreter"
    return "tf32" if call.problem.tf32 and (call.device.is_nvidia or call.device.arch == "gfx942") else "ieee"


class _Placeholder:
    """As much of a tensor as Triton looks at when it compiles."""

    def __init__(self, buffer: Operand | Tiles) -> None:
        self.dtype = buffer.dtype
        self._address = 0 if isinstance(buffer, Tiles) or buffer.aligned else buffer.dtype.itemsize

    def data_ptr(self) -> int:
        return self._address

    def ptr_range(self) -> int:
        return 0


def _arguments(launch: Launch, tensors: Any) -> list[Any]:
    arguments = list(tensors)
    for position, buffer in enumerate(launch.buffers):
        if isinstance(buffer, Tiles):
            from triton.tools.tensor_descriptor import TensorDescriptor

            arguments[position] = TensorDescriptor(
                arguments[position], list(buffer.shape), [buffer.row_stride, 1], list(buffer.block)
            )
    return [*arguments, *launch.sizes.values()]


def compile_publicly(launch: Launch) -> Any:
    """Compiles for the current GPU without launching, and returns the compiled kernel."""
    arguments = _arguments(launch, [buffer and _Placeholder(buffer) for buffer in launch.buffers])
    return launch.kernel.warmup(*arguments, grid=launch.grid, **launch.constants, **launch.options)


def bind_publicly(launch: Launch) -> Runner:
    if not INTERPRETED:
        # Indexing loads the binary, which is when Triton finds that it needs too much shared memory.
        compile_publicly(launch)[(*launch.grid, 1)]
    start = launch.kernel[launch.grid]
    keywords = {**launch.constants, **launch.options}

    def run(stream: int, *tensors: torch.Tensor | None) -> None:
        start(*_arguments(launch, tensors), **keywords)

    return run

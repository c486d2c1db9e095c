"""A kernel launch as data, and how to run it through Triton's public interface."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime import JITFunction, OutOfResources

from ...core.device import Device
from ...core.errors import Declined
from ...core.operands import Operand

# run(stream, *buffers), on the current device.
Runner = Callable[..., None]


@triton.jit
def _sample() -> None:
    """Shows what `triton.jit` makes of a function in this process."""


VERSION = ".".join(triton.__version__.split(".")[:2])
INTERPRETED = not isinstance(_sample, JITFunction)


class Tiles(NamedTuple):
    """A row-major matrix that the kernel reads through a tensor descriptor (TMA)."""

    dtype: torch.dtype
    shape: tuple[int, int]
    row_stride: int
    block: tuple[int, int]
    layout: Any = None  # in shared memory, which a Gluon kernel chooses for itself
    height: int = 0  # of the box that TMA moves, if that is not the block's


class Floats(NamedTuple):
    """A tuple of numbers that comes with each launch."""

    length: int


class Launch(NamedTuple):
    """A kernel's arguments in three runs, as it declares them: buffers, integers or tuples of them, constants."""

    kernel: Any
    grid: tuple[int, int]
    buffers: tuple[Operand | Tiles | Floats | None, ...]
    sizes: dict[str, Any]
    constants: dict[str, Any]
    options: dict[str, Any]
    workspace_bytes: int = 0
    is_near: bool = False  # whether every offset is below 2 GiB, so that AMD's buffer instructions can be used
    # Only Gluon kernels have the rest, which Triton's public launch does not take.
    picks: tuple[int, ...] | None = None  # which of a plan's buffers each of the kernel's is, if they are not the same
    cluster: int = 1  # neighbours along the grid's first axis that run together and reach each other's memory
    own_bytes: int = 0  # of shared memory that the kernel lays out itself; see `ptx`


def options_of(launch: Launch, device: Device) -> dict[str, Any]:
    """With every option that decides rounding, as the defaults change between releases.

    Each `tl.dot` names its own precision. NVIDIA's option for subnormals acts only on libdevice, which no kernel calls.
    """
    return {**launch.options, "enable_fp_fusion": True, **({"allow_flush_denorm": False} if device.is_amd else {})}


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
        elif isinstance(buffer, Operand) and arguments[position].dtype != buffer.dtype:
            arguments[position] = arguments[position].view(buffer.dtype)
    return [*arguments, *launch.sizes.values()]


def bind_publicly(launch: Launch, device: Device) -> Runner:
    """It takes four times the host time of a launch through the driver, and needs a C compiler."""
    keywords = {**launch.constants, **options_of(launch, device)}
    if not INTERPRETED:
        stand_ins = [
            (0.0,) * each.length if isinstance(each, Floats) else each and _Placeholder(each) for each in launch.buffers
        ]
        try:
            # Indexing loads the binary, which is when Triton finds that it needs too much shared memory.
            launch.kernel.warmup(*_arguments(launch, stand_ins), grid=launch.grid, **keywords)[(*launch.grid, 1)]
        except OutOfResources as error:
            raise Declined(f"the kernel needs too much: {error}") from None
    start = launch.kernel[launch.grid]

    def run(stream: int, *tensors: Any) -> None:
        start(*_arguments(launch, tensors), **keywords)

    return run

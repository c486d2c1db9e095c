"""A kernel launch as data, and how to run it through Triton's public interface."""

import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime import JITFunction, OutOfResources

from ...core.call import Call
from ...core.device import Device
from ...core.errors import Declined
from ...core.operands import Operand

# run(stream, *what the launch takes), on the current device.
Runner = Callable[..., None]


@triton.jit
def _sample() -> None:
    """Shows what `triton.jit` makes of a function in this process."""


VERSION = ".".join(triton.__version__.split(".")[:2])
INTERPRETED = not isinstance(_sample, JITFunction)


class Pointer(NamedTuple):
    """A tensor that comes with each launch. Its source is one of `Launch.takes`, or a member such as "operands.x"."""

    source: str
    dtype: torch.dtype
    aligned: bool = True


class Axis(NamedTuple):
    """Of memory as TMA walks it, in elements."""

    size: int
    stride: int
    box: int  # how much of it one copy takes


class Descriptor(NamedTuple):
    """A row-major matrix that the kernel reaches through a tensor descriptor (TMA)."""

    source: str
    dtype: torch.dtype
    shape: tuple[int, int]
    row_stride: int
    block: tuple[int, int]
    layout: Any = None  # in shared memory, which a Gluon kernel chooses for itself
    axes: tuple[Axis, ...] = ()  # outermost first, if TMA is not to move a block of the matrix


class Scalar(NamedTuple):
    """A number that comes with each launch, and reaches the kernel in fp32."""

    source: str


class Varying(int):
    """A size or stride that changes with M. It causes no new binary, as others do if they are 1 or a multiple of 16."""


class Launch(NamedTuple):
    """The kernel is given those of the `arguments` and `constants` that it names.

    An argument is one of the three types above, an integer, None, or a tuple of arguments and `tl.constexpr` values.
    """

    kernel: Any
    grid: tuple[int, int]
    takes: tuple[str, ...]  # the names of its runner's parameters, after the stream
    arguments: dict[str, Any]
    constants: dict[str, Any]
    options: dict[str, Any]
    workspace_bytes: int = 0
    is_near: bool = False  # whether every offset is below 2 GiB, so that AMD's buffer instructions can be used
    # Only Gluon kernels have the rest, which Triton's public launch does not take.
    cluster: int = 1  # neighbours along the grid's first axis that run together and reach each other's memory
    own_bytes: int = 0  # of shared memory that the kernel lays out itself; see `hopper.ptx`

    def rounding_as(self, call: Call) -> "Launch":
        """Which products join a sum unrounded is otherwise the compiler's choice, and differs between kernels."""
        is_strict = call.launches.is_invariant
        return self._replace(options={**self.options, "enable_fp_fusion": False}) if is_strict else self

    def named(self, values: dict[str, Any]) -> dict[str, Any]:
        """Those that the kernel names, in its order."""
        return {name: values[name] for name in self.kernel.arg_names if name in values}


def pointer(source: str, operand: Operand | None) -> Pointer | None:
    return operand and Pointer(source, operand.dtype, operand.aligned)


def pass_launch(
    kernel: Any, blocks: int, warps: int, tensors: dict[str, Operand], sizes: dict[str, Any], **constants: Any
) -> Launch:
    """For a kernel outside the tables, whose runner takes plain tensors."""
    pointers = {name: pointer(name, operand) for name, operand in tensors.items()}
    return Launch(kernel, (blocks, 1), tuple(tensors), pointers | sizes, constants, {"num_warps": warps})


def like(members: tuple[Any, ...], values: Any) -> tuple[Any, ...]:
    """`values` in the same kind of tuple, as a kernel reads a named tuple's members by name."""
    return getattr(members, "_make", tuple)(values)


def options_of(launch: Launch, device: Device) -> dict[str, Any]:
    """With every option that decides rounding, as the defaults change between releases.

    Each `tl.dot` names its own precision. NVIDIA's option for subnormals acts only on libdevice, which no kernel calls.
    """
    return {"enable_fp_fusion": True, **launch.options, **({"allow_flush_denorm": False} if device.is_amd else {})}


class _Placeholder:
    """As much of a tensor as Triton looks at when it compiles."""

    def __init__(self, tensor: Pointer | Descriptor) -> None:
        self.dtype = tensor.dtype
        self._address = 0 if isinstance(tensor, Descriptor) or tensor.aligned else tensor.dtype.itemsize

    def data_ptr(self) -> int:
        return self._address

    def ptr_range(self) -> int:
        return 0


def _resolved(argument: Any, given: SimpleNamespace | None) -> Any:
    """The argument as Triton takes it. With nothing given, it is only good for compiling."""
    if isinstance(argument, Scalar):
        return float(operator.attrgetter(argument.source)(given)) if given else 0.0
    if isinstance(argument, Pointer | Descriptor):
        tensor: Any = operator.attrgetter(argument.source)(given) if given else _Placeholder(argument)
        if isinstance(argument, Pointer):
            return tensor if tensor.dtype == argument.dtype else tensor.view(argument.dtype)
        from triton.tools.tensor_descriptor import TensorDescriptor

        return TensorDescriptor(tensor, list(argument.shape), [argument.row_stride, 1], list(argument.block))
    if isinstance(argument, tuple):
        return like(argument, (_resolved(each, given) for each in argument))
    return int(argument) if isinstance(argument, Varying) else argument


def bind_publicly(launch: Launch, device: Device) -> Runner:
    """It takes several times the host time of a launch through the driver, and needs a C compiler."""
    arguments = tuple(launch.named(launch.arguments).values())
    keywords = launch.named(launch.constants) | options_of(launch, device)
    if not INTERPRETED:
        try:
            # Indexing loads the binary, which is when Triton finds that it needs too much shared memory.
            launch.kernel.warmup(*_resolved(arguments, None), grid=launch.grid, **keywords)[(*launch.grid, 1)]
        except OutOfResources as error:
            raise Declined(f"the kernel needs too much: {error}") from None
    start = launch.kernel[launch.grid]

    def run(stream: int, *values: Any) -> None:
        given = SimpleNamespace(**dict(zip(launch.takes, values, strict=True)))
        start(*_resolved(arguments, given), **keywords)

    return run

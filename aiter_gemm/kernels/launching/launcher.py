"""Launches Triton's machine code through the driver, on NVIDIA and AMD alike.

A launch's parameters are laid out once. A call then writes only the addresses, and makes one call into the driver.
This relies on how Triton passes arguments, so it is tried first, and `launch.bind_publicly` serves if it fails.
"""

import ctypes
import functools
import itertools
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ...core.call import Inlined
from ...core.device import Device
from ...core.errors import NotBuilt
from ...core.trials import why_fails
from ...core.warning import warn_once
from . import probe
from .compiler import Binary, binary_of, compiled, shared_bytes
from .driver import TENSOR_MAP_BYTES, Cuda, Geometry, driver_for
from .launch import INTERPRETED, Axis, Descriptor, Launch, Pointer, Runner, Scalar, bind_publicly

_TENSOR_MAPS_KEPT = 1024
_STREAMS_KEPT = 64
_SPARE_POINTERS = 4  # Triton appends its own, for scratch memory that our kernels do not use. Today there are two.
_INTEGER_CODES = {"i32": "i", "i64": "q"}


class _Loaded(NamedTuple):
    function: ctypes.c_void_p
    geometry: Geometry  # but for its grid
    parameter_sizes: list[int] | None
    tile_layouts: list[dict[str, Any]]
    image: bytes  # HIP makes no copy of it.


class _Parameter(NamedTuple):
    code: str  # for `struct`
    value: int | str  # or an expression in what the launch takes


class _Starts(dict[int, tuple[Callable[..., None], Callable[[], int]]]):
    """For each stream, a function that writes the parameters and one that launches with them."""

    def __init__(self, make: Callable[[int], Any]) -> None:
        self._make = make

    def __missing__(self, stream: int) -> Any:
        if len(self) >= _STREAMS_KEPT:
            self.clear()
        return self.setdefault(stream, self._make(stream))


class _PerThread(threading.local):
    """Another thread may run between the writing and the launch, so each has its own parameters."""

    def __init__(self, make: Callable[[int], Any]) -> None:
        self.starts = _Starts(make)


def bind(launch: Launch, device: Device, place: torch.device) -> Runner:
    """Compiles and loads. `place` must be the current device."""
    if INTERPRETED:
        return bind_publicly(launch, device)
    if (reason := why_not_direct(device, place)) is None:
        return bind_directly(launch, device, place.index)
    run = bind_publicly(launch, device)
    warn_once(NotBuilt, f"launching through the driver is turned off ({reason}). Calls take more host time.")
    return run


def why_not_direct(device: Device, place: torch.device) -> str | None:
    def trial() -> str | None:
        launch = probe.describe(device)
        run = bind_directly(launch, device, place.index)
        return driver_for(device).aside(place, lambda: probe.fault(launch, run, place))

    return why_fails("launching through the driver", place, trial)


@functools.cache
def _load(binary: Binary, own_bytes: int, index: int) -> _Loaded:
    """Never evicted: captured graphs go on using the code, and a process needs few binaries."""
    kernel, driver = compiled(binary), driver_for(binary.device)
    metadata = kernel.metadata
    if any(getattr(metadata, name, 0) for name in ("global_scratch_size", "profile_scratch_size")):
        raise RuntimeError("Triton gave the kernel scratch memory of its own")
    geometry = Geometry(
        (0, 0), metadata.num_warps * binary.device.lanes, shared_bytes(kernel, own_bytes),
        is_dependent=getattr(metadata, "launch_pdl", False),
    )  # fmt: skip
    image = kernel.asm["cubin" if binary.device.is_nvidia else "hsaco"]
    function = driver.load(image, metadata.name, geometry, index)
    layouts = getattr(metadata, "tensordesc_meta", None) or []
    return _Loaded(function, geometry, driver.parameter_sizes(function), layouts, image)


def bind_directly(launch: Launch, device: Device, index: int) -> Runner:
    binary, driver = binary_of(launch, device), driver_for(device)
    loaded = _load(binary, launch.own_bytes, index)
    geometry = loaded.geometry._replace(grid=launch.grid, cluster=launch.cluster)
    parameters = list(_parameters(launch, binary))
    sizes = [struct.calcsize(each.code) for each in parameters]
    if (declared := loaded.parameter_sizes) is not None and not (
        len(declared) >= len(sizes) - _SPARE_POINTERS and declared == sizes[: len(declared)]
    ):
        raise RuntimeError(f"Triton gave the kernel parameters of {declared} bytes; expected {sizes}")

    # The driver takes the address of each, so those that change can lie together, in front of the others.
    order = sorted(range(len(parameters)), key=lambda at: (isinstance(parameters[at].value, int), -sizes[at]))
    offsets = dict(zip(order, itertools.accumulate((sizes[at] for at in order), initial=0), strict=False))
    changing = [parameters[at] for at in order if isinstance(parameters[at].value, str)]
    write = struct.Struct("<" + "".join(each.code for each in changing)).pack_into
    fixed = [parameters[at] for at in order[len(changing) :]]
    template = bytes(offsets[order[len(changing)]]) + struct.pack(
        "<" + "".join(each.code for each in fixed), *(each.value for each in fixed)
    )

    def start_on(stream: int) -> tuple[Callable[..., None], Callable[[], int]]:
        driver.enter(index)
        block = ctypes.create_string_buffer(template)
        addresses = (ctypes.c_void_p * len(sizes))(*(ctypes.addressof(block) + offsets[at] for at in range(len(sizes))))
        return functools.partial(write, block, 0), driver.starter(loaded.function, geometry, stream, addresses)

    def fail(status: int) -> None:
        raise RuntimeError(f"launching the kernel {launch.kernel.__name__} failed: {driver.explain(status)}")

    names: dict[str, Any] = {"own": _PerThread(start_on), "fail": fail}
    descriptors = {name: each for name, each in launch.named(launch.arguments).items() if isinstance(each, Descriptor)}
    encoders: dict[Any, Callable[[int], bytes]] = {}
    for (name, matrix), layout in zip(descriptors.items(), loaded.tile_layouts, strict=True):
        assert isinstance(driver, Cuda)
        axes = matrix.axes or tuple(map(Axis, matrix.shape, (matrix.row_stride, 1), layout["block_size"]))
        if (form := (matrix.source, axes, layout["swizzle"])) not in encoders:
            encoders[form] = functools.lru_cache(_TENSOR_MAPS_KEPT)(driver.tensor_map(matrix.dtype, *form[1:]))
        names[f"map_of_{name}"] = encoders[form]
    # Written out, because a loop over the tensors would add a tenth to a warm product.
    lines = (
        "write, start = own.starts[stream]",
        f"write({', '.join(str(each.value) for each in changing)})",
        "if status := start(): fail(status)",
    )
    exec(_runner_code(launch.takes, lines), defined := dict(names))
    run = defined.pop("run")
    run.inlined = Inlined(lines, names)
    return run  # type: ignore[no-any-return]


@functools.cache
def _runner_code(takes: tuple[str, ...], lines: tuple[str, ...]) -> Any:
    return compile("\n    ".join((f"def run(stream, {', '.join(takes)}):", *lines)), "<aiter_gemm launch>", "exec")


def _parameters(launch: Launch, binary: Binary) -> Iterator[_Parameter]:
    """As the machine code declares them: tuples are flattened, and constants left out."""
    for name, kind in binary.signature:
        yield from _flattened(name, launch.arguments.get(name), kind)
    yield from [_Parameter("Q", 0)] * _SPARE_POINTERS


def _flattened(name: str, argument: Any, kind: Any) -> Iterator[_Parameter]:
    if isinstance(argument, Descriptor):
        yield _Parameter(f"{TENSOR_MAP_BYTES}s", f"map_of_{name}({argument.source}.data_ptr())")
        yield from map(_Parameter, "iiqq", (*argument.shape, argument.row_stride, 1))
    elif isinstance(argument, Pointer):
        yield _Parameter("Q", f"{argument.source}.data_ptr()")
    elif isinstance(argument, Scalar):
        yield _Parameter("f", argument.source)
    elif isinstance(argument, tuple):
        for member, its_kind in zip(argument, kind, strict=True):
            yield from _flattened(name, member, its_kind)
    elif kind != "constexpr":
        yield _Parameter(_INTEGER_CODES[kind], argument)

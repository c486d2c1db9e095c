"""Launches Triton's machine code through the driver, on NVIDIA and AMD alike.

A launch's parameters are laid out once. A call then writes only the addresses, and makes one call into the driver.
This relies on how Triton passes arguments, so it is tried first, and `launch.bind_publicly` serves if it fails.
"""

import ctypes
import functools
import itertools
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ...core.device import Device
from ...core.errors import NotBuilt
from ...core.operands import Operand
from ...core.trials import why_fails
from ...core.warning import warn_once
from . import probe
from .compiler import Binary, binary_of, compiled, shared_bytes
from .driver import TENSOR_MAP_BYTES, Cuda, Geometry, driver_for
from .launch import INTERPRETED, Floats, Launch, Runner, Tiles, bind_publicly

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
    value: int | str  # or an expression in the launch's buffers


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
    described = [(at, each) for at, each in enumerate(launch.buffers) if isinstance(each, Tiles)]
    for (at, tiles), layout in zip(described, loaded.tile_layouts, strict=True):
        assert isinstance(driver, Cuda)
        box = (tiles.height, tiles.block[1]) if tiles.height else tuple(layout["block_size"])
        encode = driver.tensor_map(tiles.dtype, tiles.shape, tiles.row_stride, box, layout["swizzle"])
        names[f"tensor_map{at}"] = functools.lru_cache(_TENSOR_MAPS_KEPT)(encode)
    count = max(launch.picks) + 1 if launch.picks else len(launch.buffers)
    exec(_runner_code(count, tuple(str(each.value) for each in changing)), names)
    return names.pop("run")  # type: ignore[no-any-return]


@functools.cache
def _runner_code(buffers: int, expressions: tuple[str, ...]) -> Any:
    """Written out, because a loop over the buffers would add a tenth to a warm product."""
    lines = (
        f"def run(stream, {', '.join(f'b{each}' for each in range(buffers))}):",
        "    write, start = own.starts[stream]",
        f"    write({', '.join(expressions)})",
        "    if status := start(): fail(status)",
    )
    return compile("\n".join(lines), "<aiter_gemm launch>", "exec")


def _parameters(launch: Launch, binary: Binary) -> Iterator[_Parameter]:
    """As the machine code declares them: tuples are flattened, and constants left out."""
    for at, (pick, buffer) in enumerate(zip(launch.picks or itertools.count(), launch.buffers, strict=False)):
        if isinstance(buffer, Tiles):
            yield _Parameter(f"{TENSOR_MAP_BYTES}s", f"tensor_map{at}(b{pick}.data_ptr())")
            yield from map(_Parameter, "iiqq", (*buffer.shape, buffer.row_stride, 1))
        elif isinstance(buffer, Floats):
            yield from (_Parameter("f", f"b{pick}[{each}]") for each in range(buffer.length))
        elif isinstance(buffer, Operand):
            yield _Parameter("Q", f"b{pick}.data_ptr()")
    kinds = _flat(kind for _, kind in binary.signature[len(launch.buffers) :])
    for size, kind in zip(_flat(launch.sizes.values()), kinds, strict=False):
        if kind != "constexpr":
            yield _Parameter(_INTEGER_CODES[kind], size)
    yield from [_Parameter("Q", 0)] * _SPARE_POINTERS


def _flat(values: Iterable[Any]) -> list[Any]:
    return [each for value in values for each in (value if isinstance(value, tuple) else [value])]

"""Every use of Triton's private interfaces.

They let a process compile without a GPU, and launch in a quarter of the host time of `kernel[grid](...)`.
Where they have not run, `compile_ahead` and `bind` use the public forms in `launch`.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton

from ..core.call import Operand
from ..core.device import Device
from .launch import INTERPRETED, Floats, Launch, Runner, Tiles, bind_publicly, compile_publicly

VERSION = ".".join(triton.__version__.split(".")[:2])
_TESTED = ("3.6",)
_TESTED_FOR_AMD = ("3.6", "3.8")
_TYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e4m3fnuz: "fp8e4b8",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
}
_DESCRIPTORS_KEPT = 1024

Path = tuple[int, ...]  # the position of an argument, and of an element within it


class Binary(NamedTuple):
    """All that decides which machine code a launch needs."""

    kernel: Any
    signature: tuple[tuple[str, Any], ...]
    constants: tuple[tuple[Path, Any], ...]
    divisible: tuple[Path, ...]  # the arguments that are multiples of 16
    options: tuple[tuple[str, Any], ...]
    buffers: int  # how many of the arguments are


def binary_of(launch: Launch) -> Binary:
    """Specialises the arguments as `triton.jit` would."""
    names = launch.kernel.arg_names
    constants: dict[Path, Any] = {(names.index(name),): value for name, value in launch.constants.items()}
    divisible = []

    def type_of(value: Any, path: Path) -> Any:
        specialised = names[path[0]] not in launch.kernel.do_not_specialize
        if value is None or (specialised and value == 1):
            constants[path] = value
            return "constexpr"
        if isinstance(value, Tiles):
            layout = "" if value.layout is None else f",{value.layout!r}"
            return f"tensordesc<{_TYPE_NAMES[value.dtype]}{list(value.block)}{layout}>"
        if isinstance(value, Floats):
            return ("fp32",) * value.length
        if isinstance(value, Operand):
            divisible.extend([path] * value.aligned)
            return f"*{_TYPE_NAMES[value.dtype]}"
        if isinstance(value, tuple):
            make = getattr(value, "_make", tuple)  # A kernel reads a named tuple's elements by name.
            return make(type_of(each, (*path, position)) for position, each in enumerate(value))
        divisible.extend([path] * (specialised and value % 16 == 0))
        return "i32" if value < 2**31 else "i64"

    types = [type_of(value, (position,)) for position, value in enumerate((*launch.buffers, *launch.sizes.values()))]
    signature = tuple(itertools.zip_longest(names, types, fillvalue="constexpr"))
    options = tuple(launch.options.items())
    return Binary(launch.kernel, signature, tuple(constants.items()), tuple(divisible), options, len(launch.buffers))


def _target(device: Device) -> Any:
    from triton.backends.compiler import GPUTarget

    backend, arch = ("cuda", device.generation) if device.is_nvidia else ("hip", device.arch)
    return GPUTarget(backend, arch, device.lanes)


def cross_compile(binary: Binary, device: Device) -> Any:
    """Compiles for any architecture, on any machine."""
    from triton.compiler import ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    hints = {path: [["tt.divisibility", 16]] for path in binary.divisible}
    kind = GluonASTSource if binary.kernel.is_gluon() else ASTSource
    source = kind(binary.kernel, dict(binary.signature), dict(binary.constants), hints)
    return triton.compile(source, target=_target(device), options=dict(binary.options))


def compile_for_amd(launch: Launch, device: Device) -> Any:
    """Compiles just what a launch would, but starts no HIP context beside the process that is timing kernels.

    It swaps Triton's driver meanwhile, so it is not for a process in which other threads launch.
    """
    target, drivers = _target(device), triton.runtime.driver
    previous = drivers._active
    drivers.set_active(
        SimpleNamespace(
            get_current_device=lambda: device, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    try:
        return compile_publicly(launch)
    finally:
        drivers.set_active(previous)


def is_tested(device: Device) -> bool:
    return VERSION in _TESTED and device.is_nvidia and not INTERPRETED


def _with_lean_launcher(binary: Binary, device: Device) -> Any:
    """A compiled kernel whose launcher will take its buffers and then only the integers that are not constants."""
    compiled = cross_compile(binary, device)
    types = [kind for _, kind in binary.signature]
    integers = [kind for kind in _flat(types[binary.buffers :]) if kind != "constexpr"]
    compiled.src = SimpleNamespace(signature=dict(enumerate(types[: binary.buffers] + integers)))
    return compiled


def _flat(values: Iterable[Any]) -> list[Any]:
    return [each for value in values for each in (value if isinstance(value, tuple) else [value])]


def compile_ahead(launch: Launch, device: Device, place: torch.device) -> None:
    """Leaves the launch's binary in Triton's cache on disk."""
    if device.is_amd and VERSION in _TESTED_FOR_AMD:
        compile_for_amd(launch, device)
    elif is_tested(device):
        from triton.backends.nvidia.driver import CudaLauncher

        compiled = _with_lean_launcher(binary_of(launch), device)
        CudaLauncher(compiled.src, compiled.metadata)  # Builds the launcher's C code, and needs no context.
    else:
        with torch.cuda.device(place):
            compile_publicly(launch)


def shared_bytes(compiled: Any, own_bytes: int) -> int:
    compilers: int = compiled.metadata.shared
    return -(-compilers // 1024) * 1024 + own_bytes if own_bytes else compilers


@functools.cache
def _load(binary: Binary, own_bytes: int, device: Device, index: int) -> Any:
    """Never evicted: captured graphs go on using the code, and a process needs few binaries."""
    compiled = _with_lean_launcher(binary, device)
    compiled.metadata = compiled.metadata._replace(shared=shared_bytes(compiled, own_bytes))
    compiled._init_handles()
    return compiled


def bind(launch: Launch, device: Device, place: torch.device) -> Runner:
    """Compiles and loads. `place` must be the current device."""
    if not is_tested(device):
        return bind_publicly(launch)
    binary = binary_of(launch)
    compiled = _load(binary, launch.own_bytes, device, place.index)
    start = compiled.run.launch
    grid_x, grid_y = launch.grid[0] // launch.cluster, launch.grid[1]  # The launcher counts clusters.
    metadata = compiled.metadata.num_warps, launch.cluster, compiled.metadata.shared
    # After the stream: the function, two launch flags, two scratch buffers, metadata, and three for hooks.
    head = compiled.function, False, compiled.run.launch_pdl, None, None, metadata, None, None, None
    assert not compiled.metadata.global_scratch_size
    types = _flat(kind for _, kind in binary.signature[binary.buffers :])
    tail = [size for size, kind in zip(_flat(launch.sizes.values()), types, strict=False) if kind != "constexpr"]
    described = [position for position, buffer in enumerate(launch.buffers) if isinstance(buffer, Tiles)]
    names: dict[str, Any] = {"start": start}
    if described:
        # Triton wraps the launcher in a function that encodes every descriptor anew on every call.
        names["start"] = dict(zip(start.__code__.co_freevars, start.__closure__, strict=True))["launcher"].cell_contents
        for at, layout in zip(described, compiled.metadata.tensordesc_meta, strict=True):
            names[f"describe{at}"] = _describer(launch.buffers[at], layout, place)
    return _written_out(launch, (grid_x, grid_y, 1), head, tail, names)


def _written_out(
    launch: Launch, grid: tuple[int, ...], head: tuple[Any, ...], tail: list[int], names: dict[str, Any]
) -> Runner:
    """A function that is one call of the launcher. Looping over the buffers would add a tenth to a warm product."""
    picks = launch.picks or range(len(launch.buffers))
    arguments = [*map(repr, grid), "stream", *map(repr, head)]
    for at, (pick, buffer) in enumerate(zip(picks, launch.buffers, strict=True)):
        if isinstance(buffer, Tiles):
            arguments += f"describe{at}(b{pick}.data_ptr())", *map(repr, (*buffer.shape, buffer.row_stride, 1))
        else:
            arguments.append(f"b{pick}.data_ptr()" if isinstance(buffer, Operand) else f"b{pick}")
    parameters = ", ".join(f"b{pick}" for pick in range(max(picks) + 1))
    return eval(f"lambda stream, {parameters}: start({', '.join([*arguments, *map(repr, tail)])})", names)  # type: ignore[no-any-return]


def _describer(tiles: Any, layout: dict[str, Any], place: torch.device) -> Callable[[int], Any]:
    """From an address to a descriptor, which holds no reference to memory."""
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    encode = triton.runtime.driver.active.utils.fill_tma_descriptor
    element = layout["swizzle"], layout["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[layout["elem_type"]]
    shape, strides = list(tiles.shape), [tiles.row_stride, 1]
    box = [tiles.height, tiles.block[1]] if tiles.height else layout["block_size"]

    @functools.lru_cache(_DESCRIPTORS_KEPT)
    def describe(address: int) -> Any:
        torch.cuda.set_device(place)  # The driver needs a context, which a new thread does not have yet.
        return encode(address, *element, box, shape, strides, 0)

    return describe

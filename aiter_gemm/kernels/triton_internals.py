"""Every use of Triton's private interfaces.

They let a process compile without a GPU, and launch in a quarter of the host time of `kernel[grid](...)`.
Where they have not run, `compile_ahead` and `bind` use the public forms in `launch`.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton

from ..core.device import Device
from .launch import INTERPRETED, Launch, Runner, Tiles, bind_publicly, compile_publicly

VERSION = ".".join(triton.__version__.split(".")[:2])
_TESTED = ("3.6",)
_TESTED_FOR_AMD = ("3.6", "3.8")
_TYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e4m3fnuz: "fp8e4b8",
    torch.int32: "i32",
}
_DESCRIPTORS_KEPT = 1024


class Binary(NamedTuple):
    """All that decides which machine code a launch needs."""

    kernel: Any
    signature: tuple[tuple[str, str], ...]
    constants: tuple[tuple[str, Any], ...]
    divisible: tuple[int, ...]  # positions of the arguments that are multiples of 16
    options: tuple[tuple[str, Any], ...]


def binary_of(launch: Launch) -> Binary:
    """Specialises the arguments as `triton.jit` would."""
    names = launch.kernel.arg_names
    signature, constants, divisible = {}, dict(launch.constants), []
    for name, buffer in zip(names, launch.buffers, strict=False):
        if buffer is None:
            constants[name] = None
        elif isinstance(buffer, Tiles):
            signature[name] = f"tensordesc<{_TYPE_NAMES[buffer.dtype]}{list(buffer.block)}>"
        else:
            signature[name] = f"*{_TYPE_NAMES[buffer.dtype]}"
            if buffer.aligned:
                divisible.append(names.index(name))
    for name, value in launch.sizes.items():
        specialised = name not in launch.kernel.do_not_specialize
        if specialised and value == 1:
            constants[name] = 1
        else:
            signature[name] = "i32" if value < 2**31 else "i64"
            if specialised and value % 16 == 0:
                divisible.append(names.index(name))
    ordered = tuple((name, signature.get(name, "constexpr")) for name in names)
    return Binary(launch.kernel, ordered, tuple(constants.items()), tuple(divisible), tuple(launch.options.items()))


def _target(device: Device) -> Any:
    from triton.backends.compiler import GPUTarget

    backend, arch = ("cuda", device.generation) if device.is_nvidia else ("hip", device.arch)
    return GPUTarget(backend, arch, device.lanes)


def cross_compile(binary: Binary, device: Device) -> Any:
    """Compiles for any architecture, on any machine."""
    from triton.compiler import ASTSource

    hints = {(position,): [["tt.divisibility", 16]] for position in binary.divisible}
    source = ASTSource(binary.kernel, dict(binary.signature), dict(binary.constants), hints)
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


def _is_tested(device: Device) -> bool:
    return VERSION in _TESTED and device.is_nvidia and not INTERPRETED


def compile_ahead(launch: Launch, device: Device, place: torch.device) -> None:
    """Leaves the launch's binary in Triton's cache on disk."""
    if device.is_amd and VERSION in _TESTED_FOR_AMD:
        compile_for_amd(launch, device)
    elif _is_tested(device):
        from triton.backends.nvidia.driver import CudaLauncher

        compiled = cross_compile(binary_of(launch), device)
        CudaLauncher(compiled.src, compiled.metadata)  # Builds the launcher's C code, and needs no context.
    else:
        with torch.cuda.device(place):
            compile_publicly(launch)


@functools.cache
def _load(binary: Binary, device: Device, index: int) -> Any:
    """Never evicted: captured graphs go on using the code, and a process needs few binaries."""
    compiled = cross_compile(binary, device)
    compiled._init_handles()
    return compiled


def bind(launch: Launch, device: Device, place: torch.device) -> Runner:
    """Compiles and loads. `place` must be the current device."""
    if not _is_tested(device):
        return bind_publicly(launch)
    compiled = _load(binary_of(launch), device, place.index)
    start = compiled.run.launch
    grid_x, grid_y = launch.grid
    # After the stream: the function, two launch flags, two scratch buffers, metadata, and three for hooks.
    head = (
        compiled.function,
        False,
        compiled.run.launch_pdl,
        None,
        None,
        compiled.packed_metadata,
        None,
        None,
        None,
    )
    tail = (*launch.sizes.values(), *launch.constants.values())
    x_tiles, w_tiles = launch.buffers[:2]
    if not (isinstance(x_tiles, Tiles) and isinstance(w_tiles, Tiles)):

        def run(stream: int, *tensors: torch.Tensor | None) -> None:
            addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
            start(grid_x, grid_y, 1, stream, *head, *addresses, *tail)

        return run

    # Triton wraps the launcher in a function that encodes both descriptors anew on every call.
    start = dict(zip(start.__code__.co_freevars, start.__closure__, strict=True))["launcher"].cell_contents
    x_layout, w_layout = compiled.metadata.tensordesc_meta
    describe_x, describe_w = _describer(x_tiles, x_layout, place), _describer(w_tiles, w_layout, place)

    def run_with_descriptors(stream: int, x: torch.Tensor, w: torch.Tensor, *tensors: torch.Tensor | None) -> None:
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        start(
            grid_x, grid_y, 1, stream, *head, *describe_x(x.data_ptr()), *describe_w(w.data_ptr()), *addresses, *tail
        )  # fmt: skip

    return run_with_descriptors


def _describer(tiles: Tiles, layout: dict[str, Any], place: torch.device) -> Callable[[int], tuple[Any, ...]]:
    """From an address to the launcher's arguments for one descriptor, which holds no reference to memory."""
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    encode = triton.runtime.driver.active.utils.fill_tma_descriptor
    element = layout["swizzle"], layout["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[layout["elem_type"]]
    shape, strides = list(tiles.shape), [tiles.row_stride, 1]

    @functools.lru_cache(_DESCRIPTORS_KEPT)
    def describe(address: int) -> tuple[Any, ...]:
        torch.cuda.set_device(place)  # The driver needs a context, which a new thread does not have yet.
        return encode(address, *element, layout["block_size"], shape, strides, 0), *shape, *strides

    return describe

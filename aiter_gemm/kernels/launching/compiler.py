"""From a launch to machine code, for any card and on any machine.

This holds every use of Triton's private interfaces, apart from the Gluon kernels. It needs neither a GPU nor a C
compiler. `launcher` tries it before anything relies on it.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...core.device import Device
from .launch import Descriptor, Launch, Pointer, Scalar, Varying, like, options_of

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
_ALIGNED, _NEAR = ("tt.divisibility", 16), ("tt.pointer_range", 32)

Path = tuple[int, ...]  # the position of an argument, and of an element within it


class Binary(NamedTuple):
    """All that decides which machine code a launch needs."""

    kernel: Any
    signature: tuple[tuple[str, Any], ...]
    constants: tuple[tuple[Path, Any], ...]
    hints: tuple[tuple[Path, tuple[str, int]], ...]
    options: tuple[tuple[str, Any], ...]
    device: Device


def binary_of(launch: Launch, device: Device) -> Binary:
    """Specialises the arguments as `triton.jit` would."""
    names = launch.kernel.arg_names
    constants: dict[Path, Any] = {(names.index(name),): value for name, value in launch.named(launch.constants).items()}
    hints = []

    def type_of(value: Any, path: Path) -> Any:
        specialised = names[path[0]] not in launch.kernel.do_not_specialize and not isinstance(value, Varying)
        if value is None or isinstance(value, tl.constexpr) or (specialised and value == 1):
            constants[path] = getattr(value, "value", value)
            return "constexpr"
        if isinstance(value, Descriptor):
            layout = "" if value.layout is None else f",{value.layout!r}"
            return f"tensordesc<{_TYPE_NAMES[value.dtype]}{list(value.block)}{layout}>"
        if isinstance(value, Scalar):
            return "fp32"
        if isinstance(value, Pointer):
            hints.extend([(path, _ALIGNED)] * value.aligned + [(path, _NEAR)] * (device.is_amd and launch.is_near))
            return f"*{_TYPE_NAMES[value.dtype]}"
        if isinstance(value, tuple):
            return like(value, (type_of(each, (*path, position)) for position, each in enumerate(value)))
        hints.extend([(path, _ALIGNED)] * (specialised and value % 16 == 0))
        return "i32" if value < 2**31 else "i64"

    signature = tuple(
        (name, "constexpr" if name in launch.constants else type_of(launch.arguments[name], (position,)))
        for position, name in enumerate(names)
    )
    options = tuple(options_of(launch, device).items())
    return Binary(launch.kernel, signature, tuple(constants.items()), tuple(hints), options, device._replace(name=""))


def compiled(binary: Binary) -> Any:
    """Triton's compiled kernel, by way of its cache on disk."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource as Source

    if type(binary.kernel).__name__.startswith("Gluon"):
        from triton.experimental.gluon._runtime import GluonASTSource as Source  # type: ignore[no-redef]

    hints: dict[Path, list[list[Any]]] = {}
    for path, hint in binary.hints:
        hints.setdefault(path, []).append(list(hint))
    device = binary.device
    target = GPUTarget(*(("cuda", device.generation) if device.is_nvidia else ("hip", device.arch)), device.lanes)
    source = Source(binary.kernel, dict(binary.signature), dict(binary.constants), hints)
    return triton.compile(source, target=target, options=dict(binary.options))


def shared_bytes(kernel: Any, own_bytes: int) -> int:
    compilers: int = kernel.metadata.shared
    return -(-compilers // 1024) * 1024 + own_bytes if own_bytes else compilers

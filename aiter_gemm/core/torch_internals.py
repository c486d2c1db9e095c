"""Every use of torch's private interfaces, each with a public stand-in.

The private forms save microseconds on each eager call. They are used only on versions where they have run.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

_VERSION = ".".join(torch.__version__.split(".")[:2])
_HOST_TESTED = _VERSION in ("2.11", "2.13")
_GPU_TESTED = _VERSION == "2.11" and torch.version.cuda is not None


def _public_intercepted(x: torch.Tensor, *others: object) -> bool:
    """Whether something must see or change this call: autocast, a tracer, a mode, or forward-mode AD."""
    kind = x.device.type
    return (
        (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind))
        or torch.overrides.has_torch_function((x,))
        or torch.jit.is_tracing()
        or any(has_tangent(each) for each in (x, *others) if isinstance(each, torch.Tensor))
    )


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def _public_transformed(*tensors: torch.Tensor | None) -> bool:
    """Whether the tensors may be inside one of `torch.func`'s transforms, or forward-mode AD."""
    if torch.compiler.is_dynamo_compiling():  # No public interface can tell there.
        return False
    try:
        return any(each is not None and (each.data_ptr() < 0 or has_tangent(each)) for each in tensors)
    except RuntimeError:  # A transform's wrapper has no address.
        return True


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


def _public_empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda")


intercepted: Callable[..., bool] = _public_intercepted
is_transformed: Callable[..., bool] = _public_transformed
current_stream: Callable[[int], int] = _public_stream
current_device: Callable[[], int] = torch.cuda.current_device
is_capturing: Callable[[], bool] = torch.cuda.is_current_stream_capturing
# A contiguous tensor on the current GPU, given its shape, strides and dtype.
empty_on_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor] = _public_empty

# make_guard(*tensors) gives a function that says whether other tensors have the same types, dtypes, devices,
# sizes, strides and `requires_grad`, under the same autocast and tracing state. Callers can do without it.
make_guard: Callable[..., Callable[..., bool]] | None = None

# True where `torch.compile` has given up on the calling function, but would still trace those that it calls. It must
# be a built-in, or it would be traced too. There is no public form, so `bool` stands in and says False.
compiles_callees: Callable[[], object] = bool


def beyond_guards() -> bool:
    """Whether a dispatch mode or forward-mode AD is on, which a guard does not see. Only for use with one."""
    return _modes() > 0 or forward_ad._current_level >= 0


if _HOST_TESTED:
    _autocast = torch._C._is_any_autocast_enabled
    _modes = torch._C._len_torch_dispatch_stack
    _tracing = torch._C._is_tracing
    _transforms = torch._C._are_functorch_transforms_active

    def _private_intercepted(*arguments: object) -> bool:
        return _autocast() or _tracing() or beyond_guards()

    def _private_transformed(*tensors: object) -> bool:
        return _transforms() or forward_ad._current_level >= 0

    def _private_guard(*tensors: torch.Tensor) -> Callable[..., bool]:
        guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return guards.check

    intercepted = _private_intercepted
    is_transformed = _private_transformed
    make_guard = _private_guard
    compiles_callees = torch._C._dynamo.eval_frame.get_eval_frame_callback

if _GPU_TESTED:
    current_stream = torch._C._cuda_getCurrentRawStream
    current_device = torch._C._cuda_getDevice
    is_capturing = torch._C._cuda_isCurrentStreamCapturing
    empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

# scaled_mm(a, b, scale_a, scale_b, bias, scale_result, out_dtype), with fast accumulation off. Despite the
# underscore it has had this signature since torch 2.5, and before 2.10 it has no public form.
scaled_mm = torch._scaled_mm

# grouped_mm(a, b, ends), from torch 2.9; before that it lacks a form for the CPU, or is missing.
grouped_mm: Any = getattr(torch, "_grouped_mm", None) if torch.__version__ >= "2.9" else None

"""Every use of torch's private interfaces, each with a public stand-in.

The private forms save microseconds on each eager call. They are used only on versions where they have run.
"""

from collections.abc import Callable

import torch
from torch.autograd import forward_ad

_VERSION = ".".join(torch.__version__.split(".")[:2])
_HOST_TESTED = _VERSION in ("2.11", "2.13")
_GPU_TESTED = _VERSION == "2.11" and torch.version.cuda is not None


def _public_intercepted(x: torch.Tensor, w: torch.Tensor) -> bool:
    """Whether something must see or change this call: autocast, a tracer, a mode, or forward-mode AD."""
    kind = x.device.type
    return (
        (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind))
        or torch.overrides.has_torch_function((x,))
        or torch.jit.is_tracing()
        or has_tangent(x)
        or has_tangent(w)
    )


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


def _public_empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda")


intercepted: Callable[[torch.Tensor, torch.Tensor], bool] = _public_intercepted
current_stream: Callable[[int], int] = _public_stream
current_device: Callable[[], int] = torch.cuda.current_device
is_capturing: Callable[[], bool] = torch.cuda.is_current_stream_capturing
# A contiguous tensor on the current GPU, given its shape, strides and dtype.
empty_on_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor] = _public_empty

if _HOST_TESTED:
    _autocast = torch._C._is_any_autocast_enabled
    _modes = torch._C._len_torch_dispatch_stack
    _tracing = torch._C._is_tracing

    def _private_intercepted(x: torch.Tensor, w: torch.Tensor) -> bool:
        return _autocast() or _modes() > 0 or _tracing() or forward_ad._current_level >= 0

    intercepted = _private_intercepted

if _GPU_TESTED:
    current_stream = torch._C._cuda_getCurrentRawStream
    current_device = torch._C._cuda_getDevice
    is_capturing = torch._C._cuda_isCurrentStreamCapturing
    empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

# scaled_mm(a, b, scale_a, scale_b, bias, scale_result, out_dtype), with fast accumulation off. Despite the
# underscore it has had this signature since torch 2.5, and before 2.10 it has no public form.
scaled_mm = torch._scaled_mm

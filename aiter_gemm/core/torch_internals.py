"""Every use of torch's private interfaces, each with a public stand-in.

The private forms save microseconds on each eager call. Each is used if it passes its trial.
"""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from .libraries import open_loaded
from .threads import in_new_thread
from .trials import why_fails

# scaled_mm(a, b, scale_a, scale_b, bias, scale_result, out_dtype), with fast accumulation off, and
# grouped_mm(a, b, ends). torch 2.9 has no public form of either.
scaled_mm: Any = getattr(torch, "_scaled_mm", None)
grouped_mm: Any = getattr(torch, "_grouped_mm", None)


def is_exporting() -> bool:
    """Under `torch.compile`, torch 2.11's public function always says True."""
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else bool(flag)


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def _public_intercepted(x: torch.Tensor, *others: object) -> bool:
    """Whether something must see or change this call: autocast, a tracer, a mode, or forward-mode AD."""
    kind = x.device.type
    return (
        (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind))
        or torch.overrides.has_torch_function((x,))
        or is_tracing()
        or any(has_tangent(each) for each in (x, *others) if isinstance(each, torch.Tensor))
    )


def _public_transformed(*tensors: torch.Tensor | None) -> bool:
    """Whether the tensors may be inside one of `torch.func`'s transforms, or forward-mode AD."""
    if torch.compiler.is_dynamo_compiling():  # No public interface can tell there.
        return False
    try:
        return any(each is not None and (each.data_ptr() < 0 or has_tangent(each)) for each in tensors)
    except RuntimeError:  # A transform's wrapper has no address.
        return True


# `bool` stands in for a function that is missing, and says False.
_autocast, _modes, _transforms = (
    getattr(torch._C, name, bool)
    for name in ("_is_any_autocast_enabled", "_len_torch_dispatch_stack", "_are_functorch_transforms_active")
)
is_tracing = getattr(torch._C, "_is_tracing", None) or getattr(getattr(torch, "jit", None), "is_tracing", bool)


def _private_intercepted(*arguments: object) -> bool:
    return _autocast() or is_tracing() or _modes() > 0 or forward_ad._current_level >= 0


def _private_transformed(*tensors: object) -> bool:
    return _transforms() or forward_ad._current_level >= 0


def _private_guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check


def _public_guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    def signature(*tensors: torch.Tensor) -> object:
        if _public_transformed(*tensors) or any(each.layout != torch.strided for each in tensors):
            return None
        return intercepted(*tensors), [
            (each.shape, each.stride(), each.dtype, each.device, each.requires_grad, each.is_neg(), not each.data_ptr())
            for each in tensors
        ]

    kinds, known = tuple(map(type, tensors)), signature(*tensors)
    return lambda *others: tuple(map(type, others)) == kinds and signature(*others) == known


def _missed(**checks: object) -> str | None:
    failed = [name.replace("_", " ") for name, holds in checks.items() if not holds]
    return f"wrong about {', '.join(failed)}" if failed else None


def _within(context: Any, question: Callable[[], object]) -> object:
    with context:
        return question()


def _try_state() -> str | None:
    in_vmap = []
    torch.vmap(lambda x: in_vmap.append(_private_transformed()) or x)(torch.empty(1))  # type: ignore[func-returns-value]
    return _missed(
        a_plain_call=not (_private_intercepted() or _private_transformed()),
        autocast=_within(torch.autocast("cpu"), _private_intercepted),
        dispatch_modes=_within(TorchDispatchMode(), _private_intercepted),
        forward_mode=_within(forward_ad.dual_level(), lambda: _private_intercepted() and _private_transformed()),
        vmap=all(in_vmap),
    )


def _try_guards() -> str | None:
    def like(**changes: Any) -> torch.Tensor:
        return torch.empty_strided(**{"size": (2, 4), "stride": (4, 1), "dtype": torch.float16, **changes})

    x, z = like(), like(dtype=torch.complex64)
    check = _private_guard(x, like())
    return _missed(
        equal_tensors=check(like(), like()),
        sizes=not check(x, like(size=(3, 4))),
        strides=not check(x, like(stride=(8, 1))),
        dtypes=not check(x, like(dtype=torch.bfloat16)),
        devices=not check(x, like(device="meta")),
        gradients=not check(x, like(requires_grad=True)),
        subclasses=not check(x, torch.nn.Parameter(x, requires_grad=False)),
        autocast=not _within(torch.autocast("cpu"), lambda: check(x, like())),
        negation=not _private_guard(z.imag)(z.conj().imag),
    )


def _try_frame_hook() -> str | None:
    frames = torch._C._dynamo.eval_frame
    before = frames.set_eval_frame(False)  # Compiled code may run, but nothing is traced.
    try:
        hook = frames.get_eval_frame_callback()
    finally:
        frames.set_eval_frame(before)
    return _missed(the_compilers_hook=hook is False and frames.get_eval_frame_callback() is None)


def _passes(feature: str, trial: Callable[[], str | None]) -> bool:
    return why_fails(feature, None, lambda: in_new_thread(trial)) is None


_sees_state = _passes("torch's private checks for autocast, modes and transforms", _try_state)
intercepted: Callable[..., bool] = _private_intercepted if _sees_state else _public_intercepted
is_transformed: Callable[..., bool] = _private_transformed if _sees_state else _public_transformed

# make_guard(*tensors) gives a function that says whether other tensors have the same types, dtypes, devices, sizes,
# strides, negation and `requires_grad`, under the same autocast and tracing state. The tensors must be distinct, and
# a nested one would abort the process.
_has_guards = _passes("torch's tensor guards", _try_guards) and _sees_state
make_guard: Callable[..., Callable[..., bool]] = _private_guard if _has_guards else _public_guard
# A private guard does not see dispatch modes or forward-mode AD. While neither is on, `dispatch_modes()` is 0 and
# `duals._current_level` is -1.
dispatch_modes: Callable[[], int] = _modes if _sees_state else int
duals: Any = forward_ad if _sees_state else types.SimpleNamespace(_current_level=-1)
# A context in which reading a subclass's metadata does not go through its `__torch_function__`.
without_subclass_hooks: Callable[[], Any] = getattr(torch._C, "DisableTorchFunctionSubclass", contextlib.nullcontext)

# True where `torch.compile` has given up on the calling function, but would still trace those that it calls. It must
# be a built-in, or it would be traced too. There is no public form.
compiles_callees: Callable[[], object] = (
    torch._C._dynamo.eval_frame.get_eval_frame_callback
    if _passes("torch.compile's frame hook", _try_frame_hook)
    else bool
)


@functools.cache
def keeps_blas_workspaces() -> bool:
    """Whether torch keeps one for each stream, as all did before 2.15. If it will not say, that is assumed."""
    ask = getattr(open_loaded("libtorch_cuda"), "_ZN2at4cuda33isCUDABlasWorkspaceCachingEnabledEv", None)
    return ask is None or bool(ask() & 0xFF)


class GpuCalls(NamedTuple):
    current_device: Callable[[], int]
    current_stream: Callable[[int], int]
    # A contiguous tensor on the current GPU, given its shape, strides and dtype.
    empty: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]


PUBLIC_GPU_CALLS = GpuCalls(
    torch.cuda.current_device,
    lambda index: torch.cuda.current_stream(index).cuda_stream,
    lambda shape, strides, dtype: torch.empty(shape, dtype=dtype, device="cuda"),
)


def _private_gpu_calls() -> GpuCalls:
    empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return GpuCalls(torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream, empty)


def _try_gpu_calls(place: torch.device) -> str | None:
    calls = _private_gpu_calls()
    with torch.cuda.device(place):
        made, stream = calls.empty((2, 3), (3, 1), torch.float16), torch.cuda.Stream()
        return _missed(
            the_device=calls.current_device() == place.index,
            the_stream=_within(stream, lambda: calls.current_stream(place.index)) == stream.cuda_stream,
            new_tensors=(made.shape, made.stride(), made.dtype, made.device) == ((2, 3), (3, 1), torch.float16, place),
        )


@functools.cache
def gpu_calls(place: torch.device) -> GpuCalls:
    is_off = why_fails("torch's private calls for streams and new tensors", place, lambda: _try_gpu_calls(place))
    return PUBLIC_GPU_CALLS if is_off else _private_gpu_calls()

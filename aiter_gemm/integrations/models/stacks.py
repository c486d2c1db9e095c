"""Two parameters moved side by side, so that one product can read both.

They do not become views. Each has a storage of its own over its half of the memory, as safetensors refuses tensors
that share one, and accelerate leaves them out of a checkpoint.
"""

import functools
import gc
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ...core.elements import FLOATS

_wholes: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()  # by the storage of the first half


def whole_of(first: Tensor, second: Tensor) -> Tensor | None:
    """`torch.cat((first, second))` in their own memory, if they still lie as `stack` put them."""
    if (whole := _wholes.get(storage := first.untyped_storage())) is None:
        return None
    if storage.data_ptr() != (address := whole.data_ptr()):  # It has been moved into shared memory.
        _wholes.pop(storage, None)
        return None
    is_placed = first.data_ptr() == address and second.data_ptr() == address + whole.nbytes // 2
    return whole if is_placed and _are_alike(first, second) and _is_half(first, whole) else None


def stack(first: Any, second: Any, are_new: bool = False) -> None:
    """Unless other tensors share their memory, and would be parted from them. Those of a new copy do not count."""
    if first is second or not all(_can_move(each) and (are_new or _is_sole_owner(each)) for each in (first, second)):
        return
    if not _are_alike(first, second) or whole_of(first, second) is not None:
        return
    with torch.inference_mode(first.is_inference()), torch.no_grad():
        memory = (whole := torch.cat((first, second))).untyped_storage()
        for each, start in ((first, 0), (second, first.nbytes)):
            half = memory[start : start + each.nbytes]
            if each.is_cuda:
                half._share_cuda_ = functools.partial(_share, memory, start, each.nbytes)
            each.data = each.new_empty(0).set_(half, 0, each.shape)
    _wholes[first.untyped_storage()] = whole


def _are_alike(first: Tensor, second: Tensor) -> bool:
    is_same_kind = first.shape == second.shape and first.dtype is second.dtype and first.device == second.device
    return is_same_kind and first.is_contiguous() and second.is_contiguous()


def _is_half(first: Tensor, whole: Tensor) -> bool:
    return first.dtype is whole.dtype and 2 * first.numel() == whole.numel() and first.shape[1:] == whole.shape[1:]


def is_ordinary(tensor: Any) -> bool:
    is_dense = type(tensor) is nn.Parameter and tensor.layout is torch.strided
    return is_dense and tensor.dtype in FLOATS and (tensor.is_cuda or tensor.is_cpu)


def _can_move(tensor: Any) -> bool:
    if not is_ordinary(tensor):
        return False
    storage = tensor.untyped_storage()
    if not 0 < tensor.nbytes == storage.nbytes() or getattr(tensor, "is_shuffled", False):
        return False
    if tensor.is_cuda:
        return bool(storage.resizable())  # Another process's memory is not.
    return not (tensor.is_shared() or tensor.is_pinned())


def _is_sole_owner(tensor: Any) -> bool:
    """There is no public way to ask. A DLPack capsule holds the tensor, and a view its storage."""
    count = getattr(torch._C, "_storage_Use_Count", None)
    alone: Any = torch.empty(1, device="cpu")
    if count is None or tensor._use_count() != alone._use_count():
        return False
    return bool(count(tensor.untyped_storage()._cdata) == count(alone.untyped_storage()._cdata))


def any_graph_lives() -> bool:
    """A captured graph holds addresses, and would go on reading the old ones. Nothing says which graph holds which."""

    def is_found() -> bool:
        kinds = torch.cuda.CUDAGraph, *torch.cuda.CUDAGraph.__subclasses__()
        return any(type(each) in kinds for each in gc.get_referrers(*kinds))

    if not (torch.cuda.is_initialized() and is_found()):
        return False
    gc.collect()
    return is_found()


def _share(memory: Any, start: int, size: int) -> tuple[Any, ...]:
    """For `torch.multiprocessing`. The allocator gives another process a handle only to what it has handed out."""
    device, handle, _, offset, *others = memory._share_cuda_()
    return device, handle, size, offset + start, *others

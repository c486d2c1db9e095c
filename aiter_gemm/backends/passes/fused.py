"""Launches a pass's kernel, where it can run."""

import functools
from collections.abc import Callable, Hashable

import torch

from ...core.device import identify
from ...core.errors import Declined
from ...core.operands import ALIGNMENT, Operand
from ...core.torch_internals import gpu_calls
from ...core.warning import warn_once
from ..triton.modules import MAX_SIZE, bound, cannot_run, kernels

_RUNNERS_KEPT = 4096
_IS_ROCM = torch.version.hip is not None


def is_done_without_data(*results: torch.Tensor) -> bool:
    return results[0].untyped_storage().device.type == "meta" or not any(each.numel() for each in results)


def launched(kernel: str, tensors: tuple[torch.Tensor, ...], *arguments: Hashable) -> bool:
    """Runs the launch that `kernel`, a function's path in `kernels`, makes of the tensors' layouts and `arguments`.

    The last tensor is a result. If this returns False, nothing has run.
    """
    place = tensors[0].device
    layouts = tuple([(each.dtype, each.stride(), each.data_ptr() % ALIGNMENT == 0) for each in tensors])
    is_near = _IS_ROCM and all(each.untyped_storage().nbytes() < 2**31 for each in tensors)
    run = _runner(kernel, place, layouts, arguments, is_near)
    if run is None:
        return False
    if place.type != "cuda":
        run(0, *tensors)
        return True
    current_device, current_stream, _ = gpu_calls(place)
    if current_device() == place.index:
        run(current_stream(place.index), *tensors)
    else:
        with torch.cuda.device(place):
            run(current_stream(place.index), *tensors)
    return True


@functools.lru_cache(_RUNNERS_KEPT)
def _runner(
    kernel: str, place: torch.device, layouts: tuple[tuple[torch.dtype, tuple[int, ...], bool], ...],
    arguments: tuple[Hashable, ...], is_near: bool,
) -> Callable[..., None] | None:  # fmt: skip
    device = identify(place)
    if reason := cannot_run(device, place, layouts[-1][0]):
        if place.type == "cuda":
            warn_once(reason, f"{reason}. Using torch instead.")
        return None
    if any(type(each) is int and each > MAX_SIZE for each in arguments):
        return None
    module, function = kernel.rsplit(".", 1)
    try:
        launch = getattr(kernels(module), function)(*(Operand(*each) for each in layouts), *arguments)
        is_too_large = launch.grid[0] * device.lanes * launch.options["num_warps"] >= 2**31
        return None if is_too_large else bound(launch._replace(is_near=is_near), device, place)
    except Declined:
        return None

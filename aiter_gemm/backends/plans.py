"""Turns a back end's core step into a Plan: shapes, the output tensor, the device and the stream."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ..core.call import Call, Plan
from ..core.elements import FP8, NAMES
from ..core.scratch import Pool, scratch_on
from ..core.torch_internals import current_device, current_stream, empty_on_gpu


def launching_plan(
    pool: Pool, call: Call, launch: Callable[..., None], workspace_bytes: int = 0, counters: int = 0
) -> Plan:
    """A plan around `launch(stream, x, w, y, bias, scale_a, scale_b, scale_c, workspace, counters)`."""
    shape, dtype, index = call.shape, call.y.dtype, call.place.index
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    borrow = scratch_on(call.place, pool).borrow

    def plan(x: torch.Tensor, w: torch.Tensor, bias: Any, a: Any, b: Any, c: Any, out: Any) -> torch.Tensor:
        if current_device() != index:
            with torch.cuda.device(index):
                return plan(x, w, bias, a, b, c, out)
        y = empty_on_gpu(shape, strides, dtype) if out is None else out
        stream = current_stream(index)
        scratch = borrow(stream, workspace_bytes, counters) if workspace_bytes else (None, None)
        launch(stream, x, w, y, bias, a, b, c, *scratch)
        return y

    def interpreted(x: torch.Tensor, w: torch.Tensor, bias: Any, a: Any, b: Any, c: Any, out: Any) -> torch.Tensor:
        y = x.new_empty(shape, dtype=dtype) if out is None else out
        scratch = (
            x.new_empty(workspace_bytes // 4, dtype=torch.float32),
            x.new_zeros(counters, dtype=torch.int32),
        )
        launch(0, x, w, y, bias, a, b, c, *(scratch if workspace_bytes else (None, None)))
        return y

    return plan if call.device.is_gpu else interpreted


def matrix_plan(call: Call, product: Callable[..., torch.Tensor]) -> Plan:
    """A plan around `product(x, w, bias, scale_a, scale_b, scale_c)`, which takes and returns matrices."""
    m, _, k = call.problem[:3]
    shape = call.shape
    is_matrix = len(shape) == 2

    def plan(x: torch.Tensor, w: torch.Tensor, bias: Any, a: Any, b: Any, c: Any, out: Any) -> torch.Tensor:
        y = product(x if is_matrix else x.view(m, k), w, bias, a, b, c)
        if not is_matrix:
            # Autograd restricts in-place changes to a view, and the other routes do not return one.
            y = y.view(shape).detach()
        return y if out is None else out.copy_(y)

    return plan


def finish(sums: torch.Tensor, bias: Any, scale_a: Any, scale_b: Any, scale_c: Any, dtype: torch.dtype) -> torch.Tensor:
    """From unrounded sums, which this overwrites, to the result."""
    scales = [scale.view(()) for scale in (scale_a, scale_b) if scale is not None]
    if scales:
        sums *= scales[0] * scales[1] if len(scales) == 2 else scales[0]
    if bias is not None:
        sums += bias
    if scale_c is not None:
        sums *= scale_c.view(())
    if NAMES[dtype] in FP8:
        limit = torch.finfo(dtype).max
        sums.clamp_(-limit, limit)
    return sums.to(dtype)

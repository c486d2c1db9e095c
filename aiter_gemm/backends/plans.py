"""Turns a back end's core step into a Plan: shapes, the output tensor, the device and the stream."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ..core.call import Call, Operand, Plan
from ..core.elements import FP8, NAMES
from ..core.scratch import Pool, scratch_on
from ..core.torch_internals import gpu_calls


def launching_plan(
    pool: Pool, call: Call, launch: Callable[..., None], workspace_bytes: int = 0, counters: int = 0
) -> Plan:
    """A plan around `launch(stream, x, w, y, added, scale_a, scale_b, scale_c, workspace, counters, extra)`."""
    if not call.device.is_gpu:
        return self_contained_plan(call, launch, workspace_bytes, counters)
    current_device, current_stream, empty = gpu_calls(call.place)
    shape, dtype, index = call.shape, call.y.dtype, call.place.index
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    has_others = torch.cuda.device_count() > 1
    borrow = scratch_on(call.place, pool).borrow

    def plan(
        x: Any, w: Any, added: Any, a: Any = None, b: Any = None, c: Any = None, out: Any = None, extra: Any = None
    ) -> torch.Tensor:
        if has_others and current_device() != index:
            with torch.cuda.device(index):
                return plan(x, w, added, a, b, c, out, extra)
        y = empty(shape, strides, dtype) if out is None else out
        stream = current_stream(index)
        workspace, counts = borrow(stream, workspace_bytes, counters) if workspace_bytes else (None, None)
        launch(stream, x, w, y, added, a, b, c, workspace, counts, extra)
        return y

    plan.needs_only_bias = True  # type: ignore[attr-defined]
    return plan


def self_contained_plan(call: Call, launch: Callable[..., None], workspace_bytes: int, counters: int) -> Plan:
    """As `launching_plan`, with new scratch memory for each call: for Triton's interpreter, and for trials."""

    def plan(x: Any, w: Any, added: Any, a: Any, b: Any, c: Any, out: Any, extra: Any = None) -> torch.Tensor:
        y = x.new_empty(call.shape, dtype=call.y.dtype) if out is None else out
        scratch = x.new_empty(workspace_bytes // 4, dtype=torch.float32), x.new_zeros(counters, dtype=torch.int32)
        stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else 0
        launch(stream, x, w, y, added, a, b, c, *(scratch if workspace_bytes else (None, None)), extra)
        return y

    return plan


def matrix_plan(call: Call, product: Callable[..., torch.Tensor]) -> Plan:
    """A plan around `product(x, w, bias, scale_a, scale_b, scale_c)`, which takes and returns matrices."""
    m, _, k = call.problem[:3]
    shape = call.shape
    is_matrix = len(shape) == 2

    def plan(x: Any, w: Any, bias: Any, a: Any, b: Any, c: Any, out: Any, extra: None = None) -> torch.Tensor:
        y = product(x if is_matrix else x.view(m, k), w, bias, a, b, c)
        if not is_matrix:
            # Autograd restricts in-place changes to a view, and the other routes do not return one.
            y = y.view(shape).detach()
        return y if out is None else out.copy_(y)

    return plan


def as_described(tensor: torch.Tensor, call: Call, matrix: Operand, rows: int, columns: int) -> torch.Tensor:
    """A tensor of any shape as the matrix, or the batch of matrices, that the call takes it for."""
    if call.problem.batch == 1:
        return tensor.as_strided((rows, columns), matrix.strides)
    return tensor.as_strided((call.problem.batch, rows, columns), (matrix.batch_stride, *matrix.strides))


def finish(
    sums: torch.Tensor, added: Any, scale_a: Any, scale_b: Any, scale_c: Any, dtype: torch.dtype, factors: Any = None
) -> torch.Tensor:
    """From unrounded sums, which this overwrites, to the result. Row scales come in shapes that broadcast."""
    alpha, beta = factors or (1, 1)
    scales = [scale.view(()) if scale.numel() == 1 else scale for scale in (scale_a, scale_b) if scale is not None]
    if scales:
        sums *= scales[0] * scales[1] if len(scales) == 2 else scales[0]
    if alpha != 1:
        sums *= alpha
    if added is not None:
        sums.add_(added, alpha=beta)
    if scale_c is not None:
        sums *= scale_c.view(())
    if NAMES[dtype] in FP8:
        limit = torch.finfo(dtype).max
        sums.clamp_(-limit, limit)
    return sums.to(dtype)

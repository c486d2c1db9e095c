"""Turns a back end's core step into a Plan: shapes, the output tensor, the device and the stream."""

from collections.abc import Callable
from typing import Any

import torch

from ..core.call import Call, Inlined, Plan
from ..core.operands import Operand, Operands, dense_strides
from ..core.scratch import Pool, Scratch, scratch_on
from ..core.torch_internals import gpu_calls

# launch(stream, operands, y, workspace, counters), on the current device. It reads only the tensors' addresses.
Launcher = Callable[[int, Operands, torch.Tensor, Any, Any], None]


def launching_plan(pool: Pool, call: Call, launch: Launcher, workspace_bytes: int = 0, counters: int = 0) -> Plan:
    if not call.device.is_gpu:
        return self_contained_plan(call, launch, workspace_bytes, counters)
    current_device, current_stream, empty = gpu_calls(call.place)
    shape, dtype, index = call.shape, call.y.dtype, call.place.index
    strides = dense_strides(shape)
    has_others = torch.cuda.device_count() > 1
    scratch = scratch_on(call.place, pool)

    def scratch_for(stream: int) -> Scratch:
        # torch never captures the default stream, and asking is a driver call.
        if stream and torch.cuda.is_current_stream_capturing():
            return scratch.for_capture(stream, workspace_bytes, counters)
        return scratch.by_stream.get(stream) or scratch.open(stream, with_reserve=counters > 0)

    def plan(operands: Any) -> torch.Tensor:
        if has_others and current_device() != index:
            with torch.cuda.device(index):
                return plan(operands)
        y = empty(shape, strides, dtype) if operands.out is None else operands.out
        stream = current_stream(index)
        launch(stream, operands, y, *(scratch_for(stream) if workspace_bytes else (None, None)))
        return y

    vars(plan)["reads_only_addresses"] = True
    if inner := getattr(launch, "inlined", None):
        # The same steps. Two frames and a tuple fewer are a tenth of a warm product's host time.
        lines = (
            *["if current_device() != index: return plan(Operands(*fields))"] * has_others,
            "y = out" if call.has_out else "y = empty(shape, strides, dtype)",
            "stream = current_stream(index)",
            *["workspace, counters = scratch_for(stream)"] * bool(workspace_bytes),
            *inner.lines,
            "return y",
        )
        values = {"current_device": current_device, "current_stream": current_stream, "index": index, "empty": empty}
        values |= {"shape": shape, "strides": strides, "dtype": dtype, "scratch_for": scratch_for}
        vars(plan)["inlined"] = Inlined(lines, values | inner.values)
    return plan


def self_contained_plan(call: Call, launch: Launcher, workspace_bytes: int, counters: int) -> Plan:
    """As `launching_plan`, with new scratch memory for each call: for Triton's interpreter, and for trials."""

    def plan(operands: Operands) -> torch.Tensor:
        x, out = operands.x, operands.out
        y = x.new_empty(call.shape, dtype=call.y.dtype) if out is None else out
        scratch = x.new_empty(-(-workspace_bytes // 4), dtype=torch.float32), x.new_zeros(counters, dtype=torch.int32)
        stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else 0
        launch(stream, operands, y, *(scratch if workspace_bytes else (None, None)))
        return y

    vars(plan)["reads_only_addresses"] = True
    return plan


def matrix_plan(call: Call, product: Callable[[torch.Tensor, Operands], torch.Tensor]) -> Plan:
    """A plan around `product(x, operands)`, whose `x` and result are matrices."""
    m, _, k = call.problem[:3]
    shape = call.shape
    is_matrix = len(shape) == 2

    def plan(operands: Operands) -> torch.Tensor:
        y = product(operands.x if is_matrix else operands.x.view(m, k), operands)
        if not is_matrix:
            # Autograd restricts in-place changes to a view, and the other routes do not return one.
            y = y.view(shape).detach()
        return y if operands.out is None else operands.out.copy_(y)

    return plan


def as_described(tensor: torch.Tensor, call: Call, matrix: Operand, rows: int, columns: int) -> torch.Tensor:
    """A tensor of any shape as the matrix, or the batch of matrices, that the call takes it for."""
    if call.problem.batch == 1:
        return tensor.as_strided((rows, columns), matrix.strides)
    return tensor.as_strided((call.problem.batch, rows, columns), (matrix.batch_stride, *matrix.strides))

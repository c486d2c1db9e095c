"""An epilogue as a pass of its own, over fp32 sums that another kernel has stored."""

import torch
import triton
import triton.language as tl

from ...core.call import Call
from ..launching.launch import Launch, Pointer
from ..shared.arguments import product_launch
from ..shared.epilogue import store_result

_COLUMNS, _WARPS = 1024, 4


@triton.jit(do_not_specialize=["M"])
def _finish(
    sums: tl.tensor, y: tl.tensor, epilogue: tl.tuple, M: tl.tensor, N: tl.tensor, strides: tl.tuple, C: tl.constexpr
) -> None:
    """`N` counts the result's columns."""
    BLOCK_N: tl.constexpr = C.block_n
    across = tl.cdiv(N, BLOCK_N)
    m = tl.program_id(0) // across + tl.arange(0, 1)[:, None]
    n = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    if epilogue.activation == "swiglu":
        gate = sums + m.to(tl.int64) * 2 * N + n
        store_result((tl.load(gate, n < N), tl.load(gate + N, n < N)), 0, m, n, M, N, y, strides, epilogue, (1.0, 1.0))
    else:
        store_result(tl.load(sums + m.to(tl.int64) * N + n, n < N), 0, m, n, M, N, y, strides, epilogue)


def finish(call: Call) -> Launch:
    """The sums come as `operands.x`. They are dense, and already scaled."""
    blocks = call.problem.m * triton.cdiv(call.shape[-1], _COLUMNS)
    launch = product_launch(_finish, call, (blocks, 1), (1, _COLUMNS, 128), _WARPS, 1, 0, {}, gates=True)
    launch.arguments.update(sums=Pointer("operands.x", torch.float32), N=call.shape[-1])
    return launch._replace(is_near=False)

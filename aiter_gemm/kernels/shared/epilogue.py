"""From a tile's accumulator to the result: the twin of `core.epilogue.apply`.

A kernel takes one argument, `epilogue`, and only passes it on. So a new step is a member of `EpilogueArgument`, its
value in `epilogue_argument`, and its lines in `apply_epilogue`. A tensor is also listed in `epilogue_tensors`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...core.call import Call
from ...core.elements import FP8
from ...core.operands import Operand
from ..launching.launch import Pointer, Scalar, pointer
from .activations import activated


class EpilogueArgument(NamedTuple):
    """A step that the call lacks is None, and is not compiled."""

    bias: Pointer | None
    bias_n: int | None  # its stride
    bias_batch: int | None
    addend: Pointer | None
    addend_m: int | None
    addend_n: int | None
    addend_batch: int | None
    activation: Any  # a `tl.constexpr`
    residual: Pointer | None
    residual_m: int | None
    residual_n: int | None
    scale_c: Pointer | None
    alpha: Scalar | None
    beta: Scalar | None
    limit: Any  # a `tl.constexpr`, at which an fp8 result saturates


def epilogue_argument(call: Call) -> EpilogueArgument:
    epilogue = call.epilogue
    bias, addend, residual = epilogue.bias, epilogue.addend, epilogue.residual
    return EpilogueArgument(
        bias=pointer("operands.bias", bias),
        bias_n=bias and bias.strides[0],
        bias_batch=bias.batch_stride if bias and call.problem.batch > 1 else None,
        addend=pointer("operands.addend", addend),
        addend_m=addend and addend.strides[0],
        addend_n=addend and addend.strides[1],
        addend_batch=addend.batch_stride if addend and (call.problem.batch > 1 or call.grouping) else None,
        activation=tl.constexpr(epilogue.activation) if epilogue.activation else None,
        residual=pointer("operands.residual", residual),
        residual_m=residual and residual.strides[0],
        residual_n=residual and residual.strides[1],
        scale_c=pointer("operands.scale_c", epilogue.scale_c),
        alpha=Scalar("operands.alpha") if epilogue.has_factors else None,
        beta=Scalar("operands.beta") if epilogue.has_factors else None,
        limit=tl.constexpr(torch.finfo(call.y.dtype).max) if call.problem.outdtype in FP8 else None,
    )


def epilogue_tensors(call: Call) -> list[tuple[Operand | None, tuple[int, ...]]]:
    """Each with its shape, which bounds the offsets into it."""
    m, n, _ = call.sizes
    return [(call.epilogue.bias, (n,)), (call.epilogue.addend, (m, n)), (call.epilogue.residual, (m, n))]


@triton.jit
def load_scale(
    scale: tl.tensor, index: tl.tensor, size: tl.tensor, stride: tl.tensor, SCALING: tl.constexpr
) -> tl.tensor:
    """A per-tensor scale, or row scales in the shape of `index`. Block scales are applied within the loop over K.

    A kernel that has registers to spare calls this before its loop, which then hides the load's latency.
    """
    if scale is None or SCALING is not None:
        factor = 1.0
    elif stride is None:
        factor = tl.load(scale)
    else:
        factor = tl.load(scale + index.to(tl.int64) * stride, mask=index < size, other=0.0)
    return factor


@triton.jit
def preload(epilogue: tl.tuple) -> tl.tensor:
    """What is the same for every tile. As with `load_scale`, a kernel may ask for it before its loop."""
    return load_scale(epilogue.scale_c, 0, 1, None, None)


@triton.jit
def load_residual(epilogue: tl.tuple, m: tl.tensor, n: tl.tensor, M: tl.tensor, N: tl.tensor) -> tl.tensor:
    """A kernel with a small tile calls this before its loop, too."""
    residual = 0.0
    if epilogue.residual is not None:
        offsets = m.to(tl.int64) * epilogue.residual_m + n.to(tl.int64) * epilogue.residual_n
        residual = tl.load(epilogue.residual + offsets, mask=(m < M) & (n < N), other=0.0)
    return residual


@triton.jit
def _with_bias(
    acc: tl.tensor, scale: tl.tensor, batch: tl.tensor, n: tl.tensor, N: tl.tensor, epilogue: tl.tuple
) -> tl.tensor:
    result = acc.to(tl.float32) * scale
    if epilogue.alpha is not None:
        result *= epilogue.alpha
    if epilogue.bias is not None:
        bias = epilogue.bias
        if epilogue.bias_batch is not None:
            bias += batch * epilogue.bias_batch
        result += tl.load(bias + n.to(tl.int64) * epilogue.bias_n, mask=n < N, other=0.0).to(tl.float32)
    return result


@triton.jit
def apply_epilogue(
    acc: tl.tensor, batch: tl.tensor, m: tl.tensor, n: tl.tensor, M: tl.tensor, N: tl.tensor, epilogue: tl.tuple,
    scale: tl.tensor = 1.0, preloaded: tl.tensor = None, residual: tl.tensor = None,
) -> tl.tensor:  # fmt: skip
    """The result before its one rounding. `m` and `n` are its indices, and broadcast to the tile, as does `scale`.

    For swiglu, `acc` and `scale` are pairs of gate and up, and `N` counts the result's columns.
    """
    scale_c = preload(epilogue) if preloaded is None else preloaded
    if epilogue.activation == "swiglu":
        result = _with_bias(acc[0], scale[0], batch, n, N, epilogue)
    else:
        result = _with_bias(acc, scale, batch, n, N, epilogue)
    if epilogue.addend is not None:
        columns = epilogue.addend + n.to(tl.int64) * epilogue.addend_n
        if epilogue.addend_batch is not None:
            columns += batch * epilogue.addend_batch
        addend = tl.load(columns + m.to(tl.int64) * epilogue.addend_m, mask=(m < M) & (n < N), other=0.0).to(tl.float32)
        result += addend if epilogue.beta is None else addend * epilogue.beta
    if epilogue.activation is not None:
        result = activated(result, epilogue.activation)
    if epilogue.activation == "swiglu":
        result *= _with_bias(acc[1], scale[1], batch, n + N, 2 * N, epilogue)
    if epilogue.residual is not None:
        result += (load_residual(epilogue, m, n, M, N) if residual is None else residual).to(tl.float32)
    result *= scale_c
    if epilogue.limit is not None:
        LIMIT: tl.constexpr = epilogue.limit
        # Comparisons are false for NaN, which therefore passes through.
        result = tl.where(result > LIMIT, LIMIT, tl.where(result < -LIMIT, -LIMIT, result))
    return result


@triton.jit
def store_result(
    acc: tl.tensor, batch: tl.tensor, m: tl.tensor, n: tl.tensor, M: tl.tensor, N: tl.tensor,
    y: tl.tensor, strides: tl.tuple, epilogue: tl.tuple, scale: tl.tensor = 1.0, preloaded: tl.tensor = None,
    residual: tl.tensor = None,
) -> None:  # fmt: skip
    result = apply_epilogue(acc, batch, m, n, M, N, epilogue, scale, preloaded, residual)
    if strides.y_batch is not None:
        y += batch * strides.y_batch
    y += m.to(tl.int64) * strides.y_m + n.to(tl.int64) * strides.y_n
    tl.store(y, result.to(y.dtype.element_ty), mask=(m < M) & (n < N))


@triton.jit
def store_tile(
    acc: tl.tensor, batch: tl.tensor, m: tl.tensor, n_start: tl.tensor, M: tl.tensor, N: tl.tensor, y: tl.tensor,
    strides: tl.tuple, epilogue: tl.tuple, N_AXIS: tl.constexpr, scale: tl.tensor, preloaded: tl.tensor = None,
    residual: tl.tensor = None,
) -> None:  # fmt: skip
    """`store_result` for a tile with the rows of `tiles.weight_rows` along `N_AXIS`. Not for Gluon.

    With swiglu it loads the residual itself.
    """
    ROWS: tl.constexpr = acc.shape[1 - N_AXIS]
    COLUMNS: tl.constexpr = acc.shape[N_AXIS]
    if epilogue.activation == "swiglu":
        scaled = acc.to(tl.float32) * scale
        if N_AXIS == 0:
            pairs = scaled.reshape(2, COLUMNS // 2, ROWS).permute(1, 2, 0)
        else:
            pairs = scaled.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1)
        n = n_start // 2 + tl.expand_dims(tl.arange(0, COLUMNS // 2), 1 - N_AXIS)
        store_result(tl.split(pairs), batch, m, n, M, N // 2, y, strides, epilogue, (1.0, 1.0), preloaded)
    else:
        n = n_start + tl.expand_dims(tl.arange(0, COLUMNS), 1 - N_AXIS)
        store_result(acc, batch, m, n, M, N, y, strides, epilogue, scale, preloaded, residual)

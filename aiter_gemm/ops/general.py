"""`gemm`."""

import torch
from torch import Tensor

from ..core.checks import autocast_type, require_dtype, require_shape, require_tensors, result_type
from ..core.elements import FLOATS
from ..core.operands import Operands
from ..formats.shuffled import is_marked, transposed
from .operation import operation
from .path import run


@operation
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1.0, beta: float = 0.0,
    out: Tensor | None = None, out_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """`alpha * a @ b + beta * c`, summed in fp32 and rounded once.

    Args:
        a, b: `[M, K]` and `[K, N]` in bf16, fp16 or fp32, with any strides. Either may have a batch dimension
            first, and one that has none, or a batch of 1, is broadcast.
        c: `[M, N]`, or a batch of them, in any of those types. It is updated in place and returned, unless there
            is an `out`. With a `beta` of 0 it is not read.
        out: A tensor to write into and return instead.
        out_dtype: The type of a new result; by default that of `a`.
    """
    alpha, beta = float(alpha) if isinstance(alpha, int) else alpha, float(beta) if isinstance(beta, int) else beta
    given = (a, b, None, out_dtype, None, None, None, c if out is None else out, c, None, None, alpha, beta)
    return run(_check, given, (out is None,))


def _check(given: Operands, writes_c: bool) -> Operands:
    a, b, c, target, alpha, beta = given.x, given.w, given.addend, given.out, given.alpha, given.beta
    name, out = ("c", None) if writes_c else ("out", target)
    require_tensors({"a": a, "b": b}, {"c": c, "out": out})
    for factor, value in (("alpha", alpha), ("beta", beta)):
        if not isinstance(value, (float, torch.SymFloat)):
            raise TypeError(f"{factor} is of type {type(value).__name__}; expected a number")
    if c is None and beta != 0:
        raise ValueError(f"beta is {beta:g}, but there is no c; expected 0")
    if is_marked(a) or is_marked(b):
        raise ValueError("a or b is marked is_shuffled; expected plain matrices, or a call of tgemm.mm")
    if target is None:
        a, b = a.to(autocast_type(a) or a.dtype), b.to(autocast_type(b) or b.dtype)
    require_dtype("a", a, FLOATS)
    require_dtype("b", b, (a.dtype,), ", as a has")
    if a.dim() not in (2, 3):
        raise ValueError(f"a has shape {list(a.shape)}; expected [M, K] or [B, M, K]")
    m, k = a.shape[-2:]
    if b.dim() not in (2, 3) or b.shape[-2] != k:
        raise ValueError(
            f"b has shape {list(b.shape)}; expected [{k}, N] or [B, {k}, N] for a of shape {list(a.shape)}"
        )
    n = b.shape[-1]
    batch = _batch({"a": a, "b": b, "c": c, "out": out}, target)
    if c is not None:
        require_dtype("c", c, FLOATS)
        require_shape("c", c, (*c.shape[:-2][:1], m, n))
    if target is not None:
        require_shape(name, target, (*batch, m, n))
    otype = result_type("out_dtype", given.otype, name, target, a.dtype)
    if alpha == 0:  # As in BLAS, the operands are then not read.
        a, b, alpha = a[..., :0], b[..., :0, :], 1.0
    x, w, addend = (
        _broadcast(a, batch),
        transposed(_broadcast(b, batch), b),
        None if c is None or beta == 0 else _broadcast(c, batch),
    )
    return Operands(x, w, None, otype, out=target, addend=addend, alpha=float(alpha), beta=float(beta) if beta else 1.0)


def _batch(tensors: dict[str, Tensor | None], target: Tensor | None) -> tuple[int, ...]:
    """The result's batch dimension, if it has one. A tensor that is written fixes it."""
    counts = {name: each.shape[0] for name, each in tensors.items() if each is not None and each.dim() == 3}
    if target is not None:
        batch = tuple(target.shape[:-2][:1])
    else:
        batch = tuple([count for count in counts.values() if count != 1][:1] or list(counts.values())[:1])
    for name, count in counts.items():
        if count != 1 and (count,) != batch:
            expected = f"{batch[0]} or 1" if batch else "1, as the result is a single matrix"
            raise ValueError(f"{name} has a batch of {count}; expected {expected}")
    return batch


def _broadcast(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    if tensor.shape[:-2] == batch:
        return tensor
    return tensor.expand(*batch, *tensor.shape[-2:]) if batch else tensor[0]

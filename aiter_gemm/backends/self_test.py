"""A small product whose result is exact, for a library or a kernel to prove itself on.

A library can accept an argument and then ignore it, so the product has all the features of the call that is
waiting: its dtypes, majors, batches, bias, addend or residual, relu, factors, scales and weight order.
"""

import torch
from torch import Tensor

from ..core.call import Call, Plan
from ..core.elements import cdiv
from ..core.operands import Operand, Operands
from ..core.transfers import to_device, to_host
from ..formats import format_of
from ..formats.maker import Maker
from ..formats.shuffled import shuffled

_TINY = 32, 256, 512
_SCALES = (4.0, 0.5)
_FACTORS = (2.0, -0.5)


class _InPowersOfTwo(Maker):
    def scales(self, *shape: int, about: float = 0.5) -> Tensor:
        return super().scales(*shape, about=1).log2_().round_().exp2_()


def tiny_like(call: Call) -> Call:
    """Equal for all calls of one kind."""
    return _resized(call, *_TINY)


def small_like(call: Call) -> Call:
    """With all of K and the same ragged edges, but few tiles."""
    m, n, k = call.problem[:3]
    return _resized(call, min(m, 256 + m % 256), min(n, 256 + n % 256), k)


def stand_ins_for(call: Call) -> list[Call]:
    """From `small_like` up to the call's own sizes."""
    small, (m, n, k) = small_like(call), call.problem[:3]
    return list(dict.fromkeys([small, _resized(call, m, small.problem.n, k), _resized(call, m, n, k)]))


def _resized(call: Call, m: int, n: int, k: int) -> Call:
    problem = call.problem._replace(m=m, n=n, k=k, batch=min(call.problem.batch, 2))

    def laid_out(matrix: Operand, rows: int, columns: int, major: str = "k", multiple: int = 16) -> Operand:
        outer, inner = (rows, columns) if major == "k" else (columns, rows)
        stride = cdiv(inner, multiple) * multiple
        strides = (stride, 1) if major == "k" else (1, stride)
        return Operand(matrix.dtype, strides, True, outer * stride * (problem.batch > 1))

    scale_a, scale_b = call.scales[:2]
    if (blocks := problem.blocks) and scale_a and scale_b:
        scale_a, scale_b = (
            laid_out(scale, cdiv(rows, height), cdiv(k, depth), "mn" if height == 1 else "k", 4)
            for scale, rows, height, depth in ((scale_a, m, *blocks[:2]), (scale_b, n, *blocks[2:]))
        )
    added = {name: laid_out(each, m, n) for name in ("addend", "residual") if (each := getattr(call.epilogue, name))}
    return call._replace(
        problem=problem, shape=(problem.batch, m, n), has_out=True, scale_a=scale_a, scale_b=scale_b,
        x=laid_out(call.x, m, k, problem.a_major), w=laid_out(call.w, n, k, problem.b_major), y=laid_out(call.y, m, n),
        epilogue=call.epilogue._replace(**added),  # type: ignore[arg-type]
    )  # fmt: skip


def wrong_elements(call: Call, plan: Plan, reach: int = 1) -> int:
    """Runs the plan on integers up to `reach`, with powers of two for scales, so that every sum is exact in fp32.

    The result's shape is `[batch, M, N]`. Groups are masked, and full.
    """
    generator = torch.Generator().manual_seed(0)
    problem, (m, n, k) = call.problem, call.sizes

    def integers(reach: int, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randint(-reach, reach + 1, shape, generator=generator, dtype=dtype, device="cpu")

    def placed(values: Tensor, operand: Operand) -> Tensor:
        strides = (operand.batch_stride, *operand.strides)[-values.dim() :] if operand.strides else (1,)
        target = torch.empty_strided(values.shape, strides, dtype=operand.dtype, device=call.place)
        return target.copy_(to_device(values.to(operand.dtype), call.place))

    def scaled(values: Tensor, side: int) -> tuple[Tensor, Tensor | None]:
        operand, rows = call.scales[side], values.shape[1]
        if operand is None:
            return values, None
        if not operand.strides:
            return values * _SCALES[side], placed(values.new_full((1,), _SCALES[side]), operand)
        height, depth = problem.blocks[2 * side : 2 * side + 2] if problem.blocks else (1, k)
        scales = 2 ** integers(1, problem.batch, cdiv(rows, height), cdiv(k, depth))
        by_element = scales.repeat_interleave(height, 1)[:, :rows].repeat_interleave(depth, 2)[..., :k]
        scales = scales if call.grouping else scales[0] if problem.blocks else scales[0, :, 0]
        return values * by_element, placed(scales, operand)

    x = integers(reach, problem.batch, m, k)
    left, scale_a = scaled(x, 0)
    scale_b: Tensor | None
    zeros = None
    if problem.is_packed and (stored := format_of(problem)):
        like = x.to(call.x.dtype)
        made = stored.make(_InPowersOfTwo(problem, x.device, 0), Operands(like, like))
        right, w = stored.dequantize(made).float(), made.w
        scale_b, zeros = (
            None if each is None or operand is None else placed(each, operand)
            for each, operand in ((made.scale_b, call.scale_b), (made.zeros, call.zeros))
        )
    else:
        w = integers(reach, problem.batch, n, k)
        right, scale_b = scaled(w, 1)
    alpha, beta = _FACTORS if call.epilogue.has_factors else (1, 1)
    expected = alpha * left @ right.mT

    def added(operand: Operand | None, shape: tuple[int, ...], factor: float) -> Tensor | None:
        if operand is None:
            return None
        expected.add_(values := 4 * integers(7, *shape), alpha=factor)
        return placed(values, operand)

    w = shuffled(w.to(call.w.dtype)) if problem.preshuffled else w
    out = placed(torch.full_like(expected, float("nan")), call.y)
    bias, addend = added(call.epilogue.bias, (n,), 1), added(call.epilogue.addend, call.shape, beta)
    if call.epilogue.activation:  # A library is asked for no other.
        expected.relu_()
    residual = added(call.epilogue.residual, call.shape, 1)
    layout = placed(x.new_full((problem.batch,), m), call.grouping.layout) if call.grouping else None
    x, w = placed(x, call.x), placed(w, call.w)
    operands = Operands(x, w, bias, out.dtype, scale_a, scale_b, None, out, addend, zeros, layout, alpha, beta)
    plan(operands._replace(residual=residual))
    return int((to_host(out) != expected.to(out.dtype)).sum())

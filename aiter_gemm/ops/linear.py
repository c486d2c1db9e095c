"""`tgemm.mm`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..core import checks
from ..core.activations import SWIGLU
from ..core.elements import FLOATS
from ..core.operands import Operands, tensors_of
from ..formats import shuffled
from .operation import checked_operands, operation
from .path import run
from .warmup import Weight, budget_of, sizes_of, warm

# A tuple is quicker to make than an `Operands`. These are the defaults of the fields that `mm` has no argument for.
_UNUSED = Operands._fields[Operands._fields.index("out") + 1 : Operands._fields.index("residual")]
_BETWEEN = tuple(Operands._field_defaults[name] for name in _UNUSED)


@operation
def mm(
    inp: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    otype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    scale_c: Tensor | None = None,
    *,
    out: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`otype(scale_c * (activation(scale_a * scale_b * inp @ weights.T + bias) + residual))`, in fp32 and rounded once.

    Args:
        inp: `[..., K]` in bf16, fp16, fp32, fp8 e4m3 or int8, with any strides.
        weights: `[N, K]` in the same dtype, plain or from `shuffle_weight`; or from `quantized`, for 16-bit inputs.
        bias: `[N]` in bf16, fp16 or fp32.
        otype: The result's dtype; by default that of `out`, or else of `inp`. fp8 results saturate.
        scale_a, scale_b: fp32 tensors on the same device, with one element, or one for each row of their operand.
        scale_c: The same, with one element.
        out: A tensor `[..., N]` to write into and return.
        activation: "relu", "silu", "gelu", "gelu_tanh", or "swiglu". For that, `weights` stack gate then up, and the
            result is `silu(gate) * up`, with N / 2 columns.
        residual: In the result's shape, in bf16, fp16 or fp32. It may be `out`.
    """
    given = inp, weights, bias, otype, scale_a, scale_b, scale_c, out
    if activation is None and residual is None:
        return run(check, given)
    return run(check, (*given, *_BETWEEN, residual, "" if activation is None else activation))


def check(given: Operands) -> Operands:
    checks.require_mm_kinds(given)
    operands = autocast(given)
    operands = operands._replace(otype=checks.require_mm(operands))
    if (
        given.out is not None
        and torch.is_grad_enabled()
        and any(each.requires_grad for each in tensors_of(given).values())
    ):
        raise RuntimeError("out= cannot be used when an argument requires grad; drop it or use torch.no_grad()")
    return shuffled.checked("weights", operands)


def autocast(given: Any) -> Operands:
    """The operands as autocast would hand them to `F.linear`."""
    if (dtype := checks.autocast_type(given.x)) is None:
        return given
    x, w, bias = given[:3]
    if w.dtype != dtype and w.dtype in FLOATS and shuffled.checked("weights", given).format:
        w = shuffled.unshuffled(w)  # The order depends on the size of an element, and the cast copies anyway.
    if w.dtype in FLOATS and not checks.input_types_of(w):
        w = w.to(dtype)
    x, bias = [each.to(dtype) if each is not None and each.dtype in FLOATS else each for each in (x, bias)]
    return given._replace(x=x, w=w, bias=bias)


def warmup(
    weights: Tensor,
    bias: Tensor | None = None,
    otype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    scale_c: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    m: int | Iterable[int] | None = None,
    tune: bool = False,
    budget: float | None = None,
) -> None:
    """Readies `mm` for these arguments and a dense input: at every M, at each up to `m`, or at each in `m`.

    A `scale_a` of more than one element stands for a scale for each row, whatever M is. Of `residual`, only
    the dtype counts.

    Args:
        tune: First time a few candidates for each shape that has no row, and keep the winners in the user's table.
        budget: The most seconds that tuning may take, compilation included. The default is 60.
    """
    weight = weight_of(weights, bias, otype, scale_a, scale_b, scale_c, activation, residual)
    warm([weight], sizes_of("m", m), budget_of(tune, budget))


def weight_of(
    weights: Tensor,
    bias: Tensor | None = None,
    otype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    scale_c: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Weight:
    """The products that `mm` makes of these arguments and a dense input."""
    checks.require_tensors({"weights": weights}, {"scale_a": scale_a, "residual": residual})
    x = torch.zeros((2, weights.shape[-1] if weights.dim() else 0), dtype=weights.dtype, device=weights.device)
    if scale_a is not None and scale_a.numel() != 1:
        scale_a = scale_a.new_ones(2, dtype=torch.float32)
    if residual is not None and weights.dim():
        residual = residual.new_zeros(2, len(weights) // (2 if activation == SWIGLU else 1))
    with torch.no_grad():
        arguments = x, weights, bias, otype, scale_a, scale_b, scale_c
        return Weight.of(checked_operands(mm, *arguments, activation=activation, residual=residual))

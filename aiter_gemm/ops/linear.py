"""`tgemm.mm` and `tgemm.explain`."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..core.torch_internals import compiles_callees, intercepted
from ..dispatch import state
from ..dispatch.select import Explanation
from . import custom_op, eager, shortcut
from .arguments import check_kinds
from .describe import describe
from .direct import PLAIN, is_plain


@shortcut.tried_first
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
) -> Tensor:
    """`otype(scale_c * (scale_a * scale_b * inp @ weights.T + bias))`, summed in fp32 and rounded once.

    Args:
        inp: `[..., K]` in bf16, fp16, fp32, fp8 e4m3 or int8, with any strides.
        weights: `[N, K]` in the same dtype, plain or from `shuffle_weight`.
        bias: `[N]` in bf16, fp16 or fp32.
        otype: The result's dtype; by default that of `out`, or else of `inp`. fp8 results saturate.
        scale_a, scale_b: fp32 tensors on the same device, with one element, or one for each row of their operand.
        scale_c: The same, with one element.
        out: A tensor `[..., N]` to write into and return.
    """
    if not (is_dynamo_compiling() or compiles_callees()) and type(inp) in PLAIN and type(weights) in PLAIN:
        simple = scale_a is scale_b is scale_c is out is None
        if (
            not intercepted(inp, weights, bias, scale_a, scale_b, scale_c)
            and not ((inp.requires_grad or weights.requires_grad) and is_grad_enabled())
            and (bias is None or is_plain(bias))
            and (simple or _are_plain(scale_a, scale_b, scale_c, out))
        ):
            try:
                return eager.run(inp, weights, bias, otype, scale_a, scale_b, scale_c, out, simple)
            except eager.NotInMemory:
                pass
    return custom_op.run(inp, weights, bias, otype, scale_a, scale_b, scale_c, out)


def _are_plain(*tensors: Any) -> bool:
    for tensor in tensors:  # noqa: SIM110  (a generator costs half a microsecond)
        if not (tensor is None or is_plain(tensor)):
            return False
    return True


def explain(
    inp: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    otype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    scale_c: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> Explanation:
    """How `mm` would serve these arguments. It may compile a kernel or start a library, but computes nothing."""
    check_kinds(inp, weights, bias, otype, scale_a, scale_b, scale_c, out)
    inp, weights, bias = custom_op.autocast(inp, weights, bias)
    return state.select(describe(inp, weights, bias, otype, scale_a, scale_b, scale_c, out)).explanation()

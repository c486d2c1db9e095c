"""What a patched layer computes: `tgemm.mm` where that can improve on `F.linear`, and else `F.linear` itself."""

from typing import Any

import torch
from torch import Tensor, strided
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear as torch_linear

from ...core.elements import FLOATS
from ...core.torch_internals import compiles_callees, is_transformed
from ...ops import shortcut
from ...ops.bypass import judge, verdicts
from ...ops.direct import PLAIN
from ...ops.linear import mm


def linear_forward(self: Any, input: Tensor) -> Tensor:
    weights, bias = self.weight, self.bias
    if not is_dynamo_compiling() and type(input) is Tensor:
        key = getattr(self, "in_features", 0), weights.numel(), input.numel()  # quicker to read than any shape
        is_for_torch = verdicts.get(key)
        if is_for_torch is None and not compiles_callees():
            is_for_torch = judge(key, weights)
        if (
            is_for_torch
            and not getattr(weights, "is_shuffled", False)
            # For other inputs torch rounds the product before it adds the bias.
            and (bias is None or (input.layout is strided and input.is_contiguous()))
        ):
            return torch_linear(input, weights, bias)
    return linear(input, weights, bias)


def conv1d_forward(self: Any, x: Tensor) -> Tensor:
    return linear(x, self.weight.t(), self.bias)


# Pickle finds a bound method by its name.
linear_forward.__name__ = conv1d_forward.__name__ = "forward"


@shortcut.tried_first  # Only what `mm` has served has an entry, so a call that finds one needs none of these tests.
def linear(x: Any, weights: Any, bias: Any, *unused: None, out: None = None) -> Tensor:
    # `why_not_routed` has the same tests of the weights. They are written out here to save host time.
    if (
        type(x) in PLAIN
        and type(weights) in PLAIN
        and (bias is None or type(bias) in PLAIN)
        and weights.dtype in FLOATS
        and (weights.is_cuda or weights.is_cpu)
        and x.layout is weights.layout is strided
        and not x.is_nested
        and not is_transformed(x, weights, bias)
    ):
        return mm(x, weights, bias)
    return torch_linear(x, weights, bias)


def why_not_routed(weights: Any) -> str | None:
    """Why a patched layer with these weights would call `F.linear`."""
    if weights is None:  # They are computed for each call, so only then can it be known.
        return None
    if type(weights) not in PLAIN:
        held = f"of type {type(weights).__name__}"
    elif weights.dtype not in FLOATS or weights.layout is not torch.strided:
        held = str(weights.layout if weights.dtype in FLOATS else weights.dtype)
    elif not (weights.is_cuda or weights.is_cpu):
        held = f"on {weights.device.type}"
    else:
        return None
    return f"for as long as the weights are {held}"

"""What a routed layer computes. Each product takes the call path's `run`, so that a trial can see what it is given."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.activations import SWIGLU
from ...core.operands import Operands
from ...formats.lowbit.tensor import QuantizedTensor
from ...ops.linear import check as check_mm
from ..aiter.a8w8 import by_blocks

Run = Callable[..., Tensor]


def gating(run: Run) -> Run:
    """With this in place of `run`, a product ends in SwiGLU."""
    return functools.partial(_run_gated, run)


def _run_gated(run: Run, check: Any, given: tuple[Any, ...], flags: tuple[Any, ...] = ()) -> Tensor:
    return run(_check_gated, given, (check, *flags))


def _check_gated(given: Operands, check: Any, *flags: Any) -> Operands:
    return check(given, *flags)._replace(activation=SWIGLU)  # type: ignore[no-any-return]


def unquantized(run: Run, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return run(check_mm, (x, layer.weight.detach(), _plain(bias)))


def scaled(
    run: Run, x: Tensor, weights: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """fp8, with a scale for each tensor or each row. Both engines hold these weights as `[K, N]`."""
    return run(check_mm, (x, weights.detach().t(), _plain(bias), dtype, x_scale.detach(), w_scale.detach()))


def block_scaled(run: Run, x: Tensor, weights: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype) -> Tensor:
    return run(by_blocks, (x, weights.detach(), None, dtype, x_scale, w_scale.detach()), (False,))


def repacked(run: Run, name: str, form: tuple[Any, ...], layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """The layer holds the bytes of a quantized weight, as the engines compile and reload only plain parameters."""
    return run(_check_repacked, (x, getattr(layer, name).detach(), _plain(bias)), form)


def _check_repacked(given: Operands, format: str, n: int, k: int, shape: tuple[int, ...]) -> Operands:
    why = ", as it has once the engine has finished an update of the weights"
    checks.require_shape("the layer's weight", given.w, shape, why)
    checks.require_dtype("x", given.x, QuantizedTensor.input_types)
    checks.require_shape("x", given.x, (*given.x.shape[:-1], k))
    checks.require_bias(given.bias, n)
    return given._replace(otype=given.x.dtype, format=format)


def _plain(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.detach()

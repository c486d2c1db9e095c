"""The signatures in `aiter.ops.triton` of products that aiter also has under the same names elsewhere.

`y` or `YQ` is a tensor to write into and return, and `dtype` is then not read. `config`, `kernel_type`, `backend` and
`splitK` choose among aiter's kernels, and are ignored. So is `skip_reduce`: the result is always whole, as aiter's is
where it does not split K.
"""

from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.operands import Operands
from ...formats import shuffled
from ...ops.operation import operation
from ...ops.path import run
from . import a8w8, batched

_NAMES = "x", "w", "y"


@operation
def gemm_a16w16(
    x: Tensor, w: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None, config: Any = None, activation: str | None = None, skip_reduce: bool | None = False,
    kernel_type: str = "bandwidth_bound", backend: str | None = None,
) -> Tensor:  # fmt: skip
    """`x @ w.T + bias`. As in aiter, the result is bf16 by default even for fp16 operands."""
    if activation:
        raise ValueError(f"activation is {activation!r}, but no product here has one; apply it to the result")
    return run(_of_floats, (x, w, bias, dtype if y is None else None, None, None, None, y))


@operation
def gemm_a8w8(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None = None,
    dtype: torch.dtype | None = torch.bfloat16, y: Tensor | None = None, config: Any = None,
    skip_reduce: bool | None = False, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """As `aiter_gemm.gemm_a8w8`."""
    return run(a8w8.by_rows, (x, w, bias, dtype if y is None else None, x_scale, w_scale, None, y), (False, _NAMES))


@operation
def gemm_a8w8_blockscale(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None, config: Any = None, skip_reduce: bool | None = False,
    kernel_type: str = "bandwidth_bound", backend: str | None = None,
) -> Tensor:  # fmt: skip
    """As `aiter_gemm.gemm_a8w8_blockscale`."""
    return run(a8w8.by_blocks, (x, w, None, dtype if y is None else None, x_scale, w_scale, None, y), (False, _NAMES))


@operation
def gemm_a8w8_blockscale_preshuffle(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None, config: Any = None, skip_reduce: bool | None = False,
    is_x_scale_tranposed: bool | None = True, kernel_type: str = "bandwidth_bound", backend: str | None = None,
) -> Tensor:  # fmt: skip
    """As `gemm_a8w8_blockscale_bpreshuffle`, with the weights viewed as `[N / 16, 16 * K]`.

    Without `is_x_scale_tranposed`, which is aiter's spelling, `x_scale` is read by its strides.
    """
    given = (x, w, None, dtype if y is None else None, x_scale, w_scale, None, y)
    return run(_folded, given, (bool(is_x_scale_tranposed),))


@operation
def batched_gemm_bf16(
    XQ: Tensor, WQ: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = torch.bfloat16,
    splitK: int | None = None, YQ: Tensor | None = None, config: Any = None, kernel_type: str = "bandwidth_bound",
    backend: str | None = None,
) -> Tensor:  # fmt: skip
    """As `aiter_gemm.batched_gemm_bf16`."""
    return run(batched.of_halves, (XQ, WQ, bias, dtype if YQ is None else None, None, None, None, YQ), ("YQ",))


@operation
def batched_gemm_a8w8(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None = None,
    dtype: torch.dtype | None = torch.bfloat16, splitK: int | None = None, YQ: Tensor | None = None, config: Any = None,
) -> Tensor:  # fmt: skip
    """As `aiter_gemm.batched_gemm_a8w8`."""
    return run(batched.by_rows, (XQ, WQ, bias, dtype if YQ is None else None, x_scale, w_scale, None, YQ), ("YQ",))


def _of_floats(given: Any) -> Operands:
    x, w, bias, y = given.x, given.w, given.bias, given.out
    checks.require_tensors({"x": x, "w": w}, {"bias": bias, "y": y})
    checks.require_dtype("x", x, checks.FLOATS)
    checks.require_linear("x", x, "w", w)
    checks.require_bias(bias, w.shape[0])
    if y is not None:
        checks.require_shape("y", y, (*x.shape[:-1], w.shape[0]))
    return shuffled.checked("w", given._replace(otype=checks.result_type("dtype", given.otype, "y", y, torch.bfloat16)))


def _folded(given: Any, by_columns: bool) -> Operands:
    checks.require_tensors({"x": given.x, "w": given.w})
    checks.require_rank("x", given.x, (2,), "[M, K]")
    return a8w8.by_blocks(given._replace(w=shuffled.unfolded("w", given.w, given.x.shape[1])), True, _NAMES, by_columns)

"""A cast to fp8 with a scale for each row. The rule is `backends.passes.row_casts`'s."""

import triton
import triton.language as tl

from ...core.device import Device
from ...core.operands import Operand
from ..launching.launch import INTERPRETED, Launch, pass_launch
from .casts import _e4m3_codes


@triton.jit
def _cast_rows(
    x: tl.tensor, given: tl.tensor, y: tl.tensor, scales: tl.tensor, width: tl.tensor, strides: tl.tuple,
    RULE: tl.constexpr, LEAST: tl.constexpr, BLOCK: tl.constexpr, IS_NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    source = x + row * strides[0]
    if RULE == "fixed":
        scale = tl.load(given + row * strides[2]).to(tl.float32)
    else:
        peaks = tl.zeros((BLOCK,), tl.int32)  # As integers, magnitudes keep their order, and NaN is the largest.
        for start in range(0, width, BLOCK):
            c = start + tl.arange(0, BLOCK)
            values = tl.load(source + c.to(tl.int64) * strides[1], c < width, 0.0).to(tl.float32)
            peaks = tl.maximum(peaks, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        peak = tl.max(peaks).to(tl.float32, bitcast=True)
        if RULE == "bounded":
            bound = tl.load(given + row * strides[2]).to(tl.float32)
            peak = tl.where(peak > bound, bound, peak)
        scale = tl.div_rn(peak, 448.0)
        scale = tl.where(scale < LEAST, LEAST, scale)
    tl.store(scales + row, scale)
    for start in range(0, width, BLOCK):
        c = start + tl.arange(0, BLOCK)
        values = tl.div_rn(tl.load(source + c.to(tl.int64) * strides[1], c < width, 0.0).to(tl.float32), scale)
        values = tl.where(values > 448.0, 448.0, tl.where(values < -448.0, -448.0, values))
        tl.store(y + row * width + c, _e4m3_codes(values, IS_NATIVE), c < width)


def cast(
    x: Operand, given: Operand, y: Operand, scales: Operand,
    rows: int, width: int, rule: str, least: float, device: Device,
) -> Launch:  # fmt: skip
    """`y` is dense, and in bytes."""
    tensors = {"x": x, "given": given, "y": y, "scales": scales}
    return pass_launch(
        _cast_rows, rows, 8, tensors, {"width": width, "strides": (*x.strides, given.strides[0])},
        RULE=rule, LEAST=least, BLOCK=4096, IS_NATIVE=device.generation >= 90 and not INTERPRETED,
    )  # fmt: skip

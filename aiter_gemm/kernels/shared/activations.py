"""The activations in fp32. They use no library of the vendor's, whose rounding an option could change."""

import triton
import triton.language as tl


@triton.jit
def _times_sigmoid(x: tl.tensor, of: tl.tensor) -> tl.tensor:
    return x / (1.0 + tl.exp2(of * -1.4426950408889634))


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    """By Abramowitz and Stegun's 26.2.17, which gives the normal distribution's tail to 7.5e-8."""
    t = 1.0 / (1.0 + 0.2316419 * tl.abs(x))
    series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    tail = series * 0.3989422804014327 * tl.exp2(x * x * -0.7213475204444817)
    return x * tl.where(x < 0, tail, 1.0 - tail)


@triton.jit
def activated(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """For "swiglu", the gate's part."""
    if NAME == "relu":
        x = tl.where(x < 0, 0.0, x)  # NaN passes through.
    elif NAME == "gelu":
        x = _gelu(x)
    elif NAME == "gelu_tanh":
        x = _times_sigmoid(x, 1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        x = _times_sigmoid(x, x)
    return x

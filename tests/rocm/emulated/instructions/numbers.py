"""The narrow floating-point formats, each as the values of all its codes."""

import numpy as np


def _values(exponent_bits, fraction_bits, bias):
    codes = np.arange(2 << exponent_bits + fraction_bits)
    fraction, exponent = codes % 2**fraction_bits / 2**fraction_bits, (codes >> fraction_bits) % 2**exponent_bits
    sizes = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - bias), fraction * 2.0 ** (1 - bias))
    return np.where(codes < len(codes) // 2, sizes, -sizes)


OCP, FNUZ, FP4 = _values(4, 3, 7), _values(4, 3, 8), _values(2, 1, 1)
OCP[[0x7F, 0xFF]] = FNUZ[0x80] = np.nan


def fp8_of(arch):
    """What "fp8" in an instruction's name means there."""
    return FNUZ if arch.startswith("gfx94") else OCP


def decoded(rows, kind, arch):
    """Rows of bytes as rows of fp64 values. `kind` is the type's name in an instruction."""
    if kind == "fp8":
        return fp8_of(arch)[rows]
    if kind == "fp4":
        return FP4[np.stack((rows & 15, rows >> 4), -1).reshape(len(rows), -1)]
    if kind == "bf16":
        return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return rows.view({"f32": np.float32, "f16": np.float16, "i8": np.int8, "u8": np.uint8}[kind]).astype(np.float64)


def fp8_codes(values, table, saturates):
    """Rounded to nearest even. What is too large becomes NaN, unless it is finite and saturates."""
    sizes = table[:128][np.isfinite(table[:128])]
    largest = len(sizes) - 1
    steps = np.append(sizes, 2 * sizes[-1] - sizes[-2])
    middles = (steps[:-1] + steps[1:]) / 2
    below, above = (middles.searchsorted(np.abs(values), side) for side in ("left", "right"))
    codes = np.where(below % 2, above, below)
    is_nan = ~np.isfinite(values) | ((codes > largest) & (not saturates))
    codes, sign = np.minimum(codes, largest), np.signbit(values) << 7
    if table is FNUZ:  # It has one zero, and its NaN is where the other would be.
        return np.where(is_nan, 0x80, codes | sign * (codes > 0)).astype(np.uint32)
    return (np.where(is_nan, 0x7F, codes) | sign).astype(np.uint32)


def bf16_codes(values):
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), bits >> 16 | 0x40, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def fused(a, b, c):
    """`a * b + c` of fp32 values, in fp64 and rounded to odd, so that narrowing it rounds as if for the first time."""
    product, c = a.astype(np.float64) * b, c.astype(np.float64)
    total = product + c
    part = total - product
    lost = (product - (total - part)) + (c - part)
    must_move = np.isfinite(total) & (lost != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(must_move, np.nextafter(total, np.copysign(np.inf, lost)), total)

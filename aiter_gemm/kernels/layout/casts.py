"""Casts to fp8 and fp4 with a scale for each block, and back from fp4. The rules are `backends.passes.casts`'s."""

import math

import triton
import triton.language as tl

from ...core.device import Device
from ...core.errors import Declined
from ...core.operands import Operand
from ..launching.launch import INTERPRETED, Launch, Varying, pass_launch
from ..shared.arguments import Scaling
from ..shared.block_scales import fp4_as_fp16, load_block_scales


@triton.jit
def _e4m3_codes(values: tl.tensor, IS_NATIVE: tl.constexpr) -> tl.tensor:
    """Rounds to nearest, ties to even. The values are within the format's range, or NaN."""
    if IS_NATIVE:
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        bits = values.to(tl.int32, bitcast=True)
        size = bits & 0x7FFFFFFF
        normal = (size + 0x7FFFF + (size >> 20 & 1) >> 20) - (120 << 3)
        # Beside 2**14, an fp32's last place is the step between the format's subnormal numbers.
        subnormal = (tl.abs(values) + 16384.0).to(tl.int32, bitcast=True) & 15
        codes = (tl.where(size < 121 << 23, subnormal, tl.minimum(normal, 127)) | bits >> 24 & 128).to(tl.uint8)
    return codes


@triton.jit
def _ramp(values: tl.tensor, slope: tl.constexpr, offset: tl.constexpr) -> tl.tensor:
    """A straight line, cut off at 0 and 1. NaN gives 0."""
    terms = [values, tl.full((), slope, tl.float32), tl.full((), offset, tl.float32)]
    return tl.inline_asm_elementwise("fma.rn.sat.f32 $0, $1, $2, $3;", "=f,f,f,f", terms, tl.float32, True, 1)


@triton.jit
def _fp4_codes(values: tl.tensor, IS_NATIVE: tl.constexpr) -> tl.tensor:
    """Each code plus 2**23, in fp32. Rounds to nearest, ties toward zero.

    The code rises along three straight lines, and adding 2**23 rounds each to an integer.
    """
    JUST_UNDER: tl.constexpr = 1 - 2.0**-24  # It takes a tie below its threshold, and nothing larger.
    size = tl.abs(values)
    if IS_NATIVE:
        code = tl.fma(_ramp(size, 0.5, 0), 4 * JUST_UNDER, 8388608.0)
        code = tl.fma(_ramp(size, 0.5, -1), 2 * JUST_UNDER, code)
        code = tl.fma(_ramp(size, 0.5, -2), JUST_UNDER, code)
        code += 8 * _ramp(values, -(2.0**26), -(2.0**24))
    else:
        size = tl.where(values == values, tl.minimum(size, 6.0), 0.0)
        # Here the product is rounded, which could land on a tie. Being odd rules that out.
        size = ((size * JUST_UNDER).to(tl.int32, bitcast=True) | 1).to(tl.float32, bitcast=True)
        code = tl.minimum(tl.minimum(size * 2 + 8388608.0, size + 8388610.0), size * 0.5 + 8388612.0)
        code = tl.where(values < -0.25, code + 8, code)
    return code


@triton.jit(do_not_specialize=["rows"])
def _cast(
    x: tl.tensor, y: tl.tensor, scales: tl.tensor, rows: tl.tensor, columns: tl.tensor, strides: tl.tuple,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    FP4: tl.constexpr, UE8M0: tl.constexpr, IS_NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    """A tile holds whole blocks of `HEIGHT` by `WIDTH`. Scales that go to bytes are packed UE8M0."""
    DOWN: tl.constexpr = BLOCK_R // HEIGHT
    ACROSS: tl.constexpr = BLOCK_C // WIDTH
    c_tiles = tl.cdiv(columns, BLOCK_C)
    r_tile, c_tile = tl.program_id(0) // c_tiles, tl.program_id(0) % c_tiles
    r = (r_tile * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]).to(tl.int64)
    c = c_tile * BLOCK_C + tl.arange(0, BLOCK_C)
    if WIDTH == 1:
        c = tl.max_contiguous(c, 8)  # A thread divides for each of its columns, so it should have few.
    c = c[None, :]
    inside = (r < rows) & (c < columns)
    values = tl.load(x + r * strides[0] + c.to(tl.int64) * strides[1], inside, 0.0).to(tl.float32)
    values = values.reshape(DOWN, HEIGHT, ACROSS, WIDTH)

    # As integers, magnitudes keep their order, and NaN is the largest.
    peak = tl.max(tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 3), 1).to(tl.float32, bitcast=True)
    peak = tl.where(peak < 1e-4, 1e-4, peak)
    if UE8M0:
        # The largest values are 1.5 * 2**2 and 1.75 * 2**8. A peak's mantissa carries if it is above theirs.
        bits = peak.to(tl.int32, bitcast=True)
        exponent = (bits + 0x3FFFFF >> 23) - 2 if FP4 else (bits + 0x1FFFFF >> 23) - 8
        exponent = tl.where(bits < 255 << 23, exponent, 254)
        scale = (exponent << 23).to(tl.float32, bitcast=True)
        factor = tl.maximum(254 - exponent << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        scale = tl.div_rn(peak, 6.0 if FP4 else 448.0)
        factor = tl.div_rn(1.0, scale)
    values = (values * factor[:, None, :, None]).reshape(BLOCK_R, BLOCK_C)

    if FP4:
        low, high = tl.split(_fp4_codes(values, IS_NATIVE).reshape(BLOCK_R, BLOCK_C // 2, 2))
        pair = c_tile * (BLOCK_C // 2) + tl.arange(0, BLOCK_C // 2)[None, :]
        both = ((high - 8388608.0) * 16 + low).to(tl.int32, bitcast=True)
        tl.store(y + r * strides[2] + pair, both.to(tl.uint8), (r < rows) & (pair < strides[2]))
    else:
        if UE8M0:
            values += values * 0.0  # An infinity has kept a finite scale, and must not saturate.
        tl.store(y + r * strides[2] + c, _e4m3_codes(values, IS_NATIVE), inside)
    block_r = (r_tile * DOWN + tl.arange(0, DOWN)[:, None]).to(tl.int64)
    block_c = c_tile * ACROSS + tl.arange(0, ACROSS)[None, :]
    tl.store(
        scales + block_r * strides[3] + block_c.to(tl.int64) * strides[4],
        exponent.to(tl.uint8) if scales.dtype.element_ty.is_uint8() else scale,
        (block_r * HEIGHT < rows) & (block_c * WIDTH < columns),
    )


@triton.jit(do_not_specialize=["rows"])
def _from_fp4(
    x: tl.tensor, scales: tl.tensor, y: tl.tensor, rows: tl.tensor, pairs: tl.tensor, strides: tl.tuple,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr, SCALING: tl.constexpr,
) -> None:  # fmt: skip
    RUN: tl.constexpr = SCALING.stretch
    c_tiles = tl.cdiv(2 * pairs, BLOCK_C)
    r = (tl.program_id(0) // c_tiles * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]).to(tl.int64)
    start = tl.program_id(0) % c_tiles * BLOCK_C
    pair = start // 2 + tl.arange(0, BLOCK_C // 2)[None, :]
    codes = tl.load(x + r * strides[0] + pair.to(tl.int64) * strides[1], (r < rows) & (pair < pairs))
    values = tl.interleave(fp4_as_fp16(codes), fp4_as_fp16(codes >> 4)).to(tl.float32) + 0.0  # Code 8 is +0.
    runs = start + RUN * tl.arange(0, BLOCK_C // RUN)[None, :]
    factors = load_block_scales(scales, r, rows, strides[2], runs, 2 * pairs, strides[3], SCALING)
    values = (values.reshape(BLOCK_R, BLOCK_C // RUN, RUN) * factors[:, :, None]).reshape(BLOCK_R, BLOCK_C)
    c = start + tl.arange(0, BLOCK_C)[None, :]
    tl.store(y + r * (2 * pairs) + c, values, (r < rows) & (c < 2 * pairs))


def _tile(height: int, width: int, to_fp4: bool) -> tuple[int, int, int]:
    """Rows, columns and warps."""
    if height == 1:
        return 8, max(width, 1024 if to_fp4 else 512), 4
    return (max(height, 32), 64, 2) if width == 1 else (max(height, 32), 128, 8)


def cast(
    x: Operand, y: Operand, scales: Operand, rows: int, columns: int, height: int, width: int,
    to_fp4: bool, ue8m0: bool, device: Device, by_columns: bool,
) -> Launch:  # fmt: skip
    """`y` and `scales` are dense, the latter perhaps `by_columns`. `y` is in bytes."""
    if height & (height - 1) or width & (width - 1) or height > 128 or height * width > 128 * 128:
        raise Declined("blocks must be powers of two that fit in a tile")
    block_r, block_c, warps = _tile(height, width, to_fp4)
    blocks = triton.cdiv(rows, block_r) * triton.cdiv(columns, block_c)
    of_scales = (1, Varying(triton.cdiv(rows, height))) if by_columns else (triton.cdiv(columns, width), 1)
    strides = *x.strides, columns // 2 if to_fp4 else columns, *of_scales
    sizes = {"rows": rows, "columns": columns, "strides": strides}
    return pass_launch(
        _cast, blocks, warps, {"x": x, "y": y, "scales": scales}, sizes,
        BLOCK_R=block_r, BLOCK_C=block_c, HEIGHT=height, WIDTH=width, FP4=to_fp4, UE8M0=ue8m0,
        IS_NATIVE=device.generation >= 90 and not INTERPRETED,
    )  # fmt: skip


def from_fp4(x: Operand, scales: Operand, y: Operand, rows: int, pairs: int, width: int) -> Launch:
    block_r, block_c, warps = 4, 512, 4
    blocks = triton.cdiv(rows, block_r) * triton.cdiv(2 * pairs, block_c)
    tensors = {"x": x, "scales": scales, "y": y}
    sizes = {"rows": rows, "pairs": pairs, "strides": (*x.strides, *scales.strides)}
    scaling = Scaling(1, width, math.gcd(width, block_c), "k_pairs", "fp4", 1)
    return pass_launch(_from_fp4, blocks, warps, tensors, sizes, BLOCK_R=block_r, BLOCK_C=block_c, SCALING=scaling)

import numpy as np
import pytest

from ..assembly import VCC
from .bench import bench, bits, run, turn_on

JUNK = 0x12340000
ONE_AND_A_HALF, MINUS_TWO = 0x3E00, 0xC000


@pytest.mark.parametrize(("name", "a", "b", "expected"), [
    ("add_u16", 0xFFFF, 3, 2), ("sub_u16", 1, 2, 0xFFFF), ("subrev_u16", 1, 3, 2), ("mul_lo_u16", 0x101, 0x101, 0x201),
    ("lshlrev_b16", 17, 0x8001, 2), ("lshrrev_b16", 4, 0x8010, 0x801), ("ashrrev_i16", 4, 0x8010, 0xF801),
    ("max_i16", 0xFFFF, 1, 1), ("max_u16", 0xFFFF, 1, 0xFFFF), ("min_i16", 0xFFFF, 1, 0xFFFF),
    ("min_u16", 0xFFFF, 1, 1), ("mul_f16", 1, 0x4000, 2),
    ("mul_f16", ONE_AND_A_HALF, MINUS_TWO, 0xC200), ("add_f16", ONE_AND_A_HALF, MINUS_TWO, 0xB800),
    ("sub_f16", ONE_AND_A_HALF, MINUS_TWO, 0x4300), ("max_f16", 0x7E00, MINUS_TWO, MINUS_TWO),
])  # fmt: skip
def test_16_bits_are_the_lower_half_of_any_register(name, a, b, expected):
    wave = bench()
    wave.v[130], wave.v[201] = JUNK | a, JUNK | b
    run(wave, f"v_{name}_e32 v140, v130, v201")
    assert (wave.v[140] == expected).all()


@pytest.mark.parametrize(("text", "given", "expected"), [
    ("v_mul_f16_e64 v0, 0.5, -|v200|", ONE_AND_A_HALF, 0xBA00),
    ("v_cvt_f32_f16_e32 v0, v200", JUNK | MINUS_TWO, 0xC0000000),
    ("v_cvt_f16_f32_e32 v0, v200", 0x3F803000, 0x3C02),  # a tie
    ("v_cvt_f16_f32_e32 v0, v200", 0x4F000000, 0x7C00),
    ("v_cvt_f16_i16_e32 v0, v200", JUNK | 0xFFFE, MINUS_TWO),
    ("v_cvt_f16_u16_e32 v0, v200", JUNK | 2, 0x4000),
])  # fmt: skip
def test_constants_modifiers_and_conversions_of_16_bits(text, given, expected):
    wave = bench()
    wave.v[200] = given
    run(wave, text)
    assert (wave.v[0] == expected).all()


@pytest.mark.parametrize(("name", "expected"), [
    ("eq_u16", "010"), ("ne_u16", "101"), ("lt_u16", "001"), ("lt_i16", "000"), ("le_i16", "010"), ("gt_i16", "101"),
    ("ge_u16", "110"),
])  # fmt: skip
def test_comparisons_of_16_bits_clear_the_lanes_that_are_off(name, expected):
    wave = bench()
    wave.v[200, :3] = JUNK | 4, JUNK | 5, JUNK | 0xFFFF
    turn_on(wave, wave.lane < 3)
    run(wave, f"v_cmp_{name}_e32 vcc, 5, v200")
    assert list(wave.mask(VCC)) == [each == "1" for each in expected.ljust(64, "0")]


@pytest.mark.parametrize(("name", "a", "b", "expected"), [
    ("add_u32", 2**32 - 1, 3, 2), ("add_nc_u32", 1, 2, 3), ("sub_u32", 1, 2, 2**32 - 1), ("max_i32", 2**32 - 1, 1, 1),
    ("min_i32", 2**32 - 1, 1, 2**32 - 1), ("max_u32", 2**32 - 1, 1, 2**32 - 1), ("and_b32", 6, 3, 2),
    ("xor_b32", 6, 3, 5), ("max_f32", *bits([np.nan, -2, -2])), ("max_num_f32", *bits([1, -2, 1])),
    ("or_b32", 6, 3, 7), ("mul_f32", *bits([1.5, -2, -3])),
])  # fmt: skip
def test_dpp_moves_only_the_first_source(name, a, b, expected):
    wave = bench()
    wave.v[1, 1], wave.v[2, 0] = a, b
    run(wave, f"v_{name}_dpp v0, v1, v2 row_shl:1 row_mask:0xf bank_mask:0xf")
    assert wave.v[0, 0] == expected


@pytest.mark.parametrize(("name", "expected"), [("add3_u32", 9), ("or3_b32", -1), ("max3_i32", 7), ("min3_i32", -2)])
def test_dpp_with_three_sources(name, expected):
    wave = bench("gfx1201")
    wave.v[1, 1], wave.s[0], wave.v[2, 0] = 7, 2**32 - 2, 4
    run(wave, f"v_{name}_e64_dpp v0, v1, s0, v2 row_xmask:1 row_mask:0xf bank_mask:0xf")
    assert wave.v[0].view(np.int32)[0] == expected


@pytest.mark.parametrize("text", ["v_fma_f32 v0, v1, v2, v0", "v_fmac_f32_e32 v0, v1, v2"])
def test_a_fused_product_is_rounded_once(text):
    wave, step = bench(), 2.0**-23
    # The first is what an unfused product loses. The second is just short of a tie, and a tie once rounded to fp64.
    wave.v[1, :2], wave.v[2, :2] = bits([1 + step, 1 + step]), bits([1 + step, (1 - step) * step / 2])
    wave.v[0, :2] = bits([-1 - 2 * step, 1 + step])
    run(wave, text)
    assert list(wave.v[0, :2].view(np.float32)) == [step**2, 1 + step]


@pytest.mark.parametrize("text", ["v_mad_f32 v0, v1, v2, v0", "v_mac_f32_e32 v0, v1, v2"])
def test_an_unfused_product_is_rounded_twice_and_flushed(text):
    wave, step = bench("gfx90a"), 2.0**-23
    wave.v[:3, :3] = bits([[-1 - 2 * step, 1, 0], [1 + step, 2, 1e-40], [1 + step, 3, 1e30]])
    run(wave, text)
    assert list(wave.v[0, :3].view(np.float32)) == [0, 7, 0]


@pytest.mark.parametrize(("text", "expected"), [
    ("v_dot2_bf16_bf16 v0, v1, v2, 0", 0x123440C0), ("v_dot2_bf16_bf16 v0, v1, v2, v1 op_sel:[0,0,1,1]", 0x41105678),
    ("v_dot2_bf16_bf16 v0.h, v1, v2, v1.l", 0x40F05678),
])  # fmt: skip
def test_a_dot_product_in_bf16(text, expected):
    wave = bench("gfx1201")
    wave.v[0], wave.v[1], wave.v[2] = 0x12345678, 0x40403FC0, 0x4040C000  # 1.5 * -2 + 3 * 3
    run(wave, text)
    assert (wave.v[0] == expected).all()

import numpy as np
import pytest
import torch

from .bench import bench, bits, run

FP8 = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn, "gfx1201": torch.float8_e4m3fn}


def all_values(arch):
    return torch.arange(256).to(torch.uint8).view(FP8[arch]).float()


@pytest.mark.parametrize(("arch", "text", "taken", "scale", "dtype"), [
    ("gfx942", "v_cvt_pk_f32_fp8_e32 v[0:1], v2", [0, 1], 1, torch.float32),
    ("gfx942", "v_cvt_pk_f32_fp8_sdwa v[0:1], v2 src0_sel:WORD_1", [2, 3], 1, torch.float32),
    ("gfx942", "v_cvt_f32_fp8_sdwa v0, v2 src0_sel:BYTE_3", [3], 1, torch.float32),
    ("gfx950", "v_cvt_f32_fp8_e32 v0, v2", [0], 1, torch.float32),
    ("gfx950", "v_cvt_scalef32_pk_f32_fp8 v[0:1], v2, 4.0 op_sel:[1,0,0]", [2, 3], 4, torch.float32),
    ("gfx950", "v_cvt_scalef32_pk_f16_fp8 v0, v2, 0.5", [0, 1], 0.5, torch.float16),
    ("gfx950", "v_cvt_scalef32_pk_bf16_fp8 v0, v2, 1.0", [0, 1], 1, torch.bfloat16),
    ("gfx1201", "v_cvt_f32_fp8_e64 v0, v2 byte_sel:2", [2], 1, torch.float32),
    ("gfx1201", "v_cvt_pk_f32_fp8_e64 v[0:1], v2 op_sel:[1,0]", [2, 3], 1, torch.float32),
])  # fmt: skip
def test_every_code_of_fp8_is_widened(arch, text, taken, scale, dtype):
    wave = bench(arch)
    for first in range(0, 256, wave.lanes):
        codes = (first + wave.lane[:, None] + [0, 7, 14, 21]) % 256
        wave.v[2] = codes.astype(np.uint8).view(np.uint32)[:, 0]
        run(wave, text)
        result = torch.from_numpy(wave.v[:2].T.copy()).view(dtype)[:, : len(taken)]
        expected = (all_values(arch)[codes[:, taken]] * scale).to(dtype)
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("arch", "text", "half", "scale"), [
    ("gfx942", "v_cvt_pk_fp8_f32 v0, v1, -v2", 0, 1),
    ("gfx942", "v_cvt_pk_fp8_f32 v0, v1, -v2 op_sel:[0,0,1]", 1, 1),
    ("gfx950", "v_cvt_pk_fp8_f32 v0, v1, -v2", 0, 1),
    ("gfx950", "v_cvt_scalef32_pk_fp8_f32 v0, v1, -v2, 2.0 op_sel:[0,0,0,1]", 1, 2),
])  # fmt: skip
def test_narrowing_to_fp8_rounds_to_even(arch, text, half, scale):
    wave, exact = bench(arch), all_values(arch)[:127]
    middles = (exact[:-1] + exact[1:]) / 2
    values = torch.cat([exact, middles, middles.nextafter(exact[1:]), middles.nextafter(exact[:-1]), exact[:7]])
    for part in values.view(-1, 64):
        wave.v[1] = wave.v[2] = bits(part.numpy() * scale)
        before = run(wave, text)
        result = wave.v[0].view(np.uint16).reshape(-1, 2)
        assert (result[:, half] == torch.stack((part, -part), 1).to(FP8[arch]).view(torch.uint16)[:, 0].numpy()).all()
        assert (result[:, 1 - half] == before[0].view(np.uint16)[1 - half :: 2]).all()


@pytest.mark.parametrize(("arch", "plain", "saturated"), [
    ("gfx942", [0x80, 0x80, 0x80, 0x80], [0x7F, 0xFF, 0x80, 0x80]),
    ("gfx950", [0x7F, 0xFF, 0x7F, 0x7F], [0x7E, 0xFE, 0x7F, 0x7F]),
])  # fmt: skip
def test_what_is_too_large_for_fp8_is_nan_until_the_mode_says_to_saturate(arch, plain, saturated):
    wave = bench(arch)
    wave.v[1, :4] = bits([500, -1e9, np.inf, np.nan])
    for mode, expected in enumerate((plain, saturated)):
        run(wave, f"s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), {mode}")
        run(wave, "v_cvt_pk_fp8_f32 v0, v1, v1")
        assert list(wave.v[0, :4] % 256) == expected
    with pytest.raises(NotImplementedError):
        run(wave, "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 3")


@pytest.mark.parametrize(("name", "dtype"), [("f32", torch.float32), ("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_every_code_of_fp4_is_widened_from_each_byte(name, dtype):
    wave, sizes = bench("gfx950"), [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    wave.v[3] = bits(0.3)  # Only its exponent counts.
    for byte in range(4):
        wave.v[2].view(np.uint8)[byte::4][:8] = 0x80 + 0x11 * np.arange(8)
        target = "v[0:1]" if name == "f32" else "v0"
        run(wave, f"v_cvt_scalef32_pk_{name}_fp4 {target}, v2, v3 op_sel:[{byte % 2},{byte // 2},0]")
        result = torch.from_numpy(wave.v[:2].T.copy()).view(dtype)[:8, :2]
        assert result.tolist() == [[each / 4, -each / 4] for each in sizes]


def test_narrowing_to_bf16_rounds_to_even():
    wave = bench("gfx950")
    wave.v[1, :5] = 0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0x7F800001
    run(wave, "v_cvt_pk_bf16_f32 v0, v1, v2")
    expected = torch.from_numpy(wave.v[1:3].T.copy()).view(torch.float32).bfloat16()
    result = torch.from_numpy(wave.v[0, :, None].copy()).view(torch.bfloat16)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)

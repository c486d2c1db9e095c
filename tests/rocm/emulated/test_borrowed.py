"""An instruction that is not ours, and that tinygrad would get wrong, must stop the run."""

import pytest

from .assembly import parse
from .borrowed import step_for
from .instructions import implementation


@pytest.mark.parametrize("text", [
    "flat_load_dword v0, v[0:1]", "ds_add_u32 v0, v1", "s_buffer_load_dword s0, s[4:7], 0x0",
    "v_cvt_f32_bf8_e32 v0, v1", "v_cndmask_b32_dpp v0, v1, v2, vcc row_shr:1 row_mask:0xf bank_mask:0xf",
    "v_mul_f32_e64 v0, v1, v2 mul:2", "v_rcp_f16_e32 v0, v130",
    "v_add_f32_sdwa v0, -v1, v2 dst_sel:DWORD dst_unused:UNUSED_PAD src0_sel:DWORD src1_sel:DWORD",
])  # fmt: skip
def test_it_is_refused(text):
    instruction = parse(text)
    assert implementation(instruction.name, "gfx942") is None
    with pytest.raises(NotImplementedError):
        step_for(instruction, 0, 8, "gfx942")

"""`awq_gemm` with many rows, which repacks its weights for the low-bit kernel."""

import pytest
import torch

from aiter_gemm import quantized
from aiter_gemm.backends.passes.fused import launched
from aiter_gemm.backends.triton.registry import defaults, search_space
from aiter_gemm.core.device import Device, identify
from aiter_gemm.dispatch import state
from aiter_gemm.formats.lowbit.packing import unpacked
from aiter_gemm.ops.describe import call_of
from support import CPU, TRITON_PLACE, awq_operands, checked


@pytest.mark.triton
@pytest.mark.parametrize("group", [32, 128, 384])
def test_the_kernel_packs_as_the_reader_does(group):
    operands = awq_operands(TRITON_PLACE, 1, 144, 384, group)
    tensors = operands.w, operands.scale_b, operands.zeros
    weight = quantized.from_awq(*tensors)
    made = torch.full_like(weight.stored, 255)
    assert launched("layout.repacking.repack", (*tensors, made), 144, 384, group, weight.packing)
    ours, theirs = (unpacked(each, weight.packing, 144, 384)[:3] for each in (made, weight.stored))
    assert all(map(torch.equal, ours, theirs))


@pytest.mark.triton
def test_up_to_128_rows_the_weights_are_not_copied():
    def is_repacked(m):
        call = call_of(awq_operands(CPU, m, 64, 256))._replace(device=Device("sm90", 132, "any"))
        return any("repacked" in dict(each.params) for each in (*defaults(call), *search_space(call)))

    assert is_repacked(129) and not is_repacked(128)


@pytest.mark.skipif(identify(TRITON_PLACE).arch != "sm90", reason="needs a Hopper GPU")
@pytest.mark.parametrize(("m", "group", "dtype"), [(130, 128, "fp16"), (700, 64, "bf16")])
def test_it_is_the_default(m, group, dtype):
    operands = awq_operands(TRITON_PLACE, m, 400, 1024, group, dtype, bias=True)
    assert dict(state.select(call_of(operands)).solution.params)["repacked"]
    checked(operands)

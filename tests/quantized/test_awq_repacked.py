"""`awq_gemm` with many rows, which repacks its weights for the low-bit kernel."""

import pytest
import torch

from aiter_gemm import quantized
from aiter_gemm.backends.passes.fused import launched
from aiter_gemm.core.device import identify
from aiter_gemm.dispatch import state
from aiter_gemm.formats.lowbit.packing import unpacked
from aiter_gemm.ops.describe import call_of
from support import TRITON_PLACE, awq_operands, checked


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


@pytest.mark.skipif(identify(TRITON_PLACE).arch != "sm90", reason="needs a Hopper GPU")
@pytest.mark.parametrize(("m", "group", "dtype"), [(100, 128, "fp16"), (700, 64, "bf16")])
def test_it_is_the_default(m, group, dtype):
    operands = awq_operands(TRITON_PLACE, m, 400, 1024, group, dtype, bias=True)
    assert dict(state.select(call_of(operands)).solution.params)["repacked"]
    checked(operands)

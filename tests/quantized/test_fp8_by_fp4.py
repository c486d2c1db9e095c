"""DeepGEMM's fp8 x fp4 product on the low-bit kernel."""

import pytest
import torch

from aiter_gemm.core.device import identify
from aiter_gemm.core.problem import Solution
from aiter_gemm.dispatch import state
from aiter_gemm.formats.blocks import dequantize
from aiter_gemm.ops.describe import call_of
from support import GPU, TRITON_PLACE, checked, operands_for

NEEDS_HOPPER = pytest.mark.skipif(identify(TRITON_PLACE).arch != "sm90", reason="needs a Hopper GPU")
WIDENED = Solution.of("triton", "lowbit_wide", block_m=24, block_k=256, split=2, stages=2, widened=1)


def product(place, m, recipe, **fields):
    return operands_for(place, m, 200, 1664, "e4m3fn", wdtype="fp4", scale=recipe, **fields)


@NEEDS_HOPPER
@pytest.mark.parametrize("s_major", ["k", "mn"])
@pytest.mark.parametrize("recipe", ["1x128/1x32", "1x128/1x32/ue8m0", "1x32/1x128/ue8m0"])
def test_powers_of_two(recipe, s_major):
    with state.forcing(WIDENED):
        checked(product(GPU, 37, recipe, s_major=s_major, accumulate="ue8m0" in recipe), WIDENED)


@pytest.mark.parametrize("name", ["scale_a", "scale_b"])
def test_one_scale_that_is_no_power_of_two(name, place):
    operands = product(place, 37, "1x128/1x32", outdtype="fp32")
    getattr(operands, name)[-1, -1] *= 1.001
    if identify(place).arch == "sm90":
        assert dict(state.select(call_of(operands)).solution.params)["widened"]
    checked(operands)


@pytest.mark.triton
@pytest.mark.parametrize("is_exact", [True, False])
def test_the_input_is_widened_in_the_lanes_order(is_exact):
    from aiter_gemm.backends.passes.fused import launched

    operands = product(TRITON_PLACE, 11, "1x128/1x32")
    operands.scale_b[199, 51] *= 1 if is_exact else 1.5
    ends = torch.full((3,), -1, dtype=torch.int32, device=TRITON_PLACE)
    y = torch.full((11, 1664), float("nan"), device=TRITON_PLACE)
    tensors = operands.x.view(torch.uint8), operands.scale_a, operands.scale_b, ends, y
    assert launched("layout.widening.widen", tensors, (11, 200, 1664), call_of(operands).problem.blocks, 3)
    k = torch.arange(1664)
    source = k // 128 * 128 + k // 2 % 4 * 32 + k // 32 % 4 * 8 + k % 2 * 4 + k // 8 % 4
    assert torch.equal(y, dequantize(operands.x, operands.scale_a, slice(0, 11), 1664, 1, 128, None)[:, source])
    assert sorted(ends.tolist()) == [0, 0, 0 if is_exact else 11]

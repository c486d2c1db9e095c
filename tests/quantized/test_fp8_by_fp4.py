"""DeepGEMM's fp8 x fp4 products on the low-bit kernel."""

import pytest
import torch

from aiter_gemm.core.device import identify
from aiter_gemm.core.problem import BY_ENDS, BY_IDS, MASKED, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.formats.blocks import dequantize
from aiter_gemm.ops.describe import call_of
from grouping import checked_groups, row_groups, with_layout
from support import GPU, TRITON_PLACE, checked, operands_for

NEEDS_HOPPER = pytest.mark.skipif(identify(TRITON_PLACE).arch != "sm90", reason="needs a Hopper GPU")
WIDENED = Solution.of("triton", "lowbit_wide", block_m=24, block_k=256, split=2, stages=2, widened=1)


def product(place, m, recipe, **fields):
    return operands_for(place, m, 200, 1664, "e4m3fn", wdtype="fp4", scale=recipe, **fields)


def widened(x, scales):
    k = torch.arange(x.shape[1])
    source = k // 128 * 128 + k // 2 % 4 * 32 + k // 32 % 4 * 8 + k % 2 * 4 + k // 8 % 4
    return dequantize(x, scales, slice(0, len(x)), len(k), 1, 128, None)[:, source]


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
    assert torch.equal(y, widened(operands.x, operands.scale_a))
    assert sorted(ends.tolist()) == [0, 0, 0 if is_exact else 11]


@NEEDS_HOPPER
@pytest.mark.parametrize("op", [BY_IDS, BY_ENDS, MASKED])
@pytest.mark.parametrize(
    "tile", [{"block_m": 16, "block_k": 256, "stages": 2}, {"block_m": 128, "block_n": 64}], ids=str
)
def test_groups_with_more_tiles_than_blocks(op, tile):
    solution = Solution.of("triton", "lowbit_wide", widened=1, **tile)
    operands = row_groups(GPU, op, [3, 0, 700, 128, 37], 4200, 640, "fp4", s_major="mn")
    with state.forcing(solution):
        checked_groups(operands if op == BY_IDS else with_layout(operands, operands.layout, expected_m=1), solution)


def test_ids_in_any_order(place):
    operands = row_groups(place, BY_IDS, [40, 50, 38], 72, 384, "fp4", alignment=1, rows=128)
    operands = with_layout(operands, torch.randint(-1, 4, (128,)))
    if identify(place).arch == "sm90":
        assert dict(state.select(call_of(operands)).solution.params)["widened"]
    checked_groups(operands)


@pytest.mark.triton
@pytest.mark.parametrize("op", [BY_IDS, BY_ENDS, MASKED])
def test_the_rows_of_groups_are_widened_and_no_others_need_be(op):
    from aiter_gemm.backends.passes.fused import launched

    sizes = [3, 0, 17]
    operands = row_groups(TRITON_PLACE, op, sizes, 16, 640, "fp4", alignment=16, s_major="mn")
    x, scales, y = operands.x, operands.scale_a, torch.full(operands.x.shape, 7.0, device=TRITON_PLACE)
    assert launched(
        "layout.widening.widen_groups", (x.view(torch.uint8), scales, operands.layout, y), call_of(operands)
    )
    for group, (start, size) in enumerate(zip((0, 16, 16), sizes, strict=True)):
        rows = (group, slice(size)) if op == MASKED else slice(start, start + size)
        assert not size or torch.equal(y[rows], widened(x[rows], scales[rows]))
        y[rows] = 7
    assert op == BY_IDS or (y == 7).all()

"""Inputs that users bring, and global settings, must give the right value or a loud failure."""

import pytest
import torch

from aiter_gemm import awq_gemm, deep_gemm, gemm, gemm_a8w8, gemm_a8w8_blockscale, patch, tgemm
from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.pytorch.ops import is_native
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import BY_ENDS, Problem
from aiter_gemm.dispatch.rule import backends_for
from aiter_gemm.testing.accuracy import same_bits
from grouping import checked_groups, depth_groups, row_groups, with_layout
from support import FP8, GPU, TRITON_PLACE, Route, assert_right, awq_operands, call_on, inputs_for


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.bfloat16, torch.float16])
def test_scales_in_the_types_that_checkpoints_use(place, dtype):
    ones, d = torch.ones(4, 128, device=place).to(FP8), torch.empty(4, 4, device=place).bfloat16()
    for first in (2.0, 0.5):  # The second call is a hit.
        a, b = torch.full((4, 1), first, device=place).to(dtype), torch.full((1, 1), 4.0, device=place).to(dtype)
        deep_gemm.fp8_gemm_tt((ones.T, a.T), (ones, b), d.fill_(torch.nan))
        products = gemm_a8w8_blockscale(ones, ones, a, b), gemm_a8w8(ones, ones, a, b)
        assert all((y == 512 * first).all() for y in (d, *products))
        assert (tgemm.mm(ones, ones, None, d.dtype, a, b, b) == 2048 * first).all()


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.bfloat16])
def test_the_scale_helpers_take_those_types_too(place, dtype):
    scales, codes = torch.randint(-9, 9, (6, 4), device=place).exp2(), torch.full((6, 64), 0x21, device=place).char()
    for helper in (
        deep_gemm.get_mn_major_tma_aligned_tensor,
        deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor,
        deep_gemm.pack_ue8m0_to_int,
        lambda sf: deep_gemm.cast_back_from_fp4(codes, sf, 32),
    ):
        assert torch.equal(helper(scales.to(dtype)), helper(scales))


def test_a_narrow_scale_has_a_gradient():
    scale = torch.full((3,), 2.0).bfloat16().requires_grad_()
    tgemm.mm(torch.ones(3, 8), torch.ones(4, 8), scale_a=scale).sum().backward()
    assert scale.grad.tolist() == [32] * 3


def test_a_bias_of_one_row(route):
    x, w, bias = inputs_for(route.place, 5, 32, 128, "fp16", bias=True)[:3]
    for _ in range(2):
        assert_right(tgemm.mm(x, w, bias[None]), (x, w, bias))
    tgemm.mm(x, w, row := bias[None].requires_grad_()).sum().backward()
    assert row.grad.tolist() == [[5] * 32]


def test_a_bias_of_one_row_beside_awq_weights(place):
    like = awq_operands(place, 2, 64, 128, bias=True)
    tensors = like.x, like.w, like.scale_b, like.zeros
    assert all(same_bits(awq_gemm(*tensors, like.bias[None]), awq_gemm(*tensors, like.bias)) for _ in range(2))


@pytest.mark.parametrize("scale", [1.5, -2.0, 1e-40])
def test_a_scale_that_is_no_power_of_two_is_never_packed_as_one(place, scale):
    scales, lengths = torch.ones(4, 4, device=place), torch.tensor([512], dtype=torch.int32, device=place)
    scales[1, 0] = scales[0, 1] = scale
    ones, d = torch.ones(4, 512, device=place).to(FP8), torch.empty(4, 4, device=place)
    for pack in (
        deep_gemm.pack_ue8m0_to_int,
        deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor,
        lambda sf: deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(sf, lengths, [512]).T,
    ):
        if place.type == "cpu":
            with pytest.raises(ValueError, match="expected powers of two"):
                pack(scales)
            continue
        deep_gemm.fp8_gemm_nt((ones, pack(scales)), (ones, pack(torch.ones_like(scales))), d)
        assert not d[:2].isfinite().any() and (d[2:] == 512).all()


def test_unused_rows_of_scales_may_hold_anything(pass_place):
    scales, ends = torch.tensor([[1.0, 1.5, -2.0, 0.0]], device=pass_place), torch.zeros(1).int().to(pass_place)
    assert deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales, ends).item() == 0x00FFFF7F


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.triton)])
@pytest.mark.parametrize(("ends", "rows"), [([3, 10], 10), ([3, 10], 256), ([130, 130, 140, 300], 320)])
def test_ends_with_no_gaps(backend, ends, rows):
    sizes = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    with Route(backend, TRITON_PLACE, backend).forced():
        for kind in ("bf16", "fp8"):
            operands = row_groups(TRITON_PLACE, BY_ENDS, sizes, 64, 256, kind, alignment=1, rows=rows)
            expected = checked_groups(operands).clone()
            assert same_bits(
                checked_groups(with_layout(operands, ends, alignment=128))[: ends[-1]], expected[: ends[-1]]
            )
        operands = depth_groups(TRITON_PLACE, "tn", sizes, 64, 64)
        expected = checked_groups(operands).clone()
        assert torch.allclose(checked_groups(with_layout(operands, ends, alignment=128)), expected, 1e-4, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 64, 2048])
def test_torchs_fp16_accumulation_reaches_no_route(m, monkeypatch):
    x, w, bias = inputs_for(GPU, m, 256, 8192, "fp16", bias=True)[:3]
    layer = patch(torch.nn.Linear(8192, 256, device=GPU).half())
    for is_allowed in (False, True, True):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", is_allowed)
        assert_right(tgemm.mm(x, w, bias), (x, w, bias))
        assert_right(gemm(x, w.T, out_dtype=torch.float32), (x, w, None, torch.float32))
        for has_gradient in (True, False, False):
            with torch.set_grad_enabled(has_gradient):
                assert_right(layer(x), (x, layer.weight, layer.bias))


@pytest.mark.parametrize("arch", ["sm75", "sm80", "sm89", "sm120"])
@pytest.mark.parametrize("bias", [False, True])
def test_older_nvidia_cards_never_take_a_kernel_that_may_round_twice(arch, bias):
    call = call_on(Device(arch, 108, ""), Problem(512, 256, 8192, bias=bias))
    assert not is_native(call) and is_native(call._replace(device=Device("sm90", 132, "")))
    assert bool(BACKENDS["cublaslt"].declines(call)) == bias
    assert backends_for(call) == (() if bias else ("cublaslt", "triton"))

"""Kinds of wrong answer that users of other GEMM libraries have met, on every route."""

import pytest
import torch

from aiter_gemm import tgemm
from aiter_gemm.testing.accuracy import poisoned, same_bits
from support import FP8, FP8_NAME, assert_right, checked_mm, inputs_for, scalar


def ones(route, rows, k, dtype=torch.bfloat16):
    return torch.ones(rows, k, device=route.place).to(dtype)


def test_fp32_output_is_not_a_cast_of_bf16(route):
    x = ones(route, 1, 64) * 0
    x[0, 0], x[0, 1] = 256, 1
    assert (tgemm.mm(x, ones(route, 16, 64), otype=torch.float32) == 257).all()


def test_the_bias_is_added_before_rounding(route):
    x = ones(route, 6, 64, torch.float16) * 0
    x[:, 0], x[:, 1] = 2048, 1
    w, bias = ones(route, 16, 64, torch.float16), torch.full((16,), -2048.0, device=route.place).half()
    for view in (
        x,
        x[0],
        x.view(2, 3, 64),
        x.view(1, 2, 3, 64),
        x.view(2, 3, 64).transpose(0, 1),
        x.view(3, 2, 64)[:, :1],
    ):
        assert (tgemm.mm(view, w, bias) == 1).all()


@pytest.mark.parametrize("otype", [torch.bfloat16, torch.float16])
def test_scales_are_never_ignored(route, otype):
    half = scalar(0.5, route.place)
    assert (tgemm.mm(ones(route, 16, 64), ones(route, 16, 64), None, otype, half, half) == 16).all()
    x = ones(route, 16, 64, FP8)
    assert (tgemm.mm(x, x, otype=otype, scale_c=half) == 32).all()
    assert (tgemm.mm(x, x, scale_c=half).float() == 32).all()


def test_scales_are_read_on_every_call(route):
    x = ones(route, 16, 64, FP8)
    scales = [scalar(value, route.place) for value in (0.5, 2.0, 0.25)]
    for scale in scales:
        assert (tgemm.mm(x, x, None, torch.float16, scale, scales[0]) == 32 * scale).all()


def test_an_input_that_cannot_be_viewed_as_rows_keeps_its_arguments(route):
    inputs = inputs_for(route.place, 6, 32, 64, "bf16", "fp32", bias=True, scale="tensor")
    x = inputs.inp.view(3, 2, 64).transpose(0, 1)
    assert same_bits(checked_mm(x, *inputs[1:]), tgemm.mm(x.contiguous(), *inputs[1:]))


@pytest.mark.parametrize(("dtype", "big"), [(torch.bfloat16, 256), (torch.float16, 2048)])
@pytest.mark.parametrize("k", [512, 8192])
def test_split_k_sums_in_fp32(route, dtype, big, k):
    x = ones(route, 4, k, dtype) * 0
    x[:, 0 :: k // 2], x[:, 1 :: k // 2], x[:, k // 4 :: k // 2] = big, 1, -big
    assert (tgemm.mm(x, ones(route, 16 if route.is_interpreted else 32, k, dtype)) == 2).all()


def test_split_k_repeats_its_bits(route):
    """The interpreter runs the blocks in one order, so more calls would show it nothing new."""
    inputs = inputs_for(route.place, 4, 32, 512, "fp16", "fp32")
    first = checked_mm(*inputs)
    assert all(same_bits(tgemm.mm(*inputs), first) for _ in range(1 if route.is_interpreted else 80))


def test_fp8_sums_move_to_fp32(route):
    """Left in Hopper's 14-bit accumulator, every one of the small products would be lost."""
    x, w = torch.zeros(16, 4096, device=route.place), torch.ones(64, 4096, device=route.place)
    x[:, 0], w[:, 0], x[:, 128:] = 128, 128, 2.0**-6
    y = tgemm.mm(x.to(FP8), w.to(FP8), otype=torch.float32)
    assert (y == 128 * 128 + (4096 - 128) / 64).all()


def test_row_offsets_beyond_32_bits(route):
    dense = inputs_for(route.place, 3, 32, 64, "fp16")
    x = torch.empty_strided((3, 64), (2**30, 1), dtype=torch.float16, device=route.place).copy_(dense.inp)
    checked_mm(x, dense.weights)
    checked_mm(dense.weights, x)


@pytest.mark.gpu
def test_an_output_of_more_than_2_to_the_31_elements(route):
    if route.place.type == "cpu":
        pytest.skip("takes minutes on a CPU")
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free GPU memory")
    m, n = 2**16 + 16, 2**15
    x, w, *_ = inputs_for(route.place, m, n, 32, "fp16")
    out = tgemm.mm(x, w, out=poisoned((m, n), torch.float16, route.place))
    for start in range(0, m, 1024):
        assert_right(out[start : start + 1024], (x[start : start + 1024], w))
    del out
    torch.cuda.empty_cache()


@pytest.mark.parametrize("m", [1, 4])
def test_a_strided_view_is_not_read_as_dense(route, m):
    dense = inputs_for(route.place, m, 32, 128, "fp16")
    x = poisoned((m, 8192), torch.float16, route.place)[:, 6144:6272].copy_(dense.inp)
    w = poisoned((32, 128 + 64), torch.float16, route.place)[:, :128].copy_(dense.weights)
    checked_mm(*dense)
    checked_mm(x, dense.weights)
    checked_mm(x, w)


def shifted(tensor):
    buffer = tensor.new_empty(tensor.numel() + 1)
    return buffer[1:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("dtype", ["fp16", FP8_NAME])
def test_a_cached_plan_never_meets_a_misaligned_pointer(route, dtype):
    m, n = (8, 16) if route.is_interpreted else (16, 64)
    inputs = inputs_for(route.place, m, n, 256, dtype, "fp16", bias=True, scale="none" if dtype == "fp16" else "tensor")
    for _ in range(3):
        checked_mm(*inputs)
    for name, tensor in inputs._asdict().items():
        if isinstance(tensor, torch.Tensor):
            checked_mm(*inputs._replace(**{name: shifted(tensor)}))
    assert_right(tgemm.mm(*inputs, out=shifted(poisoned((m, n), torch.float16, route.place))), inputs)
    checked_mm(*inputs._replace(scale_c=shifted(scalar(0.5, route.place))))


@pytest.mark.parametrize(("dtype", "value"), [(torch.float8_e4m3fn, 1.0), (torch.float8_e4m3fnuz, 0.5)])
def test_fp8_bytes_are_decoded_by_the_tensors_dtype(route, dtype, value):
    x = torch.full((16, 64), 0x38, dtype=torch.uint8, device=route.place).view(dtype)
    assert (tgemm.mm(x, x, otype=torch.float32) == 64 * value * value).all()


@pytest.mark.parametrize("leading", [(0,), (2, 0)])
def test_no_rows_means_no_launch(route, leading):
    x, w = ones(route, 0, 64).view(*leading, 64), ones(route, 16, 64)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert tgemm.mm(x, w, otype=torch.float32).shape == (*leading, 16)
    assert all("empty" in event.name for event in profile.events() if event.name.startswith("aten::"))
    assert tgemm.explain(x, w).backend == "torch"
    assert tgemm.mm(w, w[:0]).shape == (16, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_k_of_zero_gives_the_bias_or_zeros(route, dtype):
    x, w = ones(route, 3, 0, dtype), ones(route, 16, 0, dtype)
    bias = torch.arange(16, device=route.place).bfloat16()
    assert (checked_mm(x, w, None, torch.bfloat16) == 0).all()
    assert (checked_mm(x, w, bias, torch.bfloat16) == bias).all()

"""Every route gives the one answer, for every argument and layout."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aiter_gemm import tgemm
from aiter_gemm.core.device import identify
from aiter_gemm.core.elements import TORCH_TYPES
from aiter_gemm.core.problem import Problem
from aiter_gemm.testing.accuracy import poisoned, same_bits
from aiter_gemm.testing.products import torch_precision
from support import FP8, FP8_NAME, GPU, IS_NVIDIA, assert_right, checked_mm, inputs_for, scalar, swept


def test_a_route_serves_the_plain_call_itself(route):
    """The other tests let a route decline. This one shows that they are not all testing the fallback."""
    if route.backend == "scaled_mm" and not identify(route.place).has_fp8_units:
        pytest.skip("needs a GPU with fp8")
    dtype = FP8_NAME if route.backend == "scaled_mm" else "fp16"
    inputs = inputs_for(route.place, 20, 80, 384, dtype, "fp16", bias=route.backend != "rocblas")
    explanation = tgemm.explain(*inputs)
    assert (explanation.backend, explanation.source, explanation.declined) == (route.backend, "forced", ())
    checked_mm(*inputs)


@pytest.mark.parametrize(
    ("dtype", "outdtype"),
    [
        *((name, name) for name in TORCH_TYPES),
        ("bf16", "fp32"), ("bf16", "fp16"), ("fp32", "bf16"), ("fp16", "e4m3fn"),
        ("e4m3fn", "bf16"), ("e4m3fn", "fp16"), ("e4m3fn", "fp32"), ("e4m3fnuz", "bf16"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("extras", [False, True])
def test_dtypes_bias_and_scales(route, dtype, outdtype, extras):
    sizes = (11, 24, 272) if route.is_interpreted else (19, 80, 400)
    inputs = inputs_for(route.place, *sizes, dtype, outdtype, bias=extras, scale="tensor" if extras else "none")
    checked_mm(*inputs)
    if extras:
        checked_mm(*inputs._replace(scale_c=scalar(-1.7, route.place)))


@pytest.mark.parametrize("given_scale", ["scale_a", "scale_b", "scale_c"])
def test_one_scale_alone(route, given_scale):
    inputs = inputs_for(route.place, 5, 32, 128, FP8_NAME, "fp16")
    checked_mm(*inputs._replace(**{given_scale: scalar(0.3, route.place).view(1, 1)}))


def test_a_bias_keeps_its_own_precision(route):
    x = torch.ones(2, 64, dtype=torch.float16, device=route.place)
    bias = torch.full((16,), -64 + 2.0**-12, device=route.place)
    assert (tgemm.mm(x, x[:1].repeat(16, 1), bias) == 2.0**-12).all()


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (3, 5, 7), (65, 65, 257), *swept((65, 129, 257), (130, 17, 1000))]
)
def test_ragged_sizes_write_nothing_outside_the_output(route, m, n, k):
    inputs = inputs_for(route.place, m, n, k, "fp16", bias=True)
    frame = poisoned((m + 2, n + 3), torch.float16, route.place)
    out = tgemm.mm(*inputs, out=frame[1:-1, 1:-2])
    assert_right(out, inputs)
    assert frame.isnan().sum() == frame.numel() - m * n


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 3), (1, 1)])
def test_leading_dimensions(route, leading):
    inputs = inputs_for(route.place, 6, 32, 128, "fp16", bias=True)
    x = inputs.inp[: torch.Size(leading).numel()].view(*leading, 128)
    assert checked_mm(x, *inputs[1:]).shape == (*leading, 32)


def test_column_major_and_broadcast_operands(route):
    x, w, bias, *_ = inputs_for(route.place, 16, 48, 128, "fp16", bias=True, a_major="mn", b_major="mn")
    checked_mm(x, w, bias)
    checked_mm(x[:1].expand(16, 128), w[:, :1].expand(48, 128), bias[:1].expand(48))
    out = poisoned((48, 16), torch.float16, route.place).t()
    assert_right(tgemm.mm(x, w, bias, out=out), (x, w, bias))


def test_fp8_output_saturates_and_keeps_nan(route):
    x = torch.full((3, 64), 8.0, dtype=torch.float16, device=route.place)
    x[1] *= -1
    x[2, 5] = float("nan")
    y = tgemm.mm(x, x[:1].repeat(16, 1), otype=FP8).float()
    limit = torch.finfo(FP8).max
    assert (y[0] == limit).all() and (y[1] == -limit).all() and y[2].isnan().all()


def test_infinities_and_nan_stay_in_their_rows(route):
    x, w, *_ = inputs_for(route.place, 5, 48, 200, "fp16")
    x[1, 199], x[3, 0] = float("inf"), float("nan")
    y = tgemm.mm(x, w)
    assert y[1].isinf().all() and y[3].isnan().all()
    assert_right(y[::2], (x[::2], w))


def test_out_may_be_an_input(route):
    x, w, *_ = inputs_for(route.place, 8, 256, 256, "fp16")
    original = x.clone()
    assert_right(tgemm.mm(x, w, out=x), (original, w))


def test_out_that_cannot_be_viewed_as_rows(route):
    x, w, *_ = inputs_for(route.place, 6, 32, 128, "fp16")
    out = poisoned((3, 2, 32), torch.float32, route.place).transpose(0, 1)
    assert tgemm.mm(x.view(2, 3, 128), w, out=out) is out
    assert_right(out, (x.view(2, 3, 128), w, None, torch.float32))


@pytest.mark.skipif(not IS_NVIDIA, reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("backend", ["torch", "cublaslt", "triton"])
@pytest.mark.filterwarnings("ignore::aiter_gemm.core.errors.TableWarning")
def test_fp32_follows_the_tf32_setting(backend, monkeypatch):
    monkeypatch.setenv("AITER_GEMM_BACKEND", backend)
    inputs = inputs_for(GPU, 128, 256, 512, "fp32")
    exact = checked_mm(*inputs)
    with torch_precision(Problem(1, 1, 1, tf32=True)):
        assert not same_bits(checked_mm(*inputs, tf32=True), exact)
    assert same_bits(checked_mm(*inputs), exact)


@st.composite
def views(draw, rows, columns, dtype, place):
    """A matrix somewhere in a buffer of NaN, in either order, with gaps."""
    offset, padding, step = (
        draw(st.sampled_from([0, 1, 8])),
        draw(st.sampled_from([0, 3, 16])),
        draw(st.sampled_from([1, 1, 2])),
    )
    strides = (columns * step + padding, step) if draw(st.booleans()) else (step, rows * step + padding)
    buffer = poisoned((offset + rows * strides[0] + columns * strides[1],), dtype, place)
    view = buffer.as_strided((rows, columns), strides, offset)
    return view.copy_(torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows + columns)))


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), m=st.integers(1, 40), n=st.integers(1, 70), k=st.integers(1, 300))
def test_any_strides(route, data, m, n, k):
    dtype = data.draw(st.sampled_from([torch.float16, torch.bfloat16, torch.float32]))
    x, w = (data.draw(views(rows, k, dtype, route.place)) for rows in (m, n))
    bias = data.draw(views(1, n, dtype, route.place))[0]
    out = data.draw(views(m, n, torch.float32, route.place)).fill_(float("nan"))
    assert_right(tgemm.mm(x, w, bias, out=out), (x, w, bias, torch.float32))
    assert_right(tgemm.mm(x, w, bias), (x, w, bias))

"""The check itself must fail the faults that it is there to catch."""

import pytest
import torch

from aiter_gemm.testing.timer import timer_for
from support import CPU, inputs_for


@pytest.fixture(params=[512, 16384])
def case(request):
    inputs = inputs_for(CPU, 32, 64, request.param, bias=True)
    return inputs.inp.float(), inputs.weights.float(), inputs.bias, inputs.expected()


def test_one_rounding_of_fp32_sums_passes(case):
    x, w, bias, expected = case
    assert expected.error((x @ w.t() + bias).bfloat16()) <= 1


def test_rounding_before_the_bias_fails(case):
    x, w, bias, expected = case
    assert expected.error((x @ w.t()).bfloat16() + bias) > 1


def test_partial_sums_in_bf16_fail(case):
    x, w, bias, expected = case
    parts = [(a @ b.t()).bfloat16().float() for a, b in zip(x.chunk(4, 1), w.chunk(4, 1), strict=True)]
    assert expected.error((sum(parts) + bias).bfloat16()) > 1


def test_one_missing_product_fails(case):
    x, w, bias, expected = case
    assert expected.error((x[:, :-1] @ w[:, :-1].t() + bias).bfloat16()) > 1


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e4])
def test_one_bad_element_fails(case, value):
    x, w, bias, expected = case
    result = (x @ w.t() + bias).bfloat16()
    result[-1, -1] = value
    assert expected.error(result) > 1


def test_the_timer_rotates_equal_weights_with_their_strides(place):
    weights = torch.randn(512, 1040, device=place)[:, :1024]
    seen = []
    timer = timer_for((weights,), 0)
    times = timer.race([timer.load(lambda copy: seen.append(copy) or copy.sum())], 2)
    assert [len(each) for each in times] == [2]
    assert len({copy.data_ptr() for copy in seen}) > 2
    assert all(copy.stride() == weights.stride() and torch.equal(copy, weights) for copy in seen[:4])

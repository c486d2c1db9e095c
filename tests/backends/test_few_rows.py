"""Triton's default for 16-bit layers of up to 16 rows on Hopper."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiter_gemm import tgemm
from aiter_gemm.backends import BACKENDS, triton_gemm, triton_space
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import Problem
from aiter_gemm.dispatch import state
from aiter_gemm.tuner.shapes import from_suite
from support import GPU, TRITON_PLACE, call_on, checked_mm, inputs_for, make_inputs

pytestmark = pytest.mark.triton
TRITON, H200 = BACKENDS["triton"], Device("sm90", 132, "NVIDIA H200")


def up_to_a_power_of_two(most):
    return st.integers(0, most).flatmap(lambda power: st.integers(1, 2**power))


@settings(max_examples=400)
@given(st.integers(1, 16), up_to_a_power_of_two(18), up_to_a_power_of_two(13), st.sampled_from([16, 78, 132, 148]))
def test_its_kernel_takes_it_and_its_stages_fit(m, n, eighth_of_k, units):
    call = call_on(H200._replace(cu_num=units), Problem(m, n, 8 * eighth_of_k))
    solution = TRITON.default(call)
    params = dict(solution.params)
    assert solution == next(triton_space.defaults(call)) and TRITON.invalid(solution) is None
    tiles, parts = triton_gemm.describe(call, solution).grid
    assert parts == 1 or tiles * parts <= units
    assert params.get("stages", 0) * (params["block_m"] + params["block_n"]) * params["block_k"] * 2 <= 227 << 10


@pytest.mark.parametrize("problem", [Problem(8, 2112, 7168), Problem(16, 2112, 7168), Problem(16, 128256, 4096)])
def test_its_stages_fit_a_card_with_less_shared_memory(problem):
    params = dict(TRITON.default(call_on(Device("sm120", 170, ""), problem)).params)
    assert params["stages"] * (params["block_m"] + params["block_n"]) * params["block_k"] * 2 <= 99 << 10


@pytest.mark.parametrize(
    ("sizes", "kernel", "block_n", "split"),
    [((1, 72, 1096), "gemv", 1, None), ((7, 66, 8), "gemv", 1, None),
     ((7, 300, 4104), "split_k", 16, 1), ((15, 140, 2056), "split_k", 64, 4), ((3, 1700, 136), "split_k", 64, 1)],
)  # fmt: skip
def test_each_kind_is_right_on_ragged_sizes(sizes, kernel, block_n, split):
    solution = TRITON.default(call_on(H200._replace(cu_num=12), Problem(*sizes, "fp16", "fp16", "fp16")))
    assert (solution.kernel, *map(dict(solution.params).get, ("block_n", "split"))) == (kernel, block_n, split)
    with state.forcing(solution):
        checked_mm(*inputs_for(TRITON_PLACE, *sizes, "fp16", bias=True))


@pytest.mark.parametrize(
    ("device", "problem"),
    [(Device("gfx942", 304, ""), Problem(1, 4096, 4096)), (Device("sm80", 108, ""), Problem(1, 4096, 4096)),
     (H200, Problem(17, 32, 4096)), (H200, Problem(1, 4096, 4099)), (H200, Problem(1, 4096, 4096, b_major="mn")),
     (H200, Problem(1, 4096, 4096, preshuffled=True)), (H200, Problem(1, 4096, 4096, "fp32", "fp32", "fp32"))],
)  # fmt: skip
def test_what_it_was_not_fitted_to_keeps_the_portable_default(device, problem):
    call = call_on(device, problem)
    assert TRITON.default(call) == triton_space.default(call)


@pytest.mark.gpu
def test_it_is_right_on_the_weights_of_other_models(monkeypatch):
    monkeypatch.setenv("AITER_GEMM_BACKEND", "triton")
    for shape in from_suite("unseen"):
        inputs = make_inputs(shape, GPU)
        checked_mm(*inputs)
        assert tgemm.explain(*inputs).backend == "triton"

"""Triton's default for 16-bit layers of up to 16 rows on Hopper."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiter_gemm import tgemm
from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.triton import backend as triton_gemm
from aiter_gemm.backends.triton import registry
from aiter_gemm.backends.triton.configs import few_rows
from aiter_gemm.core.device import Device, identify
from aiter_gemm.core.problem import Problem
from aiter_gemm.dispatch import state
from aiter_gemm.dispatch.rule import backends_for
from aiter_gemm.dispatch.select import by_default
from aiter_gemm.tuner.shapes import from_suite
from support import GPU, HAS_GPU, IS_HOPPER, TRITON_PLACE, call_on, checked_mm, inputs_for, make_inputs

pytestmark = pytest.mark.triton
TRITON, H200 = BACKENDS["triton"], Device("sm90", 132, "NVIDIA H200")


def up_to_a_power_of_two(most):
    return st.integers(0, most).flatmap(lambda power: st.integers(1, 2**power))


@settings(max_examples=400)
@given(st.integers(1, 16), up_to_a_power_of_two(18), up_to_a_power_of_two(12), st.sampled_from([16, 78, 114, 132]))
def test_its_kernel_takes_it_and_its_stages_fit(m, n, sixteenths, units):
    call = call_on(H200._replace(cu_num=units), Problem(m, n, 496 + 16 * sixteenths))
    solution = TRITON.default(call)
    params = dict(solution.params)
    assert few_rows.applies(call) and solution == next(registry.defaults(call))
    assert TRITON.invalid(solution) is None
    tiles, parts = triton_gemm.describe(call, solution).grid
    assert parts == 1 or tiles * parts <= units
    assert params.get("stages", 0) * (params["block_m"] + params["block_n"]) * params["block_k"] * 2 <= 227 << 10


@pytest.mark.parametrize(
    ("sizes", "wanted"),
    [((1, 26, 1104), "gemv block_k=2048 block_m=1 block_n=1 warps=8"),
     ((1, 50, 1104), "gemv block_k=2048 block_m=1 block_n=1 warps=4"),
     ((1, 70, 1536), "gemv block_k=512 block_m=1 block_n=4 warps=2"),
     ((3, 5, 4112), "gemv block_k=4096 block_m=4 block_n=1 warps=8"),
     ((15, 27, 528), "split_k block_k=256 block_m=8 block_n=16 stages=5 warp_k=1"),
     ((15, 50, 528), "split_k block_k=256 block_m=16 block_n=16 stages=5 warp_k=1"),
     ((7, 70, 4112), "split_k block_k=512 block_m=8 block_n=16 stages=4 warp_k=1"),
     ((15, 70, 4112), "split_k block_k=128 block_m=16 block_n=64 split=2 stages=5"),
     ((1, 70, 1104), "split_k block_k=256 block_m=16 block_n=64 stages=5 tma=1"),
     ((3, 300, 528), "split_k block_k=128 block_m=16 block_n=64 stages=4 tma=1"),
     ((9, 901, 528), "split_k block_k=128 block_m=16 block_n=64 stages=2")],
)  # fmt: skip
def test_each_kind_is_right_on_ragged_sizes(sizes, wanted):
    solution = TRITON.default(call_on(H200._replace(cu_num=4), Problem(*sizes, "fp16", "fp16", "fp16")))
    assert str(solution) == f"triton {wanted}"
    if "tma" in wanted and HAS_GPU and not IS_HOPPER:
        pytest.skip("needs TMA")
    with state.forcing(solution):
        checked_mm(*inputs_for(TRITON_PLACE, *sizes, "fp16", bias=True))


@pytest.mark.parametrize(
    ("device", "problem"),
    [*((Device(arch, 132, ""), Problem(1, 4096, 4096)) for arch in ("gfx942", "sm80", "sm120")),
     (H200, Problem(17, 32, 4096)), (H200, Problem(1, 4096, 4104)), (H200, Problem(1, 4096, 496)),
     (H200, Problem(1, 4096, 4096, b_major="mn")), (H200, Problem(1, 4096, 4096, "fp32", "fp32", "fp32"))],
)  # fmt: skip
def test_what_it_was_not_fitted_to_stays_with_the_vendor(device, problem):
    call = call_on(device, problem)
    assert TRITON.default(call) == [*registry.defaults(call)][-1]
    assert backends_for(call)[:1] in ((), ("cublaslt",))


@pytest.mark.parametrize("problem", [Problem(1, 4096, 4099), Problem(1, 4096, 4096, preshuffled=True)])
def test_odd_or_shuffled_weights_keep_the_portable_default(problem):
    call = call_on(H200, problem)
    assert TRITON.default(call) == [*registry.defaults(call)][-1]


@pytest.mark.parametrize("problem", [Problem(16, 4096, 512), Problem(1, 4099, 4096), Problem(1, 99, 512, bias=True)])
def test_the_default_rule_asks_triton_first(monkeypatch, problem):
    asked = []
    for name in ("triton", "cublaslt"):
        monkeypatch.setattr(BACKENDS[name], "declines", lambda call, name=name: asked.append(name) or "it is away")
    assert by_default(call_on(H200, problem)).solution.backend == "torch" and asked[0] == "triton"


@pytest.mark.skipif(not (HAS_GPU and identify(GPU).arch == "sm90"), reason="needs a Hopper GPU")
@pytest.mark.parametrize("weight", sorted({shape.problem[1:3] for shape in from_suite("unseen")}), ids=str)
def test_it_serves_the_weights_of_other_models(weight):
    for shape in from_suite("unseen"):
        if shape.problem[1:3] == weight:
            inputs = make_inputs(shape, GPU)
            checked_mm(*inputs)
            route = tgemm.explain(*inputs)
            assert (route.backend, route.source) == ("triton", "default")

"""The forms of `gemv` that are compiled for the call's sizes."""

import pytest
import torch

from aiter_gemm.backends.triton import registry
from aiter_gemm.backends.triton.backend import describe
from aiter_gemm.backends.triton.modules import kernels
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.tuner.fitting.measurements import is_of_use
from support import TRITON_PLACE, call_on, checked, column_major, fused, operands_for, padded

pytestmark = pytest.mark.triton
H200 = Device("sm90", 132, "NVIDIA H200")
ORDINARY = Solution.of("triton", "gemv", block_m=1, block_n=4, block_k=512)
FIXED = Solution.of("triton", "gemv", **dict(ORDINARY.params), fixed=1)


@pytest.fixture(params=["directly", "publicly"])
def launching(request, monkeypatch):
    if request.param == "publicly":
        public = kernels("launching.launch").bind_publicly
        monkeypatch.setattr(kernels("launching.launcher"), "bind", lambda launch, device, place: public(launch, device))


@pytest.mark.parametrize(
    "fields",
    [{}, {"bias": True}, {"accumulate": True}, {"preshuffled": True}, {"dtype": "fp32"},
     {"dtype": "int8", "scale": "row"}, {"dtype": "e4m3fn", "scale": "tensor"},
     {"dtype": "e4m3fn", "scale": "1x128/128x128", "s_major": "mn"}],
    ids=str,
)  # fmt: skip
def test_fixed_sizes(launching, fields):
    with state.forcing(FIXED):
        for n, k in ((48, 1152), (144, 512)):
            checked(operands_for(TRITON_PLACE, 1, n, k, **{"dtype": "fp16", **fields}), served_by=FIXED)


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
@pytest.mark.parametrize("lay_out", [torch.clone, padded, column_major])
def test_fixed_sizes_with_ragged_edges_other_strides_and_an_epilogue(activation, lay_out):
    operands = fused(operands_for(TRITON_PLACE, 1, 38, 601, "fp16", bias=True), activation, torch.float16)
    with state.forcing(FIXED):
        checked(operands._replace(x=lay_out(operands.x), w=lay_out(operands.w)), served_by=FIXED)


def test_what_may_change_from_call_to_call_is_not_compiled_in():
    def is_fixed(call):
        return repr(describe(call, FIXED).arguments) != repr(describe(call, ORDINARY).arguments)

    call = call_on(H200, Problem(1, 896, 896))
    assert is_fixed(call)
    assert not any(is_fixed(call_on(H200, each)) for each in (Problem(2, 896, 896), Problem(1, 896, 896, batch=3)))
    for name, strides in (("x", (896 * 7, 7)), ("y", (896 * 7, 7)), ("w", (1024, 1))):
        assert not is_fixed(call._replace(**{name: getattr(call, name)._replace(strides=strides)}))


def test_only_tuning_compiles_for_a_shape():
    """Otherwise a program whose K grows with every token would compile at every token."""
    call = call_on(H200, Problem(1, 576, 7168))
    searched = [each for each in registry.search_space(call) if ("fixed", 1) in each.params]
    assert searched and not {*searched} & {*registry.defaults(call)}
    assert not any(is_of_use(call.problem, each) for each in searched)


@pytest.mark.parametrize("m", [1, 2, 3, 5])
def test_one_row_of_tiles_or_several(m):
    with state.forcing(solution := Solution.of("triton", "gemv", block_m=2, block_n=4, block_k=512)):
        checked(operands_for(TRITON_PLACE, m, 18, 1040, "fp16"), served_by=solution)

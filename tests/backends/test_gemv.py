"""The forms of `gemv` that are compiled for the call's sizes."""

import pytest
import torch

from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.triton import registry
from aiter_gemm.backends.triton.modules import kernels
from aiter_gemm.core.device import Device
from aiter_gemm.core.errors import Declined
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from aiter_gemm.tuner.fitting.measurements import is_of_use
from support import TRITON_PLACE, call_on, checked, column_major, fused, operands_for, padded

pytestmark = pytest.mark.triton
FIXED = Solution.of("triton", "gemv", block_m=1, block_n=4, block_k=512, fixed=1)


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


def test_fixed_sizes_are_for_one_row():
    with pytest.raises(Declined, match="fixed needs a single row"):
        BACKENDS["triton"].prepare(call_of(operands_for(TRITON_PLACE, 2, 8, 64, "fp16")), FIXED)


def test_only_tuning_compiles_for_a_shape():
    """Otherwise a program whose K grows with every token would compile at every token."""
    call = call_on(Device("sm90", 132, "NVIDIA H200"), Problem(1, 576, 7168))
    searched = [each for each in registry.search_space(call) if ("fixed", 1) in each.params]
    assert searched and not {*searched} & {*registry.defaults(call)}
    assert not any(is_of_use(call.problem, each) for each in searched)


@pytest.mark.parametrize("m", [1, 2, 3, 5])
def test_one_row_of_tiles_or_several(m):
    with state.forcing(solution := Solution.of("triton", "gemv", block_m=2, block_n=4, block_k=512)):
        checked(operands_for(TRITON_PLACE, m, 18, 1040, "fp16"), served_by=solution)

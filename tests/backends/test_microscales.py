"""AMD's loop for fp4 and fp8 with packed exponents, in the interpreter."""

import pytest

from aiter_gemm.core.call import Call
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import BY_IDS, MASKED, Problem, Solution
from aiter_gemm.dispatch import state
from grouping import checked_groups, row_groups
from support import CPU, HAS_GPU, call_on, checked, column_major, operands_for

pytestmark = pytest.mark.triton


@pytest.fixture(params=["gfx950", "gfx942"])
def as_on_amd(request, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    from aiter_gemm.kernels.shared import arguments

    if HAS_GPU or not hasattr(InterpreterBuilder, "create_dot_scaled"):
        pytest.skip("needs an interpreter that has the scaled product")
    device, scalings = Device(request.param, 256, ""), arguments._scalings
    monkeypatch.setattr(Call, "is_microscaled", property(lambda call: True))
    monkeypatch.setattr(arguments, "_scalings", lambda call, *rest: scalings(call._replace(device=device), *rest))


@pytest.mark.parametrize(("kernel", "params"), [("tiled", {"block_k": 256}), ("split_k", {"split": 2})])
@pytest.mark.parametrize(
    ("dtype", "wdtype", "scale"),
    [("fp4", "fp4", "1x32/1x32"), ("fp8", "fp4", "1x128/1x32"), ("fp8", "fp8", "1x32/1x96")],
)
def test_ragged_sizes_and_either_major_of_the_scales(as_on_amd, kernel, params, dtype, wdtype, scale):
    operands = operands_for(CPU, 19, 70, 608, dtype, wdtype=wdtype, scale=f"{scale}/ue8m0")
    with state.forcing(solution := Solution.of("triton", kernel, **params)):
        checked(operands, served_by=solution)
        checked(operands._replace(scale_a=column_major(operands.scale_a)), served_by=solution)


@pytest.mark.parametrize("op", [BY_IDS, MASKED])
def test_groups(as_on_amd, op):
    operands = row_groups(CPU, op, [3, 0, 20], 48, 256, "fp4", alignment=16)
    with state.forcing(solution := Solution.of("triton", "grouped", block_m=16, block_k=128, swap=1)):
        checked_groups(operands, served_by=solution)


@pytest.mark.parametrize(
    ("arch", "fields", "wanted"),
    [
        ("gfx950", {}, True), ("gfx942", {}, True), ("sm90", {}, False), ("gfx950", {"scale": "1x32/1x32"}, False),
        ("gfx950", {"b_major": "mn"}, False), ("gfx950", {"dtype": "e4m3fnuz"}, False),
    ],
)  # fmt: skip
def test_who_takes_it(arch, fields, wanted):
    problem = Problem(16, 64, 256, "fp4", "fp4", scale="1x32/1x32/ue8m0")._replace(**fields)
    assert call_on(Device(arch, 256, ""), problem).is_microscaled == wanted

"""AMD's loop for fp4 and fp8 with packed exponents, in the interpreter."""

import pytest

from aiter_gemm.core.call import Call
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import BY_IDS, MASKED, Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from grouping import checked_groups, row_groups
from support import CPU, HAS_GPU, call_on, checked, column_major, operands_for

pytestmark = pytest.mark.triton
GFX950 = Device("gfx950", 256, "")


@pytest.fixture
def as_on_gfx950(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    if HAS_GPU or not hasattr(InterpreterBuilder, "create_dot_scaled"):
        pytest.skip("needs an interpreter that has the scaled product")
    real = Call.is_microscaled.fget
    monkeypatch.setattr(Call, "is_microscaled", property(lambda call: real(call._replace(device=GFX950))))


@pytest.mark.parametrize(("kernel", "params"), [("tiled", {"block_k": 256}), ("split_k", {"split": 2})])
@pytest.mark.parametrize(
    ("dtype", "wdtype", "scale"),
    [("fp4", "fp4", "1x32/1x32"), ("fp8", "fp4", "1x128/1x32"), ("fp8", "fp8", "1x32/1x96")],
)
def test_ragged_sizes_and_either_major_of_the_scales(as_on_gfx950, kernel, params, dtype, wdtype, scale):
    operands = operands_for(CPU, 19, 70, 608, dtype, wdtype=wdtype, scale=f"{scale}/ue8m0")
    assert call_of(operands).is_microscaled
    with state.forcing(solution := Solution.of("triton", kernel, **params)):
        checked(operands, served_by=solution)
        checked(operands._replace(scale_a=column_major(operands.scale_a)), served_by=solution)


@pytest.mark.parametrize("op", [BY_IDS, MASKED])
def test_groups(as_on_gfx950, op):
    operands = row_groups(CPU, op, [3, 0, 20], 48, 256, "fp4", alignment=16)
    assert call_of(operands).is_microscaled
    with state.forcing(solution := Solution.of("triton", "grouped", block_m=16, block_k=128, swap=1)):
        checked_groups(operands, served_by=solution)


@pytest.mark.parametrize(
    ("arch", "fields", "wanted"),
    [
        ("gfx950", {}, True), ("gfx942", {}, True), ("sm90", {}, False), ("gfx950", {"scale": "1x32/1x32"}, False),
        ("gfx950", {"b_major": "mn"}, False), ("gfx942", {"dtype": "e4m3fnuz"}, False),
    ],
)  # fmt: skip
def test_who_takes_it(arch, fields, wanted):
    problem = Problem(16, 64, 256, "fp4", "fp4", scale="1x32/1x32/ue8m0")._replace(**fields)
    assert call_on(Device(arch, 256, ""), problem).is_microscaled == wanted

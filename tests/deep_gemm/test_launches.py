"""`set_num_sms` and `set_pdl`."""

import pytest
import torch

import aiter_gemm
from aiter_gemm import deep_gemm
from aiter_gemm.backends.triton.backend import describe
from aiter_gemm.core import settings
from aiter_gemm.core.device import Device, identify
from aiter_gemm.core.errors import Declined
from aiter_gemm.core.problem import MASKED, Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from aiter_gemm.testing.accuracy import same_bits
from grouping import checked_groups, row_groups
from support import CPU, GPU, HAS_GLUON, IS_HOPPER, TRITON_PLACE, call_on, checked, operands_for, row_for, write_rows

H200 = Device("sm90", 132, "")
BLOCKS = {"dtype": "e4m3fn", "wdtype": "e4m3fn", "scale": "1x128/128x128"}
needs_gluon = pytest.mark.skipif(not HAS_GLUON, reason="needs Gluon")


@pytest.fixture(autouse=True)
def defaults_afterwards(monkeypatch):
    monkeypatch.setattr(settings, "launches", settings.Launches())


@pytest.fixture
def many_units(monkeypatch):
    monkeypatch.setattr("aiter_gemm.integrations.deep_gemm.launches._units", lambda: H200.cu_num)


def test_the_values_and_their_range():
    units = identify(TRITON_PLACE).cu_num
    assert (deep_gemm.get_num_sms(), deep_gemm.get_pdl()) == (units, False)
    deep_gemm.set_num_sms(1)
    deep_gemm.set_pdl(True)
    assert (deep_gemm.get_num_sms(), deep_gemm.get_pdl()) == (1, True)
    for bad in (-1, units + 1, 1.5, None):
        with pytest.raises(ValueError, match=f"from 0 to {units}"):
            deep_gemm.set_num_sms(bad)
    deep_gemm.set_pdl(None)
    for everything in (units, 0):
        deep_gemm.set_num_sms(1)
        deep_gemm.set_num_sms(everything)
        assert settings.launches == settings.Launches()


def test_a_change_drops_the_plans_and_keeps_the_rows(many_units, tmp_path):
    operands, solution = operands_for(CPU, 8, 64, 256), Solution("torch", "swap_fp32")
    aiter_gemm.load_tables(write_rows(tmp_path / "t.csv", row_for(call_of(operands).problem, solution)))
    for change in (lambda: deep_gemm.set_num_sms(5), lambda: deep_gemm.set_pdl(True)):
        checked(operands, served_by=solution)
        change()
        assert aiter_gemm.stats()["plans"] == 0
        checked(operands, served_by=solution)
        change()
        assert aiter_gemm.stats()["plans"] > 0
    assert aiter_gemm.tgemm.explain(*operands[:2]).source == "exact"


@pytest.mark.triton
@pytest.mark.parametrize(
    ("kernel", "params", "fields", "blocks"),
    [
        ("tiled", {"persistent": 1}, {}, 7), ("tiled", {}, {}, 7), ("grouped", {}, {"op": MASKED, "batch": 4}, 7),
        pytest.param("hopper", {}, BLOCKS, 7, marks=needs_gluon),
        pytest.param("hopper", {"multicast": 1}, BLOCKS, 6, marks=needs_gluon),
        pytest.param("hopper_grouped", {}, {"op": MASKED, "batch": 4}, 7, marks=needs_gluon),
    ],
)  # fmt: skip
def test_the_grid_is_bounded(many_units, monkeypatch, kernel, params, fields, blocks):
    monkeypatch.setattr("aiter_gemm.backends.triton.backend.is_interpreted", lambda: False)
    problem, solution = Problem(4096, 4096, 1024, **fields), Solution.of("triton", kernel, **params)
    assert describe(call_on(H200, problem), solution).grid[0] >= H200.cu_num
    deep_gemm.set_num_sms(7)
    assert describe(call_on(H200, problem), solution).grid == (blocks, 1)
    if params.get("multicast"):
        deep_gemm.set_num_sms(1)
        with pytest.raises(Declined, match="set_num_sms"):
            describe(call_on(H200, problem), solution)


@pytest.mark.triton
def test_few_blocks_give_the_same_bits(many_units):
    dense, groups = (
        operands_for(TRITON_PLACE, 150, 200, 128, "fp16"),
        row_groups(TRITON_PLACE, MASKED, [3, 0, 70], 96, 128),
    )
    with state.forcing(solution := Solution.of("triton", "tiled", persistent=1)):
        before = checked(dense, served_by=solution)
        deep_gemm.set_num_sms(1)
        assert same_bits(checked(dense, served_by=solution), before)
    with state.forcing(solution := Solution.of("triton", "grouped")):
        checked_groups(groups, served_by=solution)


@pytest.mark.triton
@pytest.mark.parametrize("asked", [None, False, True])
@pytest.mark.parametrize("in_row", [0, 1])
def test_pdl_is_set_where_a_kernel_can_have_it(asked, in_row):
    deep_gemm.set_pdl(asked)
    problem, solution = Problem(1, 256, 1024), Solution.of("triton", "gemv", pdl=in_row)
    launch = describe(call_on(H200, problem), solution)
    assert launch.constants["PDL"] == launch.options.get("launch_pdl", False) == (in_row if asked is None else asked)
    if not in_row:
        for call in (call_on(Device("gfx942", 304, ""), problem), call_on(H200, problem._replace(preshuffled=True))):
            assert not describe(call, solution).constants["PDL"]


@pytest.mark.gpu
@pytest.mark.skipif(not (IS_HOPPER and HAS_GLUON and torch.cuda.get_device_capability()[0] == 9), reason="needs sm90")
@pytest.mark.parametrize("count", [2, 7])
def test_hoppers_kernels_under_both_settings(count):
    deep_gemm.set_num_sms(count)
    deep_gemm.set_pdl(True)
    dense = operands_for(GPU, 700, 1024, 1024, **BLOCKS)
    for operands, solution in (
        (dense, Solution.of("triton", "hopper")), (dense, Solution.of("triton", "hopper", multicast=1)),
        (dense, Solution.of("triton", "hopper", split=2)),
        (operands_for(GPU, 1, 256, 1024), Solution.of("triton", "gemv")),
    ):  # fmt: skip
        with state.forcing(solution):
            checked(operands, served_by=solution)
    with state.forcing(solution := Solution.of("triton", "hopper_grouped")):
        checked_groups(row_groups(GPU, MASKED, [3, 0, 300, 129], 1024, 512), served_by=solution)

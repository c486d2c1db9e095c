import pytest

from aiter_gemm import tgemm
from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.device import Device
from aiter_gemm.core.errors import Declined
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from support import (
    GPU,
    IS_HOPPER,
    ROOT,
    call_on,
    checked,
    checked_mm,
    column_major,
    inputs_for,
    mm_call,
    operands_for,
    row_for,
    run_python,
    write_rows,
)

LT = BACKENDS["cublaslt"]
needs_hopper = pytest.mark.skipif(not IS_HOPPER, reason="needs an NVIDIA GPU with fp8")


@pytest.mark.parametrize("scheme", [1, 4])
def test_reductions_in_the_outputs_type_are_out_of_range(scheme):
    assert "reduction" in LT.invalid(Solution.of("cublaslt", solidx=6, split=4, reduction=scheme))
    assert LT.invalid(Solution.of("cublaslt", solidx=6, split=4, reduction=2)) is None


def test_other_vendors_devices_are_declined():
    call = call_on(Device("gfx942", 304, "MI300X"), Problem(16, 64, 64))
    assert LT.declines(call) == "cublaslt does not run on gfx942"


@needs_hopper
@pytest.mark.parametrize(
    ("m", "dtype", "outdtype", "bias"),
    [
        (1, "bf16", "bf16", False), (16, "bf16", "bf16", True), (128, "fp16", "fp32", True),
        (16, "fp32", "fp32", True), (16, "e4m3fn", "bf16", True), (128, "e4m3fn", "fp32", True),
    ],
)  # fmt: skip
def test_every_candidate_is_right(m, dtype, outdtype, bias):
    inputs = inputs_for(GPU, m, 576, 7168, dtype, outdtype, bias=bias, scale="tensor" if dtype == "e4m3fn" else "none")
    if bias and dtype != "e4m3fn":
        inputs = inputs._replace(bias=inputs.bias.to(inputs.otype))
    candidates = LT.candidates(mm_call(*inputs))
    assert len(candidates) > 1
    for solution in candidates:
        assert LT.invalid(solution) is None
        with state.forcing(solution):
            assert tgemm.explain(*inputs).solution == solution
            checked_mm(*inputs)


@needs_hopper
def test_the_heuristics_tiles_are_also_tried_with_other_splits():
    candidates = LT.candidates(mm_call(*inputs_for(GPU, 128, 256, 7168)))
    offered, varied = ([dict(each.params) for each in part] for part in (candidates[:8], candidates[8:]))
    assert varied and {each["tile"] for each in varied} <= {each["tile"] for each in offered}
    assert max(each.get("split", 1) for each in varied) == 16


@needs_hopper
def test_an_unknown_algorithm_is_declined():
    call = mm_call(*inputs_for(GPU, 16, 576, 7168))
    for solution in (Solution.of("cublaslt", solidx=60000), Solution.of("cublaslt")):
        with pytest.raises(Declined):
            LT.prepare(call, solution)


REPLAY = """
from aiter_gemm import tgemm
from support import GPU, checked_mm, inputs_for
inputs = inputs_for(GPU, 16, 576, 7168)
checked_mm(*inputs)
print(tgemm.explain(*inputs).solution)
"""


@needs_hopper
def test_a_row_replays_in_a_new_process(tmp_path):
    solution = LT.candidates(mm_call(*inputs_for(GPU, 16, 576, 7168)))[-1]
    table = write_rows(tmp_path / "table.csv", row_for(Problem(16, 576, 7168), solution, GPU))
    done = run_python("-c", REPLAY, cwd=ROOT / "tests", AITER_GEMM_TABLES=str(table))
    assert done.stdout.strip() == str(solution), done.stderr


@needs_hopper
@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "fp8", "scale": "row", "bias": True},
        {"dtype": "fp8", "scale": "1x128/128x128", "s_major": "mn"},
        {"dtype": "fp8", "scale": "1x128/1x128", "s_major": "mn", "outdtype": "fp32", "accumulate": True},
        {"batch": 3, "a_major": "mn", "b_major": "mn", "accumulate": True},
    ],
    ids=str,
)
def test_every_algorithm_for_scales_batches_and_addends(fields):
    operands = operands_for(GPU, 132, 576, 1008, **fields)
    solutions = BACKENDS["cublaslt"].candidates(call_of(operands))
    assert solutions
    for solution in solutions:
        with state.forcing(solution):
            checked(operands, served_by=solution)


@needs_hopper
def test_square_blocks_for_the_input():
    operands = operands_for(GPU, 132, 576, 1024, "fp8", scale="128x128/1x128")
    operands = operands._replace(scale_b=column_major(operands.scale_b))
    with state.forcing(solution := BACKENDS["cublaslt"].default(call_of(operands))):
        checked(operands, served_by=solution)

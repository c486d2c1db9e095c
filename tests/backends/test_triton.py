import pytest

from aiter_gemm import tgemm
from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.triton import backend as triton_gemm
from aiter_gemm.core.errors import TableWarning
from aiter_gemm.core.problem import Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from support import (
    GPU,
    TRITON_PLACE,
    checked,
    checked_mm,
    inputs_for,
    operands_for,
    run_python,
    swept,
)

pytestmark = pytest.mark.triton
TRITON = BACKENDS["triton"]


@pytest.mark.parametrize(
    ("solution", "reason"),
    [
        (Solution("triton", "auto"), "no kernel 'auto'"),
        (Solution.of("triton", "tiled", block_m=48), "block_m is 48; expected one of"),
        (Solution.of("triton", "split_k", split=10**6), "split is 1000000; expected 1 to 128"),
        (Solution.of("triton", "gemv", tma=1), "no parameter 'tma'"),
    ],
)
def test_parameters_are_checked_before_anything_compiles(solution, reason):
    assert reason in TRITON.invalid(solution)


@pytest.mark.parametrize("m", [1, 33, 200])
def test_the_default_suits_any_m(monkeypatch, m):
    monkeypatch.setenv("AITER_GEMM_BACKEND", "triton")
    inputs = inputs_for(TRITON_PLACE, m, 72, 1100, "fp16", bias=True)
    checked_mm(*inputs)
    assert tgemm.explain(*inputs).backend == "triton"


def test_a_last_group_of_tiles_that_is_not_full():
    with state.forcing(solution := Solution.of("triton", "tiled", block_m=16, block_n=16)):
        checked(operands_for(TRITON_PLACE, 170, 40, 64, "fp16"), served_by=solution)


@pytest.mark.parametrize("split", [2, 5, 17, 40, 128])
def test_any_number_of_parts(split):
    """More parts than are gathered at once, parts of unequal length, and more parts than steps."""
    with state.forcing(Solution.of("triton", "split_k", block_n=16, block_k=32, split=split)):
        checked_mm(*inputs_for(TRITON_PLACE, 3, 20, 1300, "fp16"))


def test_a_launch_leaves_its_counters_at_zero(monkeypatch):
    """On a GPU the next launch shares them. The interpreter's get new ones, so no result would show it."""
    seen, make_plan = [], triton_gemm.launching_plan

    def watched(pool, call, launch, *others, **keywords):
        return make_plan(pool, call, lambda *given: seen.append(given[-1]) or launch(*given), *others, **keywords)

    monkeypatch.setattr(triton_gemm, "launching_plan", watched)
    with state.forcing(Solution.of("triton", "split_k", block_n=16, block_k=32, split=2)):
        checked_mm(*inputs_for(TRITON_PLACE, 3, 20, 64, "fp16"))
    assert seen and not any(counters.any() for counters in seen)


@pytest.mark.parametrize("xcds", [3, *swept(2, 8)])
@pytest.mark.parametrize("kernel", [{"split": 1}, {"split": 5}, {"persistent": 0}, {"persistent": 1}], ids=str)
def test_grouping_by_chiplet_reaches_every_tile(xcds, kernel):
    """Grids that the number of chiplets does not divide, and grids smaller than it."""
    name = "split_k" if "split" in kernel else "tiled"
    with state.forcing(Solution.of("triton", name, block_m=16, block_n=16, block_k=32, xcds=xcds, **kernel)):
        for m, n in ((3, 20), (40, 100)):
            checked_mm(*inputs_for(TRITON_PLACE, m, n, 160, "fp16"))


@pytest.mark.parametrize("majors", [("mn", "k"), ("k", "mn"), ("mn", "mn")], ids="".join)
def test_8_bit_operands_are_transposed_first_only_above_128_rows(majors):
    fields = {"scale": "1x128/128x128", "a_major": majors[0], "b_major": majors[1]}
    with state.forcing(solution := Solution.of("triton", "tiled", transposed=1)):
        checked(operands_for(TRITON_PLACE, 130, 40, 144, "fp8", **fields), served_by=solution)
        assert (
            "M above 128"
            in state.select(call_of(operands_for(TRITON_PLACE, 128, 40, 144, "fp8", **fields)))
            .explanation()
            .declined[0]
        )


@pytest.mark.falls_back
def test_partial_sums_that_outgrow_the_workspace_are_declined():
    inputs = inputs_for(TRITON_PLACE, 16, 16 * 513, 64, "fp16")
    solution = Solution.of("triton", "split_k", block_n=16, block_k=32, split=2)
    with state.forcing(solution), pytest.warns(TableWarning, match="do not fit in the workspace"):
        checked_mm(*inputs)


def test_the_other_back_ends_work_without_triton():
    program = """
import sys
sys.modules["triton"] = None
import torch
from aiter_gemm import tgemm
print(tgemm.mm(torch.ones(1, 8), torch.ones(1, 8)).item())
"""
    done = run_python("-c", program, AITER_GEMM_BACKEND="triton")
    assert done.stdout.strip() == "8.0"
    assert "Triton cannot be imported" in done.stderr


@pytest.mark.gpu
@pytest.mark.falls_back
def test_a_kernel_that_needs_too_much_shared_memory_is_declined():
    solution = Solution.of("triton", "tiled", block_m=128, block_n=128, block_k=128, stages=8, warps=8)
    with state.forcing(solution), pytest.warns(TableWarning, match="bytes of shared memory, and the device allows"):
        checked_mm(*inputs_for(GPU, 128, 128, 2048))


@pytest.mark.gpu
def test_nothing_compiles_after_warmup(monkeypatch):
    import triton

    monkeypatch.setenv("AITER_GEMM_BACKEND", "triton")
    x, w, *_ = inputs_for(GPU, 100, 208, 1024)
    tgemm.warmup(w, m=100)
    monkeypatch.setattr(triton, "compile", lambda *arguments, **keywords: pytest.fail("compiled"))
    for m in range(1, 101):
        checked_mm(x[:m], w)

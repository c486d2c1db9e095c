"""Every portable product, from its public function through our launcher to its machine code."""

import pytest

from aiter_gemm.backends.triton import registry
from aiter_gemm.core.elements import FP8
from aiter_gemm.core.problem import Problem
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from aiter_gemm.testing.accuracy import same_bits
from aiter_gemm.testing.reference import reference
from grouping import assert_written

from .calls import computed, held_scratch, spoil_workspaces
from .cases import BATCH, DECODE, FAMILIES, PREFILL, dense


@pytest.mark.parametrize(("family", "name"), [(family, name) for family, cases in FAMILIES.items() for name in cases])
def test_a_product_is_right(card, family, name):
    case = FAMILIES[family][name]
    operands = case.make()
    call = call_of(operands)
    if call.problem.dtype in FP8 and not call.device.has_fp8_units and (family == "gemv" or not call.problem.blocks):
        pytest.skip("it has no instructions for fp8")
    solution, expected = case.solution(operands), reference(operands)
    with state.forcing(solution):
        first = computed(operands)
        assert [each.program.kernel.name for each in card.launches] == [f"_{family}"], solution
        assert_written(first, expected, f"by {solution}")
        # With K in parts, the next launch meets the counters that this one left, and the parts arrive last to first.
        if card.launches[0].grid[1] > 1:
            card.backwards = True
            spoil_workspaces()
            assert same_bits(first, computed(operands)) and len(card.launches) == 2
    if card.arch == "gfx950" and "mxfp" in name:
        assert any(each.startswith("v_mfma_scale_") for each in card.launches[0].program.executed)
    assert not any(counters.any() for _, counters in held_scratch()), "a counter was not left at zero"


@pytest.mark.parametrize(("like", "sizes"), [
    ((1, 2112, 7168), (1, 24, 2320)), (DECODE, (13, 80, 1600)), (BATCH, (100, 80, 1088)), (PREFILL, (140, 144, 208)),
], ids=["one-row", "decode", "batch", "prefill"])  # fmt: skip
def test_each_setting_that_the_tuner_tries_is_right_in_some_candidate(card, like, sizes):
    operands = dense(like, *sizes).make()
    call, expected = call_of(operands), reference(operands)
    settings = {
        each: {(each.kernel, *setting) for setting in each.params if setting[0] != "split"}
        for each in registry.search_space(call._replace(problem=Problem(*like)))
    }
    untried = set().union(*settings.values())
    assert untried
    while untried:
        solution = max(settings, key=lambda each: len(settings[each] & untried))
        untried -= settings[solution]
        with state.forcing(solution):
            assert_written(computed(operands), expected, f"by {solution}")
        assert card.launches.pop().program.kernel.name == f"_{solution.kernel}"

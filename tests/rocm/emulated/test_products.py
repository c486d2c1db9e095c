"""Every portable product, from its public function through our launcher to its machine code."""

import pytest

from aiter_gemm.backends import BACKENDS
from aiter_gemm.core import scratch
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from aiter_gemm.testing.accuracy import same_bits
from aiter_gemm.testing.reference import reference
from aiter_gemm.tuner.benchmark.public import public_call
from grouping import assert_written

from .cases import FAMILIES


def computed(operands):
    """The pretended card's new tensors start as NaN, as do those that a case brings."""
    out = None if operands.out is None else operands.out.clone()
    addend = out if operands.addend is operands.out else operands.addend
    result = public_call(operands._replace(out=out, addend=addend))()
    return result if out is None else out


@pytest.mark.parametrize(("family", "name"), [(family, name) for family, cases in FAMILIES.items() for name in cases])
def test_a_product_is_right(card, family, name):
    case = FAMILIES[family][name]
    operands = case.make()
    if "has no instructions" in (reason := BACKENDS["triton"].declines(call_of(operands)) or ""):
        pytest.skip(reason)
    solution, expected = case.solution(operands), reference(operands)
    with state.forcing(solution):
        first = computed(operands)
        assert [each.program.kernel.name for each in card.launches] == [f"_{family}"], solution
        assert_written(first, expected, f"by {solution}")
        # With K in parts, the next launch meets the counters that this one left, and the parts arrive last to first.
        if card.launches[0].grid[1] > 1:
            card.backwards = True
            assert same_bits(first, computed(operands)) and len(card.launches) == 2
    for held in scratch._devices.values():
        assert not any(counters.any() for _, counters in held.by_stream.values()), "a counter was not left at zero"

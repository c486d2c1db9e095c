"""One call of each kind of dense product."""

import pytest

from aiter_gemm.ops.describe import result_shape
from aiter_gemm.testing.accuracy import poisoned
from aiter_gemm.testing.reference import reference
from aiter_gemm.tuner.benchmark.public import public_call
from support import operands_for

BLOCKS = "1x128/128x128"
KINDS = {
    "general": {"batch": 2, "b_major": "mn", "accumulate": True},
    "fp32 addend": {"outdtype": "fp32", "a_major": "mn", "b_major": "mn", "accumulate": True},
    "fp8 rows": {"dtype": "fp8", "scale": "row", "bias": True},
    "int8 rows": {"dtype": "int8", "scale": "row"},
    "shuffled rows": {"dtype": "fp8", "scale": "row", "preshuffled": True},
    "blocks": {"dtype": "fp8", "scale": BLOCKS, "s_major": "mn"},
    "shuffled blocks": {"dtype": "fp8", "scale": BLOCKS, "preshuffled": True},
    "transposed blocks": {"dtype": "fp8", "scale": BLOCKS, "b_major": "mn"},
    "fp8 addend": {"dtype": "fp8", "scale": "tensor", "outdtype": "fp32", "accumulate": True},
    "fp4": {"dtype": "fp8", "wdtype": "fp4", "scale": "1x128/1x32/ue8m0"},
    "awq": {"dtype": "fp16", "wdtype": "int4", "scale": "none/1x128", "op": "awq", "bias": True},
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def unchecked(kind, place, m=8, n=64, k=256, seed=0):
    """Operands whose public call writes a poisoned tensor or the addend, if it must write one."""
    operands = operands_for(place, m, n, k, seed=seed, **KINDS[kind])
    if operands.addend is not None:
        return operands._replace(out=operands.addend)
    if "/" in operands.recipe:
        return operands._replace(out=poisoned(result_shape(operands), operands.otype, place))
    return operands


def prepared(*arguments, **keywords):
    """Those operands, their reference, and the public call."""
    operands = unchecked(*arguments, **keywords)
    return operands, reference(operands._replace(out=None)), public_call(operands)

"""The kernels' records, and what a launch takes from the operands."""

import pytest
import torch

from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.triton.registry import KERNELS
from aiter_gemm.core.device import Device
from aiter_gemm.core.errors import Declined
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch.select import prepare
from aiter_gemm.ops.describe import call_of
from aiter_gemm.testing.reference import reference
from support import TRITON_PLACE, call_on, operands_for, run_python

pytestmark = pytest.mark.triton
TRITON = BACKENDS["triton"]
PORTABLE_DENSE = [name for name, each in KERNELS.items() if "gemm" in each.operations and not each.trial]


def test_a_format_that_no_kernel_serves_is_declined():
    call = call_on(Device("sm90", 132, ""), Problem(16, 64, 256, "fp16", "int4", "fp16", scale="none/1x128", op="awq"))
    call = call._replace(problem=call.problem._replace(op="other"))
    assert TRITON.declines(call) == "triton has no kernel for other"
    with pytest.raises(Declined, match="no default"):
        TRITON.default(call)


def test_without_gluon_the_portable_kernels_serve_and_every_range_is_checked():
    program = """
import sys, torch
from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing.products import call_for
call = call_for(Shape(Problem(4096, 4096, 2048, "e4m3fn", "e4m3fn", scale="1x128/128x128")), torch.device("cpu"))
sys.modules["triton.experimental.gluon"] = None
triton = BACKENDS["triton"]
print(triton.default(call._replace(device=Device("sm90", 132, ""))).kernel)
print(*(triton.invalid(Solution.of("triton", "hopper", split=split)) for split in (2, 17)))
"""
    done = run_python("-c", program)
    assert done.stdout.splitlines() == ["tiled", "None parameter split is 17; expected 1 to 16"], done.stderr


@pytest.mark.parametrize("kernel", PORTABLE_DENSE)
def test_a_plan_ignores_what_its_call_lacks_and_takes_integer_factors(kernel):
    operands = operands_for(TRITON_PLACE, 3, 16, 64, "fp16")._replace(alpha=2)
    plan, _ = prepare(TRITON, call_of(operands), Solution.of("triton", kernel))
    unread = torch.full((3, 16), float("nan"), device=TRITON_PLACE)
    for alpha in (1, 3):
        result = plan(operands._replace(alpha=alpha, addend=unread, bias=unread[0], scale_c=unread[0, 0], beta=0))
        assert reference(operands._replace(alpha=alpha)).error(result) <= 1

"""Helpers for the tests of grouped products."""

import torch

from aiter_gemm.core.device import identify
from aiter_gemm.core.problem import K_GROUPED, Problem
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing import groups, products
from aiter_gemm.testing.reference import reference
from support import assert_close, compute

FORMATS = {
    "bf16": {},
    "fp8": {"dtype": "fp8", "wdtype": "fp8", "scale": "1x128/128x128", "s_major": "mn"},
    "fp4": {"dtype": "fp8", "wdtype": "fp4", "scale": "1x128/1x32/ue8m0"},
}


def _operands(problem, place, **how):
    shape = Shape(problem.on(identify(place).arch))
    assert products.unsupported(shape, place) is None
    return groups.make_operands(shape, place, **how)


def row_groups(place, op, sizes, n, k, kind="bf16", alignment=128, rows=None, seed=0, **fields):
    """By default the buffer has some rows to spare, and the result on a CPU is of a type that the interpreter has."""
    fields = {"outdtype": "fp16" if place.type == "cpu" else "bf16", **FORMATS[kind], **fields}
    problem = Problem(max(sum(sizes) // len(sizes), 1), n, k, op=op, batch=len(sizes), **fields)
    if rows is None:
        used = max(sizes) if op.endswith("masked") else sum(-(-size // alignment) * alignment for size in sizes)
        rows = used // 16 * 16 + 32
    return _operands(problem, place, seed=seed, sizes=sizes, alignment=alignment, rows=rows)


def depth_groups(place, suffix, sizes, m, n, kind="bf16", seed=0, **fields):
    major = "mn" if suffix == "tn" else "k"
    quantized = {**FORMATS["fp8"], "scale": "1x128/1x128"} if kind == "fp8" else {}
    fields = {"outdtype": "fp32", "accumulate": True, "a_major": major, "b_major": major, **quantized, **fields}
    return _operands(Problem(m, n, 128, op=K_GROUPED, batch=len(sizes), **fields), place, seed=seed, sizes=sizes)


def with_layout(operands, values, **fields):
    layout = torch.as_tensor(values, dtype=torch.int32).to(operands.x.device)
    return operands._replace(layout=layout, groups=operands.groups._replace(**fields))


def assert_written(out, expected, about=""):
    """Every element of the rows that are written, and that the others still hold their NaN."""
    assert_close(out, expected, about)
    assert expected.rows is None or out[~expected.rows].isnan().all(), f"a row was written that no group has {about}"


def checked_groups(operands, served_by=None):
    """Into a poisoned result, and with an addend in place too."""
    call = call_of(operands)
    route = state.select(call).explanation()
    assert served_by in (None, route.solution, route.backend), route
    expected, about = reference(operands), f"at {call.problem}, by {route}"
    operands.out.fill_(float("nan"))
    assert compute(operands) is operands.out
    assert_written(operands.out, expected, about)
    if operands.addend is not None:
        both = operands.addend.clone()
        assert_close(compute(operands._replace(addend=both, out=both)), expected, about)
    return operands.out

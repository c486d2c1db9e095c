"""What we are measured against: torch and DeepGEMM, called as their users call them."""

import functools
import importlib
from types import ModuleType
from typing import NamedTuple

import torch
from torch.nn.functional import linear

from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.pytorch import grouped_mm
from aiter_gemm.core import torch_internals
from aiter_gemm.core.call import Call, Plan
from aiter_gemm.core.elements import FP8, HALVES, native_fp8
from aiter_gemm.core.operands import Operands
from aiter_gemm.core.problem import K_GROUPED, MASKED, Problem
from aiter_gemm.core.torch_internals import scaled_mm
from aiter_gemm.dispatch.select import prepare
from aiter_gemm.formats.maker import Maker
from aiter_gemm.ops.describe import call_of, result_shape
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing.groups import group_sizes
from aiter_gemm.testing.products import make_operands, weights_of, with_weights
from aiter_gemm.testing.timer import Product, Weights

from .public import grouped_product


class Side(NamedTuple):
    """The arguments of a timer's `load`."""

    product: Product
    weights: Weights | None = None  # if they are not those of the product under test


def plan_product(plan: Plan, operands: Operands) -> Product:
    return lambda *weights: plan(with_weights(operands, *weights))


def for_timing(operands: Operands) -> Operands:
    """An addend is updated in place, as a gradient is."""
    if operands.addend is None:
        return operands
    addend = operands.addend.clone()
    return operands._replace(addend=addend, out=addend)


def torch_side(operands: Operands) -> Side:
    """`F.linear`, `addmm`, `baddbmm` or `_scaled_mm`. Where none gives the answer, several torch operations.

    It is for timing only. Shuffled weights are taken as they lie, to give torch's time for plain ones, and for a
    format that torch lacks the product is its `stand_in`.
    """
    call = call_of(operands)
    if call.grouping:
        return _torch_grouped(call)
    problem = call.problem._replace(preshuffled=False)
    if (other := stand_in(problem, call.device.arch)) != problem:
        instead = make_operands(Shape(other), call.place)
        return Side(torch_side(instead).product, weights_of(instead))
    x, _, bias, otype, scale_a, scale_b, _, _, addend = operands[:9]
    call = call._replace(problem=problem)
    is_fp8 = BACKENDS["scaled_mm"].declines(call) is None
    if is_fp8 and problem.scale == "row" and scale_a is not None:
        return Side(lambda w, b: scaled_mm(x, w.t(), scale_a, b.view(1, -1), bias, None, otype))
    if is_fp8 and problem.outdtype in HALVES:
        return Side(lambda w: scaled_mm(x, w.t(), scale_a, scale_b, bias, None, otype))  # type: ignore[arg-type]
    if problem.scale == "none" and otype == x.dtype:
        if addend is not None:
            multiply_add = torch.addmm if problem.batch == 1 else torch.baddbmm
            return Side(lambda w: multiply_add(addend, x, w.mT, out=addend))
        return Side((lambda w: linear(x, w, bias)) if problem.batch == 1 else (lambda w: torch.bmm(x, w.mT)))
    return Side(plan_product(prepare(BACKENDS["scaled_mm" if is_fp8 else "torch"], call)[0], operands))


def _torch_grouped(call: Call) -> Side:
    """`torch._grouped_mm` in bf16, on as many rows packed without padding; or else `torch.mm` for each group.

    It has no block scales, and for groups of K it gives bf16 and adds to nothing.
    """
    problem, make = call.problem, Maker(call.problem, call.place, 0)
    (m, n, k), sizes, along_k = problem[:3], group_sizes(problem), problem.op == K_GROUPED
    if along_k:
        x, w = (make.matrix("bf16", (rows, sum(sizes)), "mn", 0) for rows in (m, n))
    else:
        x, w = make.values("bf16", sum(sizes), k), make.matrix("bf16", (len(sizes), n, k), problem.b_major, 0)
    if grouped_mm.runs_on(call.device, len(sizes)) and not any(
        size % 8 for size in ((m, n, *sizes) if along_k else (n, k))
    ):
        ends = torch.tensor(sizes, device=call.place).cumsum(0, dtype=torch.int32)
        return Side(lambda w: torch_internals.grouped_mm(x, w.mT, ends), (w,))
    parts = x.split(sizes, int(along_k))
    return Side(lambda w: [a @ b.T for a, b in zip(parts, w.split(sizes, 1) if along_k else w, strict=True)], (w,))


def stand_in(problem: Problem, arch: str) -> Problem:
    """The nearest product that torch has: plain weights for packed, and per-tensor fp8 for int8 and block scales."""
    m, n, k = problem[:3]
    if problem.is_packed:
        return Problem(m, n, k, problem.dtype, problem.dtype, problem.dtype, problem.bias)
    if problem.blocks or problem.dtype == "int8":
        fp8 = problem.dtype if problem.dtype in FP8 else native_fp8(arch)
        return Problem(m, n, k, fp8, fp8, problem.outdtype, problem.bias, "tensor")
    return problem


@functools.cache
def deep_gemm() -> ModuleType | None:
    try:
        module = importlib.import_module("deep_gemm")
    except Exception:  # Its import also looks for a CUDA toolkit.
        return None
    return module if hasattr(module, "fp8_gemm_nt") and module.__name__ == "deep_gemm" else None


def deep_gemm_side(operands: Operands, problem: Problem) -> Side | None:
    """If DeepGEMM is installed, and this is one of the block-scaled or grouped products that it offers on Hopper."""
    x, blocks, groups = operands.x, problem.blocks, operands.groups
    if not (_is_offered(problem) and x.is_cuda):
        return None
    if (module := deep_gemm()) is None or torch.version.hip or torch.cuda.get_device_capability(x.device)[0] != 9:
        return None
    if groups is not None:
        hint = int(1.2 * groups.expected_m) if blocks else groups.expected_m  # as in its own benchmark
        return Side(grouped_product(module, operands, groups._replace(expected_m=hint)))
    assert blocks is not None
    d = x.new_empty(result_shape(operands), dtype=operands.otype) if operands.addend is None else operands.addend
    a, recipe = (x, operands.scale_a), (1, blocks.b_rows, 128)
    return Side(lambda *b: module.fp8_gemm_nt(a, b, d, operands.addend, recipe))


def _is_offered(problem: Problem) -> bool:
    m, n, k = problem[:3]
    plain = Problem(m, n, k, op=problem.op, batch=problem.batch)
    forward = plain._replace(dtype="e4m3fn", wdtype="e4m3fn", scale="1x128/128x128", s_major=problem.s_major)
    gradient = forward._replace(outdtype="fp32", scale="1x128/1x128", accumulate=True)
    if problem.op == K_GROUPED:
        in_bf16 = plain._replace(outdtype="fp32", a_major="mn", b_major="mn", accumulate=True)
        return problem in (gradient, in_bf16) and not (m % 8 or n % 8 or k * problem.batch % 128)
    if problem.is_grouped:
        offered = forward, plain, plain._replace(b_major="k" if problem.op == MASKED else "mn")
        return problem in offered and not (n % 8 or k % 64)
    return problem in (forward, gradient) and not (n % 8 or k % 16)

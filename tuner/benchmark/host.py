"""The host time of one eager call, against `F.linear`'s, on products so small that the GPU keeps up."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.functional import linear

from aiter_gemm import awq_gemm, deep_gemm, gemm, gemm_a8w8, gemm_a8w8_blockscale, tgemm
from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.device import identify
from aiter_gemm.core.errors import Declined
from aiter_gemm.core.problem import MASKED, Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.dispatch.select import prepare
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing import products
from aiter_gemm.testing.timer import host_microseconds, ratios

TINY = Problem(16, 64, 256)
_ROUNDS = 21
_FP8 = TINY._replace(dtype="fp8", wdtype="fp8", scale="tensor")
_BLOCKS = _FP8._replace(m=64, n=128, scale="1x128/128x128")
_SPLIT = {"block_k": 64, "split": 2}


class _EngineWeight(torch.nn.Parameter):
    """As vLLM's, which pass every function through Python."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return super().__torch_function__(function, types, arguments, keywords or {})  # type: ignore[misc]


def _cases(place: torch.device) -> Iterator[tuple[str, Problem, str | Solution, Callable[[], Any]]]:
    """`tgemm.mm` on each back end and on the launches that take most work, and the other products on our kernels."""

    def made(problem: Problem) -> Any:
        return products.make_operands(Shape(problem.on(identify(place).arch)), place)

    x, w = made(TINY)[:2]
    for name in BACKENDS:
        yield name, TINY, name, lambda: tgemm.mm(x, w)
    yield "triton, split K", TINY, Solution.of("triton", "split_k", **_SPLIT), lambda: tgemm.mm(x, w)
    yield "triton, split K, TMA", TINY, Solution.of("triton", "split_k", **_SPLIT, tma=1), lambda: tgemm.mm(x, w)
    held, by_columns, c = _EngineWeight(w, requires_grad=False), w.T, x.new_zeros(TINY[:2])
    yield "triton, Parameter subclass", TINY, "triton", lambda: tgemm.mm(x, held)
    yield "triton, gemm", TINY, "triton", lambda: gemm(x, by_columns)
    yield "triton, gemm adding to c", TINY, "triton", lambda: gemm(x, by_columns, c, beta=1)
    x8, w8, _, otype, a, b = made(_FP8)[:6]
    for name in ("triton", "scaled_mm"):
        yield f"{name}, fp8", _FP8, name, lambda: tgemm.mm(x8, w8, None, otype, a, b)
    xq, wq, _, _, of_x, of_w = made(by_rows := _FP8._replace(scale="row"))[:6]
    yield "triton, gemm_a8w8", by_rows, "triton", lambda: gemm_a8w8(xq, wq, of_x, of_w)
    xb, wb, _, _, sa, sb = made(_BLOCKS)[:6]
    d = x.new_empty(_BLOCKS[:2])
    yield "triton, gemm_a8w8_blockscale", _BLOCKS, "triton", lambda: gemm_a8w8_blockscale(xb, wb, sa, sb)
    yield "triton, fp8_gemm_nt", _BLOCKS, "triton", lambda: deep_gemm.fp8_gemm_nt((xb, sa), (wb, sb), d)
    awq = made(packed := TINY._replace(wdtype="int4", scale="none/1x128", op="awq"))
    yield "triton, awq_gemm", packed, "triton", lambda: awq_gemm(awq.x, awq.w, awq.scale_b, awq.zeros)
    groups = made(grouped := TINY._replace(op=MASKED, batch=2))
    masked = groups.x, groups.w, groups.out, groups.layout, TINY.m
    yield "triton, masked groups", grouped, "triton", lambda: deep_gemm.m_grouped_bf16_gemm_nt_masked(*masked)


def host_times(place: torch.device) -> list[dict[str, Any]]:
    x, w = products.make_operands(Shape(TINY), place)[:2]
    results = []
    for name, problem, route, product in _cases(place):
        with contextlib.suppress(Declined):
            call = products.call_for(Shape(problem.on(identify(place).arch)), place)
            backend, solution = (route, None) if isinstance(route, str) else (route.backend, route)
            theirs, ours = [], []
            with state.forcing(prepare(BACKENDS[backend], call, solution)[1]):
                for _ in range(_ROUNDS):
                    theirs.append(host_microseconds(lambda: linear(x, w), place))
                    ours.append(host_microseconds(product, place))
            times = {"torch_us": statistics.median(theirs), "us": statistics.median(ours)}
            results.append({"route": name, **times, "share": statistics.median(ratios(ours, theirs))})
    return results

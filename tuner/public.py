"""The public call that a user would write for some operands."""

import functools
from typing import Any

from aiter_gemm import awq_gemm, deep_gemm, gemm, gemm_a8w8, tgemm
from aiter_gemm.core.operands import AWQ, Operands
from aiter_gemm.core.problem import blocks_of


def public_call(operands: Operands) -> functools.partial[Any]:
    """Calling it computes the product. Where the function needs an output tensor, `operands` has one."""
    arguments: tuple[Any, ...] = operands[:10]
    x, w, bias, otype, scale_a, scale_b, _, out, addend, zeros = arguments
    if operands.recipe == AWQ:
        return functools.partial(awq_gemm, x, w, scale_b, zeros, bias)
    if blocks := blocks_of(operands.recipe):
        pairs = (x, scale_a), (w, scale_b)
        return functools.partial(deep_gemm.fp8_fp4_gemm_nt, *pairs, out, addend, None, blocks[:2], blocks[2:])
    if addend is not None and (x.element_size() == 1 or operands.shuffled):
        return functools.partial(deep_gemm.cublaslt_gemm_nt, x, w, out, addend)
    if addend is not None or w.dim() == 3:
        return functools.partial(gemm, x, w.mT, addend, beta=float(addend is not None), out=out, out_dtype=otype)
    if x.element_size() == 1 and otype and otype.itemsize > 1 and scale_b is not None and scale_b.numel() > 1:
        return functools.partial(gemm_a8w8, x, w, scale_a, scale_b, bias, otype)
    return functools.partial(tgemm.mm, *operands[:7])

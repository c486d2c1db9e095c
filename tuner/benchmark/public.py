"""The public call that a user would write for some operands."""

import functools
from types import ModuleType
from typing import Any

import torch

from aiter_gemm import (
    awq_gemm,
    batched_gemm_a8w8_CK,
    batched_gemm_bf16_CK,
    deep_gemm,
    gemm,
    gemm_a8w8,
    grouped_mm,
    tgemm,
)
from aiter_gemm.core.operands import Groups, Operands
from aiter_gemm.core.problem import BY_ENDS, K_GROUPED, MASKED, blocks_of
from aiter_gemm.formats.lowbit.checkpoints import Origin, Read
from aiter_gemm.formats.lowbit.format import LowBit, parsed
from aiter_gemm.formats.lowbit.tensor import QuantizedTensor
from aiter_gemm.ops.path import as_checked, run
from aiter_gemm.testing.products import weights_of, with_weights
from aiter_gemm.testing.timer import Product


def public_call(operands: Operands) -> functools.partial[Any]:
    """Calling it computes the product. Where the function needs an output tensor, `operands` has one."""
    arguments: tuple[Any, ...] = operands[:10]
    x, w, bias, otype, scale_a, scale_b, _, out, addend, zeros = arguments
    if operands.format.startswith(LowBit.name):
        packing, n = parsed(operands.format)
        read = Read(w, None, packing, Origin("", (1, packing.depth), ()), (*w.shape[:-2], n, x.shape[-1]))
        weights = QuantizedTensor(read, x.dtype)
        if operands.groups is not None:
            return functools.partial(grouped_mm, x, weights.mT, operands.layout)
        return functools.partial(tgemm.mm, x, weights, bias, otype)
    if operands.groups is not None:
        return functools.partial(grouped_product(deep_gemm, operands, operands.groups), *weights_of(operands))
    if operands.format == "awq":
        return functools.partial(awq_gemm, x, w, scale_b, zeros, bias)
    # The functions for scales in bytes cannot write into a given tensor.
    if operands.format not in ("", "shuffled") or (scale_a is not None and scale_a.dtype == torch.uint8):
        return functools.partial(run, as_checked, operands)
    if w.dim() == 3 and scale_a is not None:
        return functools.partial(batched_gemm_a8w8_CK, x, w, scale_a, scale_b, bias, otype)
    if w.dim() == 3 and bias is not None:
        return functools.partial(batched_gemm_bf16_CK, x, w, bias, otype)
    if blocks := blocks_of(operands.recipe):
        pairs = (x, scale_a), (w, scale_b)
        return functools.partial(deep_gemm.fp8_fp4_gemm_nt, *pairs, out, addend, None, blocks[:2], blocks[2:])
    if addend is not None and (x.element_size() == 1 or operands.format):
        return functools.partial(deep_gemm.cublaslt_gemm_nt, x, w, out, addend)
    if addend is not None or w.dim() == 3:
        return functools.partial(gemm, x, w.mT, addend, beta=float(addend is not None), out=out, out_dtype=otype)
    if x.element_size() == 1 and otype and otype.itemsize > 1 and scale_b is not None and scale_b.numel() > 1:
        return functools.partial(gemm_a8w8, x, w, scale_a, scale_b, bias, otype)
    return functools.partial(tgemm.mm, *operands[:7])


def public_product(operands: Operands) -> Product:
    """That call, for any copy of the weights."""
    if operands.groups is not None and not operands.format:
        return grouped_product(deep_gemm, operands, operands.groups)
    return lambda *weights: public_call(with_weights(operands, *weights))()


def grouped_product(module: ModuleType, operands: Any, groups: Groups) -> Product:
    """Through our `deep_gemm`, or through DeepGEMM itself."""
    blocks, out = blocks_of(operands.recipe), operands.out
    is_transposed = groups.op == K_GROUPED and operands.x.dim() == 2
    options: dict[str, Any] = {}
    if groups.op == K_GROUPED:
        name = f"k_grouped_{{}}_gemm_{'tn' if is_transposed else 'nt'}_contiguous"
        rest: tuple[Any, ...] = operands.layout.tolist(), operands.layout, operands.addend
        options = {"recipe": (1, 1, blocks.a_depth)} if blocks else {}
    else:
        name = f"m_grouped_{{}}_gemm_nt_{'masked' if groups.op == MASKED else 'contiguous'}"
        rest = (operands.layout, groups.expected_m) if groups.op == MASKED else (operands.layout,)
        options = {"recipe_a": blocks[:2], "recipe_b": blocks[2:]} if blocks else {}
        if groups.op == BY_ENDS:
            options |= {"use_psum_layout": True, "expected_m_for_psum_layout": groups.expected_m or None}
    function = getattr(module, name.format("fp8" if blocks else "bf16"))

    def argument(values: Any, scales: Any = None) -> Any:
        if is_transposed:
            values, scales = values.t(), scales.t() if blocks else None
        return (values, scales) if blocks else values

    a = argument(operands.x, operands.scale_a)
    return lambda w, scales=operands.scale_b: function(a, argument(w, scales), out, *rest, **options)

"""Humming, the peer for low-bit weights, where `humming-kernels` is installed."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch

from aiter_gemm.core.operands import Operands
from aiter_gemm.core.problem import Problem
from aiter_gemm.formats.lowbit.format import usual_packing

from .baseline import Side

_CODES = {"int4": "uint4", "int8": "uint8", "fp4": "float4e2m1", "e4m3fn": "float8e4m3"}
_SCALES = {"e8m0": "float8e8m0", "e4m3fn": "float8e4m3"}
_TENSORS = "weight", "weight_scale", "zero_point"


@functools.cache
def _layers() -> ModuleType | None:
    try:
        return importlib.import_module("humming.layer")
    except Exception:  # Its import also looks for a GPU and a CUDA toolkit.
        return None


def humming_side(operands: Operands, problem: Problem) -> Side | None:
    """Its own layer, with its own default configs, on random weights of the same kind."""
    is_offered = problem.is_packed and not (problem.is_grouped or problem.bias) and problem.wdtype in _CODES
    if not (is_offered and operands.x.is_cuda) or torch.version.hip or problem.n % 128 or problem.k % 128:
        return None
    if problem.outdtype != problem.dtype or _layers() is None:
        return None
    layer = _layer(problem._replace(m=1), operands.x.dtype, operands.x.device)
    names = [name for name in _TENSORS if getattr(layer, name, None) is not None and getattr(layer, name).numel()]
    # It would compile its kernels for every M, and then pick this one.
    ranges = importlib.import_module("humming.tune").get_heuristics_config(layer.humming_config)
    keywords = {"tuning_config": [[0, 1 << 30, config] for low, high, config in ranges if low < problem.m <= high]}

    def product(*weights: torch.Tensor) -> Any:
        return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), (operands.x,), keywords)

    return Side(product, tuple(getattr(layer, name).detach() for name in names))


@functools.lru_cache(16)
def _layer(problem: Problem, dtype: torch.dtype, place: torch.device) -> Any:
    packing = usual_packing(problem)
    config = {
        "dtype": _CODES[problem.wdtype], "group_size": packing.depth if packing.scale_size else 0,
        "scale_dtype": _SCALES.get(packing.scales), "has_zero_point": packing.has_zeros,
    }  # fmt: skip
    layer = _layers().HummingLayer(problem.n, problem.k, config, torch_dtype=dtype).to(place)  # type: ignore[union-attr]
    layer.load_from_unquantized(torch.randn(problem.n, problem.k, dtype=dtype, device=place))
    layer.transform()
    return layer

"""Layers with 4- or 8-bit weights, which we repack in place of the engine.

There is room for one layout only. So such a layer is decided while it still holds the checkpoint's tensors, and our
bytes then take the place of its largest parameter. Its other parameters stay, for the engine's loaders to write into.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from ... import quantized
from ...core.errors import Declined
from ...core.operands import Operands
from ...formats.lowbit.tensor import QuantizedTensor
from . import contest, layers, products
from .layers import Changes, Route
from .products import Run


def holds_codes(name: str, parameter: Tensor) -> bool:
    return name in ("qweight", "weight_packed") or (name == "weight" and parameter.dtype == torch.uint8)


def kernel_of(layer: Any) -> str:
    holder = getattr(layer, "scheme", None) or layer.quant_method
    return type(getattr(holder, "kernel", None) or holder).__name__


def read(layer: Any, dtype: torch.dtype) -> tuple[QuantizedTensor, bool]:
    """The weight that the layer's tensors stand for, and whether its reader was given the codes transposed."""
    given = {name: each.detach() for name, each in layers.parameters_of(layer).items()}
    (name, codes), k = next(iter(given.items())), layers.depth_of(layer)
    config = getattr(layer.quant_method, "quant_config", None)
    if "weight_g_idx" in given or getattr(config, "desc_act", False):
        raise Declined("its weights are in act-order")
    if name == "qweight" and len(codes) == k:
        return quantized.from_awq(codes, given["scales"], given["qzeros"]), False
    if name == "qweight" and getattr(config, "is_sym", False):  # The engines ignore the zero points of these.
        return quantized.from_compressed_tensors(codes.T, given["scales"].T, bits=32 * len(codes) // k), True
    if name == "qweight":
        return quantized.from_gptq(codes, given["scales"], given["qzeros"]), False
    scales = given["weight_scale"]
    if codes.dtype == torch.int32:
        zeros, bits = given.get("weight_zero_point"), 32 * codes.shape[1] // k
        return quantized.from_compressed_tensors(codes, scales, zeros, bits=bits), False
    if scales.dtype == torch.uint8:
        return quantized.from_mxfp4(codes, scales, dtype=dtype), False
    # A fused layer has a factor for each of its parts, and the engines take the largest.
    factor = given["weight_scale_2"].max() if "weight_scale_2" in given else 1 / given["weight_global_scale"].max()
    return quantized.from_nvfp4(codes, scales, factor, dtype=dtype), False


class Repacked:
    """One layer's weight in our layout, at an address that never changes."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        (self._name, codes), self._dtype = next(iter(layers.parameters_of(layer).items())), dtype
        self._weight, self._is_transposed = read(layer, dtype)
        self._codes_shape, self._codes_type = codes.shape, codes.dtype
        (self._bytes,) = self._weight.parts()

    def take_over(self, layer: Any) -> None:
        getattr(layer, self._name).data = self._bytes

    def changes(self, layer: Any, run: Run) -> Changes:
        n, k = self._weight.shape
        stored: Any = self._weight.as_weights(Operands(self._bytes.new_empty((0, k), dtype=self._dtype), self._weight))
        form = stored.format, n, k, tuple(self._bytes.shape)
        changes = layers.with_product(layer, functools.partial(products.repacked, run, self._name, form))
        method = changes.get("quant_method") or copy.copy(layer.quant_method)
        method.process_weights_after_loading, method.restore_weights_before_loading = self._repack, self._restore
        return changes | {"quant_method": method}

    def _holds_bytes(self, layer: Any) -> bool:
        return bool(getattr(layer, self._name).shape == self._bytes.shape)

    def _repack(self, layer: Any) -> None:
        """The engines call this after every update. Graphs that were captured before it read the new weights."""
        if not self._holds_bytes(layer):
            self._weight.copy_(read(layer, self._dtype)[0])
            self.take_over(layer)

    def _restore(self, layer: Any) -> None:
        """SGLang calls this before an update, which need not load every tensor. vLLM restores layers by itself."""
        if self._holds_bytes(layer):
            codes = next(iter(self._weight.to_checkpoint().values()))
            in_place = self._bytes.view(-1)[: codes.nbytes].view(self._codes_type).view(self._codes_shape)
            getattr(layer, self._name).data = in_place.copy_(codes.T if self._is_transposed else codes)


def try_out(kind: str, layer: Any, dtype: torch.dtype) -> contest.Contest:
    theirs = contest.with_random_weights(layer)
    ours = contest.with_random_weights(layer)  # the same values, in other memory: the engine may repack in place
    (repacked := Repacked(ours, dtype)).take_over(ours)
    # Processing leaves state in a method and in its kernel. Their configuration describes the whole model.
    config = [getattr(layer.quant_method, name, None) for name in ("quant_config", "quantization_config")]
    held = {name: vars(layer)[name] for name in ("quant_method", "scheme") if name in vars(layer)}
    vars(theirs).update(copy.deepcopy(held, {id(each): each for each in config}))
    theirs.quant_method.process_weights_after_loading(theirs)
    return contest.try_out(
        kind, theirs, ours, Route(kernel_of(layer), functools.partial(repacked.changes, ours)), dtype
    )

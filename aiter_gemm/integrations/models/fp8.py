"""transformers' own fp8 layers. Their tensors stay as they are, and each keeps its rule for casting its input."""

from typing import Any

import torch
from torch import Tensor

from ...backends.passes.experts import Sorted
from ...ops.warmup import Weight
from . import fp8_products
from .experts import projections, rehearse, through_experts, why_not_replaceable
from .fp8_products import Fp8, why_not_here
from .kind import Kind


class Fp8Linear(Kind):
    def held(self, layer: Any) -> Fp8:
        raise NotImplementedError

    def why_left(self, layer: Any) -> str | None:
        return fp8_products.why_unknown(self.held(layer))

    def why_waiting(self, layer: Any) -> str | None:
        return why_not_here(layer.weight)

    def members(self, base: Any) -> dict[str, Any]:
        own, held = base.forward, self.held

        def forward(self: Any, input: Tensor) -> Tensor:
            if why_not_here(self.weight):
                return own(self, input)  # type: ignore[no-any-return]
            return fp8_products.linear(input, held(self), self.bias)

        return {"forward": forward}

    def samples(self, layer: Any, dtype: torch.dtype) -> list[Weight]:
        return [fp8_products.sample(self.held(layer), layer.bias, dtype)]


def _fine_grained(w: Tensor, scales: Tensor, block: Any, fixed: Tensor | None) -> Fp8:
    """With one scale for a matrix, transformers' kernel scales each row of the input, even in a static layer."""
    if block is None or (block[0], block[1]) == (w.shape[-2], w.shape[-1]):
        # The gate and the up of fused experts each have a scale.
        whole = None if w.dim() == 2 else (w.shape[1] // (scales.shape[1] if scales.dim() == 3 else 1), w.shape[2])
        return Fp8(w, scales, whole, "rows")
    is_mx = (block[0], block[1]) == (1, 32) and scales.dtype == torch.float8_e8m0fnu
    return Fp8(w, scales, (block[0], block[1]), "exponents" if is_mx else "blocks" if fixed is None else "fixed", fixed)


class FineGrained(Fp8Linear):
    name = "fp8"
    classes = ("transformers.integrations.finegrained_fp8.FP8Linear",)

    def held(self, layer: Any) -> Fp8:
        return _fine_grained(layer.weight, layer.weight_scale_inv, layer.block_size, layer.activation_scale)


class ByRows(Fp8Linear):
    name = "fp8_rows"
    classes = ("transformers.integrations.compressed_tensors.CompressedTensorsFP8Linear",)

    def held(self, layer: Any) -> Fp8:
        return Fp8(layer.weight, layer.weight_scale, None, "rows")


class Fbgemm(Fp8Linear):
    name = "fbgemm_fp8"
    classes = ("transformers.integrations.fbgemm_fp8.FbgemmFp8Linear",)

    def held(self, layer: Any) -> Fp8:
        return Fp8(layer.weight, layer.weight_scale, None, "bounded", layer.input_scale_ub)


def _of_experts(layer: Any, name: str, owners: Tensor | slice) -> Fp8:
    fixed = getattr(layer, f"{name}_activation_scale")[owners] if layer.activation_scheme == "static" else None
    return _fine_grained(getattr(layer, name), getattr(layer, f"{name}_scale_inv"), layer.block_size, fixed)


def _product(layer: Any, name: str, rows: Tensor, order: Sorted) -> Tensor:
    return fp8_products.grouped(rows, order.ends, _of_experts(layer, name, order.owners))


class Fp8Experts(Kind):
    name = "fp8_experts"
    classes = ("transformers.integrations.finegrained_fp8.FP8Experts",)

    def why_left(self, layer: Any) -> str | None:
        reasons = (fp8_products.why_unknown(_of_experts(layer, name, slice(1))) for name in projections(layer))
        return why_not_replaceable(layer) or next(filter(None, reasons), None)

    def why_waiting(self, layer: Any) -> str | None:
        return why_not_here(layer.down_proj)

    def members(self, base: Any) -> dict[str, Any]:
        def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            if why_not_here(weights := self.down_proj):
                return base.forward(self, hidden_states, top_k_index, top_k_weights)  # type: ignore[no-any-return]
            return through_experts(self, hidden_states, top_k_index, top_k_weights, weights.shape[0], _product)

        return {"forward": forward}

    def samples(self, layer: Any, dtype: torch.dtype) -> list[Weight]:
        rehearse(layer, layer.down_proj.shape[1], layer.down_proj.device, dtype)
        return [fp8_products.sample(_of_experts(layer, name, slice(1)), None, dtype) for name in projections(layer)]

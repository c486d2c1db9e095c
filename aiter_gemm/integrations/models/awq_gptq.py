"""The layers of GPTQModel, which transformers loads AWQ and GPTQ checkpoints into, and AutoAWQ's."""

from typing import Any

import torch
from torch import Tensor

from ...quantized import QuantizedTensor, from_awq, from_gptq
from .kind import Kind, class_before_patch
from .packed import Packed

_IN = "gptqmodel.nn_modules.qlinear"


class _Listed(Packed):
    """`classes` are those that keep the checkpoint's layout. A subclass of one may not."""

    bits: tuple[int, ...]

    def owns(self, layer: torch.nn.Module) -> bool:
        return self.known_class(layer) is class_before_patch(layer)

    def why_left(self, layer: Any) -> str | None:
        if (bits := getattr(layer, "bits", None) or layer.w_bit) not in self.bits:
            return f"its weights have {bits} bits"
        if getattr(layer, "linear_mode", None) == "inference":
            return "its first call has repacked its weights; patch the model before it runs"
        if any(getattr(layer, name, None) for name in ("adapter", "online_full_had", "online_partial_had")):
            return "it has an adapter, or rotates its input"
        return super().why_left(layer)

    def take(self, layer: Any) -> None:
        super().take(layer)
        if hasattr(layer, "clear_weight_cache"):  # It may hold the weights in 16 bits.
            layer.clear_weight_cache()


class Awq(_Listed):
    name, bits = "awq", (4,)
    classes = (
        f"{_IN}.torch_awq.AwqTorchLinear", f"{_IN}.gemm_awq.AwqGEMMLinear",
        f"{_IN}.gemm_awq_triton.AwqGEMMTritonLinear", f"{_IN}.torch_aten_kernel_awq.TorchAtenAwqLinear",
        f"{_IN}.torch_fused_awq.TorchFusedAwqLinear", f"{_IN}.torch_cpu_avx512_awq.TorchCpuAvx512AwqLinear",
        "awq.modules.linear.gemm.WQLinear_GEMM",
    )  # fmt: skip

    def slots(self, layer: Any) -> dict[str, str]:
        return {name: name for name in ("qweight", "scales", "qzeros")}

    def read(self, layer: Any, tensors: dict[str, Tensor]) -> QuantizedTensor:
        return from_awq(**tensors)


class Gptq(_Listed):
    """These layers hold the zero points themselves. The loader has added one to each, by whole words."""

    name, bits = "gptq", (4, 8)
    classes = (
        f"{_IN}.torch.TorchLinear", f"{_IN}.tritonv2.TritonV2Linear", f"{_IN}.torch_aten_kernel.TorchAtenLinear",
        f"{_IN}.torch_fused.TorchFusedLinear", f"{_IN}.torch_cpu_avx512.TorchCpuAvx512Linear",
    )  # fmt: skip

    def slots(self, layer: Any) -> dict[str, str]:
        return {name: name for name in ("qweight", "scales", "qzeros", "g_idx")}

    def read(self, layer: Any, tensors: dict[str, Tensor]) -> QuantizedTensor:
        if tensors["qzeros"].dtype != torch.int32:
            raise TypeError(f"qzeros has dtype {tensors['qzeros'].dtype}; expected torch.int32")
        return from_gptq(**tensors | {"qzeros": tensors["qzeros"] - _ones(layer.bits)})

    def written(self, weight: QuantizedTensor) -> dict[str, Tensor]:
        tensors = weight.to_checkpoint()
        return tensors | {"qzeros": tensors["qzeros"] + _ones(weight.packing.bits)}


def _ones(bits: int) -> int:
    return {4: 0x11111111, 8: 0x01010101}[bits]


class OtherBackend(Kind):
    """Marlin, Machete, ExLlama and their like repack the weights as they load, each in a way of its own."""

    name = "other_backend"
    classes = (f"{_IN}.GPTQQuantLinear", f"{_IN}.AWQuantLinear")

    def obstacle(self, layer: torch.nn.Module) -> str | None:
        is_awq = self.known_class(layer).__name__ == "AWQuantLinear"
        config = 'AwqConfig(backend="torch_awq")' if is_awq else f'GPTQConfig({layer.bits}, backend="torch")'
        return f"{type(layer).__name__} has a layout of its own; load the model with quantization_config={config}"

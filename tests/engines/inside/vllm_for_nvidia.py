"""vLLM's platform for NVIDIA GPUs, without its compiled operators. With no GPU, its tensors are on the CPU."""

import importlib
import importlib.util
import os
import sys
import types

import stand_ins
import torch
import vllm.platforms

HAS_GPU = torch.cuda.is_available()
if not (HAS_GPU and importlib.util.find_spec("vllm._C_stable_libtorch")):
    for name in ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C"):
        sys.modules[name] = types.ModuleType(name)
    os.environ |= {"VLLM_USE_DEEP_GEMM": "0", "VLLM_DISABLED_KERNELS": "MacheteLinearKernel,HummingLinearKernel"}
    vllm.platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"
    cuda = importlib.import_module("vllm.platforms.cuda")
    if not HAS_GPU:
        hopper = {
            "dispatch_key": "CPU", "device_type": "cpu",
            "get_device_capability": classmethod(lambda *_, **__: cuda.DeviceCapability(9, 0)),
            "get_device_name": classmethod(lambda *_, **__: "NVIDIA H100"),
            "get_device_total_memory": classmethod(lambda *_, **__: 80 << 30),
            "num_compute_units": classmethod(lambda *_, **__: 132),
        }  # fmt: skip
        for name, value in hopper.items():
            setattr(cuda.NonNvmlCudaPlatform, name, value)

    ops = importlib.import_module("vllm._custom_ops")
    ops.cutlass_scaled_mm_supports_fp8 = ops.cutlass_scaled_mm_supports_block_fp8 = lambda capability: True
    ops.cutlass_group_gemm_supported = ops.cutlass_scaled_mm_supports_fp4 = lambda capability: False
    ops.cutlass_scaled_mm = stand_ins.scaled_mm
    ops.scaled_fp8_quant = lambda x, scale: stand_ins.to_fp8(x, x.shape[-1], scale)
    ops.gptq_marlin_repack = lambda words, size_k, size_n, num_bits: stand_ins.marlin_repack(words, size_k, size_n)

    marlin = importlib.import_module("vllm.model_executor.layers.quantization.utils.marlin_utils")
    torch.ops.vllm.marlin_gemm = lambda x, words, bias, scales, _, zeros, *unused, size_n, size_k, **more: (
        stand_ins.marlin(marlin, x, words, scales, zeros, bias, size_n, size_k)
    )
    for name in ("layers.quantization.utils.marlin_utils_fp4", "kernels.linear.nvfp4.marlin"):
        module = importlib.import_module(f"vllm.model_executor.{name}")
        module.prepare_fp4_layer_for_marlin, module.apply_fp4_marlin_linear = lambda layer: None, stand_ins.fp4_linear

    # Layers and fusion passes look these up. With `custom_ops` off, none is called.
    for name in (
        "silu_and_mul", "rotary_embedding", "silu_and_mul_quant", "fused_qk_norm_rope", "rms_norm",
        "fused_add_rms_norm",
        "static_scaled_fp8_quant", "dynamic_scaled_fp8_quant", "dynamic_per_token_scaled_fp8_quant",
        "rms_norm_static_fp8_quant", "fused_add_rms_norm_static_fp8_quant", "rms_norm_dynamic_per_token_quant",
        "rms_norm_per_block_quant", "per_token_group_fp8_quant", "silu_and_mul_per_block_quant",
    ):  # fmt: skip
        torch.library.define(f"_C::{name}", "() -> ()")

"""Each reader against its own library's packer. A test skips where that library is not installed."""

from types import SimpleNamespace

import pytest
import torch
from checkpoints import FP4

from aiter_gemm import quantized

N, K, GROUP = 64, 256, 64


def quantized_layer(bits, g_idx):
    """With weights that lie on the grid, so that a packer finds the codes again. Zero points take every value."""
    codes, zeros = torch.randint(2**bits, (N, K)), torch.randint(2**bits, (N, K // GROUP))
    zeros[:3, 0] = torch.tensor([0, 2**bits - 1, 0])
    scales = torch.randint(-7, -2, zeros.shape).exp2().half()
    layer = torch.nn.Linear(K, N, bias=False, dtype=torch.half)
    layer.weight.data = (codes - zeros[:, g_idx]) * scales[:, g_idx]
    return layer, codes, scales, zeros


def test_autoawq():
    packer = pytest.importorskip("awq.modules.linear.gemm").WQLinear_GEMM
    layer, _, scales, zeros = quantized_layer(4, torch.arange(K) // GROUP)
    packed = packer.from_linear(layer, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    assert torch.equal(quantized.from_awq(packed.qweight, packed.scales, packed.qzeros).dequantize(), layer.weight)


@pytest.mark.parametrize("bits", [4, 8])
def test_gptqmodel(bits):
    kind = pytest.importorskip("gptqmodel.nn_modules.qlinear.torch").TorchLinear
    for_saving = pytest.importorskip("gptqmodel.utils.model").convert_gptq_v2_to_v1_format_module
    g_idx = (torch.randperm(K) // GROUP).int()
    layer, _, scales, zeros = quantized_layer(bits, g_idx)
    packed = kind(bits, GROUP, False, True, K, N, bias=False, register_buffers=True)
    packed.pack_original(layer, scales, zeros.half(), g_idx)
    for_saving(packed, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
    weight = quantized.from_gptq(packed.qweight, packed.scales, packed.qzeros, packed.g_idx)
    assert torch.equal(weight.dequantize(), layer.weight)


@pytest.mark.parametrize("bits", [4, 8])
def test_compressed_tensors(bits):
    pack = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers").pack_to_int32
    layer, codes, scales, zeros = quantized_layer(bits, torch.arange(K) // GROUP)
    codes, zeros = ((each - 2 ** (bits - 1)).to(torch.int8) for each in (codes, zeros))
    for points in (pack(zeros, bits, packed_dim=0), zeros):
        weight = quantized.from_compressed_tensors(pack(codes, bits), scales, points, bits=bits)
        assert torch.equal(weight.dequantize(), layer.weight)
    symmetric = quantized.from_compressed_tensors(pack(codes, bits), scales, bits=bits)
    assert torch.equal(symmetric.dequantize(), codes * scales.repeat_interleave(GROUP, 1))


def test_compressed_tensors_nvfp4():
    pack = pytest.importorskip("compressed_tensors.compressors.nvfp4.helpers").pack_fp4_to_uint8
    values, scales = FP4.float()[torch.randint(16, (N, K))], torch.rand(N, K // 16).to(torch.float8_e4m3fn)
    weight = quantized.from_nvfp4(pack(values), scales, 1 / torch.tensor([4.0]))
    assert torch.equal(weight.dequantize(torch.float32), values * scales.float().repeat_interleave(16, 1) / 4)


def test_transformers_mxfp4():
    unpack = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    blocks = torch.randint(256, (2, N, K // 32, 16), dtype=torch.uint8)
    scales = torch.randint(110, 140, (2, N, K // 32), dtype=torch.uint8)
    assert torch.equal(quantized.from_mxfp4(blocks, scales).dequantize().mT, unpack(blocks, scales).cpu())


def test_transformers_fp8_blocks():
    library = pytest.importorskip("transformers.integrations.finegrained_fp8")
    settings = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=(128, 128), scale_fmt="float"))
    values = torch.randn(256, 384)
    packed = library.Fp8Quantize(settings).convert({"layer.weight": [values]})
    codes, scales = packed["layer.weight"], packed["layer.weight_scale_inv"]
    weight = quantized.from_fp8(codes, scales).dequantize(torch.float32)
    assert torch.equal(weight, codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1))
    assert ((weight - values).abs() <= values.abs() / 16 + 1e-4).all()

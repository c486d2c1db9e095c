"""The casts, transposes and other passes. Their machine code must give the bits that torch's operations give."""

import pytest
import torch

from aiter_gemm import awq_dequantize, batched_transpose, deep_gemm
from aiter_gemm.backends.passes import fused
from aiter_gemm.quantized import from_awq
from aiter_gemm.testing.accuracy import same_bits
from support import CPU, awq_operands


def values(*shape, dtype=torch.bfloat16):
    """Of many sizes, with a row of zeros."""
    x = torch.randn(shape) * torch.exp2(torch.randint(-12, 6, shape).float())
    x[..., 1, :] = 0
    return x.to(dtype)


def codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def powers_of_two(*shape):
    return torch.exp2(torch.randint(-20, 20, shape).float())


def awq_weights(dtype):
    operands = awq_operands(CPU, 1, 72, 256, dtype=dtype)
    return operands.w, operands.scale_b, operands.zeros


def k_groups():
    return powers_of_two(7, 40), torch.tensor([256, 0, 640], dtype=torch.int32), [256, 0, 640]


PASSES = {
    "cast-tokens": ("_cast", deep_gemm.per_token_cast_to_fp8, lambda: (values(19, 400), False)),
    "cast-odd-fp16": ("_cast", deep_gemm.per_token_cast_to_fp8, lambda: (values(5, 263, dtype=torch.half), False)),
    "cast-tokens-packed": ("_cast", deep_gemm.per_token_cast_to_fp8, lambda: (values(19, 256), True, 32, True)),
    "cast-blocks": ("_cast", deep_gemm.per_block_cast_to_fp8, lambda: (values(130, 144, dtype=torch.float), False)),
    "cast-channels": ("_cast", deep_gemm.per_channel_cast_to_fp8, lambda: (values(128, 80), True)),
    "cast-fp4": ("_cast", deep_gemm.per_token_cast_to_fp4, lambda: (values(19, 400), False)),
    "cast-mxfp4": ("_cast", deep_gemm.per_token_cast_to_fp4, lambda: (values(19, 256), True, 32, True)),
    "cast-back": ("_from_fp4", deep_gemm.cast_back_from_fp4, lambda: (codes(19, 80), powers_of_two(19, 5), 32)),
    "transpose-8": ("_transpose", batched_transpose, lambda: (codes(2, 144, 80),)),
    "transpose-16": ("_transpose", batched_transpose, lambda: (values(2, 80, 144),)),
    "transpose-32-odd": ("_transpose", batched_transpose, lambda: (values(2, 67, 45, dtype=torch.float),)),
    "transpose-fp4": ("_transpose", deep_gemm.transpose_packed_fp4, lambda: (codes(70, 48),)),
    "transpose-fp4-words": ("_transpose", deep_gemm.transpose_packed_fp4, lambda: (codes(288, 144),)),
    "transpose-scales": ("_transpose", deep_gemm.get_mn_major_tma_aligned_tensor, lambda: (powers_of_two(2, 70, 7),)),
    "pack-scales": ("_pack", deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor, lambda: (powers_of_two(70, 7),)),
    "pack-k-groups": ("_pack_groups", deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor, k_groups),
    "dequantize-awq-fp16": ("_dequantize", awq_dequantize, lambda: awq_weights("fp16")),
    "dequantize-awq-bf16": ("_dequantize", awq_dequantize, lambda: awq_weights("bf16")),
    "dequantize-low-bit": ("_dequantize", lambda *each: from_awq(*each).dequantize(), lambda: awq_weights("bf16")),
}  # fmt: skip


@pytest.fixture
def poisoned_allocations():
    """In this mode torch fills new tensors with NaN, or with the largest integer."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", PASSES)
def test_a_pass_gives_torchs_bits(card, monkeypatch, poisoned_allocations, name):
    kernel, function, make = PASSES[name]
    arguments = make()
    results = function(*arguments)
    monkeypatch.setattr(fused, "_runner", lambda *_: None)
    expected = function(*arguments)
    assert [each.program.kernel.name for each in card.launches] == [kernel]
    for result, wanted in zip(
        *(each if isinstance(each, tuple) else [each] for each in (results, expected)), strict=True
    ):
        assert same_bits(result, wanted)

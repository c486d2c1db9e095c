"""Reads torch's global settings. Nothing in the package changes them."""

import torch


def reduces_fp32_precision(device_type: str) -> bool:
    """Whether torch may round fp32 operands of a product to TF32, or on a CPU to bf16."""
    # Once the newer setting has been used, reading `allow_tf32` raises.
    library = torch.backends.cuda if device_type == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision in ("tf32", "bf16")


def sums_in_fp16() -> bool:
    """Whether torch's fp16 products on a GPU may keep their sums in fp16."""
    return torch.backends.cuda.matmul.allow_fp16_accumulation  # type: ignore[no-any-return]

"""torch's dtypes under aiter's short names. `fp8` is the format of the current GPU, and is found when first used."""

from typing import Any

import torch

from .core.device import identify
from .core.elements import TORCH_TYPES, native_fp8

bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
i8, i16, i32, i64 = torch.int8, torch.int16, torch.int32, torch.int64
u8, u32, u64 = torch.uint8, torch.uint32, torch.uint64
# Where torch is too old to have one of these, its bytes stand in for it.
i4x2 = getattr(torch, "int4", u8)
fp4x2 = getattr(torch, "float4_e2m1fn_x2", u8)
fp8_e8m0 = getattr(torch, "float8_e8m0fnu", u8)
fp8: torch.dtype
d_dtypes: dict[str, torch.dtype]  # each of the above, by name

__all__ = [
    "bf16", "d_dtypes", "fp4x2", "fp8", "fp8_e8m0", "fp16", "fp32",
    "i4x2", "i8", "i16", "i32", "i64", "u8", "u32", "u64",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in ("fp8", "d_dtypes"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # NVIDIA's GPUs all have one format, so only ROCm is asked, which starts it.
    on_amd = torch.version.hip and torch.cuda.is_available()
    arch = identify(torch.device("cuda", torch.cuda.current_device())).arch if on_amd else ""
    names = globals()
    names["fp8"] = TORCH_TYPES[native_fp8(arch)]
    names["d_dtypes"] = {each: names[each] for each in __all__ if each != "d_dtypes"}
    return names[name]

"""Element types, by the short names that problems and tables use."""

import torch

TORCH_TYPES: dict[str, torch.dtype] = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "e4m3fn": torch.float8_e4m3fn,
    "e4m3fnuz": torch.float8_e4m3fnuz,
}
NAMES: dict[torch.dtype, str] = {dtype: name for name, dtype in TORCH_TYPES.items()}
FP8 = ("e4m3fn", "e4m3fnuz")
HALVES = ("bf16", "fp16")

# In a shape list, "whichever fp8 format the device has".
ANY_FP8 = "fp8"


def native_fp8(arch: str) -> str:
    """The fp8 format of this architecture's matrix units."""
    return "e4m3fnuz" if arch.startswith("gfx94") else "e4m3fn"


def has_fp8_units(arch: str) -> bool:
    if arch.startswith("sm"):
        return int(arch[2:]) >= 89
    return arch.startswith(("gfx94", "gfx95", "gfx12"))

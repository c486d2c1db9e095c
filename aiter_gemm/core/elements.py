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
FLOAT_NAMES = (*HALVES, "fp32")
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# Operands may also be integers, or 4-bit values packed into integers.
STORED_TYPES = {**TORCH_TYPES, "int8": torch.int8, "fp4": torch.int8, "int4": torch.int32}

# In a shape list, "whichever fp8 format the device has".
ANY_FP8 = "fp8"
# By item size, for viewing values as their bits. torch has few operations for fp8.
AS_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def bits_of(name: str) -> int:
    """Of any type that a table can name."""
    return {"fp4": 4, "int4": 4, "bf16": 16, "fp16": 16, "fp32": 32, "int32": 32}.get(name, 8)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def native_fp8(arch: str) -> str:
    """The fp8 format of this architecture's matrix units."""
    return "e4m3fnuz" if arch.startswith("gfx94") else "e4m3fn"


def is_scaled_anyway(name: str) -> bool:
    """Operands of any fp8 format count as scaled, so that one row serves them with scales and without."""
    return name == ANY_FP8 or name.startswith(("e4m3", "e5m2"))

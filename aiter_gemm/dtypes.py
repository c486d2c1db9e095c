"""torch's dtypes under aiter's short names. `fp8` is the format of the current GPU, and is found when first used."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from .core.device import identify
from .core.elements import TORCH_TYPES, native_fp8
from .tables import cells

bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
i8, i16, i32, i64 = torch.int8, torch.int16, torch.int32, torch.int64
u8, u32, u64 = torch.uint8, torch.uint32, torch.uint64
# Where torch is too old to have one of these, its bytes stand in for it.
i4x2 = getattr(torch, "int4", u8)
fp4x2 = getattr(torch, "float4_e2m1fn_x2", u8)
fp8_e8m0 = getattr(torch, "float8_e8m0fnu", u8)
fp8: torch.dtype
d_dtypes: dict[str, torch.dtype]  # each of the above, by name

_NAMES = ("bf16", "fp16", "fp32", "fp8", "fp8_e8m0", "fp4x2", "i4x2", "i8", "i16", "i32", "i64", "u8", "u32", "u64")


def str2bool(text: str | bool) -> bool:
    """This and the next two are for argparse's `type=`."""
    return cells.boolean(str(text))


def str2tuple(text: str) -> Any:
    """`"8"` gives 8, and `"8,"` or `"(8, 16)"` a tuple."""
    return _one_or_several(text, int)


def str2Dtype(text: str) -> Any:
    """As `str2tuple`, for the names above or `none`."""

    def named(name: str) -> Any:
        if name not in _NAMES and name.lower() != "none":
            raise ValueError(f"{name!r} is not a dtype; expected one of {', '.join(_NAMES)}")
        return getattr(sys.modules[__name__], name) if name in _NAMES else None

    return _one_or_several(text, named)


def _one_or_several(text: str, parse: Callable[[str], Any]) -> Any:
    values = tuple(parse(word) for word in map(str.strip, text.strip("() ").split(",")) if word)
    return values[0] if len(values) == 1 and "," not in text else values


def __getattr__(name: str) -> Any:
    if name not in ("fp8", "d_dtypes"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # NVIDIA's GPUs all have one format, so only ROCm is asked, which starts it.
    on_amd = torch.version.hip and torch.cuda.is_available()
    arch = identify(torch.device("cuda", torch.cuda.current_device())).arch if on_amd else ""
    names = globals()
    names["fp8"] = TORCH_TYPES[native_fp8(arch)]
    names["d_dtypes"] = {each: names[each] for each in _NAMES}
    return names[name]

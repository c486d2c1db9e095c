"""The modules under which aiter's users import these functions, with `aiter_gemm` in place of `aiter`.

They are many, and hold a name or two each, so they are made from a table.
"""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...ops.shuffle_scale import e8m0_shuffle
from . import a4w4, a8w8, batched, hipb, triton_forms

Functions = tuple[Callable[..., Any], ...]

# aiter has each of these modules both in `ops.triton.gemm`, under its kind, and in `ops.triton` itself.
_TRITON: dict[str, Functions] = {
    "basic.gemm_a16w16": (triton_forms.gemm_a16w16,),
    "basic.gemm_a8w8": (triton_forms.gemm_a8w8,),
    "basic.gemm_a8w8_blockscale": (triton_forms.gemm_a8w8_blockscale, triton_forms.gemm_a8w8_blockscale_preshuffle),
    "basic.gemm_afp4wfp4": (a4w4.gemm_afp4wfp4, a4w4.gemm_afp4wfp4_preshuffle),
    "batched.batched_gemm_a8w8": (triton_forms.batched_gemm_a8w8,),
    "batched.batched_gemm_bf16": (triton_forms.batched_gemm_bf16,),
}
MODULES: dict[str, Functions] = {
    "ops.gemm_op_a4w4": (a4w4.gemm_a4w4,),
    "ops.gemm_op_a8w8": (
        a8w8.gemm_a8w8, a8w8.gemm_a8w8_CK, a8w8.gemm_a8w8_ck, a8w8.gemm_a8w8_bpreshuffle, a8w8.gemm_a8w8_blockscale,
        a8w8.gemm_a8w8_blockscale_bpreshuffle,
    ),
    "ops.batched_gemm_op_a8w8": (
        batched.batched_gemm_a8w8, batched.batched_gemm_a8w8_CK, batched.batched_gemm_a8w8_mxscale,
        batched.batched_gemm_a8w8_mxscale_bpreshuffle,
    ),
    "ops.batched_gemm_op_bf16": (batched.batched_gemm_bf16, batched.batched_gemm_bf16_CK),
    "ops.gradlib": (hipb.hipb_mm, hipb.hipb_create_extension, hipb.hipb_destroy_extension),
    "utility.fp4_utils": (e8m0_shuffle,),
    **{f"ops.triton.gemm.{name}": functions for name, functions in _TRITON.items()},
    **{f"ops.triton.{name.partition('.')[2]}": functions for name, functions in _TRITON.items()},
}  # fmt: skip


def install(package: str) -> None:
    for path, functions in MODULES.items():
        vars(_module(f"{package}.{path}")).update({each.__name__: each for each in functions})


def _module(name: str) -> ModuleType:
    if name not in sys.modules:
        parent, _, last = name.rpartition(".")
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
        setattr(_module(parent), last, module)
        sys.modules[name] = module
    return sys.modules[name]

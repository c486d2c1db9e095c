"""Tuned matrix products for PyTorch: the fastest kernel that is known to be right."""

from . import deep_gemm, dtypes, quantized
from .dispatch.state import batch_invariant, load_tables, record, stats
from .integrations.aiter import paths as _paths
from .integrations.aiter.a4w4 import gemm_a4w4
from .integrations.aiter.a8w8 import (
    gemm_a8w8,
    gemm_a8w8_blockscale,
    gemm_a8w8_blockscale_bpreshuffle,
    gemm_a8w8_bpreshuffle,
    gemm_a8w8_CK,
    gemm_a8w8_ck,
)
from .integrations.aiter.batched import (
    batched_gemm_a8w8,
    batched_gemm_a8w8_CK,
    batched_gemm_a8w8_mxscale,
    batched_gemm_bf16,
    batched_gemm_bf16_CK,
)
from .integrations.aiter.hipb import hipb_create_extension, hipb_destroy_extension, hipb_mm
from .integrations.models import patch, unpatch
from .ops.awq import awq_dequantize, awq_gemm
from .ops.general import gemm
from .ops.grouped import grouped_mm
from .ops.shuffle import shuffle_weight
from .ops.transposes import batched_transpose, transpose
from .tuned_gemm import gemm_a16w16, tgemm

_paths.install(__name__)

__all__ = [
    "awq_dequantize", "awq_gemm", "batch_invariant", "batched_gemm_a8w8", "batched_gemm_a8w8_CK",
    "batched_gemm_a8w8_mxscale", "batched_gemm_bf16", "batched_gemm_bf16_CK", "batched_transpose", "deep_gemm",
    "dtypes", "gemm", "gemm_a4w4", "gemm_a8w8", "gemm_a8w8_CK", "gemm_a8w8_blockscale",
    "gemm_a8w8_blockscale_bpreshuffle", "gemm_a8w8_bpreshuffle", "gemm_a8w8_ck", "gemm_a16w16", "grouped_mm",
    "hipb_create_extension", "hipb_destroy_extension", "hipb_mm", "load_tables", "patch", "quantized", "record",
    "shuffle_weight", "stats", "tgemm", "transpose", "unpatch",
]  # fmt: skip

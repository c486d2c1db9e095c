"""Tuned matrix products for PyTorch: the fastest kernel that is known to be right."""

from . import deep_gemm, dtypes
from .dispatch.state import load_tables, record, stats
from .integrations.aiter import gemm_a8w8, gemm_a8w8_blockscale, gemm_a8w8_blockscale_bpreshuffle, gemm_a8w8_bpreshuffle
from .integrations.models import patch, unpatch
from .ops.awq import awq_dequantize, awq_gemm
from .ops.general import gemm
from .ops.shuffle import shuffle_weight
from .ops.transposes import batched_transpose, transpose
from .tuned_gemm import gemm_a16w16, tgemm

__all__ = [
    "awq_dequantize", "awq_gemm", "batched_transpose", "deep_gemm", "dtypes", "gemm", "gemm_a8w8",
    "gemm_a8w8_blockscale", "gemm_a8w8_blockscale_bpreshuffle", "gemm_a8w8_bpreshuffle", "gemm_a16w16",
    "load_tables", "patch", "record", "shuffle_weight", "stats", "tgemm", "transpose", "unpatch",
]  # fmt: skip

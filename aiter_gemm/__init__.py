"""Tuned matrix products for PyTorch: the fastest kernel that is known to be right."""

from . import dtypes
from .dispatch.state import load_tables, record, stats
from .ops.shuffle import shuffle_weight
from .tuned_gemm import gemm_a16w16, tgemm

__all__ = ["dtypes", "gemm_a16w16", "load_tables", "record", "shuffle_weight", "stats", "tgemm"]

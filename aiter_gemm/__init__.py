"""Tuned matrix products for PyTorch: the fastest kernel that is known to be right."""

from .dispatch.state import load_tables, stats
from .tuned_gemm import tgemm

__all__ = ["load_tables", "stats", "tgemm"]

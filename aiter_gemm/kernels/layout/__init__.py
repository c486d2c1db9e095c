"""Kernels that make one pass over memory: casts and transposes."""

"""Single passes over memory, outside the tables: transposes, casts and scale layouts.

Each is one Triton kernel on a GPU, and torch operations with the same bits anywhere else. Given tensors that have
no data, as in tracing, each just makes its results.
"""

"""The `aiter-gemm` command: the offline tuner, the benchmark and the table tools."""

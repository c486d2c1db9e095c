"""What `aiter-gemm run` does inside each Python process of the command."""

"""`aiter-gemm doctor`."""

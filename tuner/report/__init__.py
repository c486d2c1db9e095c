"""The HTML page of `aiter-gemm report`."""

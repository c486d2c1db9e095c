"""A folder that `aiter-gemm run` puts on PYTHONPATH, so it holds nothing but `sitecustomize`."""

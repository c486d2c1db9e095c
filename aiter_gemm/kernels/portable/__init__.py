"""Product kernels in plain Triton, for NVIDIA and AMD."""

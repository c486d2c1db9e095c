"""Product kernels in Gluon, for NVIDIA's sm90."""

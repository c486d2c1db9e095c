"""DeepGEMM's functions, which `aiter_gemm.deep_gemm` exports."""

"""The plugin in the real SGLang."""

ON_A_CPU = {"CUDA_VISIBLE_DEVICES": "", "AITER_GEMM_ENABLE": "1"}


def test_its_layers(run_checks):
    run_checks("sglang", "not gpu", **ON_A_CPU)


def test_two_ranks(python_with, tmp_path):
    variables = ON_A_CPU | {"AITER_GEMM_BACKEND": "torch", "SGLANG_CPU_OMP_THREADS_BIND": "0|0"}
    output = python_with("sglang", "-m", "sglang_ranks", tmp_path, **variables)
    assert output.count("right, and routed") == 2

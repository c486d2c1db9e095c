"""The shape of the package: its layers, its public names, and what importing it costs."""

import ast
import importlib.util

import aiter_gemm
from support import ROOT, run_python

RUNTIME = ["ops", "dispatch", "tables", "backends", "kernels", "formats", "core"]
MAY_IMPORT = {
    "core": set(),
    "formats": {"core"},
    "kernels": {"formats", "core"},
    "backends": {"kernels", "formats", "core"},
    "tables": {"formats", "core"},
    "dispatch": {"tables", "backends", "core"},
    "ops": {"dispatch", "backends", "formats", "core"},
    "integrations": {"quantized", "ops", "dispatch", "backends", "formats", "core"},
    "deep_gemm": {"integrations", "formats", "core"},
    "nn": {"integrations"},
    "testing": set(RUNTIME),
}


def imported_layers(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        yield from (name.split(".")[1] for name in names if name.startswith("aiter_gemm."))


def test_imports_go_one_way():
    for layer, allowed in MAY_IMPORT.items():
        for path in (ROOT / "aiter_gemm" / layer).rglob("*.py"):
            assert set(imported_layers(path)) <= allowed | {layer}, path


def test_importing_touches_no_gpu_and_loads_nothing_heavy():
    program = """
import sys, torch
before = set(sys.modules)
import aiter_gemm
heavy = ("pandas", "triton", "rich", "typer", "transformers", "ray", "aiter_gemm.tuner", "aiter_gemm.testing")
print([name for name in heavy if name in sys.modules and name not in before], torch.cuda.is_initialized())
"""
    assert run_python("-c", program).stdout.strip() == "[] False"


def test_the_public_names():
    from aiter_gemm.tuned_gemm import tgemm

    assert aiter_gemm.__all__ == [
        "awq_dequantize", "awq_gemm", "batch_invariant", "batched_gemm_a8w8", "batched_gemm_a8w8_CK",
        "batched_gemm_a8w8_mxscale", "batched_gemm_bf16", "batched_gemm_bf16_CK", "batched_transpose", "deep_gemm",
        "dtypes", "gemm", "gemm_a4w4", "gemm_a8w8", "gemm_a8w8_CK", "gemm_a8w8_blockscale",
        "gemm_a8w8_blockscale_bpreshuffle", "gemm_a8w8_bpreshuffle", "gemm_a8w8_ck", "gemm_a16w16", "grouped_mm",
        "hipb_create_extension", "hipb_destroy_extension", "hipb_mm", "load_tables", "patch", "quantized", "record",
        "shuffle_weight", "stats", "tgemm", "transpose", "unpatch",
    ]  # fmt: skip
    assert tgemm is aiter_gemm.tgemm

"""Where Triton cannot build a kernel, every operation is still right, with one warning that names the cause."""

import pytest
import torch

from aiter_gemm import awq_dequantize, deep_gemm, transpose
from aiter_gemm.backends.passes import fused
from aiter_gemm.backends.pytorch.dequantize import in_bf16
from aiter_gemm.core import trials
from aiter_gemm.core.errors import TableWarning
from aiter_gemm.core.problem import BY_ENDS, BY_IDS, MASKED
from aiter_gemm.formats.awq import weights as awq_weights
from grouping import checked_groups, depth_groups, row_groups
from support import CPU, GPU, HAS_GLUON, IS_HOPPER, ROOT, TRITON_PLACE, awq_operands, checked, operands_for, run_python

pytestmark = [pytest.mark.triton, pytest.mark.falls_back]
BLOCKS = "1x128/128x128"


@pytest.fixture
def read_only_cache(monkeypatch):
    def refuse(*arguments, **keywords):
        raise PermissionError(13, "Permission denied", "/cache")

    for name in ("_load", "bind_publicly"):
        monkeypatch.setattr(f"aiter_gemm.kernels.launching.launcher.{name}", refuse)
    monkeypatch.setattr(trials, "verdicts", {})
    if TRITON_PLACE == CPU:
        monkeypatch.setenv("AITER_GEMM_BACKEND", "triton")
    fused._runner.cache_clear()
    with pytest.warns(TableWarning, match="Permission denied") as warned:
        yield
    fused._runner.cache_clear()
    assert len(warned) == 1, [str(each.message) for each in warned]


def test_every_operation(read_only_cache):
    place = TRITON_PLACE
    awq = awq_operands(place, 16, 4096 if place == GPU else 64, 4096 if place == GPU else 256)
    for operands in (
        awq,
        operands_for(place, 1, 256, 7168, "fp16" if place == CPU else "bf16"),
        operands_for(place, 16, 64, 256, "int8", scale="row"),
        operands_for(place, 130, 64, 416, "fp8", wdtype="fp4", scale="1x128/1x32/ue8m0"),
        operands_for(place, 130, 66, 400, "fp8", "fp32", scale=BLOCKS),
    ):
        checked(operands, served_by="torch")
    for kind in ("bf16", "fp8"):
        checked_groups(row_groups(place, BY_IDS, [3, 0, 130], 48, 288, kind, outdtype="fp32"), "torch")
        checked_groups(depth_groups(place, "tn", [33, 0, 190], 136, 40, kind), "torch")
        checked_groups(depth_groups(place, "nt", [128, 0, 256], 136, 40, kind), "torch")
    x = torch.randn(130, 256, device=place)
    assert torch.equal(transpose(x), x.T)
    assert torch.equal(awq_dequantize(awq.w, awq.scale_b, awq.zeros), awq_weights(awq.w, awq.scale_b, awq.zeros))
    values, scales = deep_gemm.per_token_cast_to_fp8(x, False)
    torch.testing.assert_close(values.float() * scales.repeat_interleave(128, 1), x, rtol=2**-4, atol=1e-3)


@pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize("m", [1, 6, 128, 333])
@pytest.mark.parametrize("s_major", ["k", "mn"])
def test_block_scales_go_to_cublaslt_in_any_layout(read_only_cache, m, s_major):
    checked(operands_for(GPU, m, 576, 7168, "fp8", scale=BLOCKS, s_major=s_major), "cublaslt")
    checked(operands_for(GPU, m, 136, 656, "fp8", scale=BLOCKS, s_major=s_major), "cublaslt")
    checked(operands_for(GPU, m, 136, 384, "fp8", "fp32", scale="1x128/1x128", accumulate=True), "cublaslt")


@pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize("op", [BY_IDS, BY_ENDS, MASKED])
@pytest.mark.parametrize("kind", ["bf16", "fp8"])
def test_groups_of_rows_go_to_grouped_mm(read_only_cache, op, kind):
    checked_groups(row_groups(GPU, op, [3, 0, 130], 144, 288, kind), "grouped_mm")


@pytest.mark.gpu
def test_a_cache_that_cannot_be_written(tmp_path):
    program = """
from support import GPU, awq_operands, checked, operands_for
checked(awq_operands(GPU, 16, 4096, 4096), "torch")
checked(operands_for(GPU, 1, 256, 7168), "torch")
checked(operands_for(GPU, 128, 576, 7168, "fp8", scale="1x128/128x128"))
"""
    (tmp_path / "file").touch()
    done = run_python("-c", program, cwd=ROOT / "tests", TRITON_CACHE_DIR=str(tmp_path / "file/cache"))
    assert (done.returncode, done.stderr.count("TableWarning")) == (0, 1), done.stderr
    assert "NotADirectoryError" in done.stderr


def test_three_terms_in_bf16_keep_16_bits_at_any_size():
    x, w = (torch.randn(64, 1) * torch.logspace(-15, 15, 64)[:, None] for _ in range(2))
    exact = x.double() @ w.double().T
    terms = in_bf16(x, 3, False).double() @ in_bf16(w, 3, True).double().T
    assert ((terms - exact) / exact).abs().max() < 2**-14


@pytest.mark.skipif(not HAS_GLUON, reason="needs Triton 3.6 or later")
def test_a_change_in_gluons_interface_leaves_the_portable_kernels():
    program = """
from triton.experimental.gluon import language
from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import MASKED, Problem
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing.products import call_for
import torch
language.NVMMASharedLayout = lambda *, swizzle: None
scaled = Problem(4096, 4096, 2048, "e4m3fn", "e4m3fn", scale="1x128/128x128")
awq = Problem(16, 4096, 4096, "fp16", "int4", "fp16", scale="none/1x128", op="awq")
for problem in (scaled, scaled._replace(op=MASKED, batch=4), awq):
    call = call_for(Shape(problem), torch.device("cpu"))._replace(device=Device("sm90", 132, ""))
    print(BACKENDS["triton"].default(call).kernel)
"""
    done = run_python("-c", program)
    assert (done.stdout.split(), done.stderr.count("TableWarning")) == (["tiled", "grouped", "awq"], 1), done.stderr

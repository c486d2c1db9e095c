"""Where torch's ROCm build differs from its CUDA build."""

from types import SimpleNamespace

import pytest
import torch

import aiter_gemm
from aiter_gemm import tgemm
from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.pytorch import fp8_on_rocm, grouped_mm, scaled_mm
from aiter_gemm.core.device import Device, identify, xnack_mode
from aiter_gemm.core.problem import BY_ENDS, Problem, Solution
from aiter_gemm.ops.describe import call_of
from aiter_gemm.tuner import machine
from aiter_gemm.tuner.benchmark import baseline
from aiter_gemm.tuner.tuning import workers
from aiter_gemm.tuner.tuning.destination import default_table
from support import CPU, GPU, call_on, checked_mm, inputs_for, mm_call, operands_for, row_for, write_rows

on_a_radeon = pytest.mark.parametrize("gpu", [("gfx1201", 64)], indirect=True)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1201", "sm90"])
def test_grouped_mm_is_not_used_where_it_reads_the_ends_on_the_host(arch):
    device = Device(arch, 256, "")
    reason = BACKENDS["grouped_mm"].declines(call_on(device, Problem(128, 256, 512, op=BY_ENDS, batch=2)))
    assert (reason is None, grouped_mm.runs_on(device, 2)) == (device.is_nvidia,) * 2


def with_fp8_product(monkeypatch, build):
    calls = []

    def product(a, b, scale_a, scale_b, bias, scale_result, dtype):
        calls.append(a.shape)
        if build == "6.4" or (build == "has no bias" and bias is not None):
            raise RuntimeError("Float8_e4m3fn is only supported for ROCm 6.5 and above")
        sums = a.float() @ b.float() * (1 if build == "drops scales" else scale_a * scale_b)
        return (sums if bias is None else sums + bias).to(dtype)

    for module in (fp8_on_rocm, scaled_mm, baseline):
        monkeypatch.setattr(module, "scaled_mm", product)
    return calls


@on_a_radeon
@pytest.mark.parametrize("build", ["7.0", "6.4", "has no bias", "drops scales"])
def test_fp8_goes_on_where_torch_lacks_the_product(gpu, monkeypatch, build):
    with_fp8_product(monkeypatch, build)
    monkeypatch.setattr("aiter_gemm.dispatch.rule.backends_for", lambda call: ("scaled_mm",))
    for bias in (False, True):
        inputs = inputs_for(CPU, 16, 64, 256, "e4m3fn", "bf16", scale="tensor", bias=bias)
        checked_mm(*inputs)
        works = build == "7.0" or (build == "has no bias" and not bias)
        assert tgemm.explain(*inputs).backend == ("scaled_mm" if works else "torch")


@on_a_radeon
def test_the_tuners_baseline_survives_rocm_6_4_and_the_product_is_tried_once(gpu, monkeypatch):
    calls = with_fp8_product(monkeypatch, "6.4")
    for m in (16, 32):
        operands = operands_for(CPU, m, 64, 256, "fp8", "bf16", scale="tensor")
        assert baseline.torch_side(operands).product(operands.w).shape == (m, 64)
    assert "ROCm 6.5 and above" in BACKENDS["scaled_mm"].declines(call_of(operands)) and len(calls) == 1


@pytest.mark.parametrize(
    ("name", "reported", "mode", "units"),
    [
        ("gfx942:sramecc+:xnack-", 304, None, 304), ("gfx1030", 40, None, 80), ("gfx1100", 48, None, 96),
        ("gfx1151", 20, "true", 40), ("gfx1201", 32, "1", 64), ("gfx1201", 64, "0", 64), ("gfx1201", 64, "false", 64),
        ("gfx1250", 256, None, 256),
    ],
)  # fmt: skip
def test_compute_units_are_counted_singly(monkeypatch, name, reported, mode, units):
    card = SimpleNamespace(gcnArchName=name, multi_processor_count=reported, name="Card")
    monkeypatch.setattr(torch.version, "hip", "7.1.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda place: card)
    monkeypatch.delenv("GPU_ENABLE_WGP_MODE", raising=False)
    if mode:
        monkeypatch.setenv("GPU_ENABLE_WGP_MODE", mode)
    device = identify.__wrapped__(GPU)
    assert (device.cu_num, device.has_units(reported), device.has_units(units // 4)) == (units, True, False)
    assert xnack_mode(GPU) == ("xnack-" if "xnack" in name else "")


@on_a_radeon
@pytest.mark.parametrize("units", [32, 64])
def test_a_radeons_row_serves_with_either_count(gpu, tmp_path, units):
    inputs = inputs_for(CPU, 16, 64, 256)
    solution = BACKENDS["hipblaslt"].candidates(mm_call(*inputs))[1]
    aiter_gemm.load_tables(write_rows(tmp_path / "t.csv", row_for(Problem(16, 64, 256), solution, cu_num=units)))
    checked_mm(*inputs)
    assert (tgemm.explain(*inputs).solution, tgemm.explain(*inputs).source) == (solution, "exact")


@on_a_radeon
def test_a_radeons_table_keeps_its_name_and_prefers_the_newer_count(gpu, tmp_path):
    kernels = {32: "swap", 64: "fp32"}
    rows = [row_for(Problem(16, 64, 256), Solution("torch", kernels[units]), cu_num=units) for units in kernels]
    path = write_rows(default_table(identify(CPU))[0], *rows)
    assert path.name == "gfx1201_32_pretend.csv"
    assert tgemm.explain(*inputs_for(CPU, 16, 64, 256)).solution.kernel == "fp32"


@pytest.mark.parametrize(
    ("hip", "rocm", "words"),
    [("7.13.26162", "10.0.0", "ROCm 10.0.0 (HIP 7.13.26162)"), ("6.4.43482", None, "HIP 6.4.43482")],
)
def test_hips_version_is_not_given_as_rocms(monkeypatch, hip, rocm, words):
    monkeypatch.setattr(torch, "version", SimpleNamespace(hip=hip, cuda=None, **({"rocm": rocm} if rocm else {})))
    assert machine.torch_platform() == words


def test_the_tuners_workers_are_new_interpreters(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.1.0")
    worker, events = workers.Worker(60), []
    try:
        worker.submit("task", range, 1, 3)
        while worker.task is not None:
            workers.wait_for_any([worker])
            events += worker.events()
        assert (events, type(worker._process).__name__) == ([1, 2, workers.Ended("ok")], "SpawnProcess")
    finally:
        worker.stop()

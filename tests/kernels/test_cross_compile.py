import json
import re
from pathlib import Path

import pytest

from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.triton import backend as triton_gemm
from aiter_gemm.backends.triton import registry
from aiter_gemm.backends.triton.configs import amd
from aiter_gemm.core.device import Device
from aiter_gemm.core.elements import FP8
from aiter_gemm.core.errors import Declined
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.testing.products import call_for
from aiter_gemm.tuner.shapes import for_device, from_suite
from aiter_gemm.tuner.tuning.search import SCREEN_ABOVE
from support import CPU, HAS_GLUON, call_on, run_python

pytestmark = pytest.mark.triton
SHARED_KIB = {"sm90": 227, "gfx90a": 64, "gfx942": 64, "gfx950": 160, "gfx1100": 64, "gfx1201": 64}
AMD_CARDS = [Device("gfx90a", 110, ""), Device("gfx942", 304, ""), Device("gfx950", 256, ""), Device("gfx1201", 64, "")]


def sampled(value, arch):
    """One architecture of each vendor is in every run."""
    return pytest.param(value, id=arch, marks=[] if arch in ("sm90", "gfx942") else pytest.mark.exhaustive)


# What each type must multiply with. "mx" is fp4 or fp8 with packed exponents.
INSTRUCTIONS = {
    "gfx90a": {"bf16": "v_mfma.*bf16", "fp16": r"v_mfma.*\df16", "int8": "v_mfma_i32", "mx": "v_mfma.*bf16"},
    "gfx942": {
        "bf16": "v_mfma_f32.*_bf16", "fp16": "v_mfma_f32.*_f16", "int8": "v_mfma_i32_16x16x32_i8",
        "e4m3fnuz": "v_mfma_f32.*_fp8_fp8", "mx": "v_mfma_f32.*_bf16",
    },
    "gfx950": {
        "bf16": "v_mfma_f32_(16x16x32|32x32x16)_bf16", "fp16": "v_mfma_f32_16x16x32_f16",
        "int8": "v_mfma_i32_16x16x64_i8", "e4m3fn": "v_mfma_f32.*_f8f6f4", "mx": "v_mfma_scale_f32.*_f8f6f4",
    },
    "gfx1100": {"bf16": "v_wmma_f32.*_bf16", "fp16": "v_wmma_f32.*_f16", "int8": "v_wmma_i32", "mx": "v_wmma.*_bf16"},
}  # fmt: skip
INSTRUCTIONS["gfx1201"] = {**INSTRUCTIONS["gfx1100"], "e4m3fn": "v_wmma_f32.*_fp8_fp8"}


def assert_suits_amd(report, arch):
    """By the main loop's own instructions."""
    assert bool(report["loop_matrix"]) == (report["kernel"] != "gemv"), report
    assert all(re.match(INSTRUCTIONS[arch][report["dtype"]], each) for each in report["loop_matrix"]), report
    # Scales come a word at a time. So does fp4 that the loop must rescale every 32 values.
    if report["is_default"] and not (report["has_fp4"] and report["dtype"] != "mx"):
        assert report["loop_share_of_128_bit_loads"] >= (0.5 if report["has_scales_in_loop"] else 1), report


@pytest.mark.parametrize("arch", [sampled(arch, arch) if arch == "gfx90a" else arch for arch in SHARED_KIB])
def test_every_kernel_compiles(arch):
    # Triton's own default must not reach a kernel.
    done = run_python(Path(__file__).with_name("cross_compile.py"), arch, TRITON_DEFAULT_FP_FUSION="0")
    assert done.returncode == 0, done.stderr
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    for report in reports:
        assert report["shared"] <= SHARED_KIB[arch] * 1024 and report["spills"] == 0, report
        if arch != "sm90":  # A block's waves must all be resident, on four SIMDs.
            assert report["scratch"] == 0 and report["warps"] <= 4 * report["waves_per_simd"], report
        assert not report["idle_barriers"] and report["rounding"] == [True, False], report
        # The launcher passes two more pointers than Triton appends.
        assert report["packed"] == [*report["declared"], 8, 8], report
    assert len({report["pass"] for report in reports if "pass" in report}) == 14
    reports = [report for report in reports if "pass" not in report]
    in_gluon = {name for name, kernel in registry.KERNELS.items() if kernel.trial}
    left_out = set() if arch == "sm90" and HAS_GLUON else in_gluon
    if arch.startswith("gfx9"):
        assert [report["buffer_loads"] for report in (reports[0], reports[-1])] == [True, False]
    assert {report["kernel"] for report in reports} == registry.KERNELS.keys() - left_out
    for report in reports:
        params, instructions = report["params"], report["matrix"]
        if arch == "sm90":
            assert report["wide_loads"], report
        else:
            assert_suits_amd(report, arch)
        assert bool(instructions) == (report["kernel"] != "gemv"), report
        has_tma = ("tma" in params and not report["is_gated"]) or report["kernel"] in in_gluon - {"lowbit_narrow"}
        assert (report["tma"], report["pdl"]) == (has_tma, "pdl" in params), report
        if "mfma" in params:
            assert all(f"_{params['mfma']}x{params['mfma']}x" in each for each in instructions), report
        if arch in ("gfx942", "gfx950"):  # Each chiplet has its own L2, which partial sums must get past.
            assert report["publishes"] == (params.get("split", 1) > 1), report


def spaces(device):
    for shape in for_device(from_suite("shipped"), device.arch):
        if device.has_fp8_units or shape.problem.dtype not in FP8:
            yield list(registry.search_space(call_for(shape, CPU)._replace(device=device)))


@pytest.mark.parametrize("device", [sampled(each, each.arch) for each in (Device("sm90", 132, "H100"), *AMD_CARDS)])
def test_search_spaces_are_in_range_and_use_just_their_cards_options(device):
    used = set()
    for solutions in spaces(device):
        assert 1 < len(solutions) <= SCREEN_ABOVE
        assert not any(map(BACKENDS["triton"].invalid, solutions))
        used |= {name for solution in solutions for name, _ in solution.params}
    assert used & {"tma", "pdl", "mfma", "waves", "kpack", "xcds"} == {
        "sm90": {"tma", "pdl"}, "gfx90a": {"mfma", "waves", "kpack"}, "gfx942": {"mfma", "waves", "kpack", "xcds"},
        "gfx950": {"mfma", "waves", "xcds"}, "gfx1201": {"waves"},
    }[device.arch]  # fmt: skip
    assert ("stream" in used) == device.is_amd


@pytest.mark.parametrize(
    ("arch", "units", "count"),
    [("gfx942", 304, 8), ("gfx942", 228, 6), ("gfx942", 80, 4), ("gfx942", 38, 1), ("gfx950", 256, 8),
     ("gfx90a", 304, 1)],
)  # fmt: skip
def test_chiplets(arch, units, count):
    assert amd.chiplets(Device(arch, units, "")) == count


@pytest.mark.parametrize(("device", "params"), [(Device("sm90", 132, ""), {"mfma": 16}), (AMD_CARDS[2], {"kpack": 2})])
def test_another_cards_option_is_declined(device, params):
    call = call_on(device, Problem(128, 128, 128))
    with pytest.raises(Declined, match=next(iter(params))):
        triton_gemm.describe(call, Solution.of("triton", "tiled", **params))


def test_processes_agree_on_cache_keys_whichever_kernel_they_meet_first():
    program = """
import sys
from aiter_gemm.kernels.portable import awq, gemv, grouped, lowbit, split_k, tiled
kernels = [awq._awq, gemv._gemv, grouped._grouped, lowbit._lowbit, split_k._split_k, tiled._tiled]
print(sorted(kernel.cache_key for kernel in kernels[:: int(sys.argv[1])]))
"""
    forwards, backwards = (run_python("-c", program, step).stdout for step in (1, -1))
    assert forwards == backwards != ""

"""The names that a script written for aiter imports."""

import pytest
import torch

from aiter_gemm import dtypes
from aiter_gemm.core.device import Device
from aiter_gemm.test_common import benchmark, checkAllclose, perftest, run_perftest
from support import FP8, GPU, run_python

SCRIPT = """
import torch
import aiter
from aiter import dtypes
from aiter.ops.shuffle import shuffle_weight
from aiter.test_common import checkAllclose, perftest
from aiter.tuned_gemm import gemm_a16w16, tgemm

device = "cuda" if torch.cuda.is_available() else "cpu"

@perftest(num_iters=5)
def run(x, w, bias=None, otype=None, scale=None):
    return tgemm.mm(x, w, bias, otype, scale, scale)

for dtype, scale in ((dtypes.bf16, None), (dtypes.fp8, torch.tensor(0.5, dtype=dtypes.fp32, device=device))):
    x, w = (torch.randn(rows, 64, device=device).to(dtype) for rows in (8, 32))
    expected = (x.float() @ w.float().T * (1 if scale is None else 0.25)).to(dtypes.bf16)
    for weights in (w, shuffle_weight(w, layout=(16, 16))):
        y, us = run(x, weights, otype=dtypes.bf16, scale=scale)
        assert us > 0 and checkAllclose(y, expected, msg="tgemm ", catastrophic_check=True) == 0
        assert torch.equal(y, gemm_a16w16(A=x, B=weights, otype=dtypes.bf16, scale_a=scale, scale_b=scale))
"""


def test_a_script_runs_once_its_imports_are_changed():
    done = run_python("-c", SCRIPT.replace("aiter", "aiter_gemm"))
    assert (done.returncode, done.stdout.count("passed")) == (0, 4), done.stderr


@pytest.mark.parametrize(("arch", "fp8"), [("gfx942", torch.float8_e4m3fnuz), ("gfx950", torch.float8_e4m3fn)])
def test_fp8_follows_the_device(monkeypatch, arch, fp8):
    assert dtypes.fp8 == dtypes.d_dtypes["fp8"] == FP8
    monkeypatch.delattr(dtypes, "fp8")
    monkeypatch.delattr(dtypes, "d_dtypes")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(dtypes, "identify", lambda place: Device(arch, 1, ""))
    assert dtypes.fp8 == dtypes.d_dtypes["fp8"] == fp8


def test_fp8_can_first_be_read_in_a_compiled_function():
    program = """
import torch
from aiter_gemm import dtypes
print(torch.compile(lambda x: x.to(dtypes.fp8), fullgraph=True, backend="eager")(torch.ones(1)).dtype)
"""
    done = run_python("-c", program)
    assert done.stdout.strip() == str(FP8), done.stderr


def test_parsers_for_command_lines():
    assert [dtypes.str2tuple(each) for each in ("8", "8,", "(8, 16)")] == [8, (8,), (8, 16)]
    assert (dtypes.str2Dtype("fp8"), dtypes.str2Dtype("bf16,None")) == (FP8, (torch.bfloat16, None))
    assert (dtypes.str2bool("Yes"), dtypes.str2bool(False)) == (True, False)
    with pytest.raises(ValueError, match="'torch' is not a dtype"):
        dtypes.str2Dtype("torch")


def off_by(error, count):
    a = torch.full((100,), 4.0)
    a[:count] += error
    return a, torch.full((100,), 4.0)


@pytest.mark.parametrize(
    ("error", "count", "share", "word"), [(0.04, 100, 0, "passed"), (1, 5, 0.05, "warning"), (1, 6, 0.06, "failed")]
)
def test_a_mismatch_is_returned_as_a_share(capsys, error, count, share, word):
    assert checkAllclose(*off_by(error, count), msg="mine ") == share
    assert capsys.readouterr().out.startswith(f"mine [checkAllclose atol=0.01 rtol=0.01] {word}")
    assert (checkAllclose(*off_by(error, count), printLog=False), capsys.readouterr().out) == (share, "")


@pytest.mark.parametrize(
    ("error", "options"),
    [(2.1, {"catastrophic_check": True}), (float("nan"), {"catastrophic_check": True}), (1, {"max_abs_delta": 0.5})],
)
def test_catastrophes(error, options):
    with pytest.raises(AssertionError, match="catastrophic error"):
        checkAllclose(*off_by(error, 1), **options)
    assert [checkAllclose(*off_by(error, count), printLog=False, **options) for count in (1, 50)] == [1.0, 0.5]
    assert checkAllclose(*off_by(0.4, 1), **options) == 0.01


def test_fp8_and_integers_can_be_compared():
    assert checkAllclose(torch.ones(4).to(FP8), torch.tensor([1.0, 1, 1, 2])) == 0.25
    assert checkAllclose(torch.arange(4), torch.tensor([0, 1, 2, 99]), catastrophic_check=True) == 0.25


def test_perftest_rotates_copies_and_ends_on_the_callers_tensors(place):
    seen = []

    @perftest(num_iters=7, num_warmup=1, num_rotate_args=3)
    def double(x, *, out, tag):
        seen.append((x.data_ptr(), x.stride(), x.tag, tag))
        return torch.mul(x, 2, out=out)

    x, out = torch.rand(4, 8, device=place)[:, :6], torch.zeros(4, 6, device=place)
    x.tag = "kept"
    result, us = double(x, out=out, tag=7)
    assert result is out and torch.equal(out, 2 * x) and us > 0
    assert (len(seen), len(set(seen)), {each[1:] for each in seen}) == (8, 3, {((8, 1), "kept", 7)})


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"testGraph": True}, {"use_cuda_event": True}, {"needTrace": True}], ids=str)
def test_perftest_on_a_gpu(options, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    x = torch.rand(1024, device=GPU)
    result, us = run_perftest(torch.add, x, x, alpha=2, num_iters=10, **options)
    torch.testing.assert_close(result, 3 * x)
    assert us > 0 and any(tmp_path.glob("aiter_logs/*/*")) == ("needTrace" in options)


def test_benchmark_makes_a_record_and_a_bare_perftest_is_explained():
    assert benchmark()(lambda m, n=2: {"us": 1.5})(1) == {"m": 1, "n": 2, "us": 1.5}
    with pytest.raises(ValueError, match="with the parentheses"):
        perftest(print)

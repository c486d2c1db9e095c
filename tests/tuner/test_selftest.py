"""`aiter-gemm selftest`."""

import socket
from pathlib import Path

import pytest
import torch

from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.device import identify
from aiter_gemm.core.problem import Problem
from aiter_gemm.formats.maker import Maker
from aiter_gemm.tables import sources
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing.products import unsupported
from aiter_gemm.tuner.doctor.checkup import check_backend
from aiter_gemm.tuner.selftest import checks, passes, products, run, timing
from aiter_gemm.tuner.selftest.privacy import scrubbed
from faulty import Faulty
from support import CPU, GPU

REPORT = Path("aiter-gemm-selftest.md")
SMALL = Problem(4, 8, 16, "fp32", "fp32", "fp32")


@pytest.fixture
def small(monkeypatch):
    """One product to check, one to time and one pass, without Triton's slow interpreter."""
    monkeypatch.delitem(BACKENDS, "triton")
    monkeypatch.setattr(products, "problems", lambda arch: [SMALL])
    monkeypatch.setattr(timing, "suite", lambda place, arch: [Problem(4, 32, 64)])
    monkeypatch.setattr(passes, "PASSES", dict.fromkeys(["transpose, int8"]))


def only(monkeypatch, *chosen):
    monkeypatch.setattr(run, "all_checks", lambda place: list(chosen))


def test_a_healthy_machine(command, small, monkeypatch, tmp_path):
    monkeypatch.setenv("AITER_GEMM_RECORD", str(tmp_path / "recorded"))
    status, out, err = command("selftest", "--device", "cpu")
    report = REPORT.read_text()
    assert status == 0 and out.startswith("Found no fault") and "## Faults" not in report, out + err
    assert "| 4x8x16 fp32 | right | - | - | right (torch) |" in report and "| transpose, int8 | right |" in report
    assert " us, torch (default) |" in report
    assert not sources.files_in(tmp_path / "recorded")


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_a_healthy_gpu(command):
    status, out, err = command("selftest")
    report = REPORT.read_text()
    assert status == 0, out + err
    assert all(f"{kernel} right" in report for kernel in ("gemv", "split_k", "tiled", "grouped", "awq"))
    assert str(torch.cuda.get_device_properties(GPU).uuid) not in report


class Compiled(Faulty):
    """Each of its kernels has a check of its own."""

    def builds(self, call, solutions=None):
        return {solution: solution.kernel for solution in self.candidates(call)}


def test_each_faulty_kernel_is_named_and_the_run_goes_on(command, small, monkeypatch):
    backend = Compiled("crashes", "skips_the_last_row", "varies", "raises", "declines", "right")
    # The workers cannot import this module, so they get the plain back end.
    monkeypatch.setattr(Compiled, "__reduce__", lambda self: (Faulty, self.kernels))
    monkeypatch.setitem(BACKENDS, "faulty", backend)
    status, out, _ = command("selftest", "--device", "cpu")
    report = REPORT.read_text()
    assert status == 1 and out.startswith("Found faults")
    assert "crashes CRASHED, skips_the_last_row WRONG, varies WRONG, raises FAILED, declines -, right right" in report
    assert "| 4x8x16 fp32, faulty raises | FAILED | RuntimeError: bad launch |" in report and " us, torch" in report


def test_what_keeps_hanging_is_given_up(command, monkeypatch):
    kernels = "hangs", "hangs", "right"
    only(monkeypatch, *(checks.Check(checks.PRODUCTS, "p", k, check_backend, (Faulty(k), SMALL)) for k in kernels))
    monkeypatch.setattr(run, "_MAX_HANGS", 1)
    status, out, _ = command("selftest", "--device", "cpu", "--timeout", 5)
    assert status == 1 and "1 hung, 1 skipped, 1 right" in out


def test_an_interrupted_run_still_has_its_report(command, small, monkeypatch):
    def two_outcomes(*arguments):
        yield from (each for each, _ in zip(outcomes(*arguments), range(2), strict=False))
        raise KeyboardInterrupt

    outcomes = run._outcomes
    monkeypatch.setattr(run, "_outcomes", two_outcomes)
    assert command("selftest", "--device", "cpu")[0] == 130 and "Stopped after 2 of" in REPORT.read_text()


def test_another_file_is_not_overwritten(command):
    Path("notes.md").write_text("mine")
    status, _, err = command("selftest", "-o", "notes.md", "--device", "cpu")
    assert (status, "holds something else" in err, Path("notes.md").read_text()) == (2, True, "mine")


AITER = """
import torch
class tgemm:
    def mm(x, w):
        if len(x) == 2:
            raise OSError("cannot build in /home/mwangi/jit on rack17 with hunter2pass")
        return torch.nn.functional.linear(x, w)
"""


def test_aiter_is_timed_and_its_errors_are_scrubbed_and_are_no_fault(command, small, monkeypatch, tmp_path):
    (tmp_path / "aiter").mkdir()
    (tmp_path / "aiter/__init__.py").touch()
    (tmp_path / "aiter/tuned_gemm.py").write_text(AITER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(timing, "suite", lambda place, arch: [Problem(m, 32, 64) for m in (2, 4)])
    monkeypatch.setattr(socket, "gethostname", lambda: "rack17")
    monkeypatch.setenv("DB_PASSWORD", "hunter2pass")
    monkeypatch.setenv("AITER_GEMM_TABLES", str(tmp_path))
    status, out, err = command("selftest", "--device", "cpu")
    report = REPORT.read_text()
    assert status == 0 and " us, tgemm.mm |" in report, out + err
    assert r"OSError: cannot build in \<path> on \<name> with \<value>" in report
    assert "| Variables set | AITER_GEMM_TABLES" in report and tmp_path.name not in report


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("cannot open /opt/acme/lib.so: denied", "cannot open <path> denied"),
        ("No such file: '/data/secret project/x y.hsaco'", "No such file: <path>"),
        ("in /home/Ada Mwangi/.triton/cache and build/k.so or C:\\Users\\x", "in <path> and <path> or <path>"),
        ("AMWANGI on rack17.corp.example, rack17 or corp.example", "<name> on <name>, <name> or <name>"),
        ("triton_amwangi_cache", "triton_<name>_cache"),
        ("token hf_Abc123xyz refused", "token <value> refused"),
        ("GPU-8f6e1c2a-1b2c-4d5e-9f00-aabbccddeeff and GPU-3c9a1f0e5b7d2468 fell off", "<id> and <id> fell off"),
        ("Serial Number: PCB0123-77 at 0000:c1:00.0", "Serial<id> at <id>"),
        ("10.1.2.3:29500, fe80::1ff:fe23:4567, a@b.org", "<id>, <id>, <id>"),
        ("\x1b[31mline\x1b[0m\n  two", "line two"),
        *[("wrong at scale=1x128/128x128, with triton split_k block_m=16 solidx=526744 on gfx942",) * 2],
    ],
)
def test_scrubbing(monkeypatch, text, clean):
    monkeypatch.setattr(socket, "gethostname", lambda: "rack17.corp.example")
    monkeypatch.setattr("os.environ", {"HOME": "/home/Ada Mwangi", "USER": "amwangi", "HF_TOKEN": "hf_Abc123xyz"})
    assert scrubbed(text) == clean


@pytest.mark.parametrize("name", passes.PASSES)
def test_a_pass_is_right_and_its_check_can_fail(place, name):
    assert [each.verdict for each in passes.check_pass(name, place)] == ["right"]
    function, make, is_right = passes.PASSES[name]
    inputs = make(Maker(SMALL, CPU, 0))
    results = results if isinstance(results := function(*inputs), tuple) else (results,)
    for result in results:
        last = result[(-1,) * (result.dim() - 1)][-1:].view(
            {1: torch.int8, 2: torch.int16, 4: torch.int32}[result.itemsize]
        )
        last ^= 6 << (8 * result.itemsize - 8)
        assert not is_right(*inputs, *results)
        last ^= 6 << (8 * result.itemsize - 8)


def shrunk(problem):
    return problem._replace(m=min(problem.m, 40), n=min(problem.n, 256), k=min(problem.k, 512))


@pytest.mark.parametrize("problem", products.problems(identify(CPU).arch), ids=str)
def test_each_product_has_a_public_call(problem):
    assert unsupported(Shape(problem), CPU) is None
    assert [each.verdict for each in products.check_public_call(shrunk(problem), CPU)] == ["right"]


@pytest.mark.parametrize("problem", dict.fromkeys(map(shrunk, timing.suite(GPU, "sm90"))), ids=str)
def test_each_product_of_a_gpus_suite_can_be_timed(problem):
    measured, finding = timing.race(timing.SERVED, problem, CPU)
    assert finding.verdict == "right" and measured.route.startswith("torch") and measured.us > 0

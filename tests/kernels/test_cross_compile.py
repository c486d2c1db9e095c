import json
from pathlib import Path

import pytest

from aiter_gemm.backends import BACKENDS, triton_space
from aiter_gemm.core.device import Device
from aiter_gemm.testing.linear import call_for
from aiter_gemm.tuner.shapes import for_device, from_suite
from support import CPU, run_python

pytestmark = pytest.mark.triton
SHARED_KIB = {"sm90": 227, "gfx90a": 64, "gfx942": 64, "gfx950": 160, "gfx1201": 64}


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_every_kernel_compiles(arch):
    done = run_python(Path(__file__).with_name("cross_compile.py"), arch)
    assert done.returncode == 0, done.stderr
    reports = json.loads(done.stdout)
    assert {report["kernel"] for report in reports} == {"gemv", "split_k", "tiled"}
    for report in reports:
        assert report["shared"] <= SHARED_KIB[arch] * 1024, report
        assert report["spills"] == 0, report
        assert report["matrix"] == (report["kernel"] != "gemv"), report
        assert (report["tma"], report["pdl"]) == ("tma" in report["params"], "pdl" in report["params"]), report


@pytest.mark.parametrize("device", [Device("sm90", 132, "H100"), Device("gfx942", 304, "MI300X")], ids=str)
def test_search_spaces_are_in_range_and_keep_hoppers_extras_to_it(device):
    for shape in for_device(from_suite("shipped"), device.arch):
        solutions = list(triton_space.search_space(call_for(shape, CPU)._replace(device=device)))
        assert len(solutions) > 1
        for solution in solutions:
            assert BACKENDS["triton"].invalid(solution) is None
            assert device.is_nvidia or not {"tma", "pdl"} & dict(solution.params).keys()


def test_processes_agree_on_cache_keys_whichever_kernel_they_meet_first():
    program = """
import sys
from aiter_gemm.kernels import gemv, split_k, tiled
kernels = [gemv._gemv, split_k._split_k, tiled._tiled]
print(sorted(kernel.cache_key for kernel in kernels[:: int(sys.argv[1])]))
"""
    forwards, backwards = (run_python("-c", program, step).stdout for step in (1, -1))
    assert forwards == backwards != ""

"""What can be known of the Gluon kernels without a GPU."""

import json
from pathlib import Path

import pytest

from aiter_gemm.backends.triton.registry import KERNELS
from support import HAS_GLUON, run_python

pytestmark = pytest.mark.triton
IN_GLUON = {name for name, kernel in KERNELS.items() if kernel.trial}


@pytest.mark.skipif(not HAS_GLUON, reason="needs Triton 3.6 or later")
def test_they_compile_as_they_were_meant_to():
    done = run_python(Path(__file__).with_name("compile_gluon.py"))
    assert done.returncode == 0, done.stderr
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert {report["default"] for report in reports} >= IN_GLUON
    for report in reports:
        assert report["shared"] <= 227 << 10 and report["is_fused"], report
        assert set(report["used_as_descriptors"]) <= set(report["descriptors"]), report
        # Either would cost tens of percent. A few spills in the warps that fetch scales cost nothing.
        assert not report["is_serialised"] and max(report["spilled_bytes"]) <= 128, report

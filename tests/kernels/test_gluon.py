"""What can be known of the Gluon kernels without a GPU. `scripts/check-newest-triton` runs this too."""

import json
from pathlib import Path

import pytest

from support import run_python

pytestmark = pytest.mark.triton
IN_GLUON = {"hopper", "hopper_grouped", "awq_pairs"}


def test_they_compile_and_serve_only_where_they_have_run():
    from aiter_gemm.kernels.triton_internals import VERSION

    if VERSION == "3.5":
        pytest.skip("needs Triton 3.6 or later")
    done = run_python(Path(__file__).with_name("compile_gluon.py"))
    assert done.returncode == 0, done.stderr
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert {report["default"] for report in reports} & IN_GLUON == (IN_GLUON if VERSION == "3.6" else set())
    for report in reports if VERSION == "3.6" else ():
        assert report["shared"] <= 227 << 10, report
        assert set(report["used_as_descriptors"]) <= set(report["descriptors"]), report
        # Either would cost tens of percent. A few spills in the warps that fetch scales cost nothing.
        assert not report["is_serialised"] and max(report["spilled_bytes"]) <= 128, report

import re

import pytest

from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.tuner.doctor import checkup
from faulty import Faulty
from support import LIBRARIES, row_for, run_python, write_rows


@pytest.mark.parametrize("with_interpreter", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_healthy_machine(command, monkeypatch, tmp_path, place, with_interpreter):
    if place.type == "cpu" and not with_interpreter:  # Triton's interpreter takes most of a second for each product.
        monkeypatch.delitem(BACKENDS, "triton")
    rows = [row_for(Problem(m, 32, 64), Solution("torch"), place) for m in range(1, 6)]
    rows[1] = rows[1]._replace(solution=Solution("asm"))
    rows[2] = rows[2]._replace(solution=Solution("torch", "retired"))
    rows[3] = rows[3]._replace(device=rows[3].device._replace(arch="gfx1030"))
    monkeypatch.setenv("AITER_GEMM_TABLES", str(write_rows(tmp_path / "home/table.csv", *rows)))
    monkeypatch.setenv("HF_TOKEN", "secret")
    if place.type == "cpu":  # On a GPU this would hide the kernel cache.
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
    status, out, err = command("doctor", "--device", place.type)
    assert status == 0 and out.endswith("Found no fault.\n"), out + err
    assert "2 for this card; 1 for kernels that only aiter has; 1 unusable" in out and "1 for another card" in out
    assert "secret" not in out and (place.type != "cpu" or "AITER_GEMM_TABLES=~/table.csv" in out)
    features = ["torch's tensor guards", *["launching through the driver"] * (place.type == "cuda")]
    assert all(re.search(f"^ +on +{each}$", out, re.MULTILINE) for each in features), out
    for name in ("torch", "triton", *LIBRARIES) if place.type == "cuda" else ("torch",):
        assert any(line.split()[:1] == [name] and " right" in line for line in out.splitlines()), out


@pytest.mark.parametrize(
    ("kernel", "finding"),
    [("skips_the_last_row", "WRONG"), ("varies", "other bits"), ("crashes", "CRASHED"), ("raises", "bad launch")],
)
def test_a_faulty_back_end_is_a_finding(command, monkeypatch, kernel, finding):
    monkeypatch.setitem(BACKENDS, "faulty", Faulty("right", kernel))
    monkeypatch.setattr(checkup, "PROBLEMS", [Problem(4, 8, 16, "fp32", "fp32", "fp32")])
    status, out, _ = command("doctor", "--device", "cpu")
    assert (status, finding in out, out.splitlines()[-1]) == (1, True, "Found faults in faulty."), out


def test_a_missing_table_and_a_wrong_variable_are_findings(command, monkeypatch):
    monkeypatch.setenv("AITER_GEMM_BACKEND", "fastest")
    monkeypatch.setenv("AITER_CONFIG_GEMM_BF16", "absent.csv")
    monkeypatch.setattr(checkup, "PROBLEMS", [Problem(4, 8, 16)])
    status, out, _ = command("doctor", "--device", "cpu")
    assert status == 1 and "absent.csv: no such file" in out and "No row serves this device" in out
    assert "names the back end 'fastest'" in out and out.endswith("faults in the variables, the tables.\n")


def test_what_is_turned_off_is_named_with_its_cause(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import torch\ntorch._C._is_any_autocast_enabled = bool\n")
    program = """
from aiter_gemm.tuner.cli.app import main
from aiter_gemm.tuner.doctor import checkup
checkup.PROBLEMS = checkup.PROBLEMS[:1]
main()
"""
    done = run_python("-c", program, "doctor", "--device", "cpu", PYTHONPATH=str(tmp_path))
    assert re.search("^ +off +torch's private checks .*: wrong about autocast$", done.stdout, re.MULTILINE), done
    assert done.returncode == 0

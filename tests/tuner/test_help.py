"""The program's own options, its help, and the wording of its counts."""

import importlib.metadata
import re

import pytest
import typer.main

from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.tuner.cli.app import app
from support import row_for, run_python, write_rows


def paths_below(command, path=()):
    yield path
    for name, each in getattr(command, "commands", {}).items():
        yield from paths_below(each, (*path, name))


@pytest.mark.parametrize("path", list(paths_below(typer.main.get_command(app))), ids=" ".join)
def test_help_is_whole_and_names_no_python_type(command, path):
    status, out, _ = command(*path, "--help")
    assert status == 0 and not re.search(r"<.*>|[{}]|\]\]|[a-z,]\.\.\.$", out, re.MULTILINE), out


def test_the_package_runs_as_a_module_and_gives_its_version():
    done = run_python("-m", "aiter_gemm", "--version")
    assert (done.returncode, done.stdout) == (0, f"aiter-gemm {importlib.metadata.version('aiter-gemm')}\n")


def test_one_of_a_thing_is_singular(command, tmp_path):
    write_rows(tmp_path / "bad.csv", row_for(Problem(1, 8, 16), Solution("torch", "gone")))
    (tmp_path / "s.csv").write_text("layer,M,N,K\nmlp.up,1,8,16\n")
    tune = "tune -i s.csv -o t.csv --device cpu"
    lines = tune, tune, "table check bad.csv --device cpu", "table merge t.csv", "report --table t.csv --device cpu"
    text = "".join(part for line in lines for part in command(*line.split())[1:])
    assert "1 row, 1 torch; 1 fault" in text and "1x8x16 bf16 (mlp.up):" in text
    assert re.search(r"1x8x16 bf16 +mlp.up ", text)
    page = (tmp_path / "report.html").read_text()
    assert not re.findall(r"(?<![\d.,])1 (?:rows|shapes|faults|calls|candidates)", text + page)

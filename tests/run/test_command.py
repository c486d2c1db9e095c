"""`aiter-gemm run`, around real programs."""

import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

from aiter_gemm.core.device import identify
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.tables.read import read_whole_table
from aiter_gemm.tuner.cli import run_command
from aiter_gemm.tuner.cli.app import main
from aiter_gemm.tuner.shapes import distinct, from_files
from aiter_gemm.tuner.tuning.destination import default_table
from support import CPU, ROOT, row_for, run_python, write_rows


@pytest.fixture
def run(monkeypatch, capfd, tmp_path):
    """Gives the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    handlers = {each: signal.getsignal(each) for each in signal.Signals}
    monkeypatch.setattr(run_command, "end_as", sys.exit)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["aiter-gemm", "run", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        state.reset()
        return exit_.value.code, *capfd.readouterr()

    yield run
    for each, handler in handlers.items():
        if signal.getsignal(each) != handler:
            signal.signal(each, handler)


def python(program):
    Path("program.py").write_text(program)
    return "--", sys.executable, "program.py"


WORKERS = """
from torch.nn.functional import linear
import multiprocessing, os, signal, torch

def work(rows, end=None):
    assert linear(torch.ones(rows, 8), torch.ones(4, 8)).tolist() == [[8] * 4] * rows
    if end:
        os.kill(os.getpid(), end)

if __name__ == "__main__":
    work(1)
    os.chdir("/")
    for method, rows, end in ("fork", 1, signal.SIGKILL), ("fork", 2, signal.SIGTERM), ("spawn", 3, None):
        worker = multiprocessing.get_context(method).Process(target=work, args=(rows, end))
        worker.start()
        worker.join()
    torch.nn.Linear(8, 4).double()(torch.ones(8).double())
    print("done", flush=True)
    os._exit(7)
"""


def test_every_process_counts_however_it_ends(run):
    status, out, err = run("--record", "my shapes", *python(WORKERS))
    assert (status, out) == (7, "done\n"), err
    assert err.splitlines()[-4:] == [
        "aiter-gemm: 4 calls routed, 1 left alone", "  4 to torch", "  1 left alone: the weights are torch.float64",
        f"  To tune the recorded shapes: aiter-gemm tune -i '{Path('my shapes').resolve()}'",
    ]  # fmt: skip
    shapes = distinct(from_files([Path("my shapes")]))
    assert {shape.problem.m: shape.calls for shape in shapes} == {1: 2, 2: 1, 3: 1}


def test_a_program_without_torch_imports_nothing_more_and_keeps_its_sitecustomize(run, monkeypatch, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("print('mine')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "own"))
    program = "import sys, sitecustomize; print(sorted(sys.modules), sys.path, sitecustomize.__file__, sys.argv)"
    command = sys.executable, "-c", program, "--tune", "-h", "--"
    alone = subprocess.run(command, capture_output=True, text=True).stdout
    status, out, err = run("--record", "shapes", *command)
    assert (status, out) == (0, alone) and out.startswith("mine\n")
    assert "No linear layer was seen" in err and "nothing was recorded" in err


def test_a_python_that_lacks_the_package_runs_as_before(run, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    Path("torch.py").write_text("value = 5")
    status, out, err = run("--", tmp_path / "bare/bin/python", "-c", "import torch; print(torch.value)")
    assert (status, out) == (0, "5\n") and "bare/bin/python: No module named 'aiter_gemm'" in err


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--", "no-such-program"], 127, "no-such-program: command not found"),
        (["--", ROOT / "README.md"], 126, "Permission denied"),
        ([], 2, "COMMAND"),
        (["--budget", "5", "true"], 2, "give both"),
        (["--tune", "--budget", "nan", "true"], 2, "such as 90s"),
        (["--record", "", "true"], 2, "empty name"),
        (["--record", os.devnull, "true"], 2, "cannot create"),
    ],
)
def test_what_cannot_run_is_named(run, arguments, status, message):
    found, out, err = run(*arguments)
    assert (found, out) == (status, "") and message in err and "routed" not in err


def test_torchs_features_and_our_own_commands(run):
    """One process, as each takes seconds to start."""
    row = row_for(Problem(4, 32, 64), Solution("torch", "swap"))
    write_rows(default_table(identify(CPU))[0], row)
    status, out, err = run("--", sys.executable, Path(__file__).with_name("under_the_hook.py"))
    assert (status, out) == (0, "all held\n"), err


TUNED = """
import torch, aiter_gemm
layer = torch.nn.Linear(256, 192, bias=False, device="{device}").bfloat16()
with torch.no_grad():
    for rows in (1, 1, 1):
        x = torch.ones(rows, 256, device="{device}").bfloat16()
        torch.testing.assert_close(layer(x).double(), x.double() @ layer.weight.double().T, rtol=0.01, atol=0.01)
        print(aiter_gemm.tgemm.explain(x, layer.weight).source)
"""


def test_the_first_start_tunes_and_the_second_has_the_rows(run, place):
    sizes = [4, 8, 16, 32, 64, 128, 256]  # so that one shape is left to tune
    table = default_table(identify(place))[0]
    write_rows(table, *(row_for(Problem(m, 192, 256), Solution("torch"), place) for m in sizes))
    command = "--tune", "--budget", "10m", "--record", "shapes", *python(TUNED.format(device=place))
    status, out, err = run(*command)
    assert (status, out.split()) == (0, ["neighbour", "exact", "exact"]) and "3 calls routed" in err, err
    assert [row.evidence.err <= 1 for row in read_whole_table(table).rows if row.problem.m == 1] == [True]
    assert [shape.calls for shape in from_files([Path("shapes")])] == [3]
    status, out, err = run(*command)
    assert (status, out.split()) == (0, ["exact"] * 3) and "tuning" not in err


def test_a_recording_of_nothing_says_so(tmp_path):
    done = run_python("-c", "import aiter_gemm", AITER_GEMM_RECORD=str(tmp_path))
    assert done.returncode == 0 and "AITER_GEMM_RECORD is set, but no product was routed" in done.stderr


CAPTURED = """
import torch
torch.set_grad_enabled(False)
layer = torch.nn.Linear(1024, 512, bias=False, device="cuda").bfloat16()
layer(torch.ones(1, 1024, device="cuda").bfloat16())
for rows in (1, 600):
    x, graph = torch.zeros(rows, 1024, device="cuda").bfloat16(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y.cpu().double(), x.cpu().double() @ layer.weight.cpu().double().T, rtol=0.01, atol=0.01)
    assert torch.equal(layer(x), y)
"""


@pytest.mark.gpu
def test_torch_can_start_in_a_capture_after_a_warm_up_on_our_kernels(run):
    status, _, err = run(*python(CAPTURED))
    assert status == 0 and "5 calls routed, 0 left alone" in err, err
    assert torch.cuda.get_device_capability() != (9, 0) or torch.version.hip or "3 to triton" in err

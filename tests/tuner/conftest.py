import multiprocessing.forkserver
import os
import signal
import sys

import pytest
import torch

from aiter_gemm.dispatch import state
from aiter_gemm.testing import timer
from aiter_gemm.tuner import machine
from aiter_gemm.tuner.cli.app import main
from support import HAS_GPU, ROOT


@pytest.fixture(scope="session")
def quick_workers():
    """Starts the fork server before the tuner can, which then uses this one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("PYTHONPATH", f"{ROOT / 'tests'}{os.pathsep}{ROOT / 'tests/tuner'}", prepend=os.pathsep)
        multiprocessing.forkserver.set_forkserver_preload(["torch", "triton", "quick_worker"])
        multiprocessing.forkserver.ensure_running()


@pytest.fixture(autouse=True)
def quick_timing(request, monkeypatch):
    """Without a GPU, the tests need the tuner's verdicts and not its precision."""
    threads = torch.get_num_threads()
    if not HAS_GPU:
        request.getfixturevalue("quick_workers")
        # Where other tests have the cores, threads that spin as they wait make a small product take milliseconds.
        torch.set_num_threads(1)
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        monkeypatch.setattr(timer, "_CPU_PASS_SECONDS", 1e-4)
        monkeypatch.setattr(timer, "_MAX_COPIES", 2)
        monkeypatch.setattr(machine, "rotation_bytes", lambda place: 1 << 20)
        monkeypatch.setattr("aiter_gemm.tuner.benchmark.host._ROUNDS", 1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)

    def run(*arguments):
        state.reset()
        monkeypatch.setattr(sys, "argv", ["aiter-gemm", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code or 0, *capsys.readouterr()

    return run

import json
import multiprocessing.forkserver
import os
import signal
import sys

import pytest
import torch

from aiter_gemm.core.device import identify
from aiter_gemm.dispatch import state
from aiter_gemm.testing import products, timer
from aiter_gemm.tuner import machine
from aiter_gemm.tuner.cli.app import main
from aiter_gemm.tuner.models import Serving, shapes_of
from aiter_gemm.tuner.shapes import for_device
from model_configs import MODELS
from support import CPU, HAS_GPU, ROOT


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


@pytest.fixture
def derive(tmp_path):
    """The problems in words, each with its calls."""

    def run(config, tokens=(3,), forms=("fused",), **serving):
        if isinstance(config, dict):
            (tmp_path / "config.json").write_text(json.dumps(config))
        model = tmp_path if isinstance(config, dict) else MODELS / f"{config}.json"
        shapes = shapes_of(str(model), Serving(tokens=tokens, forms=forms, **serving))
        for shape in for_device(shapes, identify(CPU).arch):
            assert products.unsupported(shape, CPU) is None
            assert products.call_for(shape, CPU).problem == shape.problem  # A real call finds the row.
        return {str(shape.problem): shape.calls for shape in shapes}

    return run

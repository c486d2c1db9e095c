import signal
import sys

import pytest

from aiter_gemm.dispatch import state
from aiter_gemm.tuner import cli


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)

    def run(*arguments):
        state.reset()
        monkeypatch.setattr(sys, "argv", ["aiter-gemm", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        return exit_.value.code or 0, *capsys.readouterr()

    return run

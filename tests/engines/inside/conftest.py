import pytest

from aiter_gemm.dispatch import state
from aiter_gemm.integrations.run import session
from aiter_gemm.tuner import races


@pytest.fixture(autouse=True)
def left(monkeypatch, tmp_path):
    """The reason for each layer that stays with the engine."""
    reasons = {}
    monkeypatch.setattr(session, "leave", reasons.__setitem__)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    state.reset()
    return reasons


@pytest.fixture
def ratios(monkeypatch):
    """What the races find, by M. We win unless a check says otherwise."""
    found = dict.fromkeys((1, 4, 16, 64, 256, 2048), 1.2)
    monkeypatch.setattr(races, "race", lambda theirs, ours, x, n: found[len(x)])
    return found

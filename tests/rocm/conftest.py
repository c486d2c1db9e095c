import pytest

from pretend import REAL_CARD, REAL_LIBRARIES, Gpu

CARDS = [REAL_CARD] if REAL_LIBRARIES else [("gfx942", 304), ("gfx950", 256)]


@pytest.fixture(params=CARDS, ids=lambda card: card[0])
def gpu(request, monkeypatch, tmp_path):
    """The CPU, passing for an AMD GPU."""
    pretended = Gpu(monkeypatch, *request.param, tmp_path)
    yield pretended
    pretended.forget()
    assert pretended.faults == []

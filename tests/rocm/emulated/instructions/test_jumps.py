import pytest

from .bench import bench, run

HERE, THERE = 7 << 32 | 64, 9 << 32 | 16


@pytest.mark.parametrize(("text", "counter", "kept"), [
    ("s_getpc_b64 s[4:5]", HERE, [64, 7]), ("s_setpc_b64 s[4:5]", THERE, [16, 9]),
    ("s_swappc_b64 s[4:5], s[4:5]", THERE, [64, 7]),
])  # fmt: skip
def test_jumps(text, counter, kept):
    wave = bench()
    wave.counter[0], wave.s[4:6] = HERE, (16, 9)
    run(wave, text)
    assert (wave.counter[0], list(wave.s[4:6])) == (counter, kept)

"""`forward.linear` leaves torch's function only for a gain."""

import pytest
import torch

import aiter_gemm
from aiter_gemm.backends.pytorch import ops
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import state, tally
from aiter_gemm.formats.shuffled import shuffled
from aiter_gemm.integrations.models import forward, gains, known_layers, leaving
from aiter_gemm.ops.shuffle import shuffle_weight
from aiter_gemm.tables.rows import Evidence
from support import TRITON_PLACE, assert_right, call_on, row_for, write_rows

SWAP = Solution("torch", "swap")


@pytest.fixture
def is_swapped(monkeypatch):
    swaps, swapped = [], ops._swapped
    monkeypatch.setattr(ops, "_swapped", lambda *arguments: swaps.append(1) or swapped(*arguments))

    def call(m=4, k=64, bias=False, gradient=False):
        swaps.clear()
        x, w = torch.randn(m, k).bfloat16().requires_grad_(gradient), torch.randn(2048 // k, k).bfloat16()
        operands = x, w, torch.randn(len(w)).bfloat16() if bias else None
        for _ in range(2):
            assert_right(forward.linear(*operands), operands)
        assert len(swaps) in (0, 2)
        return bool(swaps)

    return call


def load(tmp_path, **times):
    row = row_for(Problem(4, 32, 64), SWAP)._replace(evidence=Evidence(**times))
    aiter_gemm.load_tables(write_rows(tmp_path / "t.csv", row))


def test_a_call_that_went_to_torch_takes_a_new_row_and_hides_none_from_its_like(is_swapped, tmp_path):
    assert not is_swapped()
    load(tmp_path)
    assert [is_swapped(bias=True), is_swapped(8, 32), is_swapped(8), is_swapped()] == [False, False, False, True]


def test_a_known_call_to_torch_skips_the_call_path(is_swapped, monkeypatch):
    layer, x = aiter_gemm.patch(torch.nn.Linear(64, 32)), torch.ones(4, 64)
    with torch.no_grad():
        first = layer(x), is_swapped()
        monkeypatch.setattr(leaving, "run", None)
        monkeypatch.setattr(known_layers, "run", None)
        assert torch.equal(layer(x), first[0]) and not is_swapped()


@pytest.mark.parametrize(
    ("torch_us", "gradient", "is_routed"), [(9, False, False), (20, False, True), (20, True, False), (900, True, True)]
)
def test_a_row_must_repay_the_host_time_of_its_route(is_swapped, tmp_path, torch_us, gradient, is_routed):
    load(tmp_path, us=10, torch_us=torch_us)
    assert is_swapped(gradient=gradient) == is_routed


def test_with_no_row_only_the_measured_default_is_a_gain():
    hopper, older = Device("sm90", 132, "unknown"), Device("sm75", 40, "unknown")
    cases = (hopper, 16, 4000), (hopper, 257, 4000), (hopper, 512, 4001), (older, 16, 4000)
    assert [bool(gains.slack(call_on(card, Problem(m, n, 1024)))) for card, m, n in cases] == [True, *[False] * 3]


def test_shuffled_weights_are_read_as_such_after_plain_ones_of_their_shape():
    x, w = torch.randn(4, 64).bfloat16(), torch.randn(32, 64).bfloat16()
    marked = shuffled(w)
    forward.linear(x, marked)
    marked.is_shuffled = True
    assert_right(forward.linear(x, marked), (x, w))
    assert_right(forward.linear(x, shuffle_weight(w)), (x, w))


@torch.no_grad()
def test_a_known_layer_notices_what_has_changed(tmp_path, monkeypatch):
    swaps, swapped = [], ops._swapped
    monkeypatch.setattr(ops, "_swapped", lambda *arguments: swaps.append(1) or swapped(*arguments))
    load(tmp_path)
    layer = aiter_gemm.patch(torch.nn.Linear(64, 32, bias=False))

    def is_swapped(m=4, plain=None):
        swaps.clear()
        x = torch.randn(m, 64).to(layer.weight.dtype)
        for _ in range(3):
            assert_right(layer(x), (x, layer.weight if plain is None else plain, layer.bias))
        return len(swaps) == 3

    assert not is_swapped()
    layer.bfloat16()
    assert [is_swapped(40), is_swapped(4), is_swapped(40), is_swapped(3)] == [False, True, False, True]
    layer.bias = torch.nn.Parameter(torch.ones(32).bfloat16())
    assert not is_swapped()
    plain = layer.weight.clone()
    layer.weight.copy_(shuffled(plain)).is_shuffled = True
    is_swapped(plain=plain)
    layer.weight, layer.bias = torch.nn.Parameter(plain.to_sparse()), None
    assert layer(plain).shape == (32, 32)


@torch.no_grad()
def test_a_layer_is_forgotten_when_it_goes():
    layer = aiter_gemm.patch(torch.nn.Linear(64, 32))
    layer(torch.ones(4, 64))
    assert list(state.known_layers) == [id(layer)]
    del layer
    assert not state.known_layers


@pytest.mark.triton
def test_our_kernels_are_counted_at_every_call(monkeypatch, tmp_path):
    monkeypatch.setenv(tally.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setenv("AITER_GEMM_BACKEND", "triton")
    state.reset()
    x, w = (torch.randn(rows, 64, device=TRITON_PLACE).half() for rows in (4, 32))
    for _ in range(3):
        assert_right(forward.linear(x, w), (x, w))
    assert tally.totals(tmp_path)[tally.ROUTED] == {"triton": 3}

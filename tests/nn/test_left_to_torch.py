"""Where our operator would only call torch's products, a patched layer that needs gradients calls `F.linear`."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint

import aiter_gemm
from aiter_gemm import patch
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.formats.shuffled import shuffled
from aiter_gemm.ops.shuffle import shuffle_weight
from aiter_gemm.testing.accuracy import same_bits
from small_model import assert_same
from support import GPU, IS_HOPPER, assert_right, jit_trace, row_for, write_rows

SWAP = Solution("torch", "swap")


@pytest.fixture
def layer():
    return patch(nn.Linear(64, 32, bias=False).bfloat16())


def is_dispatched(layer, m=40):
    x = torch.randn(m, layer.weight.shape[1], device=layer.weight.device).bfloat16().requires_grad_()
    assert_right(y := layer(x), (x, layer.weight))
    return y.grad_fn.name() == "AiterGemmBackward"


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("leading", [(40,), (5, 8), (5, 2, 4)])
def test_the_result_is_the_unpatched_layers(place, bias, leading):
    plain = nn.Linear(64, 32, bias, device=place).bfloat16()
    x = torch.randn(*leading, 64, device=place).bfloat16()
    with state.forcing(Solution("torch")):  # whatever this card's cost model says
        ours, theirs = patch(copy.deepcopy(plain))(x), plain(x)
    assert same_bits(ours.detach(), theirs.detach()) and ours.grad_fn.name() == theirs.grad_fn.name()


@torch.no_grad()
def test_a_bias_is_still_added_before_rounding(place):
    layer = patch(nn.Linear(64, 32, device=place).bfloat16())
    layer.weight.zero_()[:, :2] = torch.tensor([2048, 1])
    layer.bias.fill_(-2048)
    x = torch.ones(8, 5, 64, device=place).bfloat16()
    assert all((layer(each) == 1).all() for each in (x, x.transpose(0, 1)))


def test_sparse_inputs_work_as_before():
    layer, x = patch(nn.Linear(64, 32)), torch.randn(40, 64)
    for each in (x.to_sparse(), x.to_sparse_csr()):
        assert_same(layer(each), layer(x))


@pytest.mark.skipif(not IS_HOPPER, reason="needs the default rule of a Hopper GPU")
def test_what_the_default_rule_serves_is_dispatched():
    def on_gpu(k, n):
        return patch(nn.Linear(k, n, bias=False, device=GPU).bfloat16())

    assert [is_dispatched(on_gpu(3072, 1024), m) for m in (1, 16, 600)] == [True, True, False]
    assert is_dispatched(on_gpu(60, 32)) and is_dispatched(on_gpu(64, 30))


@pytest.mark.parametrize(
    ("problem", "solution", "is_rival"),
    [(Problem(40, 32, 64), SWAP, True), (Problem(80, 32, 64), SWAP, True), (Problem(81, 32, 64), SWAP, False),
     (Problem(40, 64, 32, b_major="mn"), SWAP, True), (Problem(32, 64, 40, a_major="mn", b_major="mn"), SWAP, True),
     (Problem(40, 32, 64), Solution("torch"), False), (Problem(40, 64, 32), SWAP, False),
     (Problem(40, 32, 64, "e4m3fn", "e4m3fn", scale="tensor"), SWAP, False)],
)  # fmt: skip
def test_a_row_for_the_layer_or_its_gradients_takes_it_back(layer, tmp_path, problem, solution, is_rival):
    assert not is_dispatched(layer)
    aiter_gemm.load_tables(write_rows(tmp_path / "t.csv", row_for(problem, solution)))
    assert is_dispatched(layer) == is_rival


def test_a_row_takes_it_back_only_from_its_least_m(layer, tmp_path):
    aiter_gemm.load_tables(write_rows(tmp_path / "t.csv", row_for(Problem(80, 32, 64), SWAP)._replace(min_m=49)))
    assert [is_dispatched(layer, m) for m in (48, 49)] == [False, True]


def test_a_recording_sees_every_call(layer, routed, monkeypatch, tmp_path):
    assert not is_dispatched(layer)
    assert routed(layer, torch.ones(40, 64).bfloat16())[1] == 1
    assert not is_dispatched(layer)
    monkeypatch.setenv("AITER_GEMM_RECORD", str(tmp_path))
    state.reset()
    assert is_dispatched(layer)


@torch.no_grad()
def test_shuffled_weights_never_reach_torch(layer):
    x = torch.randn(40, 64).bfloat16()
    operands = x, layer.weight.clone()
    layer(x)
    layer.weight = nn.Parameter(shuffle_weight(layer.weight.data))
    assert_right(layer(x), operands)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_tracers_leave_no_size_of_theirs_in_the_cache(layer):
    x = torch.randn(40, 64).bfloat16()
    rows = {"input": {0: torch.export.Dim("rows")}}
    for traced in (
        jit_trace(layer, x, check_trace=False),
        torch.export.export(layer, (x,), dynamic_shapes=rows).module(),
    ):
        assert_same(traced(x[:24]), nn.functional.linear(x[:24], layer.weight))
    assert all(type(size) is int for key in state.entries for size in key[2:4])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_weights_that_aiter_has_shuffled_are_never_read_as_plain():
    layer, x = patch(nn.Linear(32, 16, bias=False)), torch.randn(40, 32)
    plain = layer.weight.detach().clone()
    layer.weight.data, layer.weight.is_shuffled = shuffled(plain), True
    for _ in range(2):
        with torch.autocast("cpu"):
            y = layer(x)
        assert_right(y, (x.bfloat16(), plain.bfloat16()))
        with torch.no_grad():
            assert_right(torch.vmap(layer)(x), (x, plain))


@pytest.mark.parametrize("bias", [False, True])
def test_a_checkpoint_never_mixes_what_the_two_routes_save(bias, tmp_path):
    layer, x = patch(nn.Linear(16, 16, bias)), torch.randn(16, 16, requires_grad=True)
    with aiter_gemm.record(tmp_path):
        y = checkpoint(layer, x, use_reentrant=False)
        (grad,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
    assert_same(grad, layer.weight.sum(0).expand(16, 16))
    with pytest.raises(CheckpointError):
        y.sum().backward()


def test_a_layer_in_training_chooses_once(layer, tmp_path, monkeypatch):
    aiter_gemm.load_tables(write_rows(tmp_path / "t.csv", row_for(Problem(40, 32, 64), SWAP)))
    assert is_dispatched(layer)
    monkeypatch.setattr(state, "plan_for", None)
    assert is_dispatched(layer)

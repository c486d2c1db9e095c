"""`patch` and `unpatch`: which layers they route, and what they leave as it was."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import aiter_gemm
from aiter_gemm import patch, unpatch
from aiter_gemm.core.errors import PatchWarning
from aiter_gemm.core.problem import Problem, Solution
from small_model import Initialised, Model, assert_same
from support import assert_right, row_for, run_python, write_rows


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_layers_are_routed_and_then_given_back(plain, tokens, routed):
    expected, before = plain(tokens), {name: (id(each), each.data_ptr()) for name, each in plain.named_parameters()}
    types = list(map(type, plain.modules()))
    assert patch(patch(plain)) is plain
    result, calls = routed(plain, tokens)
    assert_same(result, expected)
    assert calls == 3 and repr(plain).count("patched") == 3
    assert {name: (id(each), each.data_ptr()) for name, each in plain.named_parameters()} == before
    assert plain.head.weight is plain.embedding.weight and isinstance(plain.body[2], Initialised)
    assert unpatch(unpatch(plain)) is plain
    assert list(map(type, plain.modules())) == types and routed(plain, tokens)[1] == 0


@pytest.mark.parametrize("shape", [(64,), (1, 64), (3, 5, 64), (2, 0, 64)])
def test_every_element_of_a_layer_is_right(route, shape):
    layer = patch(nn.Linear(64, 48, dtype=torch.float16, device=route.place))
    x = torch.randn(shape, dtype=torch.float16, device=route.place)
    with torch.inference_mode():
        for _ in range(3):  # Later calls find an entry in the cache.
            assert_right(layer(input=x), (x, layer.weight, layer.bias))


def test_a_table_row_serves_the_layer(tmp_path):
    aiter_gemm.load_tables(write_rows(tmp_path / "t.csv", row_for(Problem(4, 8, 16), Solution("torch", "swap"))))
    patch(nn.Linear(16, 8, bias=False).bfloat16())(torch.randn(4, 16).bfloat16())
    assert aiter_gemm.stats()["sources"] == {"exact": 1}


def test_state_dicts_go_both_ways(plain, model, tokens):
    other = Model().to(tokens.device)
    model.load_state_dict(other.state_dict(), assign=True)
    plain.load_state_dict(model.state_dict())
    assert list(model.state_dict()) == list(other.state_dict())
    assert_same(model(tokens), other(tokens))
    assert torch.equal(plain(tokens), other(tokens))


def test_hooks_from_before_and_after_run(plain, tokens):
    expected, seen = plain(tokens), []
    plain.head.register_forward_hook(lambda layer, inputs, y: y + 1)
    patch(plain).head.register_forward_pre_hook(lambda layer, inputs: seen.append("before"))
    plain.head.register_full_backward_hook(lambda layer, inputs, outputs: seen.append("backward"))
    result = plain(tokens)
    result.sum().backward()
    assert_same(result, expected + 1)
    assert seen == ["before", "backward"]


def test_autocast(plain, model, tokens, routed):
    with torch.autocast(tokens.device.type, torch.bfloat16):
        (result, calls), expected = routed(model, tokens), plain(tokens)
    result.sum().backward()
    assert (result.dtype, calls, model.head.weight.grad.dtype) == (torch.bfloat16, 3, torch.float32)
    torch.testing.assert_close(result, expected, atol=0.2, rtol=0.02)


def test_casts_and_moves(plain, model, tokens, routed):
    result, calls = routed(model.double(), tokens)
    assert torch.equal(result, plain.double()(tokens)) and calls == 0
    result, calls = routed(model.to("cpu", torch.bfloat16), tokens.cpu())
    assert (result.dtype, calls) == (torch.bfloat16, 3)
    assert model.to("meta")(tokens.to("meta")).shape == (2, 5, 40)


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, through_torch_save, lambda each: pickle.loads(pickle.dumps(each, 2))])
def test_a_copy_is_patched_and_independent(model, tokens, routed, clone):
    expected, other = model(tokens), clone(model)
    nn.init.zeros_(unpatch(model).head.weight)
    result, calls = routed(other, tokens)
    assert torch.equal(result, expected) and calls == 3 and other.head.weight is other.embedding.weight
    assert type(unpatch(other).body[2]) is Initialised


def test_a_pickle_opens_in_a_process_that_has_patched_nothing(tmp_path):
    torch.save(patch(nn.Linear(4, 2)), tmp_path / "layer.pt")
    assert b"aiter_gemm.nn.classes\nnew_layer" in (tmp_path / "layer.pt").read_bytes()  # Stored pickles need it.
    done = run_python("-c", "import torch; print(torch.load('layer.pt', weights_only=False))", cwd=tmp_path)
    assert done.stdout == "Linear(in_features=4, out_features=2, bias=True, patched)\n", done.stderr


def test_weights_are_freed_with_the_model():
    gc.disable()
    try:
        layer = patch(nn.Linear(16, 8).bfloat16())
        with torch.no_grad():
            for _ in range(3):
                layer(torch.ones(2, 16).bfloat16())
        alive = weakref.ref(layer.weight)
        del layer
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_training_follows_the_unpatched_model(plain, model, tokens, reentrant):
    for each in (plain, model):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            x = each.embedding(tokens)
            is_kept = reentrant is None
            x = each.body(x) if is_kept else torch.utils.checkpoint.checkpoint(each.body, x, use_reentrant=reentrant)
            nn.functional.cross_entropy(each.head(x).flatten(0, 1), tokens.flatten()).backward()
            optimizer.step()
    assert_same(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("first", ["patch", "parametrize"])
@pytest.mark.parametrize("undone_first", ["patch", "parametrize"])
def test_parametrizations_come_and_go_in_any_order(routed, first, undone_first):
    layer, x = nn.Linear(16, 8), torch.randn(3, 16)
    expected = layer(x)
    steps = {
        "patch": (patch, unpatch),
        "parametrize": (parametrizations.weight_norm, lambda each: parametrize.remove_parametrizations(each, "weight")),
    }
    for name in sorted(steps, key=first.__ne__):
        steps[name][0](layer)
    assert routed(copy.deepcopy(layer), x)[1] == 1
    for name in sorted(steps, key=undone_first.__ne__):
        steps[name][1](layer)
        result, calls = routed(layer, x)
        assert_same(result, expected)
        assert calls == (name == undone_first == "parametrize")
    assert type(layer) is nn.Linear


def test_layers_that_stay_with_their_own_code_are_reported():
    class PackedLinear(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("qweight", torch.zeros(4, 4))

    layers = nn.ModuleDict({
        "usual": nn.Linear(4, 4), "own": Doubling(4, 4), "hooked": nn.Linear(4, 4), "lazy": nn.LazyLinear(4),
        "attention": nn.MultiheadAttention(4, 1), "wide": nn.Linear(4, 4).double(), "packed": PackedLinear(),
        "later": nn.Sequential(*(nn.Linear(4, 4, device="meta") for _ in range(5))),
    })  # fmt: skip
    layers.hooked.forward = torch.neg
    with pytest.warns(PatchWarning) as caught:
        patch(layers)
    assert caught[0].filename == __file__
    assert str(caught[0].message).splitlines() == [
        "patch routes 1 of 12 layers, with 8.3% of the weights' bytes. These keep their own code:",
        "  own (8.4%): Doubling has its own forward",
        "  hooked (8.4%): the layer's forward has been replaced",
        "  lazy (0%): the layer is lazy; run the model once, and patch it again",
        "  attention.out_proj (8.4%): MultiheadAttention uses the weights without calling the layer",
        "  wide (16.7%): for as long as the weights are torch.float64",
        "  packed (8.4%): PackedLinear is of no kind that patch knows",
        "  later.0, later.1, later.2 and 2 more (41.7%): for as long as the weights are on meta",
    ]
    assert (type(layers.own), type(layers.hooked)) == (Doubling, nn.Linear)


@pytest.mark.parametrize("is_wrapped_first", [True, False])
def test_a_forward_that_is_wrapped_as_by_accelerate(routed, is_wrapped_first):
    layer, x = nn.Linear(16, 8), torch.randn(3, 16)
    expected = layer(x) + 1
    if not is_wrapped_first:
        patch(layer)
    layer._old_forward, layer.forward = layer.forward, lambda x: layer._old_forward(x) + 1
    for change, count in ((patch, 1), (unpatch, 0)):
        result, calls = routed(change(layer), x)
        assert_same(result, expected)
        assert calls == count
    layer.forward = vars(layer).pop("_old_forward")  # So it takes its hook off.
    assert routed(through_torch_save(patch(layer)), x)[1] == 1


def test_frozen_weights_do_not_keep_their_input():
    gradients = []
    for change in (patch, unpatch):
        torch.manual_seed(0)
        layer, leaf = change(nn.Linear(8, 8).requires_grad_(False)), torch.ones(2, 8, requires_grad=True)
        x = leaf * 2
        x += layer(x)
        gradients += torch.autograd.grad(x.sum(), leaf)
    assert_same(*gradients)


def test_patching_does_not_run_a_parametrization():
    layer = parametrizations.spectral_norm(nn.Linear(16, 8))
    before = copy.deepcopy(layer.state_dict())
    torch.testing.assert_close(patch(layer, warmup=2).state_dict(), before, atol=0, rtol=0)


def test_bad_arguments_change_nothing():
    with pytest.warns(PatchWarning, match="no linear layer"):
        patch(nn.ReLU())
    for function in (patch, unpatch):
        with pytest.raises(TypeError, match="model is of type str"):
            function("gpt2")
    with pytest.raises(ValueError, match="warmup is 0"):
        patch(layer := nn.Linear(4, 4), warmup=0)
    assert type(layer) is nn.Linear


def test_gpt2s_layers(routed):
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2)).eval()
    tokens = torch.randint(100, (2, 5))
    expected = model(tokens).logits
    result, calls = routed(through_torch_save(patch(model, warmup=2)), tokens)
    assert_same(result.logits, expected)
    assert calls == 9

"""`patch` and `unpatch`, with the rest of torch."""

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
from aiter_gemm.core import torch_internals
from aiter_gemm.core.errors import PatchWarning
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.tuner.shapes import from_files
from support import assert_right, row_for, run_python, write_rows


class Initialised(nn.Linear):
    def reset_parameters(self):
        nn.init.normal_(self.weight, std=0.1)
        nn.init.ones_(self.bias)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(40, 32)
        self.body = nn.Sequential(nn.Linear(32, 64), nn.ReLU(inplace=True), Initialised(64, 32))
        self.head = nn.Linear(32, 40, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.body(self.embedding(tokens)))


@pytest.fixture
def plain(place):
    return Model().to(place)


@pytest.fixture
def model(plain):
    return patch(copy.deepcopy(plain))


@pytest.fixture
def tokens(place):
    return torch.randint(40, (2, 5), device=place)


@pytest.fixture
def routed(tmp_path_factory):
    """Runs a function, and gives its result and the number of products that the dispatcher saw."""

    def run(function, *arguments):
        folder = tmp_path_factory.mktemp("recording")
        with aiter_gemm.record(folder):
            result = function(*arguments)
        return result, sum(shape.calls for shape in from_files(list(folder.glob("*.csv"))))

    return run


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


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
        for _ in range(3):  # The third call takes the shortcut.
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


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiling_makes_one_graph_that_is_routed(plain, model, tokens, routed, backend):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for each in (tokens, tokens.repeat(2, 3)):
        with torch.no_grad():
            result, calls = routed(compiled, each)
        assert_same(result, plain(each))
        assert calls == 3
    for each in (compiled, plain):
        each(tokens).square().mean().backward()
    assert_same([each.grad for each in model.parameters()], [each.grad for each in plain.parameters()])


def test_a_compiled_model_notices_patch_and_unpatch(plain, tokens, routed):
    torch.compiler.reset()
    compiled = torch.compile(plain, fullgraph=True, backend="aot_eager")
    assert [routed(change(compiled), tokens)[1] for change in (unpatch, patch, unpatch)] == [0, 3, 0]


def test_export_and_symbolic_tracing(plain, model, tokens):
    for traced in (torch.export.export(model, (tokens,)).module(), torch.fx.symbolic_trace(model)):
        assert_same(traced(tokens), plain(tokens))


@pytest.mark.parametrize("check", [torch_internals.is_transformed, torch_internals._public_transformed])
def test_what_only_torch_can_do_goes_to_torch(monkeypatch, check):
    monkeypatch.setattr("aiter_gemm.nn.forward.is_transformed", check)
    plain, x = nn.Linear(16, 8), torch.randn(3, 16)
    layer = patch(copy.deepcopy(plain))

    def dual(each):
        with torch.autograd.forward_ad.dual_level():
            return torch.autograd.forward_ad.unpack_dual(each(torch.autograd.forward_ad.make_dual(x, x))).tangent

    def per_sample_gradients(each):
        loss = torch.func.grad(lambda values, row: torch.func.functional_call(each, values, row).square().sum())
        return torch.func.vmap(loss, (None, 0))(dict(each.named_parameters()), x)

    for use in (
        dual,
        per_sample_gradients,
        lambda each: torch.func.jvp(each, (x,), (x,)),
        lambda each: torch.autograd.functional.jacobian(each, x, vectorize=True),
        lambda each: each(x.to_sparse()),
        lambda each: each(torch.nested.nested_tensor([x, x[:1]])).unbind(),
        lambda each: each(torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)).unbind(),
    ):
        assert_same(use(layer), use(plain))


@torch.no_grad()
def test_a_warm_layer_still_leaves_to_torch_what_only_torch_can_do():
    plain, x = nn.Linear(16, 8).bfloat16(), torch.randn(4, 16).bfloat16()
    layer = patch(copy.deepcopy(plain))
    for _ in range(3):
        layer(x)
    assert state.shortcuts or torch_internals.make_guard is None
    for use in (
        lambda each: torch.func.vmap(each)(torch.stack([x, -x])),
        lambda each: torch.func.jvp(each, (x,), (x,)),
        lambda each: torch.func.grad(lambda x: each(x).sum())(x),
        lambda each: each(torch.nested.nested_tensor([x[:1], x[1:]])).unbind(),
        lambda each: each.double()(x.double()),
    ):
        assert_same(use(layer), use(plain))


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
        "patch routes 1 layers, and leaves 11 to their own code:",
        "  own: Doubling has its own forward",
        "  hooked: the layer's forward has been replaced",
        "  lazy: the layer is lazy; run the model once, and patch it again",
        "  attention.out_proj: MultiheadAttention uses the weights without calling the layer",
        "  wide: for as long as the weights are torch.float64",
        "  packed: PackedLinear is not an nn.Linear",
        "  later.0, later.1, later.2 and 2 more: for as long as the weights are on meta",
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


@pytest.mark.skipif(torch_internals.make_guard is None, reason="needs a torch whose private interfaces we use")
def test_transforms_inside_a_compiled_function():
    torch.compiler.reset()
    layer, x = patch(nn.Linear(16, 8)), torch.randn(16)
    gradient = torch.compile(torch.func.grad(lambda x: layer(x).sum()), fullgraph=True, backend="aot_eager")
    assert_same(gradient(x), layer.weight.sum(0))
    slope = torch.compile(lambda x: torch.func.jvp(layer, (x,), (x,))[1], fullgraph=True, backend="aot_eager")
    assert_same(slope(x), layer.weight @ x)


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


def test_warmup_meets_each_kind_of_layer_at_each_size(monkeypatch):
    seen, select = [], state.select_and_report
    monkeypatch.setattr(state, "select_and_report", lambda call: seen.append(call.problem[:3]) or select(call))
    patch(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)), warmup=iter([1, 5]))
    assert seen == [(1, 8, 8), (5, 8, 8), (1, 4, 8), (5, 4, 8)]


@torch.inference_mode()
def test_after_warmup_ten_thousand_sizes_compile_nothing_and_take_bounded_memory(place, monkeypatch):
    is_gpu = place.type == "cuda"
    n, k = (576, 7168) if is_gpu else (8, 8)  # A weight that the shipped table has rows for.
    layer = patch(nn.Linear(k, n, bias=False, device=place, dtype=torch.bfloat16), warmup=10_000)
    x = torch.ones(10_000, k, device=place, dtype=torch.bfloat16)
    if is_gpu:
        monkeypatch.setattr("triton.compile", lambda *arguments, **keywords: pytest.fail("compiled"))
        before = torch.cuda.memory_allocated()
    for m in range(1, 10_001):
        layer(x[:m])
    assert sum(aiter_gemm.stats()["sources"].values()) == 10_000 > aiter_gemm.stats()["plans"]
    assert not is_gpu or torch.cuda.memory_allocated() <= before


def test_gpt2s_layers(routed):
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2)).eval()
    tokens = torch.randint(100, (2, 5))
    expected = model(tokens).logits
    result, calls = routed(through_torch_save(patch(model, warmup=2)), tokens)
    assert_same(result.logits, expected)
    assert calls == 9


@pytest.mark.skipif(torch_internals.make_guard is None, reason="needs a torch whose private interfaces we use")
@pytest.mark.parametrize("mishap", ["nested", "wrong K"])
@torch.no_grad()
def test_a_compiler_that_has_given_up_on_one_call_traces_no_plan_later(mishap):
    torch.compiler.reset()
    layer, x, graphs = patch(nn.Linear(16, 8).bfloat16()), torch.randn(4, 16).bfloat16(), []
    operands = x, layer.weight, layer.bias

    def compiled(function):
        return torch.compile(function, backend=lambda graph, inputs: graphs.append(graph.code) or graph)

    with state.forcing(Solution("torch", "swap")):
        for _ in range(3):
            layer(x)
        if mishap == "nested":
            compiled(layer)(torch.nested.nested_tensor([x, x]))
        else:
            with pytest.raises(Exception, match="inp has shape"):
                compiled(layer)(x[:, :8])
        graphs.clear()
        assert_right(compiled(layer)(x), operands)
        assert_right(compiled(aiter_gemm.tgemm.mm)(*operands), operands)
    torch.compiler.reset()
    assert not any("addmm" in code for code in graphs), graphs

"""Gated MLPs under `patch`: when gate, up and SwiGLU are one product, and that nothing is lost by it."""

import contextlib
import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from tiny_models import SIZES, aot, assert_a_citizen, assert_near, assert_same_tensors, through_torch_save, transformers
from torch import nn
from torch.nn import functional as F

from aiter_gemm import batch_invariant, patch, unpatch
from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.device import Device, identify
from aiter_gemm.core.problem import Solution
from aiter_gemm.dispatch import state
from aiter_gemm.integrations.models import gains, stacks
from aiter_gemm.ops import warmup
from aiter_gemm.tables.index import Index
from aiter_gemm.tables.rows import Row
from aiter_gemm.testing.timer import captured
from support import GPU, mm_call

WIDTH, INNER, SLOW_M = 64, 96, 33
FUSING_PAYS, ANY_GRAPH_LIVES = gains.fusing_pays, stacks.any_graph_lives


class Separate(nn.Module):
    def __init__(self, bias=False, width=WIDTH, inner=INNER):
        super().__init__()
        self.a, self.b = nn.Linear(width, inner, bias), nn.Linear(width, inner, bias)
        self.act, self.down, self.limit = nn.SiLU(), nn.Linear(inner, width, bias), None

    def forward(self, x):
        return self.down(self.b(x) * self.act(self.a(x)))


class Stacked(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.a, self.down = nn.Linear(WIDTH, 2 * INNER, bias), nn.Linear(INNER, WIDTH, bias)

    def forward(self, x):
        gate, up = self.a(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


@pytest.fixture(autouse=True)
def as_on_hopper(monkeypatch):
    """But for one M, and whatever graphs other tests have left alive."""
    monkeypatch.setattr(gains, "fusing_pays", lambda call: call.problem.m != SLOW_M)
    monkeypatch.setattr(stacks, "any_graph_lives", lambda: False)


@pytest.fixture
def fusions(monkeypatch):
    """Runs a function without gradients, and gives its result and the number of gated products in it."""
    calls, plan_for = [], state.plan_for

    def noting(call):
        plan, lasts = plan_for(call)
        return (lambda operands: calls.append(call) or plan(operands)) if call.epilogue.is_gated else plan, lasts

    monkeypatch.setattr(state, "plan_for", noting)

    def run(function, *arguments):
        calls.clear()
        with torch.no_grad():
            return function(*arguments), len(calls)

    return run


@pytest.fixture
def x(place):
    return 4 * torch.randn(2, 3, WIDTH, device=place)


@pytest.fixture
def check(fusions, x):
    """Compares a module with an unpatched copy in fp64."""

    def run(module, count, function=None, rows=x):
        result, seen = fusions(module if function is None else function, rows)
        assert_near(result, unpatch(copy.deepcopy(module)).double()(rows.double()), 1e-5)
        assert seen == count

    return run


@pytest.fixture
def mlp(place):
    return patch(Separate(True).to(place))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", [Separate, Stacked])
def test_gate_and_up_are_one_product_where_that_pays(kind, bias, place, check, x):
    module = patch(kind(bias).to(place))
    check(module, 1)
    for m, count in ((SLOW_M, 0), (300, 1)):
        check(module, count, rows=torch.randn(m, WIDTH, device=place))
    assert_a_citizen(unpatch(module), x)


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "phi3", "glm4"])
def test_a_public_model_is_fused_and_saved_whole(family, place, fusions, tmp_path):
    config = transformers.AutoConfig.for_model(family, **SIZES)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "plain")
    plain, model = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain").to(place) for _ in range(2))
    result, count = fusions(patch(model), tokens := torch.randint(64, (2, 5), device=place))
    assert count == 1
    assert_near(result.logits, plain(tokens).logits, 1e-5)
    model.save_pretrained(tmp_path / "patched")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("plain", "patched")}) == 1


def keeping_its_product(self, x):
    self.limit = product = self.act(self.a(x)) * self.b(x)
    return self.down(product)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.down(self.act(self.a(x).clamp(max=1)) * self.b(x)),
        lambda self, x: self.down(self.act(self.a(x)) * self.b(x) * 2),
        lambda self, x: self.down(self.act(self.a(x)) * self.b(2 * x)),
        lambda self, x: self.down(F.gelu(self.a(x)) * self.b(x)),
        lambda self, x: self.down(self.act(self.a(x)) * self.b(x)) if self.limit is not None else x,
        lambda self, x: 2 * Separate.forward(self, x),
        lambda self, x: self.down(self.act(self.a(x)) * self.b(x)) if SLOW_M else x,
        lambda self, x: self.down(self.act(self.a(x)) * self.b(2 * x if isinstance(x, torch.Tensor) else x)),
        keeping_its_product,
    ],
)
def test_an_mlp_that_computes_something_else_keeps_its_code(forward, place, check):
    module = type("Other", (Separate,), {"forward": forward})().to(place)
    address = module.a.weight.data_ptr()
    check(patch(module), 0)
    assert module.a.weight.data_ptr() == address


def test_halves_in_the_other_order_keep_their_code(place, check):
    def forward(self, x):
        up, gate = self.a(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)

    check(patch(type("Other", (Stacked,), {"forward": forward})().to(place)), 0)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x) + x.sum(-1, keepdim=True)


CHANGES = {
    "hook": lambda mlp: mlp.a.register_forward_hook(lambda layer, given, y: 2 * y),
    "pre-hook": lambda mlp: mlp.b.register_forward_pre_hook(lambda layer, given: 2 * given[0]),
    "activation's hook": lambda mlp: mlp.act.register_forward_hook(lambda layer, given, y: 2 * y),
    "activation": lambda mlp: setattr(mlp, "act", nn.GELU()),
    "forward": lambda mlp: setattr(mlp.act, "forward", torch.tanh),
    "wrapper": lambda mlp: setattr(mlp, "b", Adapted(mlp.b)),
    "parametrization": lambda mlp: nn.utils.parametrize.register_parametrization(mlp.a, "weight", nn.Tanh()),
    "weights": lambda mlp: setattr(mlp.b.weight, "data", 2 * mlp.b.weight.data),
    "bias": lambda mlp: setattr(mlp.b, "bias", None),
    "swap": lambda mlp: mlp._modules.update(a=mlp.b, b=mlp.a),
    "assignment": lambda mlp: mlp.load_state_dict({n: 2 * each for n, each in mlp.state_dict().items()}, assign=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_honoured(mlp, change, check):
    check(mlp, 1)
    CHANGES[change](mlp)
    check(mlp, 0)


def test_a_hook_on_every_module_sees_the_projections(mlp, fusions, x):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda layer, *unused: seen.append(layer)):
        fusions(mlp, x)
    assert seen == [mlp.b, mlp.a, mlp.act, mlp.down, mlp]


def test_training_reaches_both_parameters_and_the_fused_product_follows(place, check, x):
    plain = Separate(True).to(place)
    model = copy.deepcopy(plain)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (plain, model)]
    for module, optimizer in zip((plain, patch(model)), optimizers, strict=True):
        module(x).square().mean().backward()
        optimizer.step()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, 1e-5)
    check(model, 1)


def test_the_state_dict_is_the_weights_and_safetensors_takes_it(mlp, check, tmp_path):
    files, other = pytest.importorskip("safetensors.torch"), Separate(True)
    files.save_model(other, tmp_path / "other")
    files.load_model(mlp, tmp_path / "other")
    mlp.state_dict()["b.weight"].mul_(2)
    check(mlp, 1)
    files.save_model(mlp, tmp_path / "ours")
    assert torch.equal(files.load_file(tmp_path / "ours")["b.weight"], 2 * other.b.weight)
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in mlp.state_dict().values())


def test_copies_and_casts_are_fused_and_the_old_memory_is_freed(mlp, check):
    for clone in (copy.deepcopy, through_torch_save, lambda each: pickle.loads(pickle.dumps(each))):
        check(other := clone(mlp), 1)
        assert other.a.weight.data_ptr() != mlp.a.weight.data_ptr()
    whole = weakref.ref(stacks.whole_of(mlp.a.weight, mlp.b.weight).untyped_storage())
    check(mlp.half().float(), 1)
    gc.collect()
    assert whole() is None


def test_torchs_old_file_format_keeps_the_values(mlp):
    torch.save(mlp, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    assert_same_tensors(torch.load(io.BytesIO(file.getvalue()), weights_only=False).state_dict(), mlp.state_dict())


def test_weights_that_something_else_shares_stay_where_they_are(place, check):
    owner, borrower = Separate().to(place), Separate()
    borrower.load_state_dict(owner.state_dict(), assign=True)
    check(patch(borrower), 0)
    assert "fused" not in repr(borrower)
    assert borrower.b.weight.data_ptr() == owner.b.weight.data_ptr()
    del owner
    check(patch(borrower), 1)
    assert "fused" in repr(borrower)


@pytest.mark.exhaustive
def test_another_process_can_share_the_weights(mlp, check):
    before, program = mlp.b.weight.clone(), "weights.mul_(2).sum().item()"
    process = torch.multiprocessing.get_context("spawn").Process(
        target=exec, args=(program, {"weights": mlp.b.weight.detach()})
    )
    process.start()
    process.join()
    assert torch.equal(mlp.b.weight, 2 * before)
    check(mlp, int(before.is_cuda))


@pytest.mark.parametrize("kind", [Separate, Stacked])
def test_one_compiled_graph_serves_every_m_and_follows_changes(kind, place, check):
    torch.compiler.reset()
    compiled = torch.compile(module := patch(kind(True).to(place)), fullgraph=True, dynamic=True, backend=aot)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for m in (5, SLOW_M, 300):
            check(module, int(m != SLOW_M), compiled, torch.randn(m, WIDTH, device=place))
        module.a.weight.data = 2 * module.a.weight.data
        check(module, int(kind is Stacked), compiled, rows := torch.randn(7, WIDTH, device=place))
    with batch_invariant():
        check(module, 0, compiled, rows)
    compiled(rows).sum().backward()
    assert module.a.weight.grad.abs().max() > 0


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_unfused(mlp, check, x, strict):
    with torch.no_grad():
        program = torch.export.export(mlp, (x,), strict=strict)
    check(mlp, 0, program.module())


@pytest.mark.parametrize("kind", [Separate, Stacked])
def test_where_no_kernel_fuses_nothing_moves_and_a_compiled_graph_is_the_models_own(kind, place, check, monkeypatch):
    monkeypatch.setattr(gains, "fusing_pays", FUSING_PAYS)
    module, graphs = kind().to(place), []
    address = module.a.weight.data_ptr()
    torch.compiler.reset()
    with state.forcing(Solution("torch")) if place.type == "cuda" else contextlib.nullcontext():
        check(patch(module), 0)
        check(module, 0, torch.compile(module, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph))
    assert module.a.weight.data_ptr() == address
    assert "silu" in graphs[0].code


@pytest.mark.triton
@pytest.mark.parametrize(
    ("device", "row", "pays"),
    [
        (Device("sm90", 132, "NVIDIA H100 80GB HBM3"), None, True),
        (Device("sm80", 108, ""), None, False),
        (Device("gfx942", 304, ""), None, False),
        (Device("gfx942", 304, ""), Solution("hipblaslt"), False),
        (Device("gfx942", 304, ""), Solution("triton", "tiled"), True),
    ],
)
def test_fusing_needs_evidence_and_triton(device, row, pays, monkeypatch):
    weights = torch.empty(8192, 4096, dtype=torch.bfloat16)
    call = mm_call(weights[:8], weights, weights[:2].flatten(), activation="swiglu")._replace(device=device)
    rows = [("exact", Row(device, call.problem, row, ""))] if row else []
    monkeypatch.setattr(Index, "lookup", lambda *unused: iter(rows))
    for reason in (None, "Triton is not installed"):
        monkeypatch.setattr(type(BACKENDS["triton"]), "declines", lambda *unused, reason=reason: reason)
        assert FUSING_PAYS(call) == (pays and not reason)


def test_tuning_may_turn_fusing_on(place, check, monkeypatch):
    tuned = []
    monkeypatch.setattr(gains, "fusing_pays", lambda call: bool(tuned))
    monkeypatch.setattr(warmup, "tune", lambda *unused: tuned.append(True))
    check(module := patch(Separate().to(place)), 0)
    check(patch(module, warmup=[6], tune=True), 1)


def test_with_no_memory_to_spare_the_layers_stay_apart(place, check, monkeypatch):
    def cat(tensors):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as changes:
        changes.setattr(torch, "cat", cat)
        module = patch(Separate().to(place))
    check(module, 0)


def test_weights_that_another_library_sees_stay_where_they_are(place, check):
    module = Separate().to(place).requires_grad_(False)
    seen = torch.from_dlpack(module.b.weight)
    check(patch(module), 0)
    assert seen.data_ptr() == module.b.weight.data_ptr()


def test_autocast_keeps_its_dtype(mlp, fusions, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        result, count = fusions(mlp, x)
    assert (result.dtype, count) == (torch.bfloat16, 0)


def test_batch_invariance_gives_the_bits_of_training_at_every_m(place, fusions):
    module, rows = patch(Separate().to(place)), torch.randn(300, WIDTH, device=place)
    fusions(module, rows[:3])
    with batch_invariant():
        trained = module(rows)
        for m in (1, 3, 300):
            assert torch.equal(fusions(module, rows[:m])[0], trained[:m])


def test_warmup_readies_the_fused_product(monkeypatch):
    seen, select = [], state.select_and_report
    monkeypatch.setattr(state, "select_and_report", lambda call: seen.append(call) or select(call))
    patch(Separate(), warmup=[3])
    assert [call.problem[:3] for call in seen if call.epilogue.is_gated] == [(3, 2 * INNER, WIDTH)]


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_graph_follows_a_load():
    module, other = (Separate().cuda().bfloat16() for _ in range(2))
    rows = torch.randn(4, WIDTH, device="cuda").bfloat16()
    patch(module)
    graph, result = captured(lambda: module(rows), lambda: module(rows))
    module.load_state_dict(other.state_dict())
    graph.replay()
    assert_near(result, other.double()(rows.double()), 0.01)


@pytest.mark.gpu
@torch.no_grad()
def test_a_graph_captured_before_patch_stays_right(monkeypatch, fusions):
    monkeypatch.setattr(stacks, "any_graph_lives", ANY_GRAPH_LIVES)
    module, other = (Separate().cuda().bfloat16() for _ in range(2))
    rows = torch.randn(4, WIDTH, device="cuda").bfloat16()
    graph, result = captured(lambda: module(rows), lambda: module(rows))
    patch(module).load_state_dict(other.state_dict())
    graph.replay()
    assert_near(result, other.double()(rows.double()), 0.01)
    assert fusions(module, rows)[1] == 0


@pytest.mark.gpu
def test_hopper_fuses_16_bits_with_no_row(monkeypatch, fusions):
    if identify(GPU).arch != "sm90":
        pytest.skip("other cards need rows")
    monkeypatch.setattr(gains, "fusing_pays", FUSING_PAYS)
    module, rows = Separate(width=2048, inner=5632).cuda().bfloat16(), torch.randn(4, 2048, device=GPU).bfloat16()
    expected = copy.deepcopy(module).double()(rows.double())
    result, count = fusions(patch(module), rows)
    assert_near(result, expected, 0.01)
    assert count == 1

"""A shuffled weight keeps its meaning, whatever is done to it."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import linear, pad

import aiter_gemm
from aiter_gemm import gemm, patch, shuffle_weight, tgemm, unpatch
from aiter_gemm.formats.shuffled import shuffled
from aiter_gemm.formats.shuffled_tensor import ShuffledTensor
from aiter_gemm.testing.accuracy import same_bits
from support import CPU, ROOT, assert_right, inputs_for, operands_for, run_python


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def assert_means(weights, plain):
    """Thrice, so that the cache serves it too. The order must have been kept, or a GPU would copy on every call."""
    x = torch.randn(4, plain.shape[1], device=plain.device).to(plain.dtype)
    assert type(weights) is ShuffledTensor and same_bits(weights.detach().dequantize(), plain.contiguous())
    assert same_bits(weights.as_bytes(), shuffled(plain))
    with torch.no_grad():
        for _ in range(3):
            assert_right(tgemm.mm(x, weights), (x, plain))
        assert same_bits(linear(x, weights), linear(x, plain.contiguous()))


KEEP_THE_ORDER = {
    "clone": torch.clone, "to": lambda w: w.to(torch.float16), "float": lambda w: w.float(), "detach": torch.detach,
    "data": lambda w: w.data, "deepcopy": copy.deepcopy, "copy": copy.copy, "saved": saved,
    "pickled": lambda w: pickle.loads(pickle.dumps(w)), "parameter": nn.Parameter,
    "copied parameter": lambda w: copy.deepcopy(nn.Parameter(w)), "saved parameter": lambda w: saved(nn.Parameter(w)),
    "cat": lambda w: torch.cat([w, w]), "cat along K": lambda w: torch.cat([w, w], 1),
    "expert": lambda w: torch.stack([w, w.flip(0)])[1], "rows": lambda w: w[16:], "chunk": lambda w: w.chunk(2)[1],
    "transposed twice": lambda w: w.t().t(), "flattened": lambda w: w.flatten().clone().view(32, 64),
    "as bytes": lambda w: w.view(torch.uint8).clone().view(torch.bfloat16), "moved": lambda w: w.cpu().to(w.device),
    "transposed copy": lambda w: w.t().contiguous(), "saved rows": lambda w: saved(w[16:]),
}  # fmt: skip


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", KEEP_THE_ORDER)
def test_views_moves_and_copies(place, name, mode):
    w = inputs_for(place, 4, 32, 64).weights
    weights = shuffle_weight(w)
    with mode():
        made, wanted = (KEEP_THE_ORDER[name](each) for each in (weights, w))
        assert_means(made, wanted.detach())
        assert isinstance(made, nn.Parameter) == isinstance(wanted, nn.Parameter)


@pytest.mark.parametrize(
    "operation",
    [
        lambda w: w * 2, lambda w: w[3], lambda w: w[8:24], lambda w: w[:, 32:], lambda w: w.view(64, 32),
        lambda w: w.t(), lambda w: w.sum(1), lambda w: w[torch.tensor([5, 1])], lambda w: w[8:24].clone(),
        lambda w: w.double(), lambda w: w.expand(2, 32, 64), lambda w: torch.tensor(w.tolist()), lambda w: w[:0],
    ],
)  # fmt: skip
def test_any_other_operation_sees_the_logical_matrix(operation):
    w = torch.randn(32, 64)
    made, wanted = operation(shuffle_weight(w)), operation(w)
    assert torch.equal(made, wanted)
    if wanted.dim() == 2 and wanted.dtype == w.dtype:
        x = torch.randn(4, wanted.shape[1])
        for _ in range(3):
            tgemm.mm(torch.randn(4, 64), shuffle_weight(w)[:16])  # Its plan must not serve rows 8 to 23.
            assert_right(tgemm.mm(x, made), (x, wanted))
            assert_right(tgemm.mm(made, x), (wanted, x))
            assert_right(gemm(x, made.t()), (x, wanted))


@pytest.mark.parametrize(
    "write",
    [
        lambda w, new: w.copy_(new), lambda w, new: w.data.copy_(new.half()), lambda w, new: w.mul_(new),
        lambda w, new: w.data[3].copy_(new[0]), lambda w, new: w.narrow(1, 8, 24).zero_(),
        lambda w, new: w.__setitem__(slice(8, 24), new[:16]), lambda w, new: torch.add(w, new, out=w),
        lambda w, new: w.t().copy_(new.t()), lambda w, new: torch._foreach_add_([w], [new]),
        lambda w, new: w.copy_(shuffle_weight(new) if type(w) is ShuffledTensor else new),
    ],
)  # fmt: skip
def test_what_is_written_is_converted_in_place(place, write):
    w, new = torch.randn(2, 32, 64, device=place)
    address = (weights := shuffle_weight(w)).data_ptr()
    for each in (weights, w):
        write(each, new)
    assert_means(weights, w)
    assert weights.data_ptr() == address


def test_a_parameter_is_shuffled_again_after_a_reload():
    w, new = torch.randn(2, 32, 64)
    parameter = nn.Parameter(shuffle_weight(w), requires_grad=False)
    assert_means(shuffle_weight(parameter), w)
    parameter.data.copy_(new)
    parameter.is_shuffled = False
    parameter.data = shuffle_weight(parameter.data)
    assert_means(parameter, new)
    parameter.data = torch.empty(0)
    parameter.data = w
    assert_means(parameter, w)
    with pytest.raises(ValueError, match="cannot hold values of shape"):
        parameter.data = w[:3]
    with pytest.raises(RuntimeError, match="would part"):
        parameter.t_()


PUT_AS_BYTES = {
    "assigned": lambda plain, weights: setattr(plain, "data", weights),
    "copied": lambda plain, weights: plain.copy_(weights),
    "copied to data": lambda plain, weights: plain.data.copy_(weights),
    "in halves": lambda plain, weights: [plain.data[at : at + 16].copy_(weights[at : at + 16]) for at in (0, 16)],
    "from another type": lambda plain, weights: plain.copy_(weights.float()),
}


@pytest.mark.parametrize("put", PUT_AS_BYTES)
def test_aiters_callers_get_bytes_that_are_never_read_as_plain(place, put):
    x, w, *_ = inputs_for(place, 4, 32, 64)
    plain = nn.Parameter(torch.zeros_like(w), requires_grad=False)
    for _ in range(2):
        tgemm.mm(x, plain)
    PUT_AS_BYTES[put](plain, shuffle_weight(w))
    assert type(plain) is nn.Parameter and same_bits(plain.data, shuffled(w))
    with pytest.raises(ValueError, match="lacks the attribute is_shuffled"):
        tgemm.mm(x, plain)
    with pytest.raises(ValueError, match="already shuffled"):
        shuffle_weight(plain.data)
    plain.is_shuffled = False
    with pytest.raises(ValueError, match="still holds"):
        tgemm.mm(x, plain)
    plain.is_shuffled = True
    assert_right(tgemm.mm(x, plain), (x, w))
    assert_means(shuffle_weight(w * 0).copy_(plain), w)
    plain.data.copy_(w)
    plain.is_shuffled = False
    assert_means(shuffle_weight(plain), w)
    for weights in (plain, plain.data):
        assert_right(tgemm.mm(x, weights), (x, w))


def test_plain_weights_beside_shuffled_ones_in_one_buffer():
    x, w, *_ = inputs_for(CPU, 4, 32, 64)
    both = torch.stack([w, w])
    both[0] = shuffle_weight(w)
    assert_right(tgemm.mm(x, both[1]), (x, w))


def test_a_bpreshuffle_function_takes_bytes_or_the_tensor(place):
    x, w, _, otype, a, b = (like := operands_for(place, 4, 32, 64, "fp8", scale="row"))[:6]
    stored_transposed = nn.Parameter(shuffle_weight(w).t(), requires_grad=False)  # as vLLM keeps it
    for weights in (torch.empty_like(w).copy_(shuffle_weight(w)), shuffle_weight(w).clone(), stored_transposed.t()):
        assert_right(aiter_gemm.gemm_a8w8_bpreshuffle(x, weights, a, b, dtype=otype), like[:7])


@pytest.fixture(params=["tensor", "bytes", "unmarked bytes"])
def layer(request):
    made = patch(nn.Linear(64, 32, bias=False))
    made.plain = made.weight.detach().clone()
    if request.param == "tensor":
        made.weight = nn.Parameter(shuffle_weight(made.plain))
    elif request.param == "bytes":
        made.weight.data, made.weight.is_shuffled = shuffled(made.plain), True
    else:
        made.weight.data = shuffle_weight(made.plain)
    return made


class Tagged(torch.Tensor):
    pass


def jagged(layer, x):
    return torch.cat(layer(torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged)).unbind())


def exported(layer, x, strict):
    torch.export.save(torch.export.export(layer, (x,), strict=strict), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()(x)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "run",
    [
        lambda layer, x: layer(x), lambda layer, x: torch.vmap(layer.eval().cpu())(x), jagged,
        lambda layer, x: layer(x.as_subclass(Tagged)).as_subclass(torch.Tensor), lambda layer, x: unpatch(layer)(x),
        lambda layer, x: copy.deepcopy(layer)(x), lambda layer, x: pickle.loads(pickle.dumps(layer))(x),
        lambda layer, x: exported(layer, x, False), lambda layer, x: exported(layer, x, True),
        lambda layer, x: torch.export.export(layer, (x,)).run_decompositions().module()(x),
        lambda layer, x: layer.double().float()(x),
    ],
)  # fmt: skip
def test_a_patched_layer_on_every_way_to_its_product(layer, run):
    x = torch.randn(5, 64)
    assert_right(run(layer, x), (x, layer.plain))


def test_a_layer_is_compiled_and_trained(layer):
    x, twin = torch.randn(5, 64), nn.Linear(64, 32, bias=False)
    with torch.inference_mode():
        assert_right(layer(x), (x, layer.plain))
    twin.weight.data = layer.plain.clone()
    torch.compiler.reset()
    for each in (layer, twin):
        optimizer = torch.optim.Adam(each.parameters())
        for forward in (each, torch.compile(each, backend="aot_eager", fullgraph=True)):
            optimizer.zero_grad()
            forward(x).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(layer.weight.grad, twin.weight.grad)
    torch.testing.assert_close(layer.weight.detach().dequantize(), twin.weight)


def test_a_layer_is_cast(layer):
    assert_means(layer.bfloat16().weight, layer.plain.bfloat16())


def test_checkpoints_hold_the_logical_matrix(layer):
    x, other = torch.randn(5, 64), nn.Linear(64, 32, bias=False)
    stored = layer.state_dict()["weight"]
    assert type(stored) is torch.Tensor and torch.equal(stored, layer.plain)
    layer.load_state_dict(other.state_dict())
    assert_means(layer.weight, other.weight.detach())
    for checkpoint in (saved(unpatch(layer).state_dict()), {"weight": shuffle_weight(other.weight.detach())}):
        (fresh := nn.Linear(64, 32, bias=False)).load_state_dict(checkpoint)
        assert same_bits(fresh(x), other(x))


def test_loading_comes_first(layer):
    layer.load_state_dict({"weight": (new := torch.randn(32, 64))})
    assert_means(layer.weight, new)


def test_views_under_autocast_and_shuffling_inside_a_compiled_function():
    x, w = torch.randn(4, 64), torch.randn(32, 64)
    with torch.autocast("cpu"):
        assert_right(tgemm.mm(x, shuffle_weight(w)[16:]), (x.bfloat16(), w[16:].bfloat16()))
    torch.compiler.reset()
    compiled = torch.compile(lambda x, w: tgemm.mm(x, shuffle_weight(w)), backend="aot_eager", fullgraph=True)
    assert_right(compiled(x, w), (x, w))
    of_view = torch.compile(lambda x, w: tgemm.mm(x, w), backend="aot_eager", fullgraph=True)
    for start in (0, 8, 16):
        assert_right(of_view(x, shuffle_weight(w)[start : start + 16]), (x, w[start : start + 16]))


@pytest.mark.parametrize(
    "operation",
    [
        lambda w: pad(w, (0, 0, 0, 16)), lambda w: w.repeat(2, 1), lambda w: torch.where(w == -128, 0, w),
        lambda w: torch.cat([w.flatten(), w.flatten()]).view(-1, 64), lambda w: loaded(w),
        lambda w: torch.stack([w.view(2, -1)] * 16).view(-1, 64),
        lambda w: torch.zeros(2, 32, 64).char().index_put_((torch.tensor([1]),), w[None])[1],
    ],
)  # fmt: skip
def test_values_that_came_out_plain_are_never_read_as_bytes(operation):
    x, w = torch.randint(-9, 9, (2, 32, 64), dtype=torch.int8)
    one = torch.ones(1)
    made, wanted = operation(shuffle_weight(w)), operation(w)
    for _ in range(2):
        aiter_gemm.gemm_a8w8_bpreshuffle(x, shuffled(wanted), one, one)
    with pytest.raises(ValueError, match="gave them as plain values"):
        aiter_gemm.gemm_a8w8_bpreshuffle(x, made, one, one)
    assert torch.equal(made, wanted)


def loaded(w):
    (module := nn.Module()).register_buffer("weight", torch.empty(w.shape, dtype=w.dtype))
    module.load_state_dict({"weight": w})
    return module.weight


def test_bytes_and_values_are_never_mixed_up():
    weights = shuffle_weight(w := torch.randn(32, 64))
    torch._foreach_copy_([plain := torch.empty(32, 64)], [weights])
    assert torch.equal(plain, shuffled(w))
    with pytest.raises(ValueError, match="lacks the attribute"):
        gemm(plain, w.T)
    plain.is_shuffled = True
    with pytest.raises(ValueError, match="cannot mix"):
        torch.cat([weights, plain])
    with pytest.raises(RuntimeError, match="use its dequantize"):
        weights.numpy()
    weights.data.copy_(shuffled(w))
    with pytest.raises(ValueError, match="after a plain tensor was copied in"):
        weights.is_shuffled = True


def test_any_modules_checkpoint_has_the_logical_matrix_at_its_address():
    (layer := nn.Linear(64, 32, bias=False)).weight = nn.Parameter(shuffle_weight(w := torch.randn(32, 64)))
    stored = layer.state_dict()["weight"]
    assert type(stored) is torch.Tensor and torch.equal(stored, w)


@pytest.mark.parametrize("obstacle", ["a hook", "a live graph"])
def test_a_parameter_that_cannot_be_wrapped_stays_the_one_that_is_trained(obstacle):
    layer, x, seen = patch(nn.Linear(64, 32, bias=False)), torch.randn(5, 64), []
    parameter, w = layer.weight, layer.weight.detach().clone()
    _held = parameter.register_hook(seen.append) if obstacle == "a hook" else layer(x)
    parameter.data = shuffle_weight(w)
    assert torch.equal(layer.state_dict()["weight"], w) and layer.weight is parameter
    address = parameter.data_ptr()
    layer.load_state_dict({"weight": -w})
    assert_right(y := layer(x), (x, -w))
    y.sum().backward()
    assert (parameter.data_ptr(), len(seen)) == (address, obstacle == "a hook") and parameter.grad is not None
    assert_right(layer.bfloat16()(x.bfloat16()), (x.bfloat16(), -w.bfloat16()))


def test_a_patched_layer_refuses_weights_that_are_partly_shuffled():
    layer = patch(nn.Linear(64, 32, bias=False))
    layer.weight.data[:16].copy_(shuffle_weight(torch.randn(16, 64)))
    with pytest.raises(ValueError, match="lacks the attribute"):
        layer(torch.randn(5, 64))


@pytest.mark.gpu
def test_a_graph_sees_reloaded_weights():
    x, w, *_ = inputs_for(torch.device("cuda"), 8, 64, 512)
    weights, graph = shuffle_weight(w), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tgemm.mm(x, weights)
    weights.copy_(w.normal_())
    graph.replay()
    assert_right(y, (x, w))


@pytest.mark.skipif(torch.__version__ < "2.11", reason="this torch cannot compile such a view with dynamic=True")
@pytest.mark.parametrize("seed", ["2", "4"])  # at which torch 2.11 meets a symbol with no source first
def test_a_view_with_an_inferred_size_compiles(seed):
    program = """
import torch
from callers import CASES
made = CASES["afp4wfp4_preshuffle-ours"](torch.device("cpu"), 36, 64, 256)
arguments = [each.clone() if at in (2, 3) else each for at, each in enumerate(made.call.args)]
compiled = torch.compile(lambda *a: made.call.func(*a), backend="aot_eager", fullgraph=True, dynamic=True)
made.check(compiled(*arguments))
"""
    done = run_python("-c", program, cwd=ROOT / "tests", PYTHONHASHSEED=seed)
    assert done.returncode == 0, done.stderr

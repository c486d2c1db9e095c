"""Autograd, autocast, torch.compile and the other ways in which torch looks at a call."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import aiter_gemm
from aiter_gemm import tgemm
from aiter_gemm.core import torch_internals
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.testing.accuracy import same_bits
from support import FP8_NAME, assert_right, inputs_for, jit_trace, row_for, scalar, write_rows


@pytest.fixture(params=["private", "public"])
def either_detection(request, monkeypatch):
    if request.param == "public":
        monkeypatch.setattr(torch_internals, "intercepted", torch_internals._public_intercepted)
        monkeypatch.setattr(torch_internals, "make_guard", torch_internals._public_guard)


def formula(x, w, bias, a, b, c):
    return c * (a * b * (x @ w.t()) + bias)


@pytest.mark.parametrize("leading", [(), (5,), (2, 3), (0,)])
def test_gradients_of_every_argument(route, leading):
    sizes = ((*leading, 64), (16, 64), (16,), (1,), (), (1, 1) if leading else (1,))
    ours = [torch.randn(size, device=route.place, requires_grad=True) for size in sizes]
    exact = [each.detach().double().requires_grad_() for each in ours]
    upstream = torch.randn((*leading, 16), device=route.place)
    tgemm.mm(*ours[:3], None, *ours[3:]).backward(upstream)
    formula(*exact).backward(upstream.double())
    for got, wanted in zip(ours, exact, strict=True):
        torch.testing.assert_close(got.grad.double(), wanted.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("otype", [torch.bfloat16, torch.float32])
def test_gradients_in_bf16_are_rounded_once(place, otype):
    x, w, *_ = inputs_for(place, 24, 48, 64)
    upstream = torch.randn(24, 48, device=place).to(otype)
    tgemm.mm(x.requires_grad_(), w.requires_grad_(), otype=otype).backward(upstream)
    assert_right(x.grad, (upstream, w.t().to(otype), None, torch.bfloat16))
    assert_right(w.grad, (upstream.t(), x.t().to(otype), None, torch.bfloat16))


def test_a_gradient_for_the_bias_alone(place):
    x, w, bias, *_ = inputs_for(place, 4, 16, 32, "fp32", bias=True)
    tgemm.mm(x, w, bias)
    tgemm.mm(x, w, bias.requires_grad_()).sum().backward()
    assert (bias.grad == 4).all()


@pytest.mark.parametrize("leading", [(), (2,), (2, 3), (2, 1, 3)])
def test_the_result_may_be_changed_in_place(route, leading):
    x, w, bias = (torch.randn(size, device=route.place) for size in ((*leading, 64), (16, 64), (16,)))
    y = tgemm.mm(x, w, bias.requires_grad_()).relu_()
    y.sum().backward()
    assert (bias.grad == (y > 0).reshape(-1, 16).sum(0)).all()


def test_second_derivatives():
    x, w = torch.randn(3, 8, requires_grad=True), torch.randn(4, 8, requires_grad=True)

    def penalty_gradient(product):
        (slope,) = torch.autograd.grad(product(x, w).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), w)[0]

    torch.testing.assert_close(penalty_gradient(tgemm.mm), penalty_gradient(F.linear))


def test_what_has_no_gradient_is_an_error(either_detection):
    x, w = torch.randn(2, 16), torch.randn(16, 16, requires_grad=True)
    with pytest.raises(RuntimeError, match="no gradient for 8-bit"):
        tgemm.mm(x, w, otype=torch.float8_e4m3fn)
    with pytest.raises(RuntimeError, match="out= cannot be used"):
        tgemm.mm(x, w, out=torch.empty(2, 16))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        tgemm.mm(forward_ad.make_dual(x, x), w.detach())
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        tgemm.mm(x, w.detach(), forward_ad.make_dual(x[0].clone(), x[1]))
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.compile(lambda: torch.func.jvp(lambda x: tgemm.mm(x, w.detach()), (x,), (x,)), backend="aot_eager")()
    with torch.no_grad():
        assert_right(tgemm.mm(x, torch.nn.Parameter(w), out=torch.empty(2, 16)), (x, w))


def test_autograd_notices_a_write_to_out(route):
    x, w, *_ = inputs_for(route.place, 4, 16, 64, "fp32")
    out = torch.zeros(4, 16, device=route.place)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    tgemm.mm(x, w, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(route):
    with torch.inference_mode():
        inputs = inputs_for(route.place, 4, 16, 256, "fp16")
        assert_right(tgemm.mm(*inputs, out=torch.empty_like(tgemm.mm(*inputs))), inputs)


def test_autocast_acts_as_on_linear(route, either_detection):
    x, w, bias, *_ = inputs_for(route.place, 4, 16, 64, "fp32", bias=True)
    tgemm.mm(x, w, bias)
    with torch.autocast(route.place.type, torch.float16):
        assert_right(tgemm.mm(x, w, bias), (x.half(), w.half(), bias.half()))
        assert_right(tgemm.mm(x.half(), w, otype=torch.float32), (x.half(), w.half(), None, torch.float32))


def test_a_cpu_that_may_use_bf16_for_fp32_does_not_for_fp16():
    inputs = inputs_for(torch.device("cpu"), 64, 64, 256, "fp16", "fp32")
    torch.set_float32_matmul_precision("medium")
    try:
        result = tgemm.mm(*inputs)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_right(result, inputs)


def test_meta_tensors():
    x, w = torch.empty(2, 3, 8, device="meta"), torch.empty(4, 8, device="meta")
    for weights in (w, torch.nn.Parameter(w)):
        y = tgemm.mm(x, weights, otype=torch.float16)
        assert (y.shape, y.dtype, y.device.type) == ((2, 3, 4), torch.float16, "meta")


def test_a_pending_negation(route):
    x, w = torch.randn(4, 64, dtype=torch.complex64, device=route.place), torch.randn(16, 64, device=route.place)
    tgemm.mm(x.imag, w)
    assert_right(tgemm.mm(x.conj().imag, w), (-x.imag, w))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap(route):
    x, w = torch.randn(3, 2, 64, device=route.place), torch.randn(16, 64, device=route.place)
    assert_right(torch.vmap(lambda rows: tgemm.mm(rows, w))(x), (x, w))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracers_record_the_operator(place, either_detection):
    x, w, *_ = inputs_for(place, 4, 16, 64, "fp32")
    assert "aiter_gemm.mm" in make_fx(lambda x, w: tgemm.mm(x, w))(x, w).code
    assert "aiter_gemm::mm" in str(jit_trace(lambda x, w: tgemm.mm(x, w), (x, w)).graph)


def test_a_tensor_subclass_keeps_its_type():
    class Marked(torch.Tensor):
        pass

    x, w = torch.randn(2, 8), torch.randn(4, 8)
    y = tgemm.mm(x, w.as_subclass(Marked))
    assert type(y) is Marked
    assert_right(y.as_subclass(torch.Tensor), (x, w))


@pytest.mark.parametrize("case", ["plain", "transposed", "everything", "fp8", "empty"])
def test_opcheck(place, case):
    x, w, bias, otype, a, b, c = {
        "plain": lambda: inputs_for(place, 6, 16, 32),
        "transposed": lambda: inputs_for(place, 6, 16, 32, "fp32", a_major="mn", b_major="mn"),
        "everything": lambda: inputs_for(place, 6, 16, 32, "fp16", "fp32", bias=True, scale="tensor"),
        "fp8": lambda: inputs_for(place, 6, 16, 32, FP8_NAME, "bf16", bias=True, scale="tensor"),
        "empty": lambda: inputs_for(place, 0, 16, 32),
    }[case]()
    if case == "everything":
        x, c = x.view(2, 3, 32).transpose(0, 1), scalar(2.0, place)
    arguments = [x, w, bias, otype, a, b, c]
    checks = ["test_faketensor", "test_aot_dispatch_dynamic"]
    if case != "fp8":  # torch's schema check cannot compare fp8 tensors.
        arguments = [each.requires_grad_() if isinstance(each, torch.Tensor) else each for each in arguments]
        checks += ["test_schema", "test_autograd_registration"]
    assert set(torch.library.opcheck(torch.ops.aiter_gemm.mm.default, arguments, test_utils=checks).values()) == {
        "SUCCESS"
    }


def test_one_compiled_graph_uses_each_ms_own_row(place, tmp_path):
    kernels = {1: "fp32", 2: "swap", 512: "swap_fp32"}
    rows = [row_for(Problem(m, 16, 64), Solution("torch", kernel), place) for m, kernel in kernels.items()]
    aiter_gemm.load_tables(write_rows(tmp_path / "table.csv", *rows))
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(lambda x, w: tgemm.mm(x, w), backend=backend, fullgraph=True, dynamic=True)
    for m in (512, 2, 1):
        inputs = inputs_for(place, m, 16, 64)
        assert_right(compiled(*inputs[:2]), inputs)
        assert len(graphs) == 1 or m == 1  # torch compiles a size of 1 apart.
    assert aiter_gemm.stats()["sources"] == {"exact": 3}
    assert aiter_gemm.stats()["plans"] == 3


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compile_with_every_argument_and_backward(place, backend):
    if (backend, place.type) == ("inductor", "cpu"):
        pytest.skip("the compiler's CPU code adds nothing here")
    inputs = inputs_for(place, 6, 16, 64, "bf16", "fp32", bias=True, scale="tensor")
    torch.compiler.reset()
    out = torch.empty(6, 16, device=place)
    torch.compile(lambda: tgemm.mm(*inputs, out=out), backend=backend, fullgraph=True)()
    assert same_bits(out, tgemm.mm(*inputs))
    w = inputs.weights.requires_grad_()
    compiled = torch.compile(lambda: tgemm.mm(*inputs).sum(), backend=backend, fullgraph=True)
    assert same_bits(torch.autograd.grad(compiled(), w)[0], torch.autograd.grad(tgemm.mm(*inputs).sum(), w)[0])


def test_export():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return tgemm.mm(x, self.weight, self.bias)

    layer, x = Layer(8, 4), torch.randn(7, 8)
    program = torch.export.export(layer, (x[:3],), dynamic_shapes=({0: torch.export.Dim("m")},))
    assert_right(program.module()(x), (x, layer.weight, layer.bias))

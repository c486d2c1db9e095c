"""`tgemm.mm` with an activation and a residual."""

import warnings

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import aiter_gemm
from aiter_gemm import shuffle_weight, tgemm
from aiter_gemm.backends import BACKENDS, finishing
from aiter_gemm.core.activations import ACTIVATIONS
from aiter_gemm.core.operands import Operands
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops import operator
from aiter_gemm.ops.describe import call_of
from aiter_gemm.testing.accuracy import poisoned, same_bits
from aiter_gemm.testing.reference import reference
from support import (
    CPU,
    FP8_NAME,
    GPU,
    IS_HOPPER,
    TRITON_PLACE,
    assert_close,
    checked,
    column_major,
    compute,
    fused,
    inputs_for,
    operands_for,
    padded,
    row_for,
    scalar,
    swept,
    write_rows,
)

BY_TORCH = {
    "": lambda sums: sums,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda sums: functional.gelu(sums, approximate="tanh"),
    "swiglu": lambda sums: functional.silu(sums.chunk(2, -1)[0]) * sums.chunk(2, -1)[1],
}


def mm(operands, **keywords):
    return tgemm.mm(*operands[:7], activation=operands.activation or None, residual=operands.residual, **keywords)


def checked_publicly(operands):
    expected, result = reference(operands), mm(operands)
    out = poisoned(result.shape, result.dtype, result.device)
    assert mm(operands, out=out) is out
    for each in (result, out, mm(operands)):
        assert_close(each, expected)
    return result


@pytest.fixture
def second_steps(monkeypatch):
    """The calls whose epilogue has been given a pass of its own."""
    seen, by_torch = [], finishing._by_torch
    monkeypatch.setattr(finishing, "_by_torch", lambda call: seen.append(call) or by_torch(call))
    return seen


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_reference_is_torchs_definition(activation):
    operands = fused(operands_for(CPU, 5, 12, 40, "fp32", bias=True), activation, torch.float32)
    x, w, bias, residual = (each.double() for each in (*operands[:3], operands.residual))
    expected = reference(operands._replace(scale_c=scalar(0.5, CPU)))
    torch.testing.assert_close(expected.value, 0.5 * (BY_TORCH[activation](x @ w.T + bias) + residual))


def test_the_bound_shows_a_second_rounding_and_the_other_gelu():
    operands = fused(operands_for(CPU, 16, 64, 64), "gelu")
    sums = operands.x.float() @ operands.w.float().T
    assert reference(operands).error(functional.gelu(sums).bfloat16()) <= 1
    assert reference(operands).error(functional.gelu(sums.bfloat16())) > 1
    assert reference(operands).error(functional.gelu(sums, approximate="tanh").bfloat16()) > 1


@pytest.mark.parametrize("activation", ["", "relu", *swept("silu", "gelu", "gelu_tanh"), "swiglu"])
def test_every_route(route, activation, second_steps):
    dtype = FP8_NAME if route.backend == "scaled_mm" else "fp16"
    operands = operands_for(route.place, 19, 144, 272, dtype, bias=True, scale="tensor" if dtype != "fp16" else "none")
    checked_publicly(fused(operands, activation, None if activation == "relu" else operands.otype))
    assert not (route.backend == "triton" and second_steps)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.triton)])
def test_each_activation_over_its_whole_range(activation, backend):
    values = torch.cat([torch.linspace(-12, 12, 4093), torch.tensor([-3e4, -200, -88.5, 0, 1e-20, 200, 3e4])])
    x = torch.zeros(len(values), 16, device=TRITON_PLACE)
    x[:, 0] = values
    operands = Operands(x, torch.ones(2, 16, device=TRITON_PLACE), None, torch.float32, activation=activation)
    solution = Solution.of("triton", "tiled", block_m=128, block_n=16, block_k=32)
    with state.forcing(solution if backend == "triton" else Solution("torch")):
        result = checked(operands)
        exact = BY_TORCH[activation](values.double()[:, None].expand(-1, 2))
        assert ((result.cpu() - exact).abs() <= 2**-21 * exact.abs().maximum(values.abs()[:, None])).all()


@pytest.mark.parametrize("activation", ["relu", *swept("gelu", "swiglu")])
def test_nan_passes_through(route, activation):
    operands = fused(operands_for(route.place, 16, 32, 128, "fp16"), activation)
    operands.x[3, 5] = float("nan")
    result = mm(operands)
    assert result[3].isnan().all() and not result[4:].isnan().any()


@pytest.mark.skipif(not IS_HOPPER, reason="needs sm90")
@pytest.mark.parametrize("dtype", ["bf16", FP8_NAME])
@pytest.mark.parametrize("sizes", [(8, 64, 8192), (128, 1024, 4096), (1024, 2048, 512)])
def test_nan_passes_through_each_of_cublaslts_kernels(dtype, sizes):
    operands = operands_for(GPU, *sizes, dtype, bias=True, scale="none" if dtype == "bf16" else "tensor")
    operands = fused(operands, "relu")
    operands.x[3:4, 5:6] = torch.full((1, 1), float("nan"), device=GPU).to(operands.x.dtype)
    for solution in BACKENDS["cublaslt"].candidates(call_of(operands))[:12]:
        with state.forcing(solution):
            result = mm(operands)
        assert result[3].isnan().all() and not result[4:].isnan().any(), solution


@pytest.mark.parametrize("scale", ["tensor", "row"])
@pytest.mark.parametrize("dtype", [FP8_NAME, *swept("int8")])
def test_scaled_operands(route, dtype, scale):
    operands = operands_for(route.place, 7, 96, 256, dtype, bias=True, scale=scale)
    checked_publicly(fused(operands, "swiglu", torch.float32)._replace(scale_c=scalar(0.75, route.place)))


def test_an_fp8_result_saturates_after_the_residual(place):
    operands = fused(operands_for(place, 7, 96, 256, "bf16", FP8_NAME), "swiglu", torch.bfloat16)
    result = checked_publicly(operands._replace(scale_c=scalar(200, place)))
    assert result.float().max() == torch.finfo(result.dtype).max


def test_the_residual_may_be_the_result(route):
    operands = fused(operands_for(route.place, 40, 64, 256, "fp16", bias=True), "", torch.float16)
    expected = reference(operands)
    for _ in range(2):
        both = operands.residual.clone()
        assert_close(mm(operands._replace(residual=both), out=both), expected)


@pytest.mark.parametrize("n", [2, 6, 70])
def test_halves_that_no_tile_divides(route, n):
    checked_publicly(fused(operands_for(route.place, 3, n, 256, "fp16", bias=True), "swiglu"))


def test_any_layout_of_the_residual_and_the_result(place):
    operands = fused(operands_for(place, 12, 32, 64), "swiglu", torch.float16)
    expected = reference(operands)
    for residual in (padded(operands.residual), column_major(operands.residual)):
        out = column_major(poisoned((12, 16), torch.bfloat16, place))
        assert_close(mm(operands._replace(residual=residual), out=out), expected)
    apart = operands.residual.view(3, 4, 16).transpose(0, 1).contiguous().transpose(0, 1)
    checked_publicly(operands._replace(x=operands.x.view(3, 4, 64), residual=apart))
    checked_publicly(operands._replace(residual=operands.residual[:1].expand(12, 16)))
    checked_publicly(operands._replace(x=operands.x[0], residual=operands.residual[0]))
    square = fused(operands_for(place, 16, 16, 64), "gelu")
    assert_close(mm(square, out=column_major(poisoned((16, 16), torch.bfloat16, place))), reference(square))


def test_a_residual_that_partly_overlaps_the_result(place):
    operands = fused(operands_for(place, 12, 32, 64), "", torch.bfloat16)
    memory = torch.randn(13, 32, device=place).bfloat16()
    expected = reference(operands._replace(residual=memory[:12].clone()))
    assert_close(mm(operands._replace(residual=memory[:12]), out=memory[1:]), expected)


@pytest.mark.parametrize("m, n, k", [(0, 8, 16), (3, 0, 16), (3, 8, 0)])
def test_empty_sizes(place, m, n, k):
    x, w, bias, residual = (torch.randn(shape, device=place) for shape in ((m, k), (n, k), (n,), (m, n // 2)))
    checked_publicly(Operands(x, w, bias, torch.float32, residual=residual, activation="swiglu"))


def test_shuffled_weights(route):
    operands = fused(operands_for(route.place, 5, 64, 256, "fp16", bias=True), "swiglu", torch.float16)
    assert_close(mm(operands._replace(w=shuffle_weight(operands.w))), reference(operands))


LOW_BIT_SOLUTIONS = [
    pytest.param(Solution("torch"), False, id="torch"),
    pytest.param(Solution.of("triton", "lowbit", block_n=32, split=2), True, marks=pytest.mark.triton, id="lowbit"),
    *(
        pytest.param(
            Solution.of("triton", kernel, **params), fuses, id=f"{kernel}-{number}",
            marks=pytest.mark.skipif(not IS_HOPPER, reason="needs sm90"),
        )
        for number, (kernel, params, fuses) in enumerate([
            ("lowbit_narrow", {"block_m": 8, "block_n": 16, "warps": 4}, True),
            ("lowbit_narrow", {"block_m": 16, "block_n": 64, "warps": 4, "split": 2, "cluster": 1}, True),
            ("lowbit_narrow", {"block_m": 8, "block_n": 32, "warps": 4, "split": 3}, False),
            ("lowbit_wide", {"block_m": 48, "block_n": 64}, True),
            ("lowbit_wide", {"block_m": 128, "block_n": 256, "split": 2, "cluster": 1}, True),
        ])
    ),
]  # fmt: skip


@pytest.mark.parametrize("solution, fuses", LOW_BIT_SOLUTIONS)
@pytest.mark.parametrize("codes, scale", [("int4", "none/1x128"), (FP8_NAME, "none/1x512")])
def test_low_bit_weights(solution, fuses, codes, scale, second_steps):
    def operands(n):
        return operands_for(TRITON_PLACE, 37, n, 512, "fp16", wdtype=codes, scale=scale, op="lowbit", bias=True)

    with state.forcing(solution):
        checked(fused(operands(352), "swiglu", torch.float16))
        assert fuses != bool(second_steps)
        checked(fused(operands(368), "swiglu"))  # Up starts within a strip.
        checked(fused(operands(368), "gelu", torch.float16))


def test_a_quantized_tensor_and_its_gradient(place):
    weight = aiter_gemm.quantized.from_fp8(torch.randn(64, 128).to(torch.float8_e4m3fn), torch.tensor([0.125])).to(
        place
    )
    x, residual = (torch.randn(shape, device=place).bfloat16().requires_grad_() for shape in ((5, 128), (5, 32)))
    y = tgemm.mm(x, weight, activation="swiglu", residual=residual)
    plain = Operands(x.detach(), weight.dequantize(torch.bfloat16), residual=residual.detach(), activation="swiglu")
    assert_close(y, reference(plain))
    y.sum().backward()
    wide = x.detach().double().requires_grad_()
    BY_TORCH["swiglu"](wide @ plain.w.double().T).sum().backward()
    torch.testing.assert_close(x.grad.double(), wide.grad, atol=0.03, rtol=0.01)
    assert torch.equal(residual.grad, torch.ones_like(y))


@pytest.mark.triton
@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
def test_the_finishing_kernel(activation):
    operands = fused(operands_for(TRITON_PLACE, 3, 2100, 32, "fp16", bias=True), activation, torch.float32)
    call, sums = call_of(operands), operands.x.double() @ operands.w.double().T
    out = poisoned(call.shape, torch.float16, TRITON_PLACE)
    finishing._by_triton(call)(operands._replace(x=sums.float(), out=out))
    assert_close(out, reference(operands))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 50, 200, 1500])
@pytest.mark.parametrize("dtype", ["bf16", FP8_NAME])
def test_by_default_with_and_without_rows(m, dtype):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for n, k in ((4096, 4096), (1536, 1024)):
            operands = operands_for(GPU, m, n, k, dtype, scale="none" if dtype == "bf16" else "tensor")
            for activation, residual in (("swiglu", None), ("", torch.bfloat16)):
                checked_publicly(fused(operands, activation, residual))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_in_a_graph_with_no_earlier_call(backend, monkeypatch):
    monkeypatch.setenv("AITER_GEMM_BACKEND", backend)
    operands, graph = fused(operands_for(GPU, 9, 160, 512), "swiglu", torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = mm(operands)
    operands.residual.normal_()
    graph.replay()
    assert_close(y, reference(operands))
    assert same_bits(y, mm(operands))


def test_a_cached_plan_serves_only_its_own_epilogue(place):
    operands = fused(operands_for(place, 4, 32, 64), "", torch.bfloat16)
    for _ in range(2):
        for activation in ("", "relu", "silu"):
            for residual in (None, operands.residual, operands.residual.float()):
                each = operands._replace(activation=activation, residual=residual)
                assert_close(mm(each), reference(each))


def test_a_row_that_cannot_fuse_is_passed_over_in_silence(tmp_path):
    row = row_for(Problem(4, 32, 64), Solution("torch", "swap"))
    aiter_gemm.load_tables(write_rows(tmp_path / "t.csv", row))
    operands = fused(operands_for(CPU, 4, 32, 64), "silu")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        checked_publicly(operands)
    assert "does not fuse" in str(tgemm.explain(*operands[:2], activation="silu"))
    assert tgemm.explain(*operands[:2]).source == "exact"


@pytest.mark.parametrize("activation", BY_TORCH)
def test_gradients_of_every_argument(place, activation):
    shapes = (2, 3, 24), (10, 24), (10,), (6,), (10,), (1,), (2, 3, 5 if activation == "swiglu" else 10)
    leaves = [(torch.randn(shape, device=place) * 0.7).requires_grad_() for shape in shapes]
    wide = [each.detach().double().requires_grad_() for each in leaves]

    def ours(x, w, bias, a, b, c, residual):
        return tgemm.mm(x, w, bias, None, a, b, c, activation=activation or None, residual=residual)

    def exact(x, w, bias, a, b, c, residual):
        return c * (BY_TORCH[activation](a.view(2, 3, 1) * b * (x @ w.T) + bias) + residual)

    def derivatives(function, arguments):
        first = torch.autograd.grad(function(*arguments).square().sum(), arguments, create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), arguments)

    for found, expected in zip(derivatives(ours, leaves), derivatives(exact, wide), strict=True):
        torch.testing.assert_close(
            found.double(), expected, rtol=1e-4, atol=1e-5 * float(expected.detach().abs().max())
        )


@pytest.mark.parametrize("name", ["x", "w", "bias", "residual"])
def test_the_gradient_of_one_argument_alone(name):
    operands = fused(operands_for(CPU, 4, 16, 32, "fp32", bias=True), "swiglu", torch.float32)
    leaf = getattr(operands, name).requires_grad_()
    y = BY_TORCH["swiglu"](functional.linear(*operands[:3])) + operands.residual
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), leaf) for each in (mm(operands), y)))


def test_the_gradients_of_two_residuals_accumulate_apart():
    x, w = torch.randn(4, 8), torch.randn(8, 8)
    a, b = (torch.zeros(4, 8, requires_grad=True) for _ in range(2))
    for _ in range(3):
        ((tgemm.mm(x, w, residual=a) + tgemm.mm(x, w, residual=b)) * 1).sum().backward()
    assert (a.grad == 3).all() and (b.grad == 3).all()


def test_a_gradient_is_scaled_before_it_is_narrowed():
    x, w = torch.full((1, 8), 4.0).half().requires_grad_(), torch.full((2, 8), 4.0).half()
    y = tgemm.mm(x, w, scale_c=scalar(2**-10, CPU), activation="swiglu")
    assert (torch.autograd.grad(y, x, torch.full_like(y, 1024))[0] == 1024).all()


def test_an_fp32_bias_has_an_fp32_gradient():
    x, w = fused(operands_for(CPU, 6, 16, 32), "silu")[:2]
    bias = torch.randn(16, requires_grad=True)
    sides = tgemm.mm(x, w, bias, activation="silu"), functional.silu(x.float() @ w.float().T + bias)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), bias) for each in sides))


def test_compiled_with_gradients_and_any_m(place):
    w = torch.randn(32, 64, device=place).requires_grad_()

    def layer(x):
        return tgemm.mm(x, w, activation="swiglu", residual=x[:, :16])

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (3, 20):
        x = torch.randn(m, 64, device=place).requires_grad_()
        found, expected = compiled(x), layer(x)
        assert same_bits(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (x, w)) for each in (found, expected)))


def test_as_torch_sees_it():
    operands = fused(operands_for(CPU, 4, 16, 32, "fp32"), "swiglu", torch.float32)
    torch.library.opcheck(operator.mm_op, operator.arguments_of(operands))
    with FlopCounterMode(display=False) as counter:
        mm(operands)
    assert counter.get_total_flops() == 2 * 4 * 16 * 32
    assert tgemm.mm(*(each.to("meta") for each in operands[:2]), activation="swiglu").shape == (4, 8)
    with torch.autocast("cpu", torch.bfloat16):
        y = mm(operands)
    assert same_bits(y, compute(operands._replace(x=operands.x.bfloat16(), w=operands.w.bfloat16(), otype=y.dtype)))


def test_warm_up_meets_the_fused_call(place, monkeypatch):
    operands, seen = fused(operands_for(place, 7, 64, 512), "swiglu", torch.float32), []
    select = state.select_and_report
    monkeypatch.setattr(state, "select_and_report", lambda call: seen.append(call) or select(call))
    tgemm.warmup(operands.w, activation="swiglu", residual=operands.residual[:1], m=[7])
    assert seen == [call_of(operands)]


@pytest.mark.parametrize(
    "keywords, error, message",
    [
        ({"activation": "swish"}, ValueError, "activation is 'swish'; expected None or one of 'relu', "),
        ({"activation": torch.nn.SiLU()}, ValueError, r"activation is SiLU\(\); expected"),
        ({"activation": False}, ValueError, "activation is False; expected"),
        ({"residual": 1.0}, TypeError, "residual is of type float; expected a tensor"),
        ({"residual": torch.zeros(2, 6).double()}, TypeError, "residual has dtype torch.float64"),
        ({"residual": torch.zeros(6)}, ValueError, r"residual has shape \[6\]; expected \[2, 6\]"),
        ({"residual": torch.zeros(2, 6, device="meta")}, ValueError, "residual is on meta"),
        ({"activation": "swiglu", "residual": torch.zeros(2, 6)}, ValueError, r"\[2, 3\], as swiglu halves"),
        ({"activation": "swiglu", "out": torch.zeros(2, 6)}, ValueError, r"out has shape \[2, 6\]; expected \[2, 3\]"),
    ],
)
def test_errors_name_the_argument(keywords, error, message):
    with pytest.raises(error, match=message):
        tgemm.mm(*inputs_for(CPU, 2, 6, 8, "fp32"), **keywords)


def test_swiglu_needs_an_even_number_of_rows():
    with pytest.raises(ValueError, match="weights has 5 rows; expected an even number for swiglu"):
        tgemm.mm(torch.ones(2, 8), torch.ones(5, 8), activation="swiglu")

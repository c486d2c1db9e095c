"""What `tgemm.mm` promises, for every other operation: tables, `explain`, recording, compilation and graphs."""

import pytest
import torch
from kinds import KINDS, every_kind, prepared

import aiter_gemm
from aiter_gemm import deep_gemm
from aiter_gemm.core.problem import Solution
from aiter_gemm.ops import operator
from aiter_gemm.ops.describe import call_of, result_shape
from aiter_gemm.tables.read import read_shapes
from aiter_gemm.testing.accuracy import same_bits
from aiter_gemm.testing.products import call_for
from aiter_gemm.testing.reference import reference
from aiter_gemm.testing.timer import captured
from support import CPU, GPU, assert_close, checked, compute, operands_for, row_for, write_rows

pytestmark = pytest.mark.filterwarnings("ignore::aiter_gemm.core.errors.TableWarning")  # Shipped rows may be stale.


def result_of(operands, returned):
    return operands.out if returned is None else returned


@every_kind
def test_a_call_is_recorded_and_its_row_serves_it(kind, tmp_path):
    operands, _, call = prepared(kind, CPU)
    with aiter_gemm.record(tmp_path / "shapes"):
        call()
    (shape,) = read_shapes(*(tmp_path / "shapes").glob("*.csv"))
    assert call_for(shape, CPU).problem == shape.problem == call_of(operands).problem
    assert call.func.explain(*call.args, **call.keywords).source == "default"
    aiter_gemm.load_tables(write_rows(tmp_path / "t.csv", row_for(shape.problem, Solution("torch", "swap_fp32"))))
    explanation = call.func.explain(*call.args, **call.keywords)
    assert (explanation.source, explanation.solution.kernel, explanation.row.line) == ("exact", "swap_fp32", 2)
    checked(operands_for(CPU, 8, 64, 256, **KINDS[kind]), served_by=explanation.solution)


@every_kind
def test_compiled_once_for_any_m(place, kind):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    function = prepared(kind, place)[2].func
    compiled = torch.compile(lambda *a, **k: function(*a, **k), backend=backend, fullgraph=True, dynamic=True)
    counts = []
    for m in (12, 20, 36):
        operands, expected, call = prepared(kind, place, m)
        assert_close(result_of(operands, compiled(*call.args, **call.keywords)), expected)
        counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0


def test_inductor_with_casts_and_transposes(place):
    def layer(x, w):
        d = x.new_empty(len(x), w.shape[1])
        values, scales = deep_gemm.per_token_cast_to_fp8(x, False)
        a = values, deep_gemm.get_mn_major_tma_aligned_tensor(scales)
        deep_gemm.fp8_gemm_nt(a, deep_gemm.per_block_cast_to_fp8(aiter_gemm.transpose(w), True), d)
        return aiter_gemm.gemm(d, w.t(), alpha=0.5)

    x, w = torch.randn(10, 256, device=place).bfloat16(), torch.randn(256, 128, device=place).bfloat16()
    assert same_bits(torch.compile(layer, fullgraph=True, dynamic=True)(x, w), layer(x, w))


@every_kind
def test_the_operator_is_as_torch_expects(kind):
    operands = prepared(kind, CPU)[0]
    # Its schema check compares inputs, which torch cannot do in fp8.
    utilities = ("test_faketensor", "test_aot_dispatch_dynamic", *["test_schema"] * (operands.x.element_size() > 1))
    torch.library.opcheck(operator.mm_op, operator.arguments_of(operands), test_utils=utilities)


def test_the_passes_are_as_torch_expects(place):
    x, codes = (
        torch.randn(6, 512, device=place).round().exp2(),
        torch.randint(9, (6, 16), device=place, dtype=torch.int8),
    )
    words, ks = torch.ones(4, 2, dtype=torch.int32, device=place), torch.tensor([128, 640], device=place).int()
    for name, arguments in {
        "transpose": (x,), "cast": (x, 1, 32, True, True, True), "cast_back_from_fp4": (codes, x[:, :1], 32),
        "transpose_packed_fp4": (codes,), "mn_major": (x,), "mn_major_packed": (x,),
        "k_grouped_packed": (x, ks, 3, 128, 0), "awq_dequantize": (words, x[:4, :16].half(), words),
    }.items():  # fmt: skip
        results = torch.library.opcheck(getattr(torch.ops.aiter_gemm, name), arguments)
        assert set(results.values()) == {"SUCCESS"}


@every_kind
def test_meta_tensors(kind):
    operands = operands_for(torch.device("meta"), 8, 64, 256, **KINDS[kind])
    assert compute(operands).shape == result_shape(operands)


@pytest.mark.parametrize("compiled", [False, True])
def test_quantized_values_refuse_a_gradient_only_when_it_is_asked_for(place, compiled):
    def layer(x, w, bias):
        values, scales = deep_gemm.per_token_cast_to_fp8(w, False)
        return aiter_gemm.gemm_a8w8(x.to(values.dtype), values, torch.ones(1, device=place), scales, bias)

    torch.compiler.reset()
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    x, w, bias = torch.ones(8, 128, device=place), torch.ones(64, 128, device=place), torch.ones(64, device=place)
    run(x, w, bias.requires_grad_()).sum().backward()
    assert (bias.grad == 8).all()
    y = run(x, w.requires_grad_(), bias)
    assert (y == 129).all()
    with pytest.raises(RuntimeError, match="no gradient for quantized values"):
        y.sum().backward()


def test_a_row_for_either_major_serves_scales_of_one_row(tmp_path):
    operands = prepared("blocks", CPU, m=1)[0]
    problem = call_of(operands).problem
    aiter_gemm.load_tables(write_rows(tmp_path / "t.csv", row_for(problem, solution := Solution("torch", "swap_fp32"))))
    dense = operands._replace(scale_a=operands.scale_a.flatten().clone()[None])
    assert (problem.s_major, call_of(dense).problem.s_major) == ("mn", "k")
    checked(dense, served_by=solution)


@every_kind
def test_the_torch_route_in_pieces_and_under_reduced_precision(place, kind, monkeypatch):
    monkeypatch.setenv("AITER_GEMM_BACKEND", "torch")
    monkeypatch.setattr("aiter_gemm.backends.pytorch.sums.CHUNK_ELEMENTS", 1500)
    operands = operands_for(place, 10, 144, 256, **KINDS[kind])
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(place.type):
            assert_close(compute(operands), reference(operands))
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.gpu
@every_kind
@pytest.mark.parametrize("m", [4, 128])
def test_a_graph_replays_with_new_values(kind, m):
    operands, _, call = prepared(kind, GPU, m, 384, 7168)
    graph, returned = captured(call, call)
    for seed in (1, 2):
        fresh, expected, _ = prepared(kind, GPU, m, 384, 7168, seed)
        for mine, new in zip(operands, fresh, strict=True):
            if isinstance(mine, torch.Tensor):
                mine.copy_(new)
        graph.replay()
        assert_close(result_of(operands, returned), expected)


@pytest.mark.gpu
def test_a_graph_of_casts_and_transposes():
    x = torch.zeros(256, 512, device=GPU)

    def passes():
        return *deep_gemm.per_token_cast_to_fp4(aiter_gemm.transpose(x), True, 32), aiter_gemm.transpose(x)

    graph, results = captured(passes, passes)
    x.normal_()
    graph.replay()
    assert all(map(same_bits, results, passes()))


@pytest.mark.gpu
@every_kind
@pytest.mark.parametrize("m", [1, 128])
def test_no_copy_of_the_weights_up_to_128_rows(kind, m):
    operands, _, call = prepared(kind, GPU, m, 4096, 7168)
    call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    widened_input = (2 * m * 7168 + 2048) * (kind == "fp4")
    assert torch.cuda.max_memory_allocated() - before - widened_input <= 2 * m * 4096 + 1024 < operands.w.nbytes / 8

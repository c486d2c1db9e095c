"""The answers of the functions that the engines import, on every route and under torch's features."""

import functools

import callers
import pytest
import torch
from callers import CASES, F16, every_case

import aiter_gemm
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import Solution
from aiter_gemm.ops.describe import call_of
from aiter_gemm.ops.operation import checked_operands
from aiter_gemm.tables.read import read_shapes
from aiter_gemm.testing import products
from aiter_gemm.testing.reference import reference
from aiter_gemm.testing.timer import captured
from aiter_gemm.tuner.benchmark.public import public_call
from support import CPU, GPU, TRITON_ROUTES, assert_close, checked, row_for, swept, write_rows

pytestmark = pytest.mark.filterwarnings("ignore::aiter_gemm.core.errors.TableWarning")  # Shipped rows may be stale.
NEW_TO_KERNELS = [name for name in CASES if name.startswith(("a4w4", "afp4", "batched", "mxscale"))]
BATCHED = [name for name in CASES if name.startswith(("batched", "mxscale"))]
COMPILED = (
    "a4w4-ours",
    "afp4wfp4-rows",
    "afp4wfp4_preshuffle-bytes",
    "batched_rows-out",
    "mxscale-bytes",
    "rows-hipb_ours",
)
USUAL_ROUTES = [each for each in TRITON_ROUTES if each.values[0].name in ("gemv", "split_k_as_on_amd", "tiled")]


def described(call):
    return call_of(checked_operands(call.func, *call.args, **call.keywords))


@every_case
@pytest.mark.parametrize("sizes", [(1, 16, 64), (5, 144, 320), (40, 48, 256), (290, 272, 512)], ids=str)
def test_answers(place, name, sizes):
    CASES[name](place, *sizes).run()


@pytest.mark.parametrize("name", NEW_TO_KERNELS)
@pytest.mark.parametrize("route", USUAL_ROUTES, ids=str, indirect=True)
def test_our_kernels(route, name):
    made = CASES[name](route.place, 9 if route.name == "gemv" else 35, 144 if name == "mxscale-plain" else 48, 320)
    made.check(made.call())


@pytest.mark.parametrize("name", BATCHED)
@pytest.mark.parametrize("count", [0, 1])
def test_batches_of_one_and_none(place, name, count):
    CASES[name](place, 5, 32, 256, count=count).run()


@every_case
def test_no_rows(place, name):
    CASES[name](place, 0, 32, 256).run()


@pytest.mark.parametrize("name", NEW_TO_KERNELS)
def test_the_torch_route_in_pieces(name, monkeypatch):
    monkeypatch.setattr("aiter_gemm.backends.pytorch.sums.CHUNK_ELEMENTS", 3000)
    CASES[name](CPU, 35, 144, 256).run()


def test_a_batch_that_shares_its_weights_keeps_its_own_scales(place):
    made = CASES["batched_rows-out"](place, 4, 16, 64)
    x, w, xs, ws, out, bias = made.call.args
    answer = x.double() @ w[0].double().T * xs * ws + bias
    callers.case(answer.cpu(), made.call.func, x, w[:1].expand(3, -1, -1), xs, ws, out, bias).run()


def test_leading_dimensions_of_fp4(place):
    made = CASES["a4w4-bytes"](place, 6, 32, 256)
    x, *others = made.call.args
    for each in (x.view(2, 3, -1), x.view(2, 3, -1).transpose(0, 1).contiguous().transpose(0, 1)):
        callers.case(made.answer.view(2, 3, -1), made.call.func, each, *others, dtype=F16).run()


@every_case
def test_a_call_is_recorded_and_can_be_tuned_and_its_row_serves_it(name, tmp_path):
    made = CASES[name](CPU, 8, 64, 256)
    call = made.call
    with aiter_gemm.record(tmp_path / "shapes"):
        call()
    (shape,) = read_shapes(*(tmp_path / "shapes").glob("*.csv"))
    assert products.unsupported(shape, CPU) is None
    assert products.call_for(shape, CPU).problem == shape.problem == described(call).problem
    aiter_gemm.load_tables(write_rows(tmp_path / "t.csv", row_for(shape.problem, Solution("torch", "swap_fp32"))))
    explanation = call.func.explain(*call.args, **call.keywords)
    assert (explanation.source, explanation.solution.kernel) == ("exact", "swap_fp32")
    made.run()
    checked(operands := products.make_operands(shape, CPU), served_by=explanation.solution)
    if not operands.recipe or operands.scale_a.dtype == torch.uint8:  # The others' functions need an output.
        assert_close(public_call(operands)(), reference(operands))


@pytest.mark.parametrize("name", [*COMPILED, *swept(*(name for name in CASES if name not in COMPILED))])
def test_compiled_once_for_any_m(place, name):
    torch.compiler.reset()
    graphs, counts = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    function = CASES[name](place, 2, 64, 256).call.func
    compiled = torch.compile(lambda *a, **k: function(*a, **k), backend=backend, fullgraph=True, dynamic=True)
    for m in (36, 44):
        made = CASES[name](place, m, 64, 256)
        made.check(compiled(*made.call.args, **made.call.keywords))
        counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0


@pytest.mark.parametrize("name", [name for name in CASES if "ours" not in name and "strided" not in name])
def test_a_second_call_is_not_checked_again(name, monkeypatch):
    made = CASES[name](CPU, 40, 64, 256)
    made.call()
    monkeypatch.setattr("aiter_gemm.ops.path._miss", None)
    made.run()


def test_the_gradient_of_a_batch_and_its_bias(place):
    leaves = [each.requires_grad_() for each in CASES["batched_halves-out"](place, 4, 16, 32).call.args]
    x, w, _, bias = leaves
    seed = callers.small(place, F16, 3, 4, 16)[0]
    ours = torch.autograd.grad(aiter_gemm.batched_gemm_bf16_CK(x, w, bias, F16), (x, w, bias), seed)
    wanted = torch.autograd.grad(x.double() @ w.double().mT + bias, (x, w, bias), seed.double())
    assert all(map(torch.equal, ours, wanted))


@pytest.mark.parametrize("name", [name for name in CASES if "4" in name])
def test_gfx950_gets_its_scaled_instructions(name):
    call = described(CASES[name](CPU, 40, 64, 256).call)._replace(device=Device("gfx950", 256, ""))
    assert call.is_microscaled and call.problem.scale == "1x32/1x32/ue8m0"
    assert (call.scale_a.dtype == call.scale_b.dtype == torch.int32) == (name == "afp4wfp4-rows")


@pytest.mark.parametrize(
    "name", ["batched_halves-out", "batched_rows-CK", "mxscale-plain", "a4w4-bytes", "afp4wfp4-columns"]
)
def test_a_back_end_must_name_the_new_features(name):
    call = described(CASES[name](CPU, 8, 64, 256).call)
    reason = call.beyond("it", "batches", "row scales", "block scales", "shuffled weights", "fp4")
    assert ("for each matrix" if name.startswith("batched") else "in single bytes") in reason


@pytest.mark.gpu
@every_case
@pytest.mark.parametrize("m", [4, 200])
def test_a_graph_replays_with_new_values(name, m):
    call = CASES[name](GPU, m, 256, 1024).call
    graph, result = captured(call, call)
    fresh = CASES[name](GPU, m, 256, 1024)
    for mine, new in zip(
        (*call.args, *call.keywords.values()), (*fresh.call.args, *fresh.call.keywords.values()), strict=True
    ):
        if isinstance(mine, torch.Tensor):
            bits = functools.partial(torch.Tensor.view, dtype=torch.uint8 if mine.itemsize == 1 else mine.dtype)
            bits(mine.detach()).copy_(bits(new.detach()))
    graph.replay()
    fresh.check(result)

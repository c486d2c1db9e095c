import contextlib
import itertools
import sys
import threading

import pytest
import torch
from torch import nn

import aiter_gemm
from aiter_gemm import batch_invariant, gemm, grouped_mm, tgemm
from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.pytorch import ordered
from aiter_gemm.backends.triton import backend, invariant
from aiter_gemm.core.device import Device
from aiter_gemm.core.errors import Declined
from aiter_gemm.core.problem import BY_ENDS, BY_IDS, MASKED, Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from aiter_gemm.testing.accuracy import same_bits
from aiter_gemm.testing.reference import reference
from support import (
    CPU,
    GPU,
    IS_HOPPER,
    TRITON_PLACE,
    assert_close,
    call_on,
    checked,
    column_major,
    compute,
    fused,
    operands_for,
    padded,
    row_for,
    run_python,
    write_rows,
)

BLOCKS = {"dtype": "fp8", "scale": "1x128/128x128"}
INT4 = {"dtype": "fp16", "wdtype": "int4", "scale": "none/1x128"}
WEIGHTS = {
    "bf16": {"bias": True},
    "fp32 sums": {"dtype": "fp16", "outdtype": "fp32"},
    "fp32": {"dtype": "fp32", "bias": True},
    "transposed": {"b_major": "mn", "outdtype": "fp32"},
    "shuffled": {"preshuffled": True, "outdtype": "fp32"},
    "fp8 tensor": {"dtype": "fp8", "scale": "tensor", "outdtype": "fp32", "bias": True},
    "fp8 rows": {"dtype": "fp8", "scale": "row", "outdtype": "fp32", "bias": True},
    "fp8 blocks": {**BLOCKS, "outdtype": "fp32"},
    "int4": {**INT4, "op": "lowbit", "bias": True},
    "mxfp4": {"wdtype": "fp4", "scale": "none/1x32", "op": "lowbit"},
    "awq": {**INT4, "op": "awq"},
    "fp8 x fp4": {"dtype": "fp8", "wdtype": "fp4", "scale": "1x128/1x32/ue8m0", "outdtype": "fp32"},
}
CARDS = [
    Device("sm90", 132, ""), Device("sm80", 108, ""), Device("gfx942", 304, ""), Device("gfx950", 256, ""),
    Device("gfx1201", 64, ""),
]  # fmt: skip
in_the_interpreter = pytest.mark.skipif(TRITON_PLACE != CPU, reason="on a GPU the other tests run these kernels")


def rows_of(operands, rows):
    changed = {"x": operands.x.view(torch.uint8)[rows].view(operands.x.dtype)}
    for name in ("scale_a", "residual"):
        if (held := getattr(operands, name)) is not None and held.numel() > 1:
            changed[name] = held[rows]
    return operands._replace(**changed)


def assert_invariant(operands, product=compute):
    """Rows alone, reversed and shifted, and among rows of NaN and infinity."""
    m, whole = len(operands.x), product(operands)
    assert_close(whole, reference(operands))
    every = torch.arange(m, device=whole.device)
    for rows in (every[:1], every[-1:], every[1:8].flip(0), every[3:]):
        assert same_bits(product(rows_of(operands, rows)), whole[rows]), f"with {len(rows)} rows"
    spoilt = rows_of(operands, every)
    spoilt.x[::3], spoilt.x[2::3] = (whole.new_tensor(each, dtype=torch.float32) for each in (torch.nan, torch.inf))
    assert same_bits(product(spoilt)[1::3], whole[1::3])


def sizes_for(place):
    return (1210, 1024, 1536) if place.type == "cuda" else (41, 80, 1024)


@pytest.mark.parametrize("weights", WEIGHTS)
def test_a_row_has_the_same_bits_in_any_batch(place, weights):
    with batch_invariant():
        assert_invariant(operands_for(place, *sizes_for(place), **WEIGHTS[weights]))


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["fp32 sums", "fp8 rows", "fp8 blocks"])
def test_narrow_weights_keep_their_parts_of_k_beyond_the_workspace(weights):
    with batch_invariant():
        assert_invariant(operands_for(GPU, 20000, 128, 4224, **WEIGHTS[weights]))


def tile(kernel, block_m, block_n, **params):
    return Solution.of("triton", kernel, block_m=block_m, block_n=block_n, **params)


def in_parts(kernel, block_m, **params):
    return tile(kernel, block_m, 64, block_k=128, split=8, **params)


FEW, WIDE, NARROW = tile("split_k", 16, 64, block_k=128), (1210, 1024, 1536), (48, 128, 4224)
EXPERTS = {"op": BY_IDS, "batch": 2, "outdtype": "bf16"}
GROUPED = tile("grouped", 16, 64, block_k=128, swap=1, blocks=64), tile("hopper_grouped", 128, 128)
# Each is compared with the default for its sizes.
AGREEMENTS = {
    "16 bits": (WIDE, WEIGHTS["fp32 sums"], "", [
        tile("split_k", 16, 64, block_k=256, tma=1), tile("hopper", 128, 256, block_k=64, multicast=1),
        tile("tiled", 128, 128, block_k=64, warps=8, tma=1, persistent=1),
    ]),
    "16 bits, gelu": (WIDE, WEIGHTS["fp32 sums"], "gelu", [FEW]),
    "16 bits, swiglu": (WIDE, WEIGHTS["fp32 sums"], "swiglu", [FEW, tile("hopper", 64, 16)]),
    "16 bits in parts": (NARROW, WEIGHTS["fp32 sums"], "", [
        in_parts("split_k", 16), in_parts("split_k", 64, in_turn=1, tma=1), in_parts("hopper", 64),
    ]),
    "16 bits in parts, swiglu": (NARROW, WEIGHTS["fp32 sums"], "swiglu", [in_parts("split_k", 16)]),
    "fp8 rows, swiglu": (WIDE, WEIGHTS["fp8 rows"], "swiglu", [FEW]),
    "fp8 blocks": (WIDE, WEIGHTS["fp8 blocks"], "", [FEW, tile("hopper", 256, 128)]),
    "fp8 blocks in parts": (NARROW, WEIGHTS["fp8 blocks"], "", [in_parts("split_k", 16)]),
    "int4, swiglu": (WIDE, WEIGHTS["int4"], "swiglu", [tile("lowbit", 16, 64)]),
    "mxfp4": (WIDE, WEIGHTS["mxfp4"], "", [tile("lowbit", 16, 64)]),
    "bf16 int4": (WIDE, WEIGHTS["int4"] | {"dtype": "bf16"}, "", [tile("lowbit", 16, 64)]),
    "nvfp4": (WIDE, WEIGHTS["mxfp4"] | {"scale": "none/1x16"}, "", [tile("lowbit", 16, 64)]),
    "fp8 weights": (WIDE, WEIGHTS["mxfp4"] | {"wdtype": "e4m3fn", "scale": "none/1x128"}, "", [tile("lowbit", 16, 64)]),
    "int4 experts": ((256, 1024, 1536), INT4 | {"op": BY_ENDS, "batch": 2}, "", [tile("lowbit", 16, 64)]),
    "experts": ((256, 1024, 1536), EXPERTS, "", GROUPED),
    "fp8 experts": ((256, 1024, 1536), EXPERTS | BLOCKS, "", GROUPED),
}  # fmt: skip


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "swiglu"])
def test_the_inputs_gradient_through_an_activation(activation):
    x, w = torch.randn(37, 512), torch.randn(74, 512) / 20

    def gradient(rows):
        rows = rows.clone().requires_grad_()
        return torch.autograd.grad(tgemm.mm(rows, w, activation=activation).sum(), rows)[0]

    with batch_invariant():
        assert same_bits(torch.cat([gradient(row) for row in x.split(1)]), gradient(x))


@pytest.mark.gpu
@pytest.mark.skipif(not IS_HOPPER, reason="other cards have one kernel for a weight")
@pytest.mark.parametrize("case", AGREEMENTS)
def test_the_kernels_that_stand_in_for_one_another_agree(case):
    sizes, fields, activation, solutions = AGREEMENTS[case]
    operands = operands_for(GPU, *sizes, **fields)
    if activation:
        operands = fused(operands, activation, operands.otype)
    with batch_invariant():
        call = call_of(operands)
        assert state.select(call).solution.kernel in ("hopper", "hopper_grouped", "lowbit_wide")
        usual = checked(operands)
        for solution in solutions:
            assert invariant.keeps_order(call, solution) or solution.kernel == "lowbit"
            assert same_bits(BACKENDS["triton"].prepare(call, solution)(operands), usual), solution


@pytest.mark.triton
@pytest.mark.parametrize(
    ("fields", "solution"),
    [
        ({}, tile("hopper", 128, 128, stream_k=1)),
        ({}, tile("hopper", 64, 64, split=2, cluster=1)),
        ({}, tile("split_k", 16, 64, warp_k=1)),
        ({}, tile("gemv", 1, 4)),
        (BLOCKS, tile("split_k", 16, 32, block_k=128)),
        (BLOCKS | {"scale": "1x128/1x128"}, tile("hopper", 128, 128)),
        ({"accumulate": True, "outdtype": "fp32"}, tile("hopper", 128, 128)),
    ],
    ids=str,
)
def test_another_order_is_never_taken_even_as_the_best_default(monkeypatch, fields, solution):
    monkeypatch.setattr(invariant, "defaults", lambda call: iter([solution]))
    problem = Problem(4096, 4096, 4096, **{"wdtype": fields.get("dtype", "bf16"), **fields}).on("sm90")
    assert solution not in invariant.solutions(call_on(CARDS[0], problem))


@pytest.mark.gpu
def test_a_gpu_needs_no_triton(monkeypatch):
    monkeypatch.setattr(backend, "cannot_run", lambda *arguments: "Triton cannot be imported")
    operands = operands_for(GPU, 300, 256, 1024, **WEIGHTS["fp32 sums"])
    with batch_invariant():
        assert state.select(call_of(operands)).solution == Solution("torch", "ordered")
        assert_invariant(operands)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "swiglu"])
@pytest.mark.parametrize("weights", ["fp32 sums", "fp8 rows", "int4"])
def test_with_an_activation_and_a_residual(weights, activation):
    with batch_invariant():
        assert_invariant(fused(operands_for(CPU, *sizes_for(CPU), **WEIGHTS[weights]), activation, torch.float32))


@pytest.mark.parametrize("weights", ["fp32 sums", "fp8 rows", "int4"])
def test_the_layout_of_the_input_does_not_matter(place, weights):
    operands = operands_for(place, 16, *sizes_for(place)[1:], **WEIGHTS[weights])
    with batch_invariant():
        usual = compute(operands)
        for x in (padded(operands.x), column_major(operands.x)):
            assert same_bits(compute(operands._replace(x=x)), usual)


def test_a_column_major_result_and_factors(place):
    a, b, c = (torch.randn(*shape, device=place) for shape in ((37, 1024), (1024, 45), (37, 45)))

    def product(rows):
        out = column_major(torch.empty_like(c[rows]))
        return gemm(a[rows], b, c[rows], alpha=0.3, beta=0.7, out=out).contiguous()

    with batch_invariant():
        whole = product(slice(None))
        assert all(same_bits(product(rows), whole[rows]) for rows in (slice(36, 37), slice(2, 9)))
    torch.testing.assert_close(whole, torch.addmm(c, a, b, alpha=0.3, beta=0.7), atol=1e-3, rtol=1e-4)


def test_an_expert_gives_a_row_the_same_bits_whatever_the_routing(place):
    m, n, k = sizes_for(place)
    x, w = torch.randn(m, k, device=place).half(), torch.randn(3, n, k, device=place).half()

    def product(rows, *ends):
        return grouped_mm(rows, w.mT, torch.tensor(ends, dtype=torch.int32, device=place))

    with batch_invariant():
        whole = product(x, 5, m - 2, m)
        assert same_bits(product(x[7:8], 0, 1, 1), whole[7:8])
        assert same_bits(product(x[3:30], 2, 20, 27)[:20], whole[3:23])
        assert same_bits(tgemm.mm(x[5 : m - 2], w[1]), whole[5 : m - 2])
    torch.testing.assert_close(whole[:5], x[:5] @ w[0].T, atol=0.1, rtol=2e-3)


def test_a_library_that_treats_rows_unequally_gets_them_one_by_one(monkeypatch):
    def uneven(w, columns):
        sums = w @ columns
        sums[:, 1:] = w.flip(1) @ columns[:, 1:].flip(0)
        return sums

    monkeypatch.setattr(torch, "mm", uneven)
    monkeypatch.setattr(ordered, "_height", ordered._height.__wrapped__)
    with batch_invariant():
        assert_invariant(operands_for(CPU, 41, 48, 512, "fp32"))


def as_product(function):
    return lambda operands: function(operands.x, operands.w, operands.bias)


def test_a_graph_that_was_compiled_outside_follows_the_switch(place):
    operands = operands_for(place, *sizes_for(place), "fp32", bias=True)
    compiled = as_product(
        torch.compile(lambda *given: tgemm.mm(*given), backend="aot_eager", dynamic=True, fullgraph=True)
    )
    compiled(operands)
    with batch_invariant():
        assert_invariant(operands, compiled)
        assert same_bits(compiled(operands), compute(operands))


def test_a_block_inside_compiled_code():
    def product(*given):
        with batch_invariant():
            return tgemm.mm(*given)

    assert_invariant(operands_for(CPU, 41, 80, 1024, "fp32"), as_product(torch.compile(product, backend="eager")))


@pytest.mark.gpu
def test_a_captured_graph_gives_the_eager_bits():
    operands = operands_for(GPU, *sizes_for(GPU), **WEIGHTS["fp32 sums"])
    few, graph = rows_of(operands, slice(0, 3)), torch.cuda.CUDAGraph()
    with batch_invariant():
        whole = compute(operands)
        with torch.cuda.graph(graph):
            y = compute(few)
    graph.replay()
    assert same_bits(y, whole[:3])


@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_patched_layer_that_has_learnt_to_call_torch(place, has_gradient):
    m, n, k = sizes_for(place)
    layer = nn.Linear(k, n, device=place)
    aiter_gemm.patch(layer)
    operands = operands_for(place, m, n, k, "fp32")._replace(w=layer.weight.detach(), bias=layer.bias.detach())
    with torch.set_grad_enabled(has_gradient):
        for _ in range(2):
            for rows in (1, 1, m, m):
                layer(operands.x[:rows])
            with batch_invariant():
                assert_invariant(operands, lambda each: layer(each.x).detach())
                assert same_bits(layer(operands.x).detach(), compute(operands))


def test_a_patched_layer_that_only_torch_takes_is_refused():
    layer = nn.Linear(8, 8)
    aiter_gemm.patch(layer)
    x = layer.double()(torch.ones(2, 8, dtype=torch.float64))
    with batch_invariant(), pytest.raises(RuntimeError, match=r"batch-invariant, as the weights are torch\.float64"):
        layer(x)


UNDER_RUN = """
import torch, aiter_gemm
layer, x = torch.nn.Linear(1024, 80).requires_grad_(False), torch.randn(41, 1024)
forms = layer, lambda x: torch.nn.functional.linear(x, layer.weight, layer.bias), torch.compile(layer, backend="eager")
for form in forms * 2:
    form(x), form(x[:1])
with aiter_gemm.batch_invariant():
    wanted = aiter_gemm.tgemm.mm(x, layer.weight, layer.bias)
    print([torch.equal(form(x[:rows]), wanted[:rows]) for form in forms for rows in (1, 41)])
"""


def test_under_run():
    done = run_python("-m", "aiter_gemm", "run", "--", sys.executable, "-c", UNDER_RUN)
    assert done.stdout.strip() == str([True] * 6), done.stderr


def test_the_environment_turns_it_on(monkeypatch):
    monkeypatch.setenv("AITER_GEMM_BATCH_INVARIANT", "1")
    with batch_invariant():
        pass
    assert_invariant(operands_for(CPU, 41, 80, 1024, "fp32"))


def test_it_holds_until_the_last_holder_lets_go():
    entered, may_leave = threading.Event(), threading.Event()

    def hold():
        with batch_invariant():
            entered.set()
            may_leave.wait()

    with pytest.raises(KeyError), batch_invariant():
        with batch_invariant():
            (thread := threading.Thread(target=hold)).start()
            entered.wait()
        raise KeyError
    is_held_by_the_thread = state.is_batch_invariant()
    state.set_batch_invariant(True)
    may_leave.set()
    thread.join()
    assert is_held_by_the_thread and state.is_batch_invariant()
    state.set_batch_invariant(False)
    assert not state.is_batch_invariant()


def test_entering_and_leaving_keeps_both_caches(monkeypatch):
    operands = operands_for(CPU, 3, 80, 1024, "fp32")

    def both():
        with batch_invariant():
            inside = compute(operands)
        return torch.stack((inside, compute(operands)))

    first = both()
    with monkeypatch.context() as patch:
        patch.delattr(state, "plan_for")
        assert same_bits(both(), first)
    with state.forcing(Solution("torch", "swap")), pytest.raises(RuntimeError, match="sums in another order"):
        both()


def test_a_forced_library_is_refused(monkeypatch):
    monkeypatch.setenv("AITER_GEMM_BACKEND", "cublaslt")
    with batch_invariant(), pytest.raises(RuntimeError, match="cannot be made batch-invariant: the forced back end"):
        compute(operands_for(CPU, 3, 8, 8))


@pytest.mark.triton
@pytest.mark.falls_back
def test_a_kernel_that_cannot_be_built_is_an_error(monkeypatch):
    def failing(*arguments):
        raise Declined("no compiler")

    monkeypatch.setenv("AITER_GEMM_BACKEND", "triton")
    monkeypatch.setattr(backend, "bound", failing)
    with batch_invariant(), pytest.raises(RuntimeError, match="cannot be made batch-invariant: no compiler"):
        compute(operands_for(TRITON_PLACE, 3, 64, 128, "fp16"))


def test_a_row_that_changes_the_order_is_passed_over(tmp_path, place):
    call = call_of(operands_for(place, 16, 1024, 1024))
    for split in (2, 1):
        row = row_for(call.problem, tile("split_k", 16, 64, block_k=256, stages=3, split=split), place)
        aiter_gemm.load_tables(write_rows(tmp_path / "rows.csv", row))
        with batch_invariant():
            choice = state.select(call_of(operands_for(place, 16, 1024, 1024)))
        assert (choice.solution == row.solution) == (split == 1 and place == GPU and IS_HOPPER)


@pytest.mark.triton
@in_the_interpreter
@pytest.mark.parametrize("weights", ["fp32 sums", "fp8 blocks"])
def test_one_block_adds_the_parts_as_many_blocks_do(weights):
    operands, results = operands_for(TRITON_PLACE, 20, 64, 896, **WEIGHTS[weights]), []
    for in_turn in (0, 1):
        with state.forcing(solution := Solution.of("triton", "split_k", split=3, in_turn=in_turn)):
            results.append(checked(operands, solution))
    assert same_bits(*results)


@pytest.mark.triton
@in_the_interpreter
@pytest.mark.parametrize("weights", ["fp32 sums", "fp8 blocks", "int4", "awq"])
def test_the_portable_kernels_serve(monkeypatch, weights):
    monkeypatch.setenv("AITER_GEMM_BACKEND", "triton")
    with batch_invariant():
        checked(operands_for(TRITON_PLACE, 3, 64, 1024, **WEIGHTS[weights]), "triton")


@pytest.mark.triton
@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.arch)
def test_on_every_card_m_changes_nothing_that_orders_the_sum(card):
    groups = [{"op": op, "batch": 4, **fields} for op in (BY_IDS, BY_ENDS, MASKED) for fields in ({}, BLOCKS)]
    for n, fields in ((n, fields) for n in (128, 4096) for fields in (*WEIGHTS.values(), *groups)):
        orders, dtype = set(), fields.get("dtype", "bf16")
        for m in (1, 33, 300, 9000):
            problem = Problem(m, n, 2048, **{"wdtype": dtype, **fields}).on(card.arch)
            call = call_on(card, problem)
            solution = first_accepted(call)
            params = dict(solution.params)
            depth = params.get("block_k") if params.get("split") or dtype == "fp8" or card.is_amd else 0
            orders.add((solution.kernel, params.get("split"), params.get("mfma"), params.get("kpack"), depth))
        assert len(orders) == 1, problem


def first_accepted(call):
    """Of the portable kernels."""
    for solution in itertools.starmap(invariant._solution, invariant._portable(call)):
        with contextlib.suppress(Declined):
            backend.describe(call, solution)
            return solution
    pytest.fail(f"nothing takes {call.problem}")

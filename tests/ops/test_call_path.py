"""The one call path: what a hit may assume, what the cache keeps, and what wraps the path."""

import gc
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import aiter_gemm
from aiter_gemm import deep_gemm, gemm, gemm_a8w8, tgemm
from aiter_gemm.backends import BACKENDS
from aiter_gemm.core import torch_internals
from aiter_gemm.core.operands import Operands, tensors_of
from aiter_gemm.core.problem import MASKED, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops import path
from aiter_gemm.testing.accuracy import same_bits
from aiter_gemm.testing.reference import reference
from aiter_gemm.tuner.benchmark.public import public_call
from grouping import depth_groups, row_groups
from support import (
    CPU,
    FP8_NAME,
    assert_close,
    assert_right,
    awq_operands,
    column_major,
    inputs_for,
    operands_for,
    padded,
    run_python,
)


def with_out(operands):
    return operands._replace(out=operands.x.new_zeros((len(operands.x), len(operands.w)), dtype=operands.otype))


KINDS = {
    "mm": lambda place: operands_for(place, 4, 32, 512, "fp16", bias=True),
    "scaled": lambda place: operands_for(place, 4, 32, 128, "fp8", scale="tensor", bias=True),
    "a8w8": lambda place: operands_for(place, 4, 32, 128, "int8", scale="row"),
    "gemm": lambda place: with_out(operands_for(place, 4, 32, 128, "fp16", "fp32", accumulate=True)),
    "blocks": lambda place: with_out(operands_for(place, 4, 32, 256, "fp8", scale="1x128/128x128")),
    "awq": lambda place: awq_operands(place, 4, 64, 256, bias=True),
    "masked": lambda place: row_groups(place, MASKED, [3, 8], 32, 128, "fp8", rows=8),
    "k_grouped": lambda place: depth_groups(place, "tn", [128, 128], 16, 32),
}
CHANGES = {
    "address": lambda tensor: padded(tensor.reshape(-1), gap=0).view(tensor.shape),
    "gaps": lambda tensor: padded(tensor, offset=0, gap=16),
    "order": lambda tensor: column_major(tensor) if tensor.dim() > 1 else tensor.repeat_interleave(2)[::2],
    "negation": lambda tensor: torch._neg_view(-tensor) if tensor.dtype in (torch.half, torch.float) else tensor,
    "type": lambda tensor: tensor.to(torch.float32 if tensor.dtype == torch.float16 else torch.float16),
    "size": lambda tensor: tensor[:-1] if len(tensor) > 1 else tensor,
    "device": lambda tensor: tensor.to("meta"),
}
INTEGERS = {1: torch.int8, 2: torch.int16}
every_kind = pytest.mark.parametrize("kind", KINDS)


class EngineWeight(torch.nn.Parameter):
    """As vLLM's are."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        return super().__torch_function__(function, types, arguments, keywords or {})


class Doubling(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        result = super().__torch_function__(function, types, arguments, keywords or {})
        is_read = getattr(function, "__name__", "") in ("__get__", "detach")
        return 2 * result if isinstance(result, torch.Tensor) and not is_read else result


@pytest.fixture
def misses(monkeypatch):
    seen, miss = [], path._miss
    monkeypatch.setattr(path, "_miss", lambda *arguments: seen.append(None) or miss(*arguments))
    return seen


def outcome(call, operands):
    """The result or the kind of error. Outputs start from zero."""
    if operands.out is not None:
        operands.out.zero_()
    try:
        result = call(operands)
    except (TypeError, ValueError) as error:
        return type(error)
    return (result if operands.out is None else operands.out).clone()


def repeated(first):
    """The public call for `first`, with another call's tensors in place of its own."""
    call = public_call(first)

    def swap(value, operands):
        if isinstance(value, tuple):
            return tuple(swap(each, operands) for each in value)
        return next((getattr(operands, name) for name, each in tensors_of(first).items() if each is value), value)

    if first.groups:
        return lambda operands: public_call(operands)()
    return lambda operands: call.func(*swap(call.args, operands), **{
        name: swap(value, operands) for name, value in call.keywords.items()
    })  # fmt: skip


@every_kind
@pytest.mark.parametrize("guard", ["private", "public"])
def test_a_changed_argument_gives_what_it_would_with_an_empty_cache(place, kind, guard, monkeypatch):
    if guard == "public":
        monkeypatch.setattr(torch_internals, "make_guard", torch_internals._public_guard)
    first = KINDS[kind](place)
    call = repeated(first)
    # On a GPU each layout would compile a kernel.
    with state.forcing(Solution("torch")):
        for name, tensor in tensors_of(first).items():
            for what, change in CHANGES.items():
                if first.groups and (name == "layout" and what in ("device", "type", "size")):
                    continue  # `public_call` reads those values.
                changed = first._replace(**{name: change(tensor)})
                state.drop_plans()
                cold = outcome(call, changed)
                state.drop_plans()
                outcome(call, first)
                for warm in (outcome(call, changed), outcome(call, changed)):
                    assert warm is cold if isinstance(cold, type) else same_bits(warm, cold), (name, what)


@every_kind
@pytest.mark.parametrize("weights", [torch.Tensor, EngineWeight])
def test_a_second_call_is_a_hit_and_reads_the_new_tensors(place, kind, weights, misses):
    for _ in range(2):
        operands = KINDS[kind](place)
        operands = operands._replace(x=operands.x.clone())
        operands.x.view(INTEGERS[operands.x.itemsize]).bitwise_xor_(len(misses))
        expected = reference(operands)
        if weights is EngineWeight:
            operands = operands._replace(w=EngineWeight(operands.w, requires_grad=False))
        result = public_call(operands)()
        assert len(misses) == 1
        assert_close(result if operands.out is None else operands.out, expected)


def test_a_parameter_that_changes_results_still_does(misses):
    x, w = inputs_for(CPU, 4, 8, 16, "fp32")[:2]
    for _ in range(2):
        assert torch.equal(tgemm.mm(x, Doubling(w, requires_grad=False)), 2 * tgemm.mm(x, w))


def test_each_hit_takes_its_own_factors(route, misses):
    a, b, c = (torch.randn(size, device=route.place) for size in ((4, 64), (64, 16), (4, 16)))
    for alpha, beta in ((2.0, 3.0), (-0.5, 7), (1.0, 2.0), (1, 0.0), (0.0, 2.0), (0, 5.0), (3.0, 0), (4.0, 0.0)):
        start = c.clone() if beta else torch.full_like(c, torch.nan)
        operands = Operands(a, b.T, None, a.dtype, addend=c if beta else None, alpha=alpha, beta=beta)
        assert_close(gemm(a, b, start, alpha=alpha, beta=beta), reference(operands))
    assert len(misses) == 5


def test_one_tensor_may_be_two_arguments_and_later_not(place, misses):
    x, w, _, _, a, b, _ = inputs_for(place, 16, 16, 64, "fp16", scale="tensor")
    for inputs in [(x, x, None, None, a, a), (x, w, None, None, a, b)] * 2:
        assert_right(tgemm.mm(*inputs), inputs)
    assert len(misses) == 2


def test_a_hit_notices_an_output_that_overlaps_an_input(route):
    buffer, w = (torch.randn(rows, 64, device=route.place) for rows in (96, 64))
    for start in (48, 16, 0, 48):
        inputs = buffer[:32].clone(), w
        assert_right(tgemm.mm(buffer[:32], w, out=buffer[start : start + 32]), inputs)


def test_the_cache_keeps_a_hot_plan(monkeypatch):
    monkeypatch.setattr(state, "MAX_PLANS", 8)
    x, w = inputs_for(CPU, 40, 8, 8)[:2]
    for m in range(1, 40):
        tgemm.mm(x, w), tgemm.mm(x[:m], w)
    assert aiter_gemm.stats()["sources"] == {"default": 40} and aiter_gemm.stats()["plans"] <= 8


def test_a_hit_enters_at_most_three_files(place):
    x, w = inputs_for(place, 16, 2000, 7168)[:2]
    files, package = set(), Path(aiter_gemm.__file__).parent
    tgemm.mm(x, w)
    sys.setprofile(lambda frame, event, value: event == "call" and files.add(Path(frame.f_code.co_filename)))
    try:
        tgemm.mm(x, w)
    finally:
        sys.setprofile(None)
    assert len([each for each in files if each.is_relative_to(package)]) <= 3, files


@every_kind
def test_flops_are_counted(kind):
    operands = KINDS[kind](CPU)
    with FlopCounterMode(display=False) as counter:
        result = public_call(operands)()
    rows, depth = (result if operands.out is None else operands.out).numel(), operands.x.shape[-1]
    assert counter.get_total_flops() == 2 * rows * depth // (2 if kind == "k_grouped" else 1)


def test_flops_of_the_backward_pass_are_counted_whichever_is_imported_first():
    program = """
import torch, aiter_gemm
from torch.utils.flop_counter import FlopCounterMode
x, w = torch.ones(2, 8, requires_grad=True), torch.ones(4, 8, requires_grad=True)
with FlopCounterMode(display=False) as counter:
    aiter_gemm.tgemm.mm(x, w).sum().backward()
print(counter.get_total_flops())
"""
    assert run_python("-c", program).stdout == f"{3 * 2 * 2 * 4 * 8}\n"


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_pending_negation_of_fp16(route):
    x, w = inputs_for(route.place, 4, 16, 128, "fp16")[:2]
    z = torch.view_as_complex(x.view(4, 64, 2))
    tgemm.mm(z.imag, w[:, :64])
    assert_right(tgemm.mm(z.conj().imag, w[:, :64]), (-z.imag, w[:, :64]))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_bias_beside_fp8_has_the_same_gradient_on_every_path(place, is_compiled):
    x, w, bias, otype, a, b, _ = inputs_for(place, 4, 16, 32, FP8_NAME, "bf16", bias=True, scale="tensor")
    torch.compiler.reset()
    for product in (lambda: tgemm.mm(x, w, bias, otype, a, b), lambda: gemm_a8w8(x, w, a, b, bias, otype)):
        bias.requires_grad_()
        y = (torch.compile(product, backend="aot_eager", fullgraph=True) if is_compiled else product)()
        assert (torch.autograd.grad(y.sum(), bias)[0] == 4).all()
    with pytest.raises(RuntimeError, match="no gradient for quantized"):
        tgemm.mm(x, w, None, otype, a.requires_grad_(), b).sum().backward()


@pytest.mark.parametrize("lay_out", [torch.clone, column_major, padded], ids=["dense", "by columns", "padded"])
def test_an_output_leads_to_the_same_plan_eagerly_and_compiled(place, lay_out):
    x, w = inputs_for(place, 24, 40, 512)[:2]
    outs = [lay_out(x.new_zeros(24, 40)) for _ in range(2)]
    torch.compiler.reset()
    deep_gemm.bf16_gemm_nt(x, w, outs[0])
    torch.compile(deep_gemm.bf16_gemm_nt, backend="aot_eager", fullgraph=True)(x, w, outs[1])
    assert_right(outs[0], (x, w))
    assert same_bits(*outs) and aiter_gemm.stats()["plans"] == 1


@torch.no_grad()
@pytest.mark.parametrize("lay_out", [torch.clone, padded, lambda x: x.view(2, 2, 10, -1), lambda x: x[0]])
def test_a_patched_layer_rounds_as_mm_does_with_gradients_and_without(place, lay_out):
    layer = aiter_gemm.patch(torch.nn.Linear(512, 32, device=place).bfloat16())
    x = lay_out(torch.randn(40, 512, device=place).bfloat16())
    expected = tgemm.mm(x, layer.weight, layer.bias)
    assert_right(expected, (x, layer.weight, layer.bias))
    for has_gradients in (False, True, True):
        with torch.set_grad_enabled(has_gradients):
            assert same_bits(layer(x).detach(), expected)


def test_tensors_with_no_address_reach_no_kernel(route):
    a, b = (torch.randn(size, device=route.place) for size in ((4, 64), (64, 16)))
    y = torch.func.functionalize(lambda a: gemm(a, b, a.new_ones(4, 16), beta=1))(a)
    assert_close(y, reference(Operands(a, b.T, None, a.dtype, addend=a.new_ones(4, 16))))
    assert not torch.autograd.grad(gemm(a.requires_grad_(), b).sgn().sum(), a)[0].any()


def test_a_hit_takes_and_refuses_the_factors_that_a_miss_does():
    a, b = torch.ones(4, 8).half(), torch.ones(8, 4).half()
    for _ in range(2):
        assert (gemm(a, b, torch.ones(4, 4), alpha=2**70, beta=True) == 2.0**73).all() and (gemm(a, b) == 8).all()
        with pytest.raises(TypeError, match="alpha is of type Tensor"):
            gemm(a, b, alpha=torch.tensor(1.0))


def test_autocast_does_not_hide_a_lost_mark():
    w = torch.empty(16, 32).copy_(aiter_gemm.shuffle_weight(torch.randn(16, 32)))
    with torch.autocast("cpu"), pytest.raises(ValueError, match="lacks the attribute"):
        tgemm.mm(torch.randn(4, 32), w.detach())


@pytest.mark.filterwarnings("ignore::aiter_gemm.core.errors.TableWarning")
def test_a_declined_default_keeps_no_caller_alive(monkeypatch):
    monkeypatch.setattr("aiter_gemm.dispatch.rule.backends_for", lambda call: ("triton",))
    monkeypatch.setattr(BACKENDS["triton"], "declines", lambda call: "not here")

    def caller():
        x = torch.ones(4, 8)
        tgemm.mm(x, torch.ones(2, 8))
        return weakref.ref(x)

    gc.disable()
    try:
        assert caller()() is None and aiter_gemm.stats()["declined"] == 1
    finally:
        gc.enable()

"""What the shipped cost model chooses on Hopper."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.triton import registry
from aiter_gemm.backends.triton.backend import describe
from aiter_gemm.backends.triton.cost import choice
from aiter_gemm.backends.triton.cost.files import model_text, read_model
from aiter_gemm.backends.triton.cost.model import BANDS, FAMILIES, HALF, STEPS, loop_of
from aiter_gemm.backends.triton.cost.work import TORCH
from aiter_gemm.core.device import Device, identify
from aiter_gemm.core.problem import Problem
from aiter_gemm.dispatch import state
from aiter_gemm.dispatch.rule import backends_for, predicted_us
from aiter_gemm.dispatch.select import by_default
from aiter_gemm.ops.describe import call_of
from aiter_gemm.tuner.fitting import measurements
from aiter_gemm.tuner.shapes import from_suite
from support import (
    CPU,
    GPU,
    HAS_GLUON,
    HAS_GPU,
    IS_HOPPER,
    ROOT,
    TRITON_PLACE,
    call_on,
    checked,
    checked_mm,
    fused,
    inputs_for,
    operands_for,
    run_python,
)  # fmt: skip

pytestmark = pytest.mark.triton
TRITON, H200 = BACKENDS["triton"], Device("sm90", 132, "NVIDIA H200")
PATH = ROOT / "configs/costs/h200.json"
BLOCKS = {"dtype": "e4m3fn", "wdtype": "e4m3fn", "scale": "1x128/128x128"}
CONFIGS = [each.solution for band in read_model(PATH).families[HALF].bands.values() for each in band.configs]


def up_to_a_power_of_two(most):
    return st.integers(0, most).flatmap(lambda power: st.integers(1, 2**power))


def test_it_is_whole_and_as_the_fit_wrote_it():
    model = read_model(PATH)
    assert model_text(model) == PATH.read_text()
    assert [tuple(model.families[name].bands) for name in FAMILIES] == [BANDS, BANDS]


def test_a_limit_on_blocks_keeps_a_call_with_torch():
    call = call_on(H200, Problem(64, 4096, 4096))
    assert predicted_us(call)
    limited = choice.ahead_of_torch(call._replace(launches=call.launches._replace(most_blocks=16)))
    assert {each.solution.kernel for each in limited} == {"split_k"}


@pytest.mark.parametrize("n", [99, 1001, 4099, 12345, 30522, 32001, 50257, 92553, 151665, 262147])
@pytest.mark.parametrize(("k", "bias"), [(768, True), (1600, False), (4096, False), (8192, True)])
def test_an_odd_n_gets_the_portable_config_that_was_predicted(n, k, bias):
    for call in (call_on(H200, Problem(m, n, k, "fp16", "fp16", "fp16", bias=bias)) for m in STEPS):
        assert backends_for(call)[:1] == ("triton",), call.problem
        assert (predicted_us(call), TRITON.default(call)) == choice.ahead_of_torch(call)[0], call.problem


def test_it_chooses_well_among_its_measurements_and_has_none_of_the_weights_that_judge_it():
    times = measurements.read([ROOT / "configs/measurements/h200.csv"])[H200].times
    assert not {each[1:3] for each in times} & {each.problem[1:3] for each in from_suite("untuned")}
    shares = []
    for problem, each in times.items():
        ranked = choice.ranked(call_on(H200, problem)) if problem.m in STEPS else ()
        if ours := [each[solution] for _, solution in ranked if solution in each]:
            shares.append(min(us for solution, us in each.items() if solution != TORCH) / ours[0])
    assert len(shares) > 200 and sum(shares) / len(shares) > 0.97


@pytest.mark.parametrize("width", [64, 80, 96, 112, 128])
def test_a_weight_that_fills_one_wave_of_a_tile_can_have_that_tile(width):
    for types in ({}, BLOCKS):
        ranked = choice.ranked(call_on(H200, Problem(256, 66 * width, 4096, **types)))
        tiles = [(params["block_m"], params["block_n"]) for params in (dict(each.params) for _, each in ranked)]
        assert (128, width) in tiles


@settings(max_examples=30)
@given(up_to_a_power_of_two(18), up_to_a_power_of_two(12), st.sampled_from([16, 114, 132]), st.booleans())
def test_any_weight_gets_a_few_valid_configs(n, sixteenths, units, is_scaled):
    call = call_on(H200._replace(cu_num=units), Problem(1, n, 16 * sixteenths, **BLOCKS if is_scaled else {}))
    chosen = {choice.ranked(call._replace(problem=call.problem._replace(m=m)))[0].solution for m in range(1, 257)}
    assert len(chosen) <= 11 and not any(map(TRITON.invalid, chosen))


@pytest.mark.skipif(not HAS_GLUON, reason="needs Triton 3.6 or later")
def test_its_first_choices_compile_and_packed_weights_are_copied_only_for_a_slow_kernel():
    done = run_python(Path(__file__).with_name("shipped_choices.py"))
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert not report["declined"]
    assert {"gemv", "split_k tma", "hopper", "hopper cluster"} <= report["shared"].keys()
    assert max(report["shared"].values()) <= 227 << 10
    assert report["packed"] == {"aligned": ["triton"], "odd": []}


@pytest.mark.parametrize(
    ("sizes", "flag"),
    [((16, 768, 4096), "cluster"), ((128, 576, 7168), "cluster"), ((512, 9728, 8192), "stream_k")],
)
def test_the_tuner_tries_the_kinds_of_split_that_have_won(sizes, flag):
    assert any(flag in dict(each.params) for each in registry.search_space(call_on(H200, Problem(*sizes))))


def test_packed_weights_are_copied_for_many_rows_on_other_cards():
    problem, card = Problem(16, 4096, 4096, wdtype="int4", scale="none/1x128", op="lowbit"), Device("sm80", 108, "")
    assert [backends_for(call_on(card, problem._replace(m=m))) for m in (16, 4096)] == [("triton",), ()]


@pytest.mark.parametrize(
    "solution", {loop_of(each): each for each in CONFIGS if each.kernel != "hopper"}.values(), ids=str
)
def test_each_portable_loop_is_right_on_ragged_sizes(solution):
    if "tma" in loop_of(solution) and HAS_GPU and not IS_HOPPER:
        pytest.skip("needs TMA")
    with state.forcing(solution):
        checked_mm(*inputs_for(TRITON_PLACE, 3, 27, 1104, "fp16", bias=True))


@pytest.mark.parametrize(
    ("device", "problem"),
    [*((Device(arch, 132, ""), Problem(1, 4096, 4096)) for arch in ("gfx942", "sm80", "sm120")),
     (H200, Problem(257, 32, 4096)), (H200, Problem(1, 4096, 4104)), (H200, Problem(1, 4096, 496)),
     (H200, Problem(1, 4096, 4096, b_major="mn")), (H200, Problem(1, 4096, 4096, "fp32", "fp32", "fp32")),
     (H200, Problem(200, 65536, 8192))],
)  # fmt: skip
def test_where_it_predicts_no_gain_the_vendor_serves(device, problem):
    call = call_on(device, problem)
    assert backends_for(call)[:1] in ((), ("cublaslt",)) and predicted_us(call) is None


@pytest.mark.parametrize("problem", [Problem(1, 4096, 4099), Problem(1, 4096, 4096, preshuffled=True)])
def test_odd_or_shuffled_weights_keep_the_portable_default(problem):
    call = call_on(H200, problem)
    assert TRITON.default(call) == [*registry.defaults(call)][-1]


@pytest.mark.parametrize(
    "problem",
    [Problem(16, 4096, 4096), Problem(1, 4099, 4096), Problem(1, 99, 512, bias=True), Problem(100, 256, 4096),
     Problem(200, 30001, 768, bias=True)],
)  # fmt: skip
def test_the_default_rule_asks_triton_first(monkeypatch, problem):
    asked = []
    for name in ("triton", "cublaslt"):
        monkeypatch.setattr(BACKENDS[name], "declines", lambda call, name=name: asked.append(name) or "it is away")
    assert by_default(call_on(H200, problem)).solution.backend == "torch" and asked[0] == "triton"


def test_torch_serves_if_the_configs_that_would_beat_it_decline(monkeypatch):
    call = call_on(H200, Problem(16, 4096, 4096, "fp16", "fp16", "fp16"))
    assert backends_for(call) == ("triton",)
    monkeypatch.setattr(TRITON, "default", lambda call: [*registry.defaults(call)][-1])
    assert backends_for(call) == ()


@pytest.mark.parametrize(
    ("activation", "residual", "first"),
    [("swiglu", None, "triton"), ("silu", torch.float16, "triton"), ("", torch.float16, "cublaslt")],
)
def test_a_tail_is_fused_where_the_plain_product_stays_with_torch(activation, residual, first):
    plain = operands_for(CPU, 200, 64, 256, "fp16")
    calls = [call_of(each)._replace(device=H200) for each in (plain, fused(plain, activation, residual))]
    assert [backends_for(call)[:1] for call in calls] == [(), (first,)]


@pytest.mark.skipif(not (HAS_GPU and identify(GPU).arch == "sm90"), reason="needs a Hopper GPU")
@pytest.mark.parametrize("m", [1, 12, 40, 100, 200])
@pytest.mark.parametrize(("n", "k", "is_scaled"), [(512, 2880, False), (1536, 8960, False), (2560, 4096, True)])
def test_it_serves_the_weights_of_other_models(m, n, k, is_scaled):
    operands = operands_for(GPU, m, n, k, **BLOCKS if is_scaled else {})
    call = call_of(operands)
    is_ours = is_scaled or predicted_us(call)
    assert is_ours or m > 64
    checked(operands, served_by=choice.ranked(call)[0].solution if is_ours else "torch")
    assert state.select(call).source == "default"


@pytest.mark.parametrize("m", [4, 16, 64])
def test_swiglu_costs_a_split_of_k_no_second_step(m):
    plain = call_on(H200, Problem(m, 1024, 8192))
    gated = plain._replace(shape=(m, 512), epilogue=plain.epilogue._replace(activation="swiglu"))
    assert choice.ranked(gated) == choice.ranked(plain)
    splits = [each for _, each in choice.ranked(gated) if each.kernel == "split_k" and "split" in dict(each.params)]
    assert splits and all(describe(gated, each).constants["C"].is_gated for each in splits)

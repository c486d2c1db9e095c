"""The dense Gluon kernel. It has no interpreter, so without a Hopper GPU it is only compiled."""

import pytest
import torch

from aiter_gemm.backends.triton.backend import describe
from aiter_gemm.core.problem import Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from aiter_gemm.testing.accuracy import same_bits
from aiter_gemm.testing.reference import reference
from support import GPU, HAS_GPU, assert_close, checked, column_major, compute, fused, operands_for, padded

pytestmark = pytest.mark.skipif(
    not HAS_GPU or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)
BLOCKS = "1x128/128x128"


@pytest.fixture(
    params=[
        {"block_m": 256, "block_n": 128},
        {"block_m": 128, "block_n": 128, "stages": 2, "group_m": 3},
        {"block_m": 128, "block_n": 32, "split": 3},
        {"block_m": 64, "block_n": 64, "split": 2, "stages": 3},
        {"block_m": 128, "block_n": 128},
        {"block_m": 64, "block_n": 16},
        {"block_m": 256, "block_n": 128, "multicast": 1},
        {"block_m": 128, "block_n": 192, "multicast": 1},
        {"block_m": 256, "block_n": 128, "no_turns": 1},
        {"block_m": 128, "block_n": 176, "multicast": 1, "stages": 2},
        {"block_m": 128, "block_n": 144, "multicast": 1, "group_m": 1},
        {"block_m": 64, "block_n": 112, "stages": 3},
        {"block_m": 64, "block_n": 96},
        {"block_m": 64, "block_n": 48, "split": 2},
        {"block_m": 64, "block_n": 80, "split": 5, "cluster": 1},
        {"block_m": 128, "block_n": 64, "split": 2, "cluster": 1},
        {"block_m": 128, "block_n": 128, "stream_k": 1, "multicast": 1},
        {"block_m": 64, "block_n": 48, "stream_k": 1, "stages": 3},
    ],
    ids=str,
)
def solution(request):
    with state.forcing(solution := Solution.of("triton", "hopper", **request.param)):
        yield solution


@pytest.mark.parametrize(
    "fields",
    [
        {"scale": BLOCKS},
        {"scale": "1x256/256x128/ue8m0", "s_major": "mn", "accumulate": True, "outdtype": "fp16"},
        {"scale": "row", "bias": True},
        {"scale": "tensor"},
    ],
    ids=str,
)
def test_ragged_sizes(solution, fields):
    for m, n, k in ((3, 48, 1424), (321, 592, 2704), (130, 16, 400)):
        checked(operands_for(GPU, m, n, k, "fp8", **fields), served_by=solution)


@pytest.mark.filterwarnings("ignore::aiter_gemm.core.errors.TableWarning")
@pytest.mark.parametrize(
    "fields", [{"scale": "1x128/1x128", "s_major": "mn"}, {"scale": "1x128/24x128/ue8m0"}], ids=str
)
def test_scales_that_differ_within_a_tile(solution, fields):
    params = dict(solution.params)
    fits = params["block_n"] <= (112 if params["block_m"] == 256 else 128)
    for m, n, k in ((3, 48, 1424), (700, 1168, 2704)):
        checked(
            operands_for(GPU, m, n, k, "fp8", "fp32", accumulate=True, **fields), served_by=solution if fits else None
        )


@pytest.mark.parametrize(("dtype", "outdtype"), [("bf16", "bf16"), ("fp16", "fp32")])
def test_16_bits(solution, dtype, outdtype):
    params = dict(solution.params)
    block_k = 128 if dtype == "fp16" and params["block_m"] < 256 else 64
    with state.forcing(chosen := Solution.of("triton", "hopper", **params, block_k=block_k)):
        for m, n, k in ((3, 48, 1424), (321, 592, 2704), (130, 16, 16)):
            checked(operands_for(GPU, m, n, k, dtype, outdtype, bias=True), served_by=chosen)


def in_16_bits(solution):
    return Solution.of("triton", "hopper", **dict(solution.params), block_k=64)


@pytest.mark.parametrize("fields", [{}, {"dtype": "fp8", "scale": BLOCKS}], ids=str)
def test_shuffled_weights(solution, fields):
    with state.forcing(chosen := solution if fields else in_16_bits(solution)):
        for m, n, k in ((3, 48, 1440), (321, 592, 2720)):
            checked(operands_for(GPU, m, n, k, preshuffled=True, **fields), served_by=chosen)


@pytest.mark.parametrize("fields", [{}, {"dtype": "fp8", "scale": "row"}, {"preshuffled": True}], ids=str)
def test_gate_and_up_meet_in_one_launch(solution, fields):
    chosen = solution if "scale" in fields else in_16_bits(solution)
    pairs_up = not ("preshuffled" in fields and dict(solution.params)["block_n"] % 32)
    for m, n, k in ((3, 96, 1440), (321, 1184, 2720)):
        operands = fused(operands_for(GPU, m, n, k, bias=True, **fields), "swiglu", torch.bfloat16)
        assert describe(call_of(operands), chosen).constants["C"].is_gated == pairs_up
        with state.forcing(chosen):
            checked(operands, served_by=chosen)


@pytest.mark.parametrize("params", [{"multicast": 0}, {"multicast": 1}, {"stream_k": 1}], ids=str)
@pytest.mark.parametrize("fields", [{}, {"accumulate": True}, {"accumulate": True, "outdtype": "fp32"}], ids=str)
def test_the_widest_tile_in_16_bits(params, fields):
    with state.forcing(chosen := Solution.of("triton", "hopper", block_n=256, block_k=64, **params)):
        checked(operands_for(GPU, 321, 592, 2704, **fields), served_by=chosen)


@pytest.mark.parametrize(
    "params",
    [{"block_n": 256}, {"block_m": 64, "block_n": 112}, {"block_m": 64, "block_n": 80, "split": 5, "cluster": 1}],
    ids=str,
)
def test_a_residual_that_is_fetched_early(params):
    with state.forcing(chosen := Solution.of("triton", "hopper", block_k=64, **params)):
        for m, n, k in ((3, 48, 1424), (321, 592, 2704), (2100, 2320, 400)):
            operands = fused(operands_for(GPU, m, n, k), "silu", torch.bfloat16)
            checked(operands, served_by=chosen)
            checked(operands._replace(residual=column_major(operands.residual)), served_by=chosen)


def test_any_number_of_steps_and_tiles(solution):
    """The first steps are fetched ahead of the loop, which takes them in runs of four and chunks of eight."""
    for steps in range(1, 11):
        checked(
            operands_for(
                GPU, 48 * steps, 528 if "split" in dict(solution.params) else 4112, 128 * steps, "fp8", scale=BLOCKS
            ),
            served_by=solution,
        )


def test_rows_that_are_not_fetched_do_not_reach_the_result(solution):
    """An earlier kernel leaves NaN in shared memory, where a small M leaves the rest of a slab as it is."""
    earlier = operands_for(GPU, 64, 272, 1424, "fp8", scale=BLOCKS)
    earlier.x.view(torch.uint8).fill_(0x7F)
    compute(earlier)
    checked(operands_for(GPU, 21, 272, 1424, "fp8", scale=BLOCKS), served_by=solution)


def test_blocks_that_take_many_tiles_give_the_same_bits_every_time(solution):
    rows = 700 if "split" in dict(solution.params) else 4100
    operands = operands_for(GPU, rows, 1168 if rows == 700 else 4112, 1424, "fp8", scale=BLOCKS)
    first = checked(operands, served_by=solution)
    assert all(same_bits(compute(operands), first) for _ in range(20))


def test_scales_in_any_layout_and_nothing_written_outside_the_result(solution):
    operands = operands_for(GPU, 70, 272, 1424, "fp8", scale=BLOCKS)
    first = checked(operands)
    buffer = first.new_full((80, 304), 7)
    scales = {"scale_a": padded(operands.scale_a), "scale_b": column_major(operands.scale_b)}
    assert same_bits(compute(operands._replace(out=buffer[:70, :272], **scales)), first)
    assert (buffer[70:] == 7).all() and (buffer[:, 272:] == 7).all()


@pytest.mark.parametrize("n", [100, 104])
def test_the_default_writes_nothing_beyond_the_end_of_a_row(n):
    operands = operands_for(GPU, 64, n, 256, "fp8", scale=BLOCKS)
    buffer = torch.full((64, 128), 7, dtype=torch.bfloat16, device=GPU)
    assert_close(compute(operands._replace(out=buffer[:, :n])), reference(operands))
    assert (buffer[:, n:] == 7).all()

"""Which kernels may serve under batch invariance, and that they sum in one order."""

import contextlib
import itertools

import pytest

import aiter_gemm
from aiter_gemm import batch_invariant
from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.triton import backend, invariant
from aiter_gemm.backends.triton.configs.common import solution_of
from aiter_gemm.core.device import Device
from aiter_gemm.core.errors import Declined
from aiter_gemm.core.problem import BY_ENDS, BY_IDS, MASKED, Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from aiter_gemm.testing.accuracy import same_bits
from invariance import BLOCKS, INT4, WEIGHTS
from support import CPU, GPU, IS_HOPPER, TRITON_PLACE, call_on, checked, fused, operands_for, row_for, write_rows

CARDS = [
    Device("sm90", 132, ""), Device("sm80", 108, ""), Device("gfx942", 304, ""), Device("gfx950", 256, ""),
    Device("gfx1201", 64, ""),
]  # fmt: skip
in_the_interpreter = pytest.mark.skipif(TRITON_PLACE != CPU, reason="on a GPU the other tests run these kernels")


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
    for solution in itertools.starmap(solution_of, invariant._portable(call)):
        with contextlib.suppress(Declined):
            backend.describe(call, solution)
            return solution
    pytest.fail(f"nothing takes {call.problem}")

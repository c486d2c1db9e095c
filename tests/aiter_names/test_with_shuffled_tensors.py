"""Results of `shuffle_weight` as the engines use them: as views, and inside operators of their own."""

import pytest
import torch
from callers import CASES, F16, every_case, small

import aiter_gemm
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from aiter_gemm.ops.operation import checked_operands
from support import CPU

OURS = [name for name in CASES if "ours" in name or "strided" in name]


@pytest.mark.parametrize("name", OURS)
def test_a_view_is_read_as_it_lies_and_its_plan_is_cached(name, monkeypatch):
    made = CASES[name](CPU, 40, 64, 256)
    call = made.call
    assert call_of(checked_operands(call.func, *call.args, **call.keywords)).problem.preshuffled
    call()
    monkeypatch.setattr("aiter_gemm.ops.path._miss", None)
    made.run()


def test_a_view_that_cuts_a_group_does_not_take_the_plan_of_one_that_does_not(place):
    (x, a), (w, b) = small(place, F16, 4, 64), small(place, F16, 48, 64)
    whole = aiter_gemm.shuffle_weight(w)
    for start in (16, 8, 0):
        y = aiter_gemm.hipb_mm(x, whole[start : start + 16].t(), -1, bpreshuffle=True)
        assert torch.equal(y.cpu().double(), a @ b[start : start + 16].T)


@torch.library.custom_op("an_engine::linear", mutates_args=())
def linear(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return aiter_gemm.hipb_mm(x, w, -1, bpreshuffle=True)


linear.register_fake(lambda x, w: x.new_empty(len(x), w.shape[1]))


@pytest.mark.parametrize("compiled", [False, True])
def test_an_engines_own_operator_gets_the_bytes(place, compiled):
    (x, a), (w, b) = small(place, F16, 4, 64), small(place, F16, 32, 64)
    layer = torch.compile(lambda *given: linear(*given), backend="aot_eager", fullgraph=True) if compiled else linear
    weights = torch.nn.Parameter(aiter_gemm.shuffle_weight(w).t(), requires_grad=False)
    assert torch.equal(layer(x, weights).cpu().double(), a @ b.T)


@every_case
def test_a_warm_up_readies_other_numbers_of_rows(place, name):
    call = CASES[name](place, 40, 64, 256).call
    chosen = []
    with pytest.MonkeyPatch.context() as patch:
        select = state.select_and_report
        patch.setattr(state, "select_and_report", lambda each: chosen.append(each.problem) or select(each))
        call.func.warmup(*call.args, **call.keywords, m=[33, 300])
    for m in (33, 300):
        made = CASES[name](place, m, 64, 256)
        assert call_of(checked_operands(call.func, *made.call.args, **made.call.keywords)).problem in chosen
        made.run()

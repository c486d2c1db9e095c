"""One warm-up call readies an operation for every M."""

import json
from pathlib import Path

import pytest
import torch
from kinds import every_kind, prepared

import aiter_gemm
from aiter_gemm import deep_gemm, tgemm
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.testing.accuracy import same_bits
from support import GPU, HAS_GLUON, row_for, run_python, write_rows

pytestmark = pytest.mark.filterwarnings("ignore::aiter_gemm.core.errors.TableWarning")  # Shipped rows may be stale.


@pytest.mark.triton
@pytest.mark.skipif(not HAS_GLUON, reason="needs Triton 3.6 or later")
def test_an_h200_needs_few_binaries_and_none_after_the_warm_up():
    done = run_python("-W", "ignore", Path(__file__).with_name("warm_binaries.py"))
    assert done.returncode == 0, done.stderr
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(reports) == 10 and [each for each in reports if each["later"] or not 0 < each["warmed"] <= 32] == []


@every_kind
def test_no_argument_is_written(place, kind):
    operands, _, call = prepared(kind, place)
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    before = [each.clone() for each in tensors]
    call.func.warmup(*call.args, **call.keywords, m=[1, 3, 200])
    assert all(map(same_bits, tensors, before))


def test_every_row_is_met_and_so_is_a_gap_between_two(tmp_path, monkeypatch):
    rows = [row_for(Problem(m, 8, 8), Solution("torch", "swap")) for m in (1160, 1680, 50_000)]
    aiter_gemm.load_tables(write_rows(tmp_path / "t.csv", *rows))
    met, select = {}, state.select_and_report
    monkeypatch.setattr(state, "select_and_report", lambda call: met.setdefault(call.problem.m, select(call)))
    tgemm.warmup(weights := torch.ones(8, 8).bfloat16())
    assert {each.row.problem.m for each in met.values() if each.row} == {1160, 1680, 50_000}
    assert any(each.row is None for m, each in met.items() if 1160 < m < 1680)
    met.clear()
    tgemm.warmup(weights.clone())
    assert not met


@pytest.mark.gpu
def test_a_block_scaled_weight_compiles_nothing_at_a_new_m(monkeypatch):
    x, d = torch.randn(600, 1024, device=GPU).bfloat16(), torch.empty(600, 256, device=GPU).bfloat16()
    b = deep_gemm.per_block_cast_to_fp8(w := torch.randn(256, 1024, device=GPU), False)
    deep_gemm.fp8_gemm_nt.warmup(deep_gemm.per_token_cast_to_fp8(x, False), b, d, m=600)
    monkeypatch.setattr("triton.compile", lambda *arguments, **keywords: pytest.fail("compiled"))
    for m in range(1, 601):
        deep_gemm.fp8_gemm_nt(deep_gemm.per_token_cast_to_fp8(x[:m], False), b, d[:m].fill_(torch.nan))
        assert deep_gemm.testing.calc_diff(d[:m], x[:m].float() @ w.T) < 2e-3


def test_the_samples_alignment_is_kept_and_odd_calls_are_taken(monkeypatch):
    met, select = [], state.select_and_report
    monkeypatch.setattr(state, "select_and_report", lambda call: met.append(call.x.aligned) or select(call))
    aiter_gemm.gemm_a16w16.warmup(torch.ones(3, 9)[:, 1:], torch.ones(4, 8), m=2)
    aiter_gemm.patch(torch.nn.Linear(8, 8), warmup=False)
    assert met == [False, False]
    tgemm.mm.warmup(torch.ones(2, 3, 0), torch.ones(4, 0), m=2)

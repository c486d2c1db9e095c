"""Which rows serve a recording, and in which order they are tuned."""

import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import K_GROUPED, MASKED, Problem, Solution
from aiter_gemm.tables.index import Index
from aiter_gemm.tables.read import read_whole_table
from aiter_gemm.tables.rows import Row, Shape, Table
from aiter_gemm.tuner.tuning import tune
from aiter_gemm.tuner.tuning.importance import cost, rows_for, totals
from aiter_gemm.tuner.tuning.pool import Local
from faulty import Faulty
from support import CPU, row_for, write_rows

CARD = Device("sm90", 132, "a card")
KINDS = {
    "dense": lambda size: Problem(size, 4096, 4096),
    "masked": lambda size: Problem(size, 4096, 4096, op=MASKED, batch=8),
    "of k": lambda size: Problem(4096, 4096, size, op=K_GROUPED, batch=8),
}


def recording(calls, kind="dense"):
    return [Shape(KINDS[kind](size), calls=count) for size, count in calls.items()]


def planned(counted, listed, saved):
    return totals(rows_for(counted, listed, saved, CARD), CARD)


def sizes_for(calls, listed=(), saved=()):
    rows = planned(recording(calls), recording(dict.fromkeys(listed, 1)), recording(dict.fromkeys(saved, 1)))
    return sorted(row.problem.m for row in rows)


@pytest.mark.parametrize("kind", KINDS)
@given(
    calls=st.dictionaries(st.integers(1, 300) | st.integers(1, 20_000), st.integers(0, 10**6), min_size=1, max_size=60),
    saved=st.sets(st.integers(1, 2000), max_size=4),
)
def test_dispatch_sends_each_recorded_shape_to_the_row_that_was_chosen_for_it(kind, calls, saved):
    shapes, saved = recording(calls, kind), list(map(KINDS[kind], saved))
    rows = planned(shapes, [], map(Shape, saved))
    problems = sorted({*saved, *(row.problem for row in rows)})
    index = Index([Table("", [Row(CARD, each, Solution("torch")) for each in problems])])
    served = Counter()
    for shape in shapes:
        served[next(index.lookup(CARD, shape.problem))[1].problem] += shape.calls
    assert served == Counter({row.problem: row.calls for row in rows})
    assert sum(rows.values()) == pytest.approx(sum(cost(shape, CARD) for shape in shapes))
    # Once they are saved, the same recording asks for nothing more.
    assert {row.problem for row in planned(shapes, [], map(Shape, problems))} <= set(problems)


def test_a_wide_spread_takes_few_rows():
    sizes = sizes_for(dict.fromkeys(range(1, 8193), 1))
    assert sizes[:12] == [1, 2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 256] and len(sizes) <= 24


def test_a_size_that_takes_much_of_the_time_has_its_own_row():
    calls = dict.fromkeys(range(33, 60), 1)
    assert sizes_for(calls) == [59]
    assert sizes_for(calls | {40: 100}) == [40, 59]


def test_rows_that_are_saved_or_asked_for_serve_their_neighbours():
    calls = dict.fromkeys(range(33, 60), 1)
    assert sizes_for(calls, saved=[64, 500]) == [64]
    assert sizes_for(calls, listed=[60, 61]) == [60, 61]


def test_a_recording_is_covered_costliest_first_and_a_list_is_taken_as_it_is(command, tmp_path):
    sizes = [f"{m},8,16" for m in range(17, 30)]
    (tmp_path / "counted.csv").write_text("\n".join(["M,N,K,calls", *(f"{each},1" for each in sizes), "1,8,32,900"]))
    (tmp_path / "listed.csv").write_text("\n".join(["M,N,K", *sizes]))
    options = "--device", "cpu", "--budget", "1h"
    status, _, err = command("tune", "-i", "counted.csv", "-o", "t.csv", *options)
    assert status == 0 and "2 rows will serve the 14 shapes" in err
    assert "[1/2] 1x8x32" in err and "[2/2] 29x8x16" in err
    for arguments in (["counted.csv", "--every-m"], ["listed.csv"]):
        assert "Tuning 12 shapes" in command("tune", "-i", *arguments, "-o", "t.csv", *options, "--budget", "0.001")[2]


@pytest.mark.parametrize(("kernel", "again"), [("gone", False), ("default", True)])
def test_the_rows_that_take_a_recordings_calls_are_the_ones_tuned_again(tmp_path, kernel, again):
    table = write_rows(tmp_path / "t.csv", *(row_for(Problem(m, 8, 16), Solution("torch", kernel)) for m in (35, 48)))
    shapes = [Shape(Problem(m, 8, 16)) for m in range(33, 49)]
    assert tune.tune([], Local([CPU]), [Faulty()], table, counted=shapes, again=again)
    assert [(row.problem.m, bool(row.evidence.us)) for row in read_whole_table(table).rows] == [(35, True), (48, True)]


def test_calls_below_a_rows_least_m_are_not_counted_as_served(command, tmp_path):
    write_rows(tmp_path / "t.csv", row_for(Problem(160, 8, 16), Solution("torch"))._replace(min_m=145))
    (tmp_path / "counted.csv").write_text("\n".join(["M,N,K,calls", *(f"{m},8,16,100" for m in range(130, 161))]))
    status, out, err = command("tune", "-i", "counted.csv", "-o", "t.csv", "--device", "cpu")
    assert status == 0 and "15 shapes lie below the min_M of their rows" in err and " 1600 " in out


def test_a_budget_ends_the_run_and_keeps_what_is_finished(tmp_path, capsys, monkeypatch):
    table = tmp_path / "t.csv"
    # A clock on which the budget runs out as the first row is saved.
    monkeypatch.setattr(tune, "time", type("Clock", (), {"monotonic": lambda: 100.0 * table.exists()}))
    shapes = [Shape(Problem(1, 8, k), calls=calls) for k, calls in ((16, 10), (32, 80), (48, 10))]
    assert tune.tune([], Local([CPU]), [Faulty()], table, counted=shapes, budget=50)
    assert [row.problem.k for row in read_whole_table(table).rows] == [32]
    out = capsys.readouterr().out
    assert "with 2 shapes to go" in out and "Coverage is 80.0%" in out and "1 of 3 shapes is in" in out


def test_a_budget_does_not_wait_for_a_shape_to_finish(tmp_path, capsys, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(tune, "time", type("Clock", (), {"monotonic": lambda: next(ticks)}))
    assert not tune.tune([Shape(Problem(1, 8, 16))], Local([CPU]), [Faulty("hangs")], tmp_path / "t.csv", budget=5)
    messages = capsys.readouterr().err
    assert "before any shape was finished" in messages and "hung" not in messages and not (tmp_path / "t.csv").exists()


@pytest.mark.parametrize("budget", ["soon", "0", "-5", "5 days", "nan"])
def test_a_bad_budget(command, budget):
    status, _, err = command("tune", "--suite", "demo", f"--budget={budget}")
    assert status == 2 and f"--budget is {budget!r}" in err

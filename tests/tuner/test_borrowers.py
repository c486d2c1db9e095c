"""How far below its own M the tuner lets a row serve."""

import pytest

from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.device import identify
from aiter_gemm.core.errors import Declined
from aiter_gemm.core.problem import Problem
from aiter_gemm.tables.index import reach
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing.timer import timer_for
from aiter_gemm.tuner.tuning import progress, search
from aiter_gemm.tuner.tuning.schedule import Finished
from faulty import Faulty
from support import CPU, LIBRARIES


class Scripted(Faulty):
    """A back end and a timer in one. Everything runs, but torch takes 10 us and this takes `times[M]`, or 5."""

    def __init__(self, times):
        super().__init__("right")
        self.times, self.prepared = times, set()

    def prepare(self, call, solution):
        plan, us = super().prepare(call, solution), self.times.get(call.problem.m, 5)
        self.prepared.add(call.problem.m)
        if us is None:
            raise Declined("not at this M")

        def noted(operands):
            assert operands.x.shape[-2] == call.problem.m
            self.us = us
            return plan(operands)

        return noted

    def timer_for(self, *arguments):
        self.timer = timer_for(*arguments)
        return self

    def load(self, *side):
        self.us = 10
        return self.timer.load(*side), self.us

    def race(self, loaded, rounds):
        self.timer.race([side for side, _ in loaded], 1)
        return [[us] * rounds for _, us in loaded]


@pytest.fixture
def tuned(monkeypatch):
    def row_and_sizes(m, times, place=CPU):
        scripted = Scripted(times)
        monkeypatch.setattr(search, "timer_for", scripted.timer_for)
        *_, row = search.search(Shape(Problem(m, 32, 64)), place, [scripted], {})
        return row, scripted.prepared

    return row_and_sizes


@pytest.mark.parametrize(
    ("times", "min_m"),
    [({}, 0), ({177: 13}, 192), ({161: 13}, 177), ({145: 13, 97: 13}, 161), ({97: 13}, 113), ({161: 10.1}, 0),
     ({177: None}, 0), ({177: None, 145: 13}, 161)],
)  # fmt: skip
def test_a_row_stops_above_the_first_m_at_which_it_loses(tuned, place, times, min_m):
    row, _ = tuned(192, times, place)
    assert (row.solution.backend, row.min_m, row.evidence.gain) == ("faulty", min_m, 2)


@pytest.mark.parametrize(("m", "us", "backend"), [(192, 11, "torch"), (16, 5, "faulty"), (257, 5, "faulty")])
def test_torchs_rows_and_those_outside_the_range_are_timed_only_at_their_own_m(tuned, m, us, backend):
    row, sizes = tuned(m, {m: us})
    assert (row.solution.backend, row.min_m, sizes) == (backend, 0, {m})


def test_the_sizes_timed_are_in_reach_and_leave_no_tile_of_16_rows_untried():
    assert search.borrowers(Problem(144, 8, 8)) == [129, 113, 97, 81]
    assert search.borrowers(Problem(144, 8, 8, a_major="mn")) == []
    for m in range(17, 257):
        timed = search.borrowers(Problem(m, 8, 8))
        in_reach = [size for size in range(17, m) if reach(Problem(size, 8, 8))[1] >= m]
        assert timed == [size for size in reversed(in_reach) if size % 16 == 1]


@pytest.mark.parametrize(
    "problem",
    [Problem(48, 64, 128, bias=True), Problem(48, 64, 128, b_major="mn"), Problem(48, 64, 128, batch=2),
     Problem(48, 64, 128, "fp32", "fp32", "fp32", accumulate=True), Problem(48, 64, 128, "fp8", "fp8", scale="tensor")],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("name", ["torch", *LIBRARIES, pytest.param("triton", marks=pytest.mark.triton)])
def test_real_plans_race_on_the_first_rows_of_the_input(monkeypatch, place, name, problem):
    shape, backend, races = Shape(problem.on(identify(place).arch), lda=144), BACKENDS[name], []
    found = search._Search(shape, place, [backend])
    if not found.challengers or (name == "triton" and place == CPU):
        pytest.skip(f"{name} has no candidate for this product here")
    monkeypatch.setattr(search, "beats_noise", races.append)
    found._loses_at(33, backend.default(found.call))
    assert len(races) == 1 and min(races[0]) > 0


def test_the_limit_is_reported(tuned, capsys):
    row, _ = tuned(192, {161: 13})
    progress.report_outcome("[1/1]", Finished(Shape(row.problem), row, []))
    assert "2.00x torch, not for M below 177" in capsys.readouterr().err

"""The tuner, with real worker processes."""

import itertools
import random
from collections import Counter

import pytest
import torch

from aiter_gemm import load_tables
from aiter_gemm.backends import BACKENDS
from aiter_gemm.core import scratch
from aiter_gemm.core.device import identify
from aiter_gemm.core.errors import Stale
from aiter_gemm.core.problem import Problem
from aiter_gemm.tables.read import read_whole_table
from aiter_gemm.tables.rows import Shape
from aiter_gemm.tuner.benchmark import bench
from aiter_gemm.tuner.doctor import checkup
from aiter_gemm.tuner.shapes import for_device
from aiter_gemm.tuner.tuning.pool import Local
from aiter_gemm.tuner.tuning.schedule import Finished
from aiter_gemm.tuner.tuning.search import SCREEN_ABOVE, SHORTLIST, beats_noise, search
from aiter_gemm.tuner.tuning.tune import tune
from faulty import Faulty
from support import CPU, GPU

SHAPE = Shape(Problem(16, 512, 2048, "fp32", "fp32", "fp32"))


def finished(shapes, backend, places=(CPU,), timeout=60):
    steps = Local(places).tune(shapes, [backend], timeout)
    return [event for events in steps for event in events if isinstance(event, Finished)]


def verdicts(result):
    return {trial.solution.kernel: trial.verdict for trial in result.trials if trial.solution.backend == "faulty"}


def test_wrong_candidates_are_rejected_however_fast(place):
    (result,) = finished([SHAPE], Faulty("right", "skips_the_last_row", "varies", "raises", "declines"), [place])
    assert verdicts(result) == {
        "right": "ok", "skips_the_last_row": "wrong", "varies": "wrong", "raises": "failed", "declines": "declined"
    }  # fmt: skip
    assert result.outcome.solution.kernel in ("right", "default")
    assert result.outcome.evidence.err <= 1


def test_crashes_and_hangs_are_reported_and_the_good_rows_kept(tmp_path, capsys):
    backend = Faulty("crashes", "build_crashes", "hangs", "build_works")
    assert tune([SHAPE], Local([CPU]), [backend], tmp_path / "t.csv", timeout=8, profile=tmp_path / "all.csv")
    messages = capsys.readouterr().err
    assert "faulty crashes (crashed: the worker died (Killed))" in messages
    assert "faulty build_crashes (crashed: compiling: the worker died" in messages
    assert "faulty hangs (hung: no answer within 8 s)" in messages
    assert "faulty build_works,ok," in (tmp_path / "all.csv").read_text()
    assert [row.problem for row in read_whole_table(tmp_path / "t.csv").rows] == [SHAPE.problem]


@pytest.mark.gpu
def test_a_candidate_that_ruins_the_gpu_context_costs_only_itself():
    (result,) = finished([SHAPE], Faulty("ruins_the_gpu", "right"), [GPU])
    assert verdicts(result) == {"ruins_the_gpu": "crashed", "right": "ok"}


def test_a_back_end_that_crashes_while_listing_costs_only_itself():
    (result,) = finished([SHAPE], Faulty("crashes_while_listing"))
    assert (verdicts(result), result.outcome.solution.backend) == ({"listing": "crashed"}, "torch")


def test_of_many_candidates_the_fastest_right_ones_are_checked():
    """The wrong ones would fill the shortlist, and a crash in the middle loses none of the screening."""
    kinds = {"slow": SCREEN_ABOVE, "skips_the_last_row": SHORTLIST + 1, "crashes": 1, "right": 2}
    backend = Faulty(*(f"{kind}#{number}" for kind, count in kinds.items() for number in range(count)))
    (result,) = finished([Shape(Problem(2, 8, 16, "fp32", "fp32", "fp32"))], backend)
    counts = Counter(verdicts(result).values())
    assert (counts["ok"], counts["crashed"], sum(counts.values())) == (SHORTLIST, 1, sum(kinds.values()))
    assert not any(verdict == "ok" for kernel, verdict in verdicts(result).items() if kernel.startswith("skips"))
    assert counts["screened"] >= SCREEN_ABOVE - SHORTLIST


def test_shuffled_weights_are_tuned_as_such(place):
    shape = Shape(Problem(4, 32, 64, preshuffled=True))
    (result,) = finished([shape], BACKENDS["torch"], [place])
    assert result.outcome.problem == shape.problem and result.outcome.evidence.err <= 1
    assert any(trial.solution.backend == "torch" for trial in result.trials) == (place.type == "cpu")


def test_the_recorded_layout_is_the_one_timed():
    shape = Shape(Problem(4, 128, 64), ldb=128)
    (result,) = finished([shape], Faulty("needs_padded_weights"))
    assert verdicts(result) == {"needs_padded_weights": "ok"}
    assert (result.outcome.problem[:3], result.outcome.ldb) == ((4, 128, 64), 128)


def test_shapes_that_cannot_run_are_skipped_with_a_reason(tmp_path, capsys):
    shapes = [
        Shape(Problem(2**20, 2**20, 2**20)),
        Shape(Problem(4, 8, 16, scale="tensor", batch=3)),
        Shape(Problem(4, 8, 16)),
    ]
    assert not tune(shapes, Local([CPU]), [BACKENDS["torch"]], tmp_path / "t.csv")
    messages = capsys.readouterr().err
    assert "Skipped 1048576x1048576x1048576 bf16: it cannot fit in memory" in messages
    assert "Skipped 4x8x16 B=3 bf16 scale=tensor: batches are" in messages
    assert len(read_whole_table(tmp_path / "t.csv").rows) == 1


def test_every_kind_of_product_is_tuned_and_then_served_from_its_row(place, tmp_path):
    problems = [problem._replace(m=4, n=128, k=256) for problem in checkup.PROBLEMS[-10:]]
    shapes = for_device(map(Shape, problems), identify(place).arch)
    backends = [BACKENDS["torch" if place.type == "cpu" else "triton"]]
    assert tune(shapes, Local([place]), backends, tmp_path / "t.csv")
    load_tables(tmp_path / "t.csv")
    results = bench.run_suite(shapes, place)["results"]
    assert [(each["source"], each["correct"]) for each in results] == [("exact", True)] * 10


def test_earlier_shapes_graphs_do_not_use_up_the_counters(monkeypatch):
    """Without a reserved set, a captured split of K is slowed by a kernel that clears one."""
    memory, captures = scratch.DeviceScratch(CPU, 0), itertools.count()
    memory._reserve = torch.zeros(2, scratch.MAX_COUNTERS, dtype=torch.int32)
    monkeypatch.setattr(scratch, "_devices", {CPU: memory})
    monkeypatch.setattr(scratch, "capture_id", lambda stream: next(captures))

    def are_reserved():
        return [memory._captured_counters(0)._base is memory._reserve for _ in range(3)]

    assert are_reserved() == [True, True, False]
    list(search(Shape(Problem(1, 8, 16)), CPU, [], {}))
    assert are_reserved() == [True, True, False]


def test_a_winner_that_fails_its_trial_gives_way(monkeypatch):
    tried = []

    def prove_here(row, call):
        tried.append(row.solution)
        if len(tried) == 1:
            raise Stale("wrong at another M")

    monkeypatch.setattr("aiter_gemm.tuner.tuning.search.prove_here", prove_here)
    *events, row = search(Shape(Problem(2, 8, 16)), CPU, [BACKENDS["torch"]], {})
    assert row.solution == tried[1] != tried[0]
    assert [each.solution for each in events if getattr(each, "verdict", "") == "wrong"] == tried[:1]


def test_several_workers_share_the_shapes():
    shapes = [Shape(Problem(m, 8, 16)) for m in range(1, 5)]
    results = finished(shapes, Faulty(), [CPU, CPU])
    assert sorted(result.outcome.problem.m for result in results) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("gain", "noise", "wins"), [(1.01, 0.0, False), (1.01, 0.01, False), (1.04, 0.2, False), (1.04, 0.005, True)]
)
def test_only_a_gain_beyond_noise_unseats_torch(gain, noise, wins):
    draw = random.Random(1)
    assert beats_noise([draw.gauss(gain, noise) for _ in range(16)]) == wins

"""`aiter-gemm fit`, on the times of an imaginary AMD card whose costs are known."""

import functools
import json
import math
import random

import pytest

from aiter_gemm.backends.triton import registry
from aiter_gemm.backends.triton.cost import choice
from aiter_gemm.backends.triton.cost.files import FOLDER, model_text, read_model
from aiter_gemm.backends.triton.cost.work import TORCH, Costs, microseconds, work_of
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch.rule import backends_for
from aiter_gemm.tables import sources
from aiter_gemm.tables.rows import Row
from aiter_gemm.tuner.fitting import measurements
from aiter_gemm.tuner.fitting.regression import Sample, fitted
from aiter_gemm.tuner.shapes import from_suite
from aiter_gemm.tuner.warmup.shortlist import Shortlisted
from support import call_on

CARD = Device("gfx942", 304, "AMD Instinct MI300X")
OURS = Costs(launch=3.4, split=2.2, memory=0.3, fetch=0.02, latency=1.1)
WEIGHTS = sorted({shape.problem[1:3] for shape in from_suite("fit")})
UNSEEN = [Problem(16, n, k) for n, k in ((512, 4096), (2880, 2880), (5120, 13824), (32000, 4096))]


@functools.cache
def candidates(problem):
    return list(dict.fromkeys(registry.search_space(call_on(CARD, problem))))


def true_us(problem, solution, torch_launch=12):
    costs = OURS._replace(launch=torch_launch, memory=0.22) if solution == TORCH else OURS
    return microseconds(work_of(problem, CARD, solution.kernel, dict(solution.params)), costs)


def tune(weights=WEIGHTS, torch_launch=12, card=CARD):
    noise = random.Random(0)
    for problem in (Problem(16, *each) for each in weights):
        tried = TORCH, Solution("hipblaslt"), *candidates(problem)
        times = [(each, true_us(problem, each, torch_launch) * math.exp(noise.gauss(0, 0.01))) for each in tried]
        measurements.keep(Row(card, problem, TORCH), times, 5300)


def test_the_regression_finds_known_costs_despite_a_disturbed_run():
    pairs = [(problem, each) for problem in (Problem(16, *each) for each in WEIGHTS) for each in candidates(problem)]
    works = [work_of(problem, CARD, each.kernel, dict(each.params)) for problem, each in pairs]
    samples = [Sample(work, microseconds(work, OURS) * (1 if at % 50 else 3), 1) for at, work in enumerate(works)]
    found = fitted(samples, Costs(), 1)
    assert all(microseconds(work, found) == pytest.approx(microseconds(work, OURS), rel=0.03) for work in works)


def test_an_amd_card_leaves_torch_only_after_a_fit_and_where_it_gains(command):
    calls = [call_on(CARD, problem) for problem in UNSEEN]
    tune()
    assert not any(map(backends_for, calls))
    status, out, err = command("fit")
    assert status == 0 and "16-bit" in out, err
    assert [backends_for(call) for call in calls] == [("triton",), ("triton",), (), ()]
    for call in calls:
        best = min(true_us(call.problem, each) for each in candidates(call.problem))
        assert true_us(call.problem, next(registry.defaults(call))) < 1.05 * best
    for other in (call_on(CARD, Problem(17, 512, 4096)), call_on(CARD._replace(arch="gfx950"), UNSEEN[0])):
        assert not backends_for(other) and not choice.ranked(other)
    (path,) = sources.user_folder(FOLDER).iterdir()
    assert model_text(read_model(path)) == path.read_text()

    class Listing:
        name = "triton"

        def candidates(self, call):
            return candidates(call.problem)

    first, *others = Shortlisted(Listing(), {}).candidates(calls[0])
    assert first == candidates(UNSEEN[0])[0] and len(others) == 6
    assert true_us(UNSEEN[0], others[0]) < 1.03 * min(true_us(UNSEEN[0], each) for each in candidates(UNSEEN[0]))


def test_a_card_on_which_torch_always_wins_stays_on_torch(command):
    tune(torch_launch=0.5)
    assert command("fit")[0] == 0
    assert not any(backends_for(call_on(CARD, problem)) for problem in UNSEEN)


def test_a_model_goes_where_it_is_told_but_replaces_nothing_else(command, tmp_path):
    tune(WEIGHTS[:8])
    (tmp_path / "notes.json").write_text("{}")
    assert command("fit", "-o", "notes.json")[0] == 2 and (tmp_path / "notes.json").read_text() == "{}"
    assert command("fit", sources.user_folder("measurements"), "-o", "card.json")[0] == 0
    assert json.loads((tmp_path / "card.json").read_text())["peak_bw"] == 5300
    assert not sources.user_folder(FOLDER).exists()
    tune(WEIGHTS[:1], card=CARD._replace(name="another"))
    status, _, err = command("fit", "-o", "card.json")
    assert status == 2 and "takes one card" in err


def test_too_few_times_are_refused_with_the_cure(command):
    for weights, cause in ((0, "no times of"), (7, "too few times")):
        tune(WEIGHTS[:weights])
        status, _, err = command("fit")
        assert status == 2 and cause in err and "tune --suite fit" in err


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [(",5300\n", ",fast\n", ":2: column peak_bw is 'fast'"), (",304,", ",0,", ":2: column cu_num is 0"),
     (",16,64,", ",many,64,", ":2: column M is 'many'"), ("gfx,", "card,", "not a tuning table")],
)  # fmt: skip
def test_bad_measurements_are_named(command, old, new, cause):
    tune(WEIGHTS[:1])
    (path,) = sources.files_in(sources.user_folder("measurements"))
    path.write_text(path.read_text().replace(old, new, 1))
    status, _, err = command("fit")
    assert status == 2 and cause in err and str(path) in err


@pytest.mark.parametrize(("title", "cell"), [("peak_bw", '"5,300"'), ("PEAK_BW", "5.300"), ("Peak BW", "5300.0")])
def test_the_bandwidth_as_a_spreadsheet_saves_it(title, cell):
    tune(WEIGHTS[:1])
    (path,) = sources.files_in(sources.user_folder("measurements"))
    path.write_text(path.read_text().replace("peak_bw", title).replace(",5300\n", f",{cell}\n"))
    assert measurements.read([path])[CARD].bandwidth == 5300


@pytest.mark.parametrize("edit", [str.rstrip, lambda text: text.replace(",", ";"), lambda text: f"# Mine\n{text}"])
def test_new_times_spoil_no_edited_file(edit):
    tune(WEIGHTS[:1])
    (path,) = sources.files_in(sources.user_folder("measurements"))
    path.write_text(edited := edit(path.read_text()))
    tune(WEIGHTS[1:3])
    paths = sources.files_in(path.parent)
    assert len(paths) == 2 and paths[0].read_text() == edited and len(measurements.read(paths)[CARD].times) == 3


def test_rows_that_are_left_out_are_counted(command):
    tune(WEIGHTS[:1])
    (path,) = sources.files_in(sources.user_folder("measurements"))
    path.write_text(path.read_text().replace("split_k", "splitk", 2))
    assert "Rows left out of the fit: 2. The first is" in command("fit")[2]


def test_tuning_goes_on_where_its_times_cannot_be_kept(tmp_path):
    (tmp_path / "data").write_text("a file")
    tune(WEIGHTS[:1])
    assert (tmp_path / "data").read_text() == "a file"

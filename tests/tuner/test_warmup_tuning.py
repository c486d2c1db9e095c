"""`warmup(tune=True)`."""

import json
import subprocess
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from kinds import every_kind, prepared
from torch import nn

import aiter_gemm
from aiter_gemm import deep_gemm, tgemm
from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.device import Device, identify
from aiter_gemm.core.errors import TableWarning
from aiter_gemm.core.problem import MASKED, Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops.describe import call_of
from aiter_gemm.tables import sources
from aiter_gemm.tables.read import read_whole_table
from aiter_gemm.tables.rows import Row, Shape, Table
from aiter_gemm.tables.write import update_table
from aiter_gemm.testing.accuracy import same_bits
from aiter_gemm.tuner.tuning.destination import default_table
from aiter_gemm.tuner.tuning.search import Trial
from aiter_gemm.tuner.tuning.tune import BY_WARMUP
from aiter_gemm.tuner.warmup import caller, verdict
from aiter_gemm.tuner.warmup.shortlist import Shortlisted, Wins, best_few, wins_near
from faulty import Faulty
from support import CPU, GPU, call_on, checked_mm, inputs_for, operands_for, row_for, run_python, write_rows

SWAP = Solution("torch", "swap")
LONG = 600  # seconds, for a run that should end by itself


@pytest.fixture(autouse=True)
def nothing_tried(monkeypatch):
    monkeypatch.setattr(caller, "_tried", {})


@pytest.fixture
def requests(monkeypatch):
    """What the tuner is asked for, with a stand-in that gives each shape a row."""
    asked = []

    def run(request, folder, deadline):
        asked.append(request)
        rows = [row_for(shape.problem, Solution("torch"), request.place) for shape in request.shapes]
        update_table(request.table, Table("", rows))

    monkeypatch.setattr(caller, "_run_child", run)
    return asked


def sizes_in(request):
    return [shape.problem.m for shape in request.shapes]


def weights(n=32, k=64):
    return torch.randn(n, k).bfloat16()


def source_at(m, w):
    return tgemm.explain(w.new_zeros(m, w.shape[1]), w).source


def own_rows(place=CPU):
    return read_whole_table(default_table(identify(place))[0]).rows


@pytest.mark.parametrize(
    ("m", "tuned"),
    [
        (None, [1, 4, 8, 16, 32, 64, 128, 256]),
        (20, [1, 4, 8, 16, 20]),
        ([1, 3, 40, 48, 4096], [1, 3, 48, 4096]),
        (1000, [1, 4, 8, 16, 32, 64, 128, 256, 320, 400, 496, 608, 864, 992]),
    ],
)
def test_a_few_rows_serve_every_m_that_is_asked_for_and_are_not_tuned_twice(requests, m, tuned):
    tgemm.warmup(w := weights(), m=m, tune=True)
    assert sorted(sizes_in(requests[0])) == tuned
    assert {source_at(size, w) for size in (m if isinstance(m, list) else range(1, (m or 256) + 1))} <= {
        "exact", "neighbour"
    }  # fmt: skip
    state.reset()
    caller._tried.clear()
    tgemm.warmup(w, m=m, tune=True)
    assert len(requests) == 1


def test_only_a_usable_row_of_this_card_spares_a_shape(requests, tmp_path):
    rows = [
        row_for(Problem(1, 32, 64), SWAP),
        row_for(Problem(4, 32, 64), SWAP, name="another card"),
        row_for(Problem(8, 32, 64), Solution("torch", "retired")),
        row_for(Problem(16, 32, 64), Solution("asm")),
    ]
    aiter_gemm.load_tables(write_rows(tmp_path / "t.csv", *rows))
    with pytest.warns(TableWarning, match="retired"):
        tgemm.warmup(weights(), m=[1, 4, 8, 16], tune=True)
    assert sizes_in(requests[0]) == [4, 8, 16]


def test_rows_that_another_process_has_written_since_are_used(requests):
    w = weights()
    assert source_at(1, w) == "default"
    write_rows(default_table(identify(CPU))[0], row_for(Problem(1, 32, 64), SWAP))
    tgemm.warmup(w, m=1, tune=True)
    assert (requests, source_at(1, w)) == ([], "exact")


def test_a_model_is_tuned_in_one_run_with_its_commonest_layer_and_decoding_first(requests):
    model = nn.Sequential(nn.Linear(64, 32, bias=False), *(nn.Linear(32, 32) for _ in range(3)))
    aiter_gemm.patch(model, warmup=[1, 2048], tune=True, budget=30)
    (request,) = requests
    assert [(shape.problem.m, shape.problem.k, shape.problem.bias) for shape in request.shapes] == [
        (1, 32, True), (1, 64, False), (2048, 32, True), (2048, 64, False)
    ]  # fmt: skip
    aiter_gemm.patch(nn.Linear(8, 8), tune=True)
    assert max(sizes_in(requests[1])) == 256


@every_kind
def test_the_rows_are_those_that_each_product_looks_for(requests, kind):
    _, _, call = prepared(kind, CPU)
    call.func.warmup(*call.args, **call.keywords, m=[8], tune=True)
    assert call.func.explain(*call.args, **call.keywords).source == "exact" and len(requests[0].shapes) == 1


def test_groups_are_tuned_by_their_expected_size(requests):
    groups = operands_for(CPU, 20, 32, 64, op=MASKED, batch=2)
    function, arguments = deep_gemm.m_grouped_bf16_gemm_nt_masked, (groups.x, groups.w, groups.out, groups.layout)
    function.warmup(*arguments, 20, m=64, tune=True)
    assert {function.explain(*arguments, m).source for m in range(1, 65)} == {"exact", "neighbour"}
    assert len(requests[0].shapes) <= 3


def test_padded_weights_are_timed_as_they_lie(requests):
    tgemm.warmup(weights(32, 128)[:, :64], m=1, tune=True)
    assert requests[0].shapes[0].ldb == 128


def test_a_table_of_aiters_does_not_hide_the_new_rows(monkeypatch, tmp_path):
    device, w = identify(CPU), weights()
    lines = [f"{device.arch},{device.cu_num},{m},32,64,torch,0" for m in (1, 64)]
    (theirs := tmp_path / "theirs.csv").write_text("\n".join(["gfx,cu_num,M,N,K,libtype,solidx", *lines]))
    monkeypatch.setenv("AITER_CONFIG_GEMM_BF16", str(theirs))
    own = write_rows(default_table(device)[0], row_for(Problem(1, 32, 64), SWAP))
    assert [tgemm.explain(w.new_zeros(m, 64), w).row.file for m in (1, 64)] == [str(own), str(theirs)]
    monkeypatch.setenv("AITER_GEMM_TABLES", str(theirs))
    state.reset()
    assert tgemm.explain(w[:1], w).row.file == str(theirs)


def test_new_rows_go_where_tune_writes_and_leave_the_order_of_tables(requests, monkeypatch, tmp_path):
    named = write_rows(tmp_path / "named.csv", row_for(Problem(1, 32, 64), Solution("torch")))
    monkeypatch.setenv("AITER_CONFIG_GEMM_BF16", str(named))
    aiter_gemm.load_tables(write_rows(tmp_path / "first.csv", row_for(Problem(1, 32, 64), SWAP)))
    tgemm.warmup(w := weights(), m=4, tune=True)
    assert tgemm.explain(w[:1], w).solution == SWAP and tgemm.explain(w[:4], w).row.file == str(named)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"tune": 30}, TypeError, "tune is 30"),
        ({"budget": 30}, ValueError, "but tune is False"),
        *(({"tune": True, "budget": each}, ValueError, "seconds") for each in (0, -1, "5m", float("nan"), True)),
    ],
)
def test_bad_arguments(keywords, error, message):
    with pytest.raises(error, match=message):
        tgemm.warmup(weights(), **keywords)
    with pytest.raises(error, match=message):
        aiter_gemm.patch(nn.Linear(8, 8), **keywords)


def test_a_table_that_cannot_be_written_is_found_out_first(requests, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "file"))
    with pytest.raises(ValueError, match="cannot create its folder"):
        tgemm.warmup(weights(), m=1, tune=True)
    assert not requests


def test_weights_without_data_are_not_tuned(requests):
    for w in (weights().to("meta"), weights(0, 64), weights(32, 0)):
        tgemm.warmup(w, m=1, tune=True)
    assert not requests


def test_a_tuner_that_fails_is_a_warning(monkeypatch):
    monkeypatch.setattr(caller, "_BOOTSTRAP", "raise SystemExit('no luck')")
    with pytest.warns(TableWarning, match=r"stopped early \(no luck\)"):
        tgemm.warmup(weights(), m=1, tune=True)
    checked_mm(*inputs_for(CPU, 1, 32, 64))


def test_the_budget_ends_a_tuner_that_hangs_and_is_spent_only_once(monkeypatch, capsys):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    monkeypatch.setattr(caller, "_BOOTSTRAP", "import time; time.sleep(3600)")
    for budget in (0.2, 0.2, 0.3):
        tgemm.warmup(weights(), m=1, tune=True, budget=budget)
    assert [each.returncode for each in started] == [-9, -9]
    assert "new rows for 0 of 1 shape " in capsys.readouterr().err


def test_bad_candidates_cost_nothing_and_the_caller_is_undisturbed(place, monkeypatch, tmp_path, caplog):
    monkeypatch.setitem(BACKENDS, "faulty", Faulty("crashes", "skips_the_last_row"))
    monkeypatch.setenv("AITER_GEMM_RECORD", str(tmp_path / "recorded"))
    inputs = inputs_for(place, 4, 192, 256, "fp32")

    def everything():
        generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if place.type == "cuda" else [])]
        return [*generators, inputs.inp.clone(), inputs.weights.clone()]

    before = everything()
    with caplog.at_level("DEBUG", "aiter_gemm"):
        tgemm.mm.warmup(*inputs, m=[4], tune=True, budget=LONG)
    assert all(map(same_bits, before, everything())) and not sources.files_in(tmp_path / "recorded")
    assert "faulty crashes (crashed" in caplog.text and "faulty skips_the_last_row (wrong" in caplog.text
    (row,) = own_rows(place)
    assert row.solution.backend != "faulty" and row.evidence.err <= 1 and row.extras == (BY_WARMUP,)
    assert (tgemm.explain(*inputs).source, tgemm.explain(*inputs).solution) == ("exact", row.solution)
    checked_mm(*inputs)


RANKS = """
import json, multiprocessing, os, sys, torch
from aiter_gemm import tgemm

def rank():
    w = torch.ones(192, 256, device=sys.argv[1]).bfloat16()
    tgemm.warmup(w, m=1)
    was_imported = "aiter_gemm.tuner" in sys.modules
    tgemm.warmup(w, m=4, tune=True, budget=600)
    routes = [tgemm.explain(w[:m], w) for m in (1, 3, 4)]
    os.write(1, json.dumps([was_imported, *(f"{each.source}: {each.solution}" for each in routes)]).encode() + b"\\n")

ranks = [multiprocessing.get_context("fork").Process(target=rank, daemon=True) for _ in range(2)]
for step in ("start", "join"):
    for each in ranks:
        getattr(each, step)()
print("and again", file=sys.stderr, flush=True)
rank()
"""


def test_daemonic_ranks_of_a_script_with_no_guard_share_one_tuning(place, tmp_path):
    (script := tmp_path / "serve.py").write_text(RANKS)
    done = run_python(script, place.type, AITER_GEMM_LOG="1")
    first, *others = map(json.loads, done.stdout.splitlines())
    assert done.returncode == 0 and others == [first, first], done.stderr
    assert [str(each).partition(":")[0] for each in first] == ["False", "exact", "neighbour", "exact"]
    assert done.stderr.count("Warm-up: ") == 2 and "tuning" not in done.stderr.partition("and again")[2]
    assert [row.problem.m for row in own_rows(place)] == [1, 4]


def test_the_whole_search_replaces_a_row_of_the_warm_up(command, tmp_path):
    row = row_for(Problem(4, 32, 64), SWAP)._replace(extras=(BY_WARMUP,))
    update_table(default_table(identify(CPU))[0], Table("", [row], extra_columns=BY_WARMUP[:1]))
    Path("in.csv").write_text("M,N,K\n4,32,64\n")
    messages = [command("tune", "-i", "in.csv", "--device", "cpu")[2] for _ in range(2)]
    assert ["already in" in each for each in messages] == [False, True]
    assert [(row.evidence.us > 0, row.extras) for row in own_rows()] == [(True, ())]


def ours(kernel, number, **more):
    return Solution.of("triton", kernel, stages=number, **more)


def test_kernels_take_turns_after_the_default_and_past_winners():
    offered = [ours(kernel, number) for kernel in ("gemv", "split_k") for number in range(9)]
    few, many = Problem(4, 512, 512), Problem(400, 512, 512)
    assert Counter(each.kernel for each in best_few(offered, few, Wins())[1:]) == {"split_k": 4, "gemv": 2}
    assert set(best_few(offered, many, Wins())) == {*offered[:4], *offered[9:12]}
    card = Device("gfx950", 256, "")
    rows = [
        Row(card, few._replace(m=8, k=4096), ours("split_k", 8, split=4)),
        Row(card, many, ours("split_k", 7)),
        Row(card._replace(arch="gfx942"), few, ours("split_k", 6)),
    ]
    assert best_few(offered, few, wins_near(few, card, rows))[:3] == [offered[0], offered[-1], offered[1]]


def test_of_a_library_the_first_few_are_tried():
    backend, call = Faulty(*"abcdefg"), call_of(operands_for(CPU, 4, 8, 16))
    assert [each.kernel for each in Shortlisted(backend, {}).candidates(call)] == [*"abcd"]


@pytest.mark.triton
@pytest.mark.parametrize("card", [Device("gfx942", 304, ""), Device("gfx950", 256, "")], ids=lambda card: card.arch)
def test_only_the_shortlist_is_compiled_and_it_starts_with_the_default(card, monkeypatch):
    # An interpreted kernel has no binary, so its launch stands for one.
    monkeypatch.setattr("aiter_gemm.kernels.launching.compiler.binary_of", lambda launch, device: id(launch))
    backend, call = BACKENDS["triton"], call_on(card, Problem(16, 4096, 4096))._replace(place=GPU)
    shortlist = Shortlisted(backend, {}).candidates(call)
    assert len(shortlist) == 7 < len(backend.candidates(call)) and shortlist[0] == backend.default(call)
    assert list(Shortlisted(backend, {}).builds(call)) == shortlist


@pytest.mark.gpu
def test_tuning_is_refused_during_a_capture(requests):
    w, graph = weights().to(GPU), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), pytest.raises(RuntimeError, match="being captured"):
        tgemm.warmup(w, m=1, tune=True)
    assert not requests


def test_the_shapes_are_worked_out_once(requests, monkeypatch):
    calls, missing = [], caller.missing
    monkeypatch.setattr(caller, "missing", lambda *arguments: calls.append(1) or missing(*arguments))
    tgemm.warmup(weights(), m=1, tune=True)
    assert len(calls) == len(requests) == 1


@pytest.mark.parametrize(
    ("defaults", "kept"), [([9, 14] * 8, SWAP), ([11] * 16, Solution("torch"))], ids=["busy", "idle"]
)
def test_torch_replaces_the_default_only_if_it_wins_beyond_noise(monkeypatch, defaults, kept):
    shape, time = Shape(Problem(4, 32, 64)), verdict.timer_for
    events = [Trial(SWAP, "ok", us=10, err=0.5), row_for(shape.problem, Solution("torch"))]

    def timer_for(*arguments):
        return SimpleNamespace(load=time(*arguments).load, race=lambda sides, rounds: [defaults, [10] * rounds])

    monkeypatch.setattr(verdict, "search", lambda *arguments: events)
    monkeypatch.setattr(verdict, "by_default", lambda call: SimpleNamespace(solution=SWAP))
    monkeypatch.setattr(verdict, "timer_for", timer_for)
    rows = [each for each in verdict.search_keeping_default(shape, CPU, [], {}) if isinstance(each, Row)]
    assert [row.solution for row in rows] == [kept]

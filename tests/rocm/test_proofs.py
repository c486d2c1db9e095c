"""No row may end a server. The mishaps here are real ones: they abort, exit or hang whichever process meets them."""

import ctypes
import os
import signal
import sys
import time

import pytest
import torch
from tried_on_nvidia import Tried

import aiter_gemm
from aiter_gemm import tgemm
from aiter_gemm.backends import BACKENDS
from aiter_gemm.backends.vendor.proofs import admission, child, trial
from aiter_gemm.backends.vendor.proofs.product import with_rows
from aiter_gemm.backends.vendor.proofs.verdicts import key_of
from aiter_gemm.core.errors import Declined, TableWarning
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import select, state
from aiter_gemm.tables.index import Index
from aiter_gemm.tables.rows import Shape, Table
from aiter_gemm.testing.products import call_for
from aiter_gemm.tuner.doctor import checkup
from aiter_gemm.tuner.table_tools import check
from support import CPU, GPU, IS_NVIDIA, checked, checked_mm, inputs_for, mm_call, operands_for, row_for, write_rows

PROBLEM = Problem(16, 64, 256)
SPAWN = child._spawn
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
one_card = pytest.mark.parametrize("gpu", [("gfx942", 304)], indirect=True, ids=["gfx942"])
both = pytest.mark.parametrize("name", ["hipblaslt", "rocblas"])
KINDS = [
    Problem(300, 272, 64, bias=True),
    Problem(40, 256, 64, "fp16", "fp16", "fp32", a_major="mn", b_major="mn", accumulate=True),
    Problem(24, 64, 64, batch=5, b_major="mn", accumulate=True),
    Problem(24, 64, 128, "fp8", "fp8", bias=True, scale="tensor", preshuffled=True),
    Problem(260, 272, 64, "fp8", "fp8", scale="row"),
]


def aborts(result):
    os.write(2, b"Memory access fault by GPU node-2\n")
    os.abort()


def exits(result):
    os._exit(1)


def hangs(result):
    time.sleep(100)


def fails(result):
    raise OSError


def spoils_one_element(result):
    result[0, -1, -1] += 64


def overruns(result):
    ctypes.memset(result.data_ptr() + result.nbytes, 0, 2)


def plain(m=16):
    return inputs_for(CPU, m, *PROBLEM[1:3])


def served(tmp_path, name, problem=PROBLEM, at=-1):
    """A row with the running version, as the tuner would write it."""
    row = row_for(problem, BACKENDS[name].candidates(call_for(Shape(problem), CPU))[at])
    aiter_gemm.load_tables(write_rows(tmp_path / "table.csv", row))
    return row


def befall(gpu, row, mishap, m=None):
    def at_that_size(result):
        if m in (None, result.shape[-1]):
            mishap(result)

    gpu.loaded[BACKENDS[row.solution.backend].stem].mishaps[dict(row.solution.params)["solidx"]] = at_that_size


def restart(tmp_path):
    """Forgets all that is not on disk."""
    child.stop()
    admission._verdicts.clear()
    admission._obstacles.clear()
    state.reset()
    aiter_gemm.load_tables(tmp_path / "table.csv")


def verdict_files(tmp_path):
    return list((tmp_path / "data/aiter_gemm/trials").glob("*"))


def backends_at(*sizes):
    for m in sizes:
        checked_mm(*plain(m))
    return [tgemm.explain(*plain(m)).backend for m in sizes]


@one_card
@both
@pytest.mark.parametrize("m", [16, 13], ids=["at its own M", "at an M that borrows it"])
@pytest.mark.parametrize(
    ("mishap", "words"),
    [
        (aborts, "ended its process .Aborted: Memory access fault"), (exits, "exit status 1"), (hangs, "hung for"),
        (fails, "failed with status 6"), (spoils_one_element, "gave a wrong result"), (overruns, "wrote outside"),
    ],
)  # fmt: skip
def test_a_bad_row_is_retired_for_good_with_one_warning(gpu, monkeypatch, tmp_path, name, m, mishap, words):
    if mishap is hangs:  # Only the wait that follows the fatal step is cut short.
        receive, last = child._Child.receive, [None]

        def impatiently(self, seconds):
            last[0] = receive(self, 0.05 if last[0] == trial.Step(m, trial.TRYING) else seconds)
            return last[0]

        monkeypatch.setattr(child._Child, "receive", impatiently)
    befall(gpu, served(tmp_path, name), mishap, m)
    for _ in range(2):
        with pytest.warns(TableWarning, match=f"table.csv:2: in a trial of {m}x64x256 .*{words}.*retired") as warned:
            assert backends_at(16, 13, 2) == ["torch"] * 3
        assert [each.category for each in warned].count(TableWarning) == gpu.children == 1
        restart(tmp_path)
    assert not check([tmp_path / "table.csv"], CPU)


@one_card
@both
def test_one_trial_serves_every_borrower_and_every_later_process(gpu, tmp_path, name):
    served(tmp_path, name)
    for sizes in ([5], range(1, 17)):
        assert set(backends_at(*sizes)) == {name}
        restart(tmp_path)
    assert gpu.children == 1


@pytest.mark.parametrize("size", [1, 2, 16, 17, 256, 300, 512, 600])
def test_the_sizes_tried_are_those_that_can_find_the_row(size):
    row = row_for(PROBLEM._replace(m=size), Solution("torch"))
    index = Index([Table("", [row])])
    finders = {m for m in range(1, 2 * size + 20) if any(index.lookup(row.device, PROBLEM._replace(m=m)))}
    for m in (min(finders), max(finders)):
        assert sorted([m, *select._sizes_served(row, call_for(Shape(PROBLEM._replace(m=m)), CPU))]) == sorted(finders)


@pytest.mark.parametrize("problem", KINDS, ids=str)
@pytest.mark.parametrize("m", [8, 48])
def test_a_borrowers_call_is_foreseen_exactly(problem, m):
    call, other = (call_for(Shape(each.on("gfx942")), CPU) for each in (problem, problem._replace(m=m)))
    assert key_of(with_rows(call, m)) == key_of(other) != key_of(call)


@pytest.mark.parametrize("problem", KINDS, ids=str)
@pytest.mark.parametrize("is_right", [True, False])
def test_every_kind_of_call_can_be_tried(gpu, monkeypatch, tmp_path, problem, is_right):
    monkeypatch.setattr(trial, "SECONDS", 0)
    row = served(tmp_path, "hipblaslt", problem := problem.on(gpu.arch))
    befall(gpu, row, (lambda result: None) if is_right else lambda result: result[-1, -1, -1].add_(4096), problem.m)
    assert check([tmp_path / "table.csv"], CPU) == is_right


@one_card
def test_factors_and_shared_or_interleaved_batches_can_be_tried(gpu, tmp_path):
    operands = operands_for(CPU, 8, 64, 64, batch=5, accumulate=True)
    row = served(tmp_path, "hipblaslt", Problem(8, 64, 64, batch=5, accumulate=True))
    for x in (operands.x[:1].expand(5, -1, -1), operands.x.transpose(0, 1).contiguous().transpose(0, 1)):
        checked(operands._replace(x=x, alpha=0.5, beta=3.0), served_by=row.solution)


@one_card
def test_what_no_trial_has_reached_is_tried_before_it_is_launched(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(trial, "SECONDS", 0)
    befall(gpu, served(tmp_path, "hipblaslt"), aborts, 13)
    assert backends_at(16, 12) == ["hipblaslt"] * 2 and gpu.children == 1
    with pytest.warns(TableWarning, match="retired"):
        assert backends_at(13) == ["torch"]
    assert gpu.children == 2  # A child that has run other things is not believed.


@one_card
def test_other_strides_need_their_own_trial(gpu, tmp_path):
    row = served(tmp_path, "hipblaslt")
    befall(gpu, row, lambda result: result.stride(-1) == 64 or aborts(result))
    assert backends_at(16) == ["hipblaslt"]
    with pytest.warns(TableWarning, match="retired"):
        tgemm.mm(*plain(), out=torch.empty(16, 80, dtype=torch.bfloat16)[:, :64])


@one_card
def test_a_size_that_the_library_declines_leaves_the_row_to_the_others(gpu, tmp_path):
    gpu.lt.kernels[2] = gpu.lt.kernels[2]._replace(min_m=8)
    served(tmp_path, "hipblaslt")
    for _ in range(2):
        with pytest.warns(TableWarning, match="does not support this call"):
            assert backends_at(4, 8, 16) == ["torch", "hipblaslt", "hipblaslt"]
        restart(tmp_path)
    assert gpu.children == 1


@one_card
@pytest.mark.parametrize("change", ["row", "version", "kernel files", "card"])
def test_a_verdict_holds_only_for_that_solution_build_and_card(gpu, monkeypatch, tmp_path, change):
    row = served(tmp_path, "hipblaslt")
    assert backends_at(16) == ["hipblaslt"]
    restart(tmp_path)
    if change == "row":
        row = served(tmp_path, "hipblaslt", at=1)
    elif change == "version":
        gpu.lt.version += 1
    elif change == "kernel files":
        monkeypatch.setenv("HIPBLASLT_TENSILE_LIBPATH", str(tmp_path))
    else:
        monkeypatch.setattr("aiter_gemm.core.device._cpu_name", lambda: "Sibling")
        gpu.forget()
    befall(gpu, row, aborts)
    with pytest.warns(TableWarning, match="retired"):
        assert backends_at(16) == ["torch"]


@one_card
def test_an_index_that_crashes_when_it_is_looked_up(gpu, monkeypatch, tmp_path):
    look_up = gpu.lt._fill
    monkeypatch.setattr(gpu.lt, "_fill", lambda vector, found: aborts(None) if found == [7] else look_up(vector, found))
    aiter_gemm.load_tables(write_rows(tmp_path / "table.csv", row_for(PROBLEM, Solution.of("hipblaslt", solidx=7))))
    with pytest.warns(TableWarning, match="hipblaslt 7 ended its process"):
        assert backends_at(16) == ["torch"]


@one_card
def test_a_row_cannot_start_a_library_whose_self_test_crashes(gpu, tmp_path):
    gpu.blas.mishaps[0] = aborts
    rows = (row_for(PROBLEM._replace(m=m), Solution.of("rocblas", solidx=-m)) for m in (16, 168))
    aiter_gemm.load_tables(write_rows(tmp_path / "table.csv", *rows))
    with pytest.warns(TableWarning, match="starting rocblas ended its process"):
        assert (backends_at(16, 168), gpu.children) == (["torch"] * 2, 1)


@one_card
def test_a_row_is_not_blamed_for_the_damage_of_the_one_before(gpu, tmp_path):
    first, second = BACKENDS["hipblaslt"].candidates(mm_call(*plain()))[1:]
    rows = row_for(PROBLEM, first), row_for(PROBLEM._replace(m=40), second)
    aiter_gemm.load_tables(write_rows(tmp_path / "table.csv", *rows))
    damaged = set()
    befall(gpu, rows[0], lambda result: damaged.add(os.getpid()))
    server = os.getpid()
    befall(gpu, rows[1], lambda result: os.getpid() in damaged - {server} and aborts(result))
    assert backends_at(16, 40) == ["hipblaslt"] * 2


@one_card
@pytest.mark.parametrize(
    "text", [b"", b"\xff\x00{", b"[1]\n3\nnull", b'{"outcome": "passed", "reason": "", "calls": 5}']
)
def test_a_damaged_file_costs_one_more_trial(gpu, tmp_path, text):
    served(tmp_path, "hipblaslt")
    backends_at(16)
    (path,) = verdict_files(tmp_path)
    path.write_bytes(text)
    for _ in range(2):
        restart(tmp_path)
        assert (backends_at(16), gpu.children) == (["hipblaslt"], 2)


@one_card
def test_rows_serve_where_verdicts_cannot_be_kept(gpu, tmp_path):
    (tmp_path / "data/aiter_gemm").mkdir(parents=True)
    (tmp_path / "data/aiter_gemm/trials").touch()
    served(tmp_path, "hipblaslt")
    with pytest.warns(TableWarning, match="cannot keep the verdicts"):
        assert (backends_at(16, 9), gpu.children) == (["hipblaslt"] * 2, 1)


@one_card
@pytest.mark.parametrize("obstacle", ["memory", "killed", "no python"])
def test_what_is_not_the_rows_fault_leaves_no_verdict(gpu, monkeypatch, tmp_path, obstacle):
    row = served(tmp_path, "hipblaslt")
    with monkeypatch.context() as patch:
        if obstacle == "memory":
            patch.setattr(gpu, "free_bytes", 1 << 20)
        elif obstacle == "killed":
            befall(gpu, row, lambda result: os.kill(os.getpid(), signal.SIGKILL))
        else:
            patch.setattr(child, "_spawn", SPAWN)
            patch.setattr(sys, "executable", str(tmp_path / "absent"))
        with pytest.warns(TableWarning, match="cannot be tried in a child process") as warned:
            assert backends_at(16, 9) == ["torch"] * 2
    assert [each.category for each in warned].count(TableWarning) == 1
    assert gpu.children <= 1 and not verdict_files(tmp_path)
    gpu.lt.mishaps.clear()
    restart(tmp_path)
    assert backends_at(16) == ["hipblaslt"]


@one_card
def test_an_idle_child_ends_and_the_next_trial_starts_another(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(child, "_IDLE_SECONDS", 0)
    monkeypatch.setattr(trial, "SECONDS", 0)
    served(tmp_path, "hipblaslt")
    backends_at(16)
    assert child._child.process.wait(60) == 0
    assert (backends_at(9), gpu.children) == (["hipblaslt"], 2)


@one_card
def test_a_process_that_may_crash_proves_a_row_by_itself(gpu, tmp_path):
    select.prove_here(served(tmp_path, "hipblaslt"), mm_call(*plain()))
    restart(tmp_path)
    assert (backends_at(16, 1), gpu.children) == (["hipblaslt"] * 2, 0)
    befall(gpu, row := served(tmp_path, "rocblas"), spoils_one_element, 3)
    with pytest.raises(Declined, match="wrong result"):
        select.prove_here(row, mm_call(*plain()))


@one_card
def test_the_doctor_survives_a_bad_row(gpu, tmp_path):
    befall(gpu, row := served(tmp_path, "hipblaslt"), aborts)
    (finding,) = filter(None, checkup.count_rows([row], CPU))
    assert finding.detail.startswith("1 unusable")


@one_card
def test_a_new_interpreter_holds_the_trial_and_leaves_the_servers_log_alone(gpu, monkeypatch, tmp_path):
    opening = (
        "import os, pathlib, pretend, pytest; assert 'HIPBLASLT_LOG_FILE' not in os.environ; print('noise'); "
        f"gpu = pretend.Gpu(pytest.MonkeyPatch(), 'gfx942', 304, pathlib.Path({str(tmp_path)!r})); "
        "gpu.lt.mishaps[1] = lambda result: os.abort(); "
    )
    monkeypatch.setenv("HIPBLASLT_LOG_FILE", str(tmp_path / "log"))
    monkeypatch.setattr(child, "_PROGRAM", child._PROGRAM.replace("it.serve", opening + "it.serve"))
    monkeypatch.setattr(child, "_spawn", SPAWN)
    served(tmp_path, "hipblaslt")
    assert backends_at(16, 3) == ["hipblaslt"] * 2
    child.stop()
    served(tmp_path, "hipblaslt", at=1)
    with pytest.warns(TableWarning, match="hipblaslt 1 ended its process .Aborted"):
        assert backends_at(16) == ["torch"]


@pytest.mark.gpu
@pytest.mark.skipif(not IS_NVIDIA, reason="on AMD, every row's test holds a trial")
def test_a_child_holds_trials_on_a_real_card():
    problems = [
        Problem(300, 7168, 2048, bias=True),
        Problem(48, 512, 256, "fp16", "fp16", "fp32", b_major="mn", batch=5, accumulate=True),
        Problem(64, 512, 128, "e4m3fn", "e4m3fn", scale="tensor"),
    ]
    backend = Tried()
    try:
        for problem in problems:
            call, sizes = call_for(Shape(problem), GPU), [problem.m, problem.m - 8]
            steps = child.in_child(trial.Trial(backend, backend.build_on(GPU), call, backend.default(call), sizes))
            assert steps[:2] == [trial.Step(problem.m, trial.TRYING), trial.Step(problem.m, trial.PASSED)], steps
            assert steps[-1].outcome in (trial.PASSED, trial.DECLINED), steps
    finally:
        child.stop()

import errno
import signal
import threading

import pytest
import torch

import aiter_gemm
from aiter_gemm import record, shuffle_weight, tgemm
from aiter_gemm.core.errors import TableWarning
from aiter_gemm.core.problem import Problem
from aiter_gemm.dispatch import recording, state
from aiter_gemm.tables import sources
from aiter_gemm.tables.rows import Shape
from aiter_gemm.tuner.shapes import distinct, from_files
from support import CPU, ROOT, assert_right, inputs_for, run_python

SETUP = """
import multiprocessing, os, pathlib, signal, sys, time, torch
from aiter_gemm import tgemm
w = torch.ones(32, 64).bfloat16()
def call(m, times=1):
    for _ in range(times):
        tgemm.mm(torch.ones(m, 64).bfloat16(), w)
"""


def calls_by_m(folder):
    return {shape.problem.m: shape.calls for shape in distinct(from_files([folder]))}


def run(m, times=1):
    inputs = inputs_for(CPU, m, 32, 64)
    for _ in range(times):
        tgemm.mm(*inputs)


def test_calls_are_counted_while_the_recording_lasts(tmp_path):
    run(1, 5)  # Warm plans must be counted too.
    with record(tmp_path / "new/folder"):
        run(1, 7)
        run(2)
        run(0)
        tgemm.warmup(inputs_for(CPU, 1, 32, 64).weights, m=9)
        tgemm.explain(*inputs_for(CPU, 3, 32, 64))
    run(1, 5)
    assert calls_by_m(tmp_path / "new/folder") == {1: 7, 2: 1}


def test_the_whole_key_and_the_strides_are_kept(tmp_path, place):
    x, w, bias, *_ = inputs_for(place, 6, 32, 64, bias=True)
    padded = w.new_zeros(32, 128)[:, :64]
    with record(tmp_path):
        assert_right(
            tgemm.mm(x.view(2, 3, 64), shuffle_weight(w), bias, torch.float32),
            (x.view(2, 3, 64), w, bias, torch.float32),
        )
        tgemm.mm(x, padded)
        tgemm.mm(x[:1].expand(6, -1), w.t().contiguous().t())
    assert from_files([tmp_path]) == [
        Shape(Problem(6, 32, 64, outdtype="fp32", bias=True, preshuffled=True)),
        Shape(Problem(6, 32, 64), ldb=128),
        Shape(Problem(6, 32, 64, b_major="mn")),
    ]


def test_threads_lose_no_call(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "SAVE_SECONDS", 0.001)
    threads = [threading.Thread(target=lambda: [run(m, 50) for m in range(1, 9)]) for _ in range(8)]
    with record(tmp_path):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert calls_by_m(tmp_path) == dict.fromkeys(range(1, 9), 400)


def test_recordings_nest_and_add_up(tmp_path):
    with record(tmp_path / "outer"):
        with record(tmp_path / "inner"), record(tmp_path / "outer"):
            run(1, 2)
        run(1, 3)
    with pytest.raises(KeyError), record(tmp_path / "inner"):
        run(1, 10)
        raise KeyError
    assert (calls_by_m(tmp_path / "outer"), calls_by_m(tmp_path / "inner")) == ({1: 5}, {1: 12})


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_blocks_on_one_folder_may_end_in_any_order(tmp_path, first_to_end):
    blocks = [record(tmp_path), record(tmp_path)]
    for block in blocks:
        block.__enter__()
        run(1)
    blocks.pop(first_to_end).__exit__(None, None, None)
    assert calls_by_m(tmp_path) == {1: 2}
    run(1, 10)
    blocks.pop().__exit__(None, None, None)
    run(1, 100)
    assert calls_by_m(tmp_path) == {1: 12}


def test_saving_writes_only_the_counts_that_have_changed(tmp_path, monkeypatch):
    with record(tmp_path):
        run(1), run(2), run(3)
        (file,) = tmp_path.iterdir()
        before = file.read_text()
        monkeypatch.setattr(recording, "replace_file", None)
        run(2, 1000)
    assert calls_by_m(tmp_path) == {1: 1, 2: 1001, 3: 1}
    assert file.read_text().replace("1001", "   1") == before


@pytest.mark.parametrize("meddle", [lambda file: file.unlink(), lambda file: file.write_text("M,N,K\n")])
def test_a_file_that_is_deleted_or_edited_is_written_again(tmp_path, meddle):
    with record(tmp_path):
        run(1), run(2)
        meddle(*tmp_path.iterdir())
        run(2)
    assert calls_by_m(tmp_path) == {1: 1, 2: 2}


def test_compiled_calls_are_counted(tmp_path):
    compiled = torch.compile(lambda x, w: tgemm.mm(x, w), fullgraph=True, backend="aot_eager")
    with record(tmp_path):
        for _ in range(3):
            compiled(*inputs_for(CPU, 4, 32, 64)[:2])
    assert calls_by_m(tmp_path) == {4: 3}


def test_forked_ranks_share_a_folder_and_do_not_repeat_their_parents_calls(tmp_path):
    program = """
call(1, 3)
ranks = [multiprocessing.get_context("fork").Process(target=call, args=(m, 10)) for m in (1, 2, 2)]
[rank.start() for rank in ranks], [rank.join() for rank in ranks]
"""
    done = run_python("-c", SETUP + program, AITER_GEMM_RECORD=str(tmp_path), OMP_NUM_THREADS="1")
    assert calls_by_m(tmp_path) == {1: 13, 2: 20}, done.stderr
    assert len(sources.files_in(tmp_path)) == 4


def test_a_killed_server_leaves_every_shape_and_its_saved_counts(tmp_path):
    program = """
call(1, 77)
while not any(" 77\\n" in path.read_text() for path in pathlib.Path(sys.argv[1]).glob("*.csv")):
    time.sleep(0.05)
call(2), call(3)
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert run_python("-c", SETUP + program, tmp_path, AITER_GEMM_RECORD=str(tmp_path)).returncode == -signal.SIGKILL
    assert calls_by_m(tmp_path) == {1: 77, 2: 1, 3: 1}


def test_aiters_variable_records_in_the_users_folder_and_says_so(monkeypatch, capsys):
    monkeypatch.setenv("AITER_TUNE_GEMM", "0")
    run(1)
    assert not sources.user_folder("recordings").exists()
    monkeypatch.setenv("AITER_TUNE_GEMM", "1")
    state.reset()
    run(2, 3)
    state.reset()
    assert calls_by_m(sources.user_folder("recordings")) == {2: 3}
    assert capsys.readouterr().err.count(str(sources.user_folder("recordings"))) == 1


@pytest.mark.parametrize("folder", [aiter_gemm.__path__[0] + "/new", ROOT / "configs/tables"])
def test_nothing_is_recorded_inside_the_package(folder):
    with pytest.raises(ValueError, match="inside the package"), record(folder):
        run(1)


def test_a_folder_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AITER_GEMM_RECORD", str(tmp_path / "file"))
    with pytest.raises(ValueError, match=r"file: cannot create a folder .*AITER_GEMM_RECORD"):
        run(1)


def test_a_full_disk_costs_one_warning_and_no_count(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with record(tmp_path):
        with monkeypatch.context() as patch, pytest.warns(TableWarning, match="No space left") as warned:
            patch.setattr(recording, "replace_file", full)
            run(1, 2)
            run(2)
        run(1)
    assert (len(warned), calls_by_m(tmp_path)) == (1, {1: 3, 2: 1})


def test_a_row_that_does_not_fit_leaves_the_file_readable(tmp_path):
    program = """
import resource
call(1)
(file,) = pathlib.Path(sys.argv[1]).glob("*.csv")
resource.setrlimit(resource.RLIMIT_FSIZE, (file.stat().st_size + 20,) * 2)
call(2)
"""
    done = run_python("-B", "-c", SETUP + program, tmp_path, AITER_GEMM_RECORD=str(tmp_path))
    assert "cannot write the recording" in done.stderr and calls_by_m(tmp_path) == {1: 1}

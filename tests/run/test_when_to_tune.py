"""Where warm-up ends, what a start spends, and what the next one need not."""

import asyncio
import atexit
import os
import socket
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from aiter_gemm.core.errors import TableWarning
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import state, tally
from aiter_gemm.integrations.run import first_pass, session
from aiter_gemm.ops.linear import weight_of
from aiter_gemm.ops.shuffle import shuffle_weight
from aiter_gemm.tables.rows import Shape, Table
from aiter_gemm.tables.write import update_table
from aiter_gemm.tuner.launch.summary import summary
from aiter_gemm.tuner.tuning.search import Skipped, Trial
from aiter_gemm.tuner.warmup import caller, verdict
from aiter_gemm.tuner.warmup.claims import Claims
from support import CPU, GPU, row_for


@pytest.fixture
def new_start(monkeypatch, tmp_path):
    def start(budget=60):
        monkeypatch.setenv(tally.FOLDER_VARIABLE, str(tmp_path))
        monkeypatch.setenv(session.BUDGET_VARIABLE, str(budget))
        for name, value in {"_spent": 0, "_has_engine": False, "_is_serving": False, "_left": {}}.items():
            monkeypatch.setattr(session, name, value)
        monkeypatch.setattr(caller, "_tried", {})
        state.reset()

    start()
    return start


@pytest.fixture
def requests(monkeypatch, new_start):
    """What the tuner is asked for, with a stand-in that has time for only one shape."""
    asked = []

    def run(request, folder, deadline):
        asked.append([shape.problem[:3] for shape in request.shapes])
        update_table(request.table, Table("", [row_for(request.shapes[0].problem, Solution("torch"), request.place)]))

    monkeypatch.setattr(caller, "_run_child", run)
    return asked


@pytest.fixture
def at_exit(monkeypatch, requests):
    """Begins a first pass, and gives what it would run at exit."""
    for owner, name in (socket.socket, "listen"), (socket.socket, "accept"), (torch.cuda.CUDAGraph, "capture_begin"):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.delattr(sys, "last_value", raising=False)
    registered = []
    with monkeypatch.context() as patch:
        patch.setattr(atexit, "register", registered.append)
        first_pass.begin()
    yield registered[0]
    first_pass.stop()


def weights(n=32, k=64):
    return torch.randn(n, k).bfloat16()


def one_pass(model, rows):
    for w in model:
        if first_pass.is_on:
            first_pass.see(w.new_zeros(1, rows, w.shape[1]), w)


def test_the_first_pass_ends_when_a_weight_is_used_again_and_its_sizes_come_first(at_exit, requests):
    model = [weights(), weights(), weights(16, 32)]
    one_pass(model, 1024)
    assert not requests
    one_pass(model, 30)
    (shapes,) = requests
    assert set(shapes[:4]) == {(m, *w.shape) for m in (32, 1024) for w in model} and len(shapes) == 2 * 9
    one_pass([weights(8, 8)] * 2, 1)
    at_exit()
    assert len(requests) == 1


def test_weights_in_a_format_and_slices_of_one_tensor_are_met_too(at_exit, requests):
    model = [*weights(64).chunk(2), shuffle_weight(weights(48))]
    one_pass(model, 1)
    assert not requests
    one_pass(model, 1)
    assert {shape[1] for shape in requests[0]} == {32, 48}


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_single_pass_is_tuned_if_the_program_ends_well(at_exit, requests, monkeypatch, has_failed):
    one_pass([weights()], 1)
    if has_failed:
        monkeypatch.setattr(sys, "last_value", KeyboardInterrupt(), raising=False)
    at_exit()
    assert len(requests) == (not has_failed)


def test_a_server_is_tuned_before_it_listens(at_exit, requests):
    one_pass([weights()], 1)
    with socket.create_server(("127.0.0.1", 0)):
        assert len(requests) == 1


@pytest.mark.parametrize("runs_inside", [False, True])
def test_so_is_one_that_listens_in_an_event_loop_unless_the_model_ran_there(at_exit, requests, runs_inside):
    async def serve():
        if runs_inside:
            one_pass([weights()], 1)
        (await asyncio.start_server(print, "127.0.0.1", 0)).close()

    if not runs_inside:
        one_pass([weights()], 1)
    asyncio.run(serve())
    assert len(requests) == (not runs_inside)


def after_a_connection(work):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
    work()


def in_a_thread(work):
    (thread := threading.Thread(target=work)).start()
    thread.join()


def in_a_loop(work):
    async def handler():
        work()

    asyncio.run(handler())


@pytest.mark.parametrize("serve", [after_a_connection, in_a_thread, in_a_loop])
def test_nothing_is_tuned_while_requests_may_be_served(at_exit, requests, capsys, serve):
    serve(lambda: one_pass([weights()] * 2, 1))
    at_exit()
    assert not requests and "not tuning" in capsys.readouterr().err


def test_an_engine_decides_for_itself(at_exit, requests):
    session.engine_is_in_charge()
    one_pass([weights()] * 2, 1)
    assert not requests
    session.warm_up([weight_of(weights())], [1])
    session.serving()
    session.warm_up([weight_of(weights())], [64])
    assert requests == [[(1, 32, 64)]]


def test_without_the_option_nothing_is_tuned(requests, monkeypatch):
    monkeypatch.delenv(session.BUDGET_VARIABLE)
    session.warm_up([weight_of(weights())], [1])
    assert not requests and state.stats()["tables"]


def test_the_budget_is_for_the_whole_start_and_is_not_spent_again(requests, new_start, monkeypatch):
    def start(budget):
        new_start(budget)
        session.warm_up([weight_of(weights())], [1, 64, 256])
        monkeypatch.setattr(session, "_spent", budget)
        session.warm_up([weight_of(weights(16))], [1])

    for budget in (60, 60, 30, 61):
        start(budget)
    assert requests == [[(1, 32, 64), (64, 32, 64), (256, 32, 64)], [(64, 32, 64), (256, 32, 64)]]
    os.remove(next(name for name in state.stats()["tables"] if "configs" not in name))
    start(60)
    assert requests[2] == requests[0]


def test_a_table_that_cannot_be_written_does_not_stop_the_program(requests, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", os.devnull)
    with pytest.warns(TableWarning, match="not tuning"):
        session.warm_up([weight_of(weights())], [1])


def test_nor_does_any_other_fault_of_tuning(at_exit, monkeypatch):
    def missing(*arguments):
        raise torch.OutOfMemoryError("the card is full")

    monkeypatch.setattr(caller, "missing", missing)
    with pytest.warns(TableWarning, match="not tuning: OutOfMemoryError: the card is full"):
        one_pass([weights()] * 2, 1)


def test_a_default_that_found_the_card_full_is_not_hidden_by_a_row_for_torch(monkeypatch):
    shape, default = Shape(Problem(4, 32, 64)), Solution("torch", "swap")
    full = Trial(default, "failed", "OutOfMemoryError: CUDA out of memory.")
    monkeypatch.setattr(verdict, "search", lambda *arguments: [full, row_for(shape.problem, Solution("torch"))])
    monkeypatch.setattr(verdict, "by_default", lambda call: SimpleNamespace(solution=default))
    assert list(verdict.search_keeping_default(shape, CPU, [], {}))[-1] == Skipped("it cannot fit in memory")


def test_ranks_divide_the_shapes_and_take_over_from_one_that_dies(tmp_path):
    shapes, table = [Shape(Problem(m, 32, 64)) for m in (1, 2, 3, 4)], tmp_path / "table.csv"
    (ready, tell), (wait, release) = os.pipe(), os.pipe()
    if not (other := os.fork()):
        try:
            os.close(release)
            Claims(table).take(shapes, 2, set)
            os.write(tell, b".")
            os.read(wait, 1)
        finally:
            os._exit(0)
    os.close(tell)
    claims = Claims(table)
    try:
        assert os.read(ready, 1) and claims.take(shapes, 1, set) == ([shapes[2]], [*shapes[:2], shapes[3]])
    finally:
        for each in (release, ready, wait):
            os.close(each)
        os.waitpid(other, 0)
    assert claims.take(shapes[:2], 2, lambda: {shapes[0].problem}) == ([shapes[1]], [])


def test_the_summary_counts_each_layer_that_an_engine_leaves_once(new_start, tmp_path):
    for name in "aab":
        session.leave(name, "its kernel is faster")
    assert summary(tmp_path)[1:] == ["  2 layers left alone: its kernel is faster"]


@pytest.mark.gpu
def test_tuning_comes_before_a_capture_and_never_inside_one(at_exit, requests):
    w = weights().to(GPU)
    one_pass([w], 1)
    other = weight_of(w[:16])
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert len(requests) == 1
        session.tune([other], [1])
        w.add_(1)
    assert len(requests) == 1

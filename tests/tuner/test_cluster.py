"""`tune --ray`, on a real Ray cluster of two nodes that listens only on loopback."""

import contextlib
import os
import secrets
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from aiter_gemm.core.problem import Problem
from aiter_gemm.tables.read import read_whole_table
from aiter_gemm.tables.rows import Shape
from aiter_gemm.tuner.tuning.tune import tune
from faulty import Faulty
from support import HAS_GPU, ROOT

# Ray reads these as it is imported. Without the first, it would trade 127.0.0.1 for this machine's public address.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
ray = pytest.importorskip("ray")

from aiter_gemm.tuner.tuning import cluster  # noqa: E402

SHAPES = [Shape(Problem(m, 8, 16, "fp32", "fp32", "fp32")) for m in range(1, 7)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, what):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)


@pytest.fixture(scope="module")
def nodes():
    from ray.cluster_utils import Cluster

    with (
        TemporaryDirectory(ignore_cleanup_errors=True) as home,  # pytest's own is too long for a socket's name.
        socket.socket() as deaf,
        pytest.MonkeyPatch.context() as patch,
    ):
        # Even with statistics off, Ray asks the cloud providers' metadata services where it is unless it has this
        # file, and tells its makers' server that they are off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        deaf.bind(("127.0.0.1", 0))
        patch.setenv("RAY_USAGE_STATS_REPORT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("HOME", home)
        patch.setenv("RAY_TMPDIR", home)
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
        made = Cluster()
        try:
            made.add_node(node_ip_address="127.0.0.1", include_dashboard=False)
            yield made
        finally:
            made.shutdown()


@pytest.fixture
def address(nodes):
    assert nodes.address.startswith("127.0.0.1:")
    return nodes.address


@contextlib.contextmanager
def second_node(nodes, gpus=0):
    node = nodes.add_node(node_ip_address="127.0.0.1", num_gpus=gpus)
    try:
        yield node
    finally:
        if node in nodes.worker_nodes:
            nodes.remove_node(node)


@contextlib.contextmanager
def meanwhile(tmp_path, fault):
    """Gives a back end that stalls on all but the first two shapes, until those are saved and `fault` has struck."""
    table, saved = tmp_path / "t.csv", []

    def strike():
        try:
            wait_until(lambda: table.exists() and len(read_whole_table(table).rows) == 2, "two rows")
            wait_until((tmp_path / "go.waiting").exists, "a stalled shape")
            saved.extend(row[:5] for row in read_whole_table(table).rows)
            fault()
        finally:
            (tmp_path / "go").touch()

    thread = threading.Thread(target=strike, daemon=True)
    thread.start()
    yield Faulty(f"waits_for_{tmp_path / 'go'}")
    thread.join()
    assert len(saved) == 2 and saved == [row[:5] for row in read_whole_table(table).rows[:2]]


def test_a_worker_that_dies_is_replaced_and_costs_no_row(tmp_path, address, capsys):
    with cluster.connected(address, "cpu", 1, 60) as pool:
        pid = pool.ask(lambda place: os.getpid())
        with meanwhile(tmp_path, lambda: os.kill(pid, signal.SIGKILL)) as backend:
            assert tune(SHAPES, pool, [backend], tmp_path / "t.csv")
        assert tune(SHAPES, pool, [backend], tmp_path / "t.csv")
    messages = capsys.readouterr().err
    assert "Lost the worker on 127.0.0.1" in messages and "6 of 6 shapes are already in" in messages
    assert [row.problem for row in read_whole_table(tmp_path / "t.csv").rows] == [shape.problem for shape in SHAPES]


@pytest.mark.exhaustive
def test_a_candidate_that_crashes_costs_only_itself(tmp_path, address, capsys):
    with cluster.connected(address, "cpu", 1, 60) as pool:
        assert tune(SHAPES[:1], pool, [Faulty("crashes", "right")], tmp_path / "t.csv")
    messages = capsys.readouterr().err
    assert "rejected faulty crashes (crashed" in messages and "Lost" not in messages


@pytest.mark.exhaustive
def test_the_shapes_of_a_node_that_dies_go_to_the_other(tmp_path, nodes, address, capsys):
    with second_node(nodes) as node, cluster.connected(address, "cpu", None, 60) as pool:
        where = [
            slot.actor.ask.remote(lambda place: (ray.get_runtime_context().get_node_id(), os.getpid()))
            for slot in pool._slots
        ]
        pid = dict(ray.get(where))[node.node_id]

        def kill():
            os.kill(pid, signal.SIGSTOP)  # An actor would outlive its node for long enough to finish.
            nodes.remove_node(node, allow_graceful=False)
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

        assert pool.size == 2
        with meanwhile(tmp_path, kill) as backend:
            assert tune(SHAPES, pool, [backend], tmp_path / "t.csv")
    assert "Lost the worker on 127.0.0.1" in capsys.readouterr().err
    assert [row.problem for row in read_whole_table(tmp_path / "t.csv").rows] == [shape.problem for shape in SHAPES]


@pytest.mark.exhaustive
def test_a_limit_on_devices_takes_those_that_are_free(nodes, address):
    with second_node(nodes), cluster.connected(address, "cpu", 1, 1) as first:
        pools = first, cluster.Cluster("cpu", 1, 1)
        assert len({pool.ask(lambda place: ray.get_runtime_context().get_node_id()) for pool in pools}) == 2


def test_the_command_tunes_on_the_cluster(command, tmp_path, address):
    (tmp_path / "shapes.csv").write_text("M,N,K\n1,8,16\n")
    arguments = "tune", "-i", "shapes.csv", "-o", "t.csv", "--ray", address
    status, _, err = command(*arguments)
    assert status == 0, err
    assert [row.evidence.err <= 1 for row in read_whole_table(tmp_path / "t.csv").rows] == [True]
    assert "the cluster has no GPU" in command(*arguments, "--device", "cuda")[2]


@pytest.mark.exhaustive
@pytest.mark.skipif(HAS_GPU, reason="needs a machine without the GPUs that the node claims")
def test_gpus_that_torch_cannot_see_are_named(command, nodes, address):
    with second_node(nodes, gpus=2):
        status, _, err = command("tune", "--suite", "demo", "--ray", address)
    assert status == 2 and err.count("sees 0 GPUs") == 2 and "could not be used" in err


def test_a_bad_address_fails_at_once(command, monkeypatch):
    for arguments, message in (
        ([f"127.0.0.1:{free_port()}"], "no cluster answers there"),
        (["local"], "expected auto, HOST:PORT"),
        (["127.0.0.1:port"], "expected auto, HOST:PORT"),
        (["auto", "--compare"], "do not go with --ray"),
    ):
        status, _, err = command("tune", "--suite", "demo", "--ray", *arguments)
        assert status == 2 and message in err
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "pip install ray" in command("tune", "--suite", "demo", "--ray", "auto")[2]

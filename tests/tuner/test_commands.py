"""The commands, as a user runs them."""

import functools
import json
import os
import re
import signal
import subprocess
import sys

import pytest

from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.tables import sources
from aiter_gemm.tables.read import read_whole_table
from aiter_gemm.tables.rows import Evidence
from aiter_gemm.tuner.benchmark import bench
from support import LIBRARIES, child_environment, row_for, write_rows

# A shell's background jobs ignore it. This is bound now, because the `command` fixture replaces `signal.signal`.
HEED_CTRL_C = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)


def torch_row(m, kernel="fp32", **device_fields):
    return row_for(Problem(m, 32, 64), Solution("torch", kernel), **device_fields)


def test_tune_then_explain_check_and_bench(command, tmp_path, place):
    (tmp_path / "shapes.csv").write_text("M;N;K;dtype;bias\n4;64;512;bf16;TRUE\n16;32;256;fp8;FALSE\n")
    device = ("--device", place.type)
    libraries = () if place.type == "cpu" else ("--libtype", ",".join(LIBRARIES))
    status, out, err = command("tune", "-i", "shapes.csv", *device, *libraries)
    assert (status, "[2/2]" in err, "2 of 2 shapes" in out) == (0, True, True), err
    (table,) = sources.files_in(sources.user_folder())
    assert command("table", "check", table, *device)[0] == 0
    assert f"(neighbour, {table}:" in command("explain", 3, 64, 512, "--bias", *device)[1]

    before = table.read_bytes()
    assert "2 of 2 shapes are already in" in command("tune", "-i", table, *device)[2]
    assert table.read_bytes() == before

    status, out, _ = command("bench", "-i", "shapes.csv", "--json", "out/bench.json", *device)
    report = json.loads((tmp_path / "out/bench.json").read_text())
    results = report["suites"]["shapes.csv"]["results"]
    assert (status, [(each["source"], each["correct"]) for each in results]) == (0, [("exact", True)] * 2)
    assert all(each["ratio"] > 0 and each["floor_share"] > 0 for each in results)
    assert report["host"][0]["route"] == "torch"
    assert "Geometric mean" in out


def test_a_suite_with_many_values_of_m_is_summed_up_by_range(command, tmp_path, monkeypatch):
    monkeypatch.setattr("aiter_gemm.tuner.benchmark.bench._ROUNDS", 1)
    (tmp_path / "shapes.csv").write_text("M,N,K\n" + "".join(f"{m},32,64\n" for m in range(13, 22)))
    lines = [line.split() for line in command("bench", "-i", "shapes.csv", "--device", "cpu")[1].splitlines()]
    assert [" ".join(each[:-2]) for each in lines if "bf16," in each] == [
        "bf16, M up to 16 torch 4",
        "bf16, M 17 to 256 torch 5",
    ]


def test_gains_are_weighted_by_calls(command, tmp_path):
    rows = [torch_row(1)._replace(evidence=Evidence(10, 40)), torch_row(2)._replace(evidence=Evidence(10, 10))]
    write_rows(tmp_path / "t.csv", *rows)
    (tmp_path / "shapes.csv").write_text("M,N,K,calls\n1,32,64,1\n2,32,64,90\n2,32,64,9\n")
    out = command("tune", "-i", "shapes.csv", "-o", "t.csv", "--device", "cpu")[1]
    assert "Geometric mean 2.00x; 1.03x in total time" in out


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_tuning_resumes_after(command, tmp_path, stop, status):
    count = 40  # so that the run is still going even if this process stalls before it sends the signal
    (tmp_path / "shapes.csv").write_text("M,N,K\n" + "".join(f"{m},32,64\n" for m in range(1, count + 1)))
    arguments = ["tune", "-i", "shapes.csv", "-o", "t.csv", "--device", "cpu"]
    with subprocess.Popen(
        [sys.executable, "-m", "aiter_gemm.tuner", *arguments], cwd=tmp_path, env=child_environment(), text=True,
        stderr=subprocess.PIPE, start_new_session=True, preexec_fn=HEED_CTRL_C,
    ) as process:  # fmt: skip
        next(line for line in process.stderr if line.startswith(f"[1/{count}]"))
        # A terminal sends Ctrl-C to the whole group; a kill reaches the parent alone.
        (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
        # The pipe closes only when every worker has gone too.
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == status
    saved = read_whole_table(tmp_path / "t.csv").rows
    assert 1 <= len(saved) < count
    assert command(*arguments)[0] == 0
    rows = read_whole_table(tmp_path / "t.csv").rows
    assert (len(rows), rows[: len(saved)]) == (count, saved)


def test_no_row_is_saved_when_nothing_could_be_tried(command, tmp_path):
    (tmp_path / "shapes.csv").write_text("M,N,K,lda\n4,32,64,\n5,32,64,9000000000000000000\n")
    status, _, err = command("tune", "-i", "shapes.csv", "-o", "t.csv", "--libtype", "cublaslt", "--device", "cpu")
    assert "Skipped 4x32x64 bf16: cublaslt does not run on" in err
    assert "Skipped 5x32x64 bf16: it cannot fit in memory" in err
    assert (status, (tmp_path / "t.csv").exists()) == (1, False)


def test_deep_gemms_columns_appear_only_where_it_ran(command, tmp_path, monkeypatch):
    def with_peer(shape, place, measure=bench._measure):
        return measure(shape, place) | ({"deep_gemm_us": 7.0, "deep_gemm_ratio": 1.75} if shape.problem.m == 2 else {})

    monkeypatch.setattr(bench, "_measure", with_peer)
    (tmp_path / "a.csv").write_text("M,N,K\n1,32,64\n")
    (tmp_path / "b.csv").write_text("M,N,K\n1,32,64\n2,32,64\n")
    without, both = command("bench", "-i", "a.csv", "-i", "b.csv", "--device", "cpu")[1].split("b.csv on")
    assert "DeepGEMM" not in without and "DeepGEMM us" in both
    assert re.search(r"2x32x64 .* 7\.00 +1\.75x", both) and "Against DeepGEMM: 1.750x at M = 2." in both


def test_shapes(command, tmp_path):
    (tmp_path / "a.csv").write_text("k,n,m\n64,32,1\n64,32,1\n")
    write_rows(tmp_path / "b.csv", torch_row(2))
    assert command("shapes", "a.csv", "b.csv")[:2] == (
        0,
        "M,N,K,bias,dtype,outdtype,scaleAB,calls\n"
        "1,32,64,False,torch.bfloat16,torch.bfloat16,False,2\n"
        "2,32,64,False,torch.bfloat16,torch.bfloat16,False,1\n",
    )


def test_table_check_names_the_rows(command, tmp_path):
    rows = [
        torch_row(1),
        torch_row(2, "[bold]gone\x1b"),
        torch_row(1),
        torch_row(3, cu_num=999),
        torch_row(4, cu_num=999),
    ]
    path = write_rows(tmp_path / "t.csv", *rows, torch_row(5)._replace(solution=Solution("scaled_mm")))
    path.write_text(path.read_text() + "1,2\n")
    status, out, _ = command("table", "check", "t.csv", "--device", "cpu")
    assert status == 1
    for expected in (
        "3: stale: torch has no kernel '[bold]gone",
        "4: duplicate",
        "5-6: note: tuned for",
        "7: declined",
        "8: 2 cells",
    ):
        assert f"t.csv:{expected}" in out
    assert "\x1b" not in out


def test_table_merge(command, tmp_path):
    write_rows(tmp_path / "a.csv", torch_row(2, "swap"))
    write_rows(tmp_path / "b.csv", torch_row(2), torch_row(1), torch_row(2, arch="gfx942"))
    status, out, err = command("table", "merge", "a.csv", "b.csv")
    assert (status, "Merged 3 rows; 1 more" in err) == (0, True)
    assert command("table", "merge", "a.csv", "b.csv", "-o", "b.csv")[0] == 0
    assert (tmp_path / "b.csv").read_text() == out
    rows = read_whole_table(tmp_path / "b.csv").rows
    assert [row.solution.kernel for row in rows if row.device.arch != "gfx942"] == ["fp32", "swap"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune", "nothing to tune"),
        ("tune -i absent.csv", "absent.csv: no such file"),
        ("tune -i bad.csv", "bad.csv:2: column N is 'x'"),
        ("tune -i empty.csv", "no shapes found"),
        ("tune -i good.csv -o good.csv", "not a tuning table"),
        ("tune -i good.csv -o .", "directory"),
        ("tune -i good.csv -o good.csv/t.csv", "cannot create its folder"),
        ("tune -i good.csv --profile good.csv", "holds something else"),
        ("tune -i good.csv --libtype triton,cutlass", "--libtype names the back end 'cutlass'"),
        ("tune -i good.csv --device tpu", "--device is 'tpu'"),
        ("tune -i good.csv --device cuda:99", "sees"),
        ("tune -i good.csv --mp 0", "--mp"),
        ("bench --suite nope", "there is no suite 'nope'; expected one of aiter"),
        ("bench -i good.csv --json good.csv", "holds something else"),
        ("bench --table good.csv", "not a tuning table"),
        ("explain 1 1 1 --table bad_table.csv", "bad_table.csv:2: column M"),
        ("tune -i good.csv -o new.csv --profile new.csv", "this is the table"),
        ("explain 0 1 1", "M"),
        ("explain 1 1 1 --dtype fp64", "--dtype is 'fp64'"),
        ("explain 1 1 1 --dtype e5m2", "both operands are int8 or one of"),
        ("explain 1 8 100 --dtype fp16 --wdtype int4", "whose group divides K"),
        ("explain 1 1 1 --dtype fp8 --recipe 1x", "--recipe is '1x'"),
        ("table merge good.csv", "not a tuning table"),
        ("shapes", "nothing to list"),
    ],
)
def test_a_mistake_gives_a_message_and_status_2(command, tmp_path, arguments, message):
    for name, rows in (("good", "1,2,3\n"), ("bad", "1,x,3\n"), ("empty", "")):
        (tmp_path / f"{name}.csv").write_text(f"M,N,K\n{rows}")
    (tmp_path / "bad_table.csv").write_text("gfx,cu_num,M,N,K,libtype\nsm90,1,?,1,1,torch\n")
    status, out, err = command(*arguments.split())
    assert (status, out, message in err) == (2, "", True), err
    assert (tmp_path / "good.csv").read_text() == "M,N,K\n1,2,3\n"

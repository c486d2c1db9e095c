"""Which row serves a call, and what happens to the ones that cannot."""

import os
import threading

import pytest
import torch

import aiter_gemm
from aiter_gemm import tgemm
from aiter_gemm.core.device import Device, identify
from aiter_gemm.core.errors import TableWarning
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.tables import sources
from aiter_gemm.tables.rows import Evidence, Table
from aiter_gemm.tables.write import update_table
from support import CPU, checked_mm, inputs_for, row_for, run_python, write_rows


def row(m, kernel="fp32", **device_fields):
    return row_for(Problem(m, 32, 64), Solution("torch", kernel), **device_fields)


def explain(m, **fields):
    return tgemm.explain(*inputs_for(CPU, m, 32, 64, **fields))


@pytest.fixture
def load(tmp_path):
    def write_and_load(*rows, name="table.csv"):
        path = write_rows(tmp_path / name, *rows)
        aiter_gemm.load_tables(path)
        return path

    return write_and_load


def test_the_four_steps(load):
    path = load(row(16, name="another card"), row(32), row(100, name="another card"), row(64, "swap"))
    found = {m: (explain(m).source, explain(m).row) for m in (32, 16, 90, 300)}
    assert found == {
        32: ("exact", (str(path), 3)),
        16: ("neighbour", (str(path), 3)),  # This card's neighbour comes before another card's exact row.
        90: ("sibling", (str(path), 4)),
        300: ("default", None),
    }


@pytest.mark.parametrize(
    ("m", "served_by"),
    [
        (1, 16),
        (17, None),
        (64, 128),
        (129, 256),
        (257, None),
        (819, None),
        (820, 1024),
        (1050, 1200),
        (1300, 1200),
        (1400, None),
    ],
)
def test_neighbours_lie_upward_and_near(load, m, served_by):
    sizes = [16, 128, 256, 1024, 1200]
    load(*map(row, sizes))
    found = explain(m).row
    assert (found and sizes[found.line - 2]) == served_by


@pytest.mark.parametrize("card", [{}, {"name": "another card"}])
def test_a_call_below_a_rows_least_m_goes_quietly_to_the_default_rule(load, card):
    load(row(144, **card), name="earlier.csv")
    path = load(row(144, **card)._replace(min_m=129), row(192, **card), row(96, **card))
    rows = {m: explain(m).row for m in (144, 129, 128, 96)}
    assert rows == {144: (str(path), 2), 129: (str(path), 2), 128: None, 96: (str(path), 4)}
    assert explain(128).declined == (f"{path}:2: M is below the row's min_M of 129",)
    checked_mm(*inputs_for(CPU, 128, 32, 64))
    assert (list(aiter_gemm.stats()["sources"]), aiter_gemm.stats()["declined"]) == (["default"], 0)


def test_a_forced_back_end_ignores_the_least_m(load, monkeypatch):
    monkeypatch.setenv("AITER_GEMM_BACKEND", "torch")
    load(row(144)._replace(min_m=144))
    assert explain(129).solution.kernel == "fp32"


@pytest.mark.parametrize(
    "fields", [{"bias": True}, {"dtype": "fp16"}, {"outdtype": "fp32"}, {"scale": "tensor"}, {"b_major": "mn"}]
)
def test_the_rest_of_the_key_must_match(load, fields):
    load(row(16))
    assert explain(16, **fields).source == "default"


def test_a_row_for_this_card_comes_before_one_that_names_none(load):
    load(row(16, "swap", name=""), row(16), row(64, "swap", name=""))
    assert [(explain(m).source, explain(m).solution.kernel) for m in (16, 64)] == [("exact", "fp32"), ("exact", "swap")]


def test_another_architectures_rows_are_never_used(load):
    load(row(16, arch="gfx942"))
    assert explain(16).source == "default"


def test_the_order_of_tables(tmp_path, monkeypatch):
    shipped = tmp_path / "configs"
    monkeypatch.setattr(sources, "shipped_folder", lambda: shipped)
    paths = [tmp_path / "late.csv", tmp_path / "a.csv", tmp_path / "b.csv", tmp_path / "env.csv"]
    paths += [
        tmp_path / "folder/1.csv",
        tmp_path / "folder/2.csv",
        sources.user_folder() / "t.csv",
        shipped / "tables/t.csv",
    ]
    for rank, path in enumerate(paths):  # Each table has the rows of those before it, and one more.
        write_rows(path, *(row(m)._replace(evidence=Evidence(us=7 - rank)) for m in range(1, rank + 2)))
    monkeypatch.setenv("AITER_GEMM_TABLES", os.pathsep.join([str(paths[3]), "", str(tmp_path / "folder")]))
    aiter_gemm.load_tables(paths[1], paths[2])
    aiter_gemm.load_tables(paths[0])
    assert [explain(m).row.file for m in range(1, 9)] == list(map(str, paths))


def test_loading_replaces_cached_plans(load):
    inputs = inputs_for(CPU, 16, 32, 64)
    for _ in range(3):
        checked_mm(*inputs)
    load(row(16))
    checked_mm(*inputs)
    assert aiter_gemm.stats()["sources"] == {"default": 2, "exact": 2}
    load(row(32))
    assert explain(16).source == "neighbour"


def test_duplicate_keys_in_read_only_tables_change_no_file(tmp_path):
    first = write_rows(tmp_path / "a.csv", row(16)._replace(evidence=Evidence(us=9.0)), row(16, "swap"))
    second = write_rows(tmp_path / "b.csv", row(16, "swap_fp32")._replace(evidence=Evidence(us=0.0)))
    for path in (first, second):
        path.chmod(0o444)
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.iterdir()}
    aiter_gemm.load_tables(first, second)
    assert explain(16).solution.kernel == "fp32"
    assert {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.iterdir()} == before


def test_eight_readers_while_a_table_is_replaced(tmp_path):
    path = write_rows(tmp_path / "table.csv", *map(row, range(1, 41)))
    inputs, seen, stop = inputs_for(CPU, 40, 32, 64), [], threading.Event()

    def read():
        while not stop.is_set():
            try:
                aiter_gemm.load_tables(path)
                checked_mm(*inputs)
                seen.append((tgemm.explain(*inputs).source, aiter_gemm.stats()["tables"][str(path)]))
            except Exception as error:
                seen.append(error)

    readers = [threading.Thread(target=read) for _ in range(8)]
    for reader in readers:
        reader.start()
    for kernel in ("swap", "fp32") * 2:
        update_table(path, Table("", [row(m, kernel) for m in range(1, 41)], [], [], []))
    stop.set()
    for reader in readers:
        reader.join()
    assert set(seen) == {("exact", 40)}


@pytest.mark.parametrize(
    ("solution", "kind", "reason"),
    [
        (Solution("cutlass"), "stale", "no back end 'cutlass'"),
        (Solution("torch", "retired"), "stale", "no kernel 'retired'"),
        (Solution.of("torch", "fp32", unroll=2), "stale", "no parameter 'unroll'"),
        (Solution("scaled_mm"), "declined", "does not multiply bf16"),
    ],
)
def test_a_bad_row_falls_through_alone_warns_once_and_is_counted(load, solution, kind, reason):
    path = load(row(16)._replace(solution=solution), row(32), row(100))
    assert reason in explain(16).declined[0]
    with pytest.warns(TableWarning, match=f"{path}:2: .*{reason}") as warned:
        for m in (16, 16, 15):
            tgemm.mm(*inputs_for(CPU, m, 32, 64))
    assert len(warned) == 1
    checked_mm(*inputs_for(CPU, 16, 32, 64))
    assert (explain(16).row.line, explain(100).source) == (3, "exact")
    assert aiter_gemm.stats()[kind] == 3


def test_rows_that_are_stale_for_one_reason_share_one_warning(load):
    load(row(20, "retired"), row(50, "retired"))
    with pytest.warns(TableWarning, match="no kernel 'retired'") as warned:
        for m in (20, 50):
            checked_mm(*inputs_for(CPU, m, 32, 64))
    assert (len(warned), aiter_gemm.stats()["backends"]) == (1, {"torch": 4})


def test_rows_for_another_number_of_compute_units_warn_once(load):
    other = identify(CPU).cu_num + 1
    load(row(16, cu_num=other), row(64, cu_num=other))
    with pytest.warns(TableWarning, match=f"tuned for .*{other} compute units") as warned:
        for m in (16, 64):
            checked_mm(*inputs_for(CPU, m, 32, 64))
    assert len(warned) == 1


def test_a_named_table_with_nothing_for_this_gpu_warns_once(load):
    load(row(16, arch="gfx950"))
    with pytest.warns(TableWarning, match="no row is for MI300X.*gfx950") as warned:
        for _ in range(2):
            state._layers.warn_of_foreign_tables(Device("gfx942", 304, "MI300X"))
    assert len(warned) == 1


def test_a_malformed_row_is_skipped_when_serving(tmp_path):
    path = write_rows(tmp_path / "table.csv", row(16), row(64))
    path.write_text(path.read_text().replace(",16,32,64,", ",lots,32,64,"))
    with pytest.warns(TableWarning, match="table.csv:2: column M is 'lots'"):
        aiter_gemm.load_tables(path)
    assert (explain(64).source, aiter_gemm.stats()["bad_rows"]) == ("exact", 1)


def test_a_named_file_that_is_missing_is_an_error(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"absent\.csv: no such file"):
        aiter_gemm.load_tables(write_rows(tmp_path / "good.csv", row(16)), tmp_path / "absent.csv")
    assert explain(16).source == "default"
    monkeypatch.setenv("AITER_GEMM_TABLES", str(tmp_path / "absent.csv"))
    state.reset()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"absent\.csv.*AITER_GEMM_TABLES"):
            tgemm.mm(torch.ones(1, 8), torch.ones(1, 8))


def test_a_stray_file_in_the_users_folder_does_not_stop_a_server():
    write_rows(sources.user_folder() / "good.csv", row(16))
    (sources.user_folder() / "a.csv").write_text("shopping list")
    with pytest.warns(TableWarning, match="a.csv: found no header"):
        assert explain(16).source == "exact"


def test_missing_shipped_tables_are_not_silent(monkeypatch):
    monkeypatch.setattr(sources, "shipped_folder", lambda: None)
    with pytest.warns(TableWarning, match="no shipped table"):
        explain(16)


@pytest.mark.falls_back
def test_forcing_a_back_end(load, monkeypatch):
    load(row(16)._replace(solution=Solution("scaled_mm")), row(32))
    monkeypatch.setenv("AITER_GEMM_BACKEND", "Torch")
    assert (explain(16).source, explain(16).solution.kernel, explain(16).declined) == ("forced", "fp32", ())
    assert (explain(99).source, explain(99).row) == ("forced", None)
    monkeypatch.setenv("AITER_GEMM_BACKEND", "cublaslt")
    with pytest.warns(TableWarning, match="forced back end declined"):
        checked_mm(*inputs_for(CPU, 16, 32, 64))
    monkeypatch.setenv("AITER_GEMM_BACKEND", "fastest")
    with pytest.raises(ValueError, match="AITER_GEMM_BACKEND names the back end 'fastest'"):
        explain(16)


def test_a_failed_launch_is_raised_and_not_retried(load, monkeypatch):
    load(row(16))

    def broken(*arguments):
        raise RuntimeError("launch failed")

    monkeypatch.setattr(torch, "mm", broken)
    with pytest.raises(RuntimeError, match="launch failed"):
        tgemm.mm(*inputs_for(CPU, 16, 32, 64))


def test_explain_launches_and_counts_nothing(load):
    load(row(16))
    inputs = inputs_for(CPU, 16, 32, 64)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        text = str(tgemm.explain(*inputs))
    assert not [event for event in profile.events() if event.name.startswith("aten::")]
    assert text.startswith("torch fp32 (exact, ")
    assert (aiter_gemm.stats()["plans"], aiter_gemm.stats()["sources"]) == (0, {})


def test_the_plan_cache_is_bounded_and_holds_no_tensor(monkeypatch):
    import weakref

    monkeypatch.setattr(state, "MAX_PLANS", 10)
    x, w, *_ = inputs_for(CPU, 30, 32, 64)
    for m in range(1, 31):
        for _ in range(3):
            tgemm.mm(x[:m], w)
    assert aiter_gemm.stats()["plans"] <= 10 >= len(state.entries)
    alive = weakref.ref(w)
    del w
    assert alive() is None


def test_warmup_runs_each_kernel_of_its_range_once(load, monkeypatch):
    load(row(16), row(32, "swap_fp32"), row(200, "swap"))
    shapes = []
    monkeypatch.setattr(torch, "mm", lambda a, b: shapes.append(tuple(a.shape)) or a @ b)
    tgemm.warmup(inputs_for(CPU, 1, 32, 64).weights, m=32)
    assert shapes == [(1, 64), (32, 64)]


def test_the_log(tmp_path):
    path = write_rows(tmp_path / "table.csv", row(16))
    program = "import torch, aiter_gemm as a; a.tgemm.mm(torch.ones(9, 64).bfloat16(), torch.ones(32, 64).bfloat16())"
    done = run_python("-c", program, AITER_GEMM_LOG="1", AITER_GEMM_TABLES=str(path))
    assert f"aiter_gemm: 9x32x64 bf16: torch fp32 (neighbour, {path}:2)" in done.stderr

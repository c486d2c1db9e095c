"""Writing loses nothing."""

import csv
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiter_gemm.core.device import Device
from aiter_gemm.core.errors import InputError
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.tables.cells import DTYPE_CELLS
from aiter_gemm.tables.read import read_shapes, read_whole_table
from aiter_gemm.tables.rows import COLUMNS, OPERATIONS, Evidence, Row, Shape, Table
from aiter_gemm.tables.write import merge, shapes_text, table_text, update_table

CARD = Device("gfx942", 304, "AMD Instinct MI300X")
SIZES = st.integers(1, 2**40)
DTYPES = st.sampled_from([name for name in DTYPE_CELLS if name != "fp8"])
MAJORS = st.sampled_from(["k", "mn"])
PROBLEMS = st.builds(
    Problem, SIZES, SIZES, SIZES, DTYPES, DTYPES, DTYPES, st.booleans(),
    st.sampled_from(["tensor", "row", "1x128/128x128", "1x128/1x32/ue8m0", "none/1x128"]), MAJORS, MAJORS,
    st.just(False), st.sampled_from(OPERATIONS), SIZES, st.booleans(), st.booleans(), st.sampled_from(["k", "mn"]),
)  # fmt: skip
TEXT = st.text("ab=+-@'\",;#é\n 1", min_size=1).map(str.strip).filter(bool)
NUMBERS = st.none() | st.floats(0, 1e9)
PARAMS = st.dictionaries(st.sampled_from(["solidx", "split", "tma"]), st.integers(-99, 2**30))
ROWS = st.builds(
    Row, st.just(CARD), PROBLEMS,
    PARAMS.map(lambda params: Solution.of("triton", "tiled", **params)),
    st.just("triton-3.10"), st.builds(Evidence, *[NUMBERS] * 5), st.integers(0, 99), st.integers(0, 99),
    st.integers(0, 1),
    st.tuples(st.tuples(st.just("remark"), TEXT)),
)  # fmt: skip


def table_of(*rows, notes=(), extra=()):
    return Table("", list(rows), [], list(notes), list(extra))


def row(m, kernel="fp32", device=CARD):
    return Row(device, Problem(m, 32, 64), Solution("torch", kernel))


@given(rows=st.lists(ROWS, max_size=4, unique_by=lambda row: row.key))
def test_rows_of_every_operation_come_back_as_written(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("round_trip") / "t.csv"
    update_table(path, table_of(*rows, notes=['first, "draft"'], extra=["remark"]))
    table = read_whole_table(path)
    assert {each[:9] for each in table.rows} == {each[:9] for each in rows}
    assert table_text(table) == path.read_text(encoding="utf-8")


LAYERS = st.sampled_from([(), ("mlp.up_proj",), ("=1+1", '注意力; "a"')])


@given(shapes=st.lists(st.builds(Shape, PROBLEMS, st.just(0), st.just(2**41), st.integers(0, 9), LAYERS), max_size=4))
def test_shapes_come_back_as_written(tmp_path_factory, shapes):
    path = tmp_path_factory.mktemp("round_trip") / "t.csv"
    path.write_text(shapes_text(shapes))
    assert read_shapes(path) == shapes


def test_an_update_keeps_all_that_it_does_not_replace(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text(
        "Our rack\ngfx;cu_num;device;M;N;K;libtype;us;owner\n"
        f"gfx942;304;{CARD.name};8;32;64;torch;1,5;team a\n# keep this one\ngfx950;256;;8;32;64;asm;2,25;team b\n"
    )
    path.chmod(0o640)
    update_table(path, table_of(row(8), row(4)))
    table = read_whole_table(path)
    assert [(each.problem.m, each.solution[:2], each.evidence.us, each.extras) for each in table.rows] == [
        (4, ("torch", "fp32"), None, ()),
        (8, ("torch", "fp32"), None, (("owner", "team a"),)),
        (8, ("asm", "default"), 2.25, (("owner", "team b"),)),
    ]
    assert table.notes == ["Our rack", "keep this one"]
    assert path.stat().st_mode & 0o777 == 0o640


def test_merging_keeps_the_winner_when_a_row_names_no_card():
    named, nameless = table_of(row(8)), table_of(row(8, "swap", CARD._replace(name="")))
    assert merge([nameless, named]).rows == nameless.rows
    assert merge([named, nameless]).rows == named.rows + nameless.rows


def test_a_file_that_cannot_be_read_whole_is_left_alone(tmp_path):
    path = tmp_path / "t.csv"
    for content in ("M,N,K\n1,2,3\n", "gfx,cu_num,M,N,K,libtype\nsm90,132,?,2,3,torch\n"):
        path.write_text(content)
        with pytest.raises(InputError):
            update_table(path, table_of(row(8)))
        assert path.read_text() == content


def test_a_failed_write_leaves_the_old_table(tmp_path, monkeypatch):
    path = tmp_path / "t.csv"
    update_table(path, table_of(row(8)))
    before = path.read_bytes()

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(InputError, match="No space left"):
        update_table(path, table_of(row(4)))
    assert path.read_bytes() == before
    assert not list(tmp_path.glob("*.tmp"))


def test_writers_take_turns_even_through_a_link(tmp_path):
    path, link = tmp_path / "t.csv", tmp_path / "link.csv"
    link.symlink_to(path)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda m: update_table(link if m % 2 else path, table_of(row(m))), range(1, 19)))
    assert [each.problem.m for each in read_whole_table(path).rows] == list(range(1, 19))
    assert link.is_symlink()


def test_text_never_becomes_a_formula(tmp_path):
    path = tmp_path / "t.csv"
    risky = row(8, "@SUM(1)", CARD._replace(name="=1+1"))._replace(extras=(("+x", "-2+3"),))
    update_table(path, table_of(risky, notes=["a,=1+1"], extra=["+x"]))
    with path.open(newline="") as file:
        assert not [cell for line in csv.reader(file) for cell in line if cell.startswith(tuple("=+-@"))]
    assert read_whole_table(path).rows[0][:8] == risky[:8]


def test_a_round_trip_through_pandas(tmp_path):
    pandas = pytest.importorskip("pandas")
    path = tmp_path / "t.csv"
    rows = [
        row(4),
        row(8)._replace(solution=Solution.of("cublaslt", solidx=66, tile=3), libver="cublaslt-130100", ldb=80),
    ]
    update_table(path, table_of(*rows, notes=["rack 4, March"]))
    frame = pandas.read_csv(path, comment="#")
    assert tuple(frame.columns) == COLUMNS
    frame.to_csv(path)
    assert [each[:7] for each in read_whole_table(path).rows] == [each[:7] for each in rows]

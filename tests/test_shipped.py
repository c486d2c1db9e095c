"""The shipped tables and suites."""

import pytest

from aiter_gemm.dispatch.select import staleness
from aiter_gemm.tables.read import read_whole_table
from aiter_gemm.tables.write import table_text
from aiter_gemm.tuner.shapes import BENCHMARK_SUITES, for_device, from_suite
from support import ROOT

TABLES = sorted((ROOT / "configs/tables").glob("*.csv"))


def test_the_shipped_list_covers_the_benchmark_suites():
    assert TABLES
    shipped = set(from_suite("shipped"))
    assert all(set(from_suite(name)) <= shipped for name in BENCHMARK_SUITES)
    assert not set(from_suite("between")) & shipped


@pytest.mark.triton
@pytest.mark.parametrize("path", TABLES, ids=lambda path: path.name)
def test_a_table_is_complete_measured_and_as_the_tuner_wrote_it(path):
    table = read_whole_table(path)
    (device,) = {row.device for row in table.rows}
    assert device.name
    assert {row.problem for row in table.rows} == {
        each.problem for each in for_device(from_suite("shipped"), device.arch)
    }
    for row in table.rows:
        assert staleness(row, None) is None, row.where
        assert row.evidence.us > 0 and row.evidence.err <= 1, row.where
        # For these, torch's time is that of another product, or of one that it rounds twice.
        has_no_equal = row.problem.is_encoded or row.problem.is_grouped or row.problem.accumulate or row.problem.n % 8
        assert has_no_equal or row.evidence.us <= row.evidence.torch_us, row.where
    assert table_text(table) == path.read_text()

"""The shipped tables and suites."""

import pytest

from aiter_gemm.dispatch.select import staleness
from aiter_gemm.tables.read import read_whole_table
from aiter_gemm.tables.write import table_text
from aiter_gemm.tuner.models import Serving, shapes_of
from aiter_gemm.tuner.shapes import BENCHMARK_SUITES, for_device, from_suite
from support import ROOT

TABLES = sorted((ROOT / "configs/tables").glob("*.csv"))
SUITES = {"h100": ("shipped", "shipped_lowbit"), "h200": ("shipped",)}


def test_the_shipped_list_covers_the_benchmark_suites():
    assert TABLES
    shipped = {*from_suite("shipped"), *from_suite("shipped_lowbit")}
    assert all(set(from_suite(name)) <= shipped for name in (*BENCHMARK_SUITES, "models"))
    assert not set(from_suite("between")) & shipped


def test_the_models_suite_has_the_dense_layers_of_the_configs():
    pytest.importorskip("transformers")
    ranks = {"llama-3-8b": (1, 8), "llama-3-70b": (1, 8), "qwen2.5-0.5b": (1,), "qwen2.5-7b": (1,), "deepseek-v3": (8,)}
    wanted = {
        shape.problem
        for name, each in ranks.items()
        for tp in each
        for shape in shapes_of(str(ROOT / f"scripts/models/{name}.json"), Serving(tp, tokens=(1, 16, 32, 64, 128)))
        if not shape.problem.is_grouped
    }
    listed = {shape.problem for shape in from_suite("models")}
    assert wanted <= listed and {each[1:] for each in listed} == {each[1:] for each in wanted}


def test_no_table_has_the_weights_on_which_defaults_are_judged():
    tuned, *judged = ({shape.problem[1:] for shape in from_suite(name)} for name in ("shipped", "unseen", "untuned"))
    assert all(each and not each & tuned for each in judged)


@pytest.mark.triton
@pytest.mark.parametrize("path", TABLES, ids=lambda path: path.name)
def test_a_table_is_complete_measured_and_as_the_tuner_wrote_it(path):
    table = read_whole_table(path)
    (device,) = {row.device for row in table.rows}
    assert device.name
    listed = [shape for name in SUITES[path.stem] for shape in from_suite(name)]
    assert {row.problem for row in table.rows} == {each.problem for each in for_device(listed, device.arch)}
    for row in table.rows:
        assert staleness(row, None) is None, row.where
        assert row.evidence.us > 0 and row.evidence.err <= 1, row.where
        # For these, torch's time is that of another product, or of one that it rounds twice.
        has_no_equal = row.problem.is_encoded or row.problem.is_grouped or row.problem.accumulate or row.problem.n % 8
        assert has_no_equal or row.evidence.us <= row.evidence.torch_us, row.where
    assert table_text(table) == path.read_text()

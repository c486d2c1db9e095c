"""A row's versions are evidence, and never an expiry date."""

import pytest
import torch

import aiter_gemm
from aiter_gemm import tgemm
from aiter_gemm.backends import BACKENDS, running_versions
from aiter_gemm.backends.self_test import small_like, wrong_elements
from aiter_gemm.core.device import identify
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch.select import prepare_row
from aiter_gemm.tables import sources
from aiter_gemm.tables.index import is_same_card
from aiter_gemm.tables.read import read_whole_table
from aiter_gemm.tables.rows import Shape, Table
from aiter_gemm.tables.versions import named_in, nearest_first
from aiter_gemm.tables.write import update_table
from aiter_gemm.testing.products import call_for
from aiter_gemm.tuner.table_tools import check, merge_files
from support import CPU, GPU, IS_HOPPER, TRITON_PLACE, checked_mm, inputs_for, row_for, write_rows

PROBLEM = Problem(20, 32, 64, "fp16", "fp16", "fp16")


def row(kernel, libver):
    return row_for(PROBLEM, Solution("torch", kernel))._replace(libver=libver)


@pytest.mark.triton
@pytest.mark.parametrize("libver", ["triton-1.0", "triton-99.12", ""])
def test_a_triton_row_serves_under_any_release(tmp_path, libver):
    tuned = row_for(PROBLEM, Solution("triton", "tiled"), TRITON_PLACE)._replace(libver=libver)
    aiter_gemm.load_tables(write_rows(tmp_path / "table.csv", tuned))
    checked_mm(*inputs_for(TRITON_PLACE, *PROBLEM[:4]))
    assert (aiter_gemm.stats()["backends"], aiter_gemm.stats()["stale"]) == ({"triton": 2}, 0)


@pytest.mark.parametrize(
    ("running", "kernel"), [("3.5", "swap"), ("3.6", "swap"), ("3.9", "fp32"), ("3.10", "fp32"), ("4.0", "swap_fp32")]
)
def test_the_row_that_was_measured_nearest_serves(tmp_path, monkeypatch, running, kernel):
    monkeypatch.setattr(BACKENDS["triton"], "version", lambda place: f"triton-{running}")
    rows = row("swap_fp32", "triton-3.14"), row("swap", "cublaslt-130100 triton-3.6"), row("fp32", "Triton-3.9")
    aiter_gemm.load_tables(path := write_rows(tmp_path / "table.csv", *rows))
    assert tgemm.explain(*inputs_for(CPU, *PROBLEM[:4])).solution.kernel == kernel
    assert check([path], CPU)


def test_an_earlier_table_wins_whatever_its_versions(tmp_path):
    tables = (write_rows(tmp_path / f"{kernel}.csv", row(kernel, libver)) for kernel, libver in
              (("swap", "triton-1.0"), ("fp32", running_versions(CPU))))  # fmt: skip
    aiter_gemm.load_tables(*tables)
    assert tgemm.explain(*inputs_for(CPU, *PROBLEM[:4])).solution.kernel == "swap"


@pytest.mark.parametrize(
    ("old", "is_kept"),
    [
        ("", False), ("triton-3.9", False), ("cublaslt-130100", False), ("cublaslt-130100 triton-3.9", False),
        ("triton-3.6", True), ("cublaslt-130200 triton-3.9", True),
    ],
)  # fmt: skip
def test_a_new_row_replaces_only_those_of_its_versions(tmp_path, old, is_kept):
    path = write_rows(tmp_path / "table.csv", row("swap", old))
    new = Table("", [row("fp32", "cublaslt-130100 triton-3.9")], [], [], [])
    update_table(path, new)
    assert [each.solution.kernel for each in read_whole_table(path).rows] == ["fp32", *["swap"] * is_kept]


def test_in_a_merge_the_earlier_file_wins_with_all_its_versions(tmp_path):
    mine = write_rows(tmp_path / "mine.csv", row("swap", "triton-3.6"), row("swap_fp32", "triton-3.7"))
    theirs, target = (write_rows(tmp_path / name, row("fp32", "triton-3.9")) for name in ("theirs.csv", "all.csv"))
    merge_files([mine, theirs], target)
    assert [each.solution.kernel for each in read_whole_table(target).rows] == ["swap", "swap_fp32"]


@pytest.mark.parametrize(
    ("further", "nearer"),
    [("cublaslt-130100", "cublaslt-130200 triton-3.8"), ("hipblaslt-100000-aaa", "hipblaslt-100000-bbb"),
     ("cublaslt-130200 triton-3.6", "cublaslt-120800 triton-3.10")],
)  # fmt: skip
def test_which_versions_are_nearer(further, nearer):
    running = named_in("cublaslt-130200 hipblaslt-100000-bbb triton-3.9").get
    assert nearest_first([row("swap", further), row("swap", nearer)], running)[0].libver == nearer


@pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU")
def test_the_shipped_cublaslt_rows_pass_their_check_as_if_from_another_version():
    tables = map(read_whole_table, (sources.shipped_folder() / "tables").glob("*.csv"))
    rows = [each for table in tables for each in table.rows if each.solution.backend == "cublaslt"]
    rows = [each for each in rows if is_same_card(each.device, identify(GPU))] or rows
    assert rows
    for each in rows:
        assert prepare_row(each._replace(libver="cublaslt-1"), call_for(Shape(each.problem), GPU))


@pytest.mark.parametrize(("partial_type", "passes"), [(torch.float32, True), (torch.bfloat16, False)])
def test_the_check_notices_parts_of_k_that_are_added_in_16_bits(partial_type, passes):
    def plan(operands):
        parts = (each.float().split(512, -1) for each in operands[:2])
        operands.out.copy_(sum((left @ right.mT).to(partial_type).float() for left, right in zip(*parts, strict=True)))

    call = small_like(call_for(Shape(Problem(4100, 7168, 2048)), CPU))
    assert (call.sizes, wrong_elements(call, plan, reach=3) == 0) == ((260, 256, 2048), passes)

"""A user's own column is understood, or named, if it could change a shape."""

import pytest

from aiter_gemm.core.errors import InputError, TableWarning
from aiter_gemm.core.problem import Problem
from aiter_gemm.tables.read import read_shapes, read_whole_table


def listed(folder, titles, cells):
    (folder / "t.csv").write_text(f"M,N,K,{titles}\n8,32,64,{cells}\n")
    return folder / "t.csv"


@pytest.mark.parametrize(
    ("titles", "cells", "words"),
    [
        ("data type,batch", "fp16,4", "B=4 fp16"),
        ("Type,Has Bias,output_dtype", "half,yes,fp32", "fp16>fp32 bias"),
        ("precision,weight dtype,shuffled", "e5m2,e4m3fn,1", "e5m2*e4m3fn>bf16 preshuffled"),
        ("layer,type,time (ms),note: batch size,note dtype", "3,qkv,0.1,16,fp8", "bf16"),
    ],
)
def test_understood(tmp_path, titles, cells, words):
    assert [str(shape.problem) for shape in read_shapes(listed(tmp_path, titles, cells))] == [f"8x32x64 {words}"]


@pytest.mark.parametrize(
    ("titles", "cells", "message"),
    [
        ("transA,transB", "T,N", "1: column 'transA', 'transB' could change"),
        ("batch size", "16", "1: column 'batch size' could change"),
        ("dtype,data type", "bf16,fp16", "1: column 'data type' could change"),
        ("Datentyp", "fp16", "1: column 'Datentyp' could change"),
        ("layer", "Total", "2: this row adds up the others"),
        ("is_fp8,G", "1,8", "1: column 'is_fp8', 'G' could change"),
        ("group_size", "64", "1: column 'group_size' could change"),
        ("data type", "fp6", "2: column data type is 'fp6'"),
    ],
)
def test_named(tmp_path, titles, cells, message):
    with pytest.raises(InputError, match=message):
        read_shapes(listed(tmp_path, titles, cells))


def test_a_tables_key_is_in_our_columns_alone(tmp_path):
    path = listed(tmp_path, "format,gfx,cu_num,libtype,batch,layout", "1,sm90,132,torch,4,tn")
    (row,) = read_whole_table(path).rows
    assert (row.problem, row.extras) == (Problem(8, 32, 64), (("batch", "4"), ("layout", "tn")))
    assert read_shapes(path)[0].problem == row.problem
    with pytest.warns(TableWarning, match="column 'data type' is no part of a table's key.*name it dtype"):
        (row,) = read_whole_table(listed(tmp_path, "gfx,cu_num,libtype,data type", "sm90,132,torch,fp16")).rows
    assert (row.problem, row.extras) == (Problem(8, 32, 64), (("data type", "fp16"),))

"""aiter's files, in each header that it has used. The rows are our own."""

import pytest

import aiter_gemm
from aiter_gemm import tgemm
from aiter_gemm.core.device import Device, identify
from aiter_gemm.core.errors import InputError, TableWarning
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.tables.aiter import is_aiter_only
from aiter_gemm.tables.index import Index
from aiter_gemm.tables.read import read_shapes, read_whole_table
from aiter_gemm.tables.rows import Table
from aiter_gemm.tables.write import update_table
from support import CPU, checked_mm, inputs_for, run_python

MI300X, MI355X, H200 = Device("gfx942", 304, "MI300X"), Device("gfx950", 256, "MI355X"), Device("sm90", 304, "H200")
CELLS = {
    "gfx": "gfx942", "cu_num": "304", "M": "8", "N": "32", "K": "64", "B": "4", "bias": "False",
    "dtype": "torch.bfloat16", "outdtype": "torch.bfloat16", "scaleAB": "False", "bpreshuffle": "False",
    "libtype": "hipblaslt", "solidx": "70123", "splitK": "0", "soltimes": "5.5", "us": "5.5", "kernelName": "Cijk_x",
    "err_ratio": "0.0", "errRatio": "0.0", "tflops": "1", "bw": "2", "kernelId": "3",
    "q_dtype_w": "torch.float8_e4m3fnuz",
}  # fmt: skip
GENERATIONS = [
    "M,N,K,bias,dtype,outdtype,libtype,solidx,soltimes",
    "M,N,K,bias,dtype,outdtype,scaleAB,libtype,solidx,soltimes,kernelName",
    "M,N,K,bias,dtype,outdtype,scaleAB,cu_num,libtype,solidx,soltimes,kernelName",
    "M,N,K,bias,dtype,outdtype,scaleAB,cu_num,libtype,solidx,splitK,soltimes,kernelName,err_ratio,tflops,bw",
    "cu_num,M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle,libtype,solidx,splitK,us,kernelName,err_ratio,tflops,bw",
    "gfx,cu_num,M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle,libtype,solidx,splitK,us,kernelName,err_ratio,tflops,bw",
]
KERNEL_COLUMNS = "kernelId,splitK,us,kernelName,tflops,bw,errRatio"


def write(path, header, *changes):
    rows = [",".join({**CELLS, **each}[name] for name in header.split(",")) for each in changes or [{}]]
    path.write_text("\n".join([header, *rows]) + "\n")
    return path


@pytest.mark.parametrize("header", GENERATIONS)
def test_every_generation_serves_the_cards_that_it_may_be_for(tmp_path, header):
    path = write(tmp_path / "tuned_gemm.csv", header)
    for _ in range(2):  # As aiter wrote it, and as we write it back.
        table = read_whole_table(path)
        (row,) = table.rows
        assert (row.problem, row.solution.params, row.evidence.us) == (Problem(8, 32, 64), (("solidx", 70123),), 5.5)
        served = [[source for source, _ in Index([table]).lookup(card, row.problem)] for card in (MI300X, MI355X, H200)]
        assert served == [["exact"], [] if "cu_num" in header else ["exact"], []]
        assert [shape.problem for shape in read_shapes(path)] == [row.problem]
        assert ("splitK", "0") in row.extras or "splitK" not in header
        update_table(path, Table("", []), convert=True)


@pytest.mark.parametrize(
    ("cells", "solution"),
    [
        ("torch,0,native", Solution("torch")),
        ("rocblas,-624951542,rocblas", Solution.of("rocblas", solidx=-624951542)),
        ("hipblaslt,7,", Solution.of("hipblaslt", solidx=7)), ("triton,0,auto", None), ("triton,0,", None),
        ("triton,,triton", None),
        ("asm,5,_ZN5aiter", None), ("skinny,2,sol2", None), ("flydsl,1,x", None), ("opus,1,x", None),
    ],
)  # fmt: skip
def test_whose_kernel_a_row_names(tmp_path, cells, solution):
    changes = dict(zip(("libtype", "solidx", "kernelName"), cells.split(","), strict=True))
    (row,) = read_whole_table(write(tmp_path / "t.csv", GENERATIONS[-1], changes)).rows
    assert (None if is_aiter_only(row.solution) else row.solution) == solution


@pytest.mark.parametrize(
    ("name", "header", "kernel", "words"),
    [
        ("a8w8_tuned_gemm", f"M,N,K,{KERNEL_COLUMNS}", "", "int8>bf16 scale=row"),
        ("a8w8_tuned_gemm", f"gfx,cu_num,M,N,K,q_dtype_w,{KERNEL_COLUMNS}", "", "e4m3fnuz>bf16 scale=row"),
        ("a8w8_bpreshuffle_untuned_gemm", "M,N,K", "", "fp8>bf16 scale=row preshuffled"),
        ("dsv3_a8w8_blockscale_untuned_gemm", "M,N,K", "", "fp8>bf16 scale=1x128/128x128"),
        ("a8w8_blockscale_bpreshuffle_tuned_gemm", f"M,N,K,{KERNEL_COLUMNS}", "",
         "fp8>bf16 scale=1x128/128x128 smajor=mn preshuffled"),
        ("a4w4_blockscale_untuned_gemm", "M,N,K", "", "fp4>bf16 scale=1x32/1x32/ue8m0 preshuffled"),
        ("renamed", f"M,N,K,{KERNEL_COLUMNS}", "a4w4_blockscale_256x32", "fp4>bf16 scale=1x32/1x32/ue8m0 preshuffled"),
        ("a4w4_blockscale_tuned_gemm", f"M,N,K,{KERNEL_COLUMNS}", "f4gemm_bf16_per1x32Fp4_noBpreShuffle_256x256",
         "fp4>bf16 scale=1x32/1x32/ue8m0"),
        ("batched_gemm_a8w8_blockscale_mxscale_untuned", "B,M,N,K", "", "B=4 fp8>bf16 scale=1x128/128x128/ue8m0"),
        ("batched_gemm_a8w8_blockscale_mxscale_bpreshuffle_tuned", f"B,M,N,K,{KERNEL_COLUMNS}", "opus_bmm_a8w8_mxscale",
         "B=4 fp8>bf16 scale=1x128/128x128/ue8m0 preshuffled"),
        ("bf16_tuned_batched_gemm", f"gfx,cu_num,B,M,N,K,{KERNEL_COLUMNS}", "", "B=4 bf16"),
        ("a8w8_untuned_batched_gemm", "B,M,N,K", "", "B=4 int8>bf16 scale=row"),
        ("renamed", f"M,N,K,{KERNEL_COLUMNS}", "a8w8_blockscale_1x128x128_256", "fp8>bf16 scale=1x128/128x128"),
        ("renamed", "M,N,K,q_dtype_w", "", "e4m3fnuz>bf16 scale=row"),
        ("a8w8_but_with_a_dtype", "M,N,K,dtype", "", "bf16"),
        ("untuned_gemm", "M,N,K,bias,dtype", "", "bf16"),
    ],
)  # fmt: skip
def test_the_other_families_are_shapes_of_their_operations(tmp_path, name, header, kernel, words):
    (folder := tmp_path / "a4w4").mkdir()  # Only the file's own name counts.
    path = write(folder / f"{name}.csv", header, {"kernelName": kernel})
    assert [str(shape.problem) for shape in read_shapes(path)] == [f"8x32x64 {words}"]
    if "kernelId" in header:
        assert [is_aiter_only(row.solution) for row in read_whole_table(path).rows] == [True]


PLAIN, SHUFFLED = "a8w8_blockscale_1x128x128_256", "_ZN5aiter42fp8gemm_bf16_blockscale_BpreShuffle_32x128E"
EITHER = "a8w8_blockscale_cktile_16x128x128"


@pytest.mark.parametrize("name", ["mine", "a8w8_tuned_gemm", "a8w8_blockscale", "a8w8_blockscale_bpreshuffle"])
@pytest.mark.parametrize(
    ("kernels", "shuffled"),
    [([EITHER, SHUFFLED, "triton"], [True] * 3), ([EITHER, PLAIN], [False] * 2), ([PLAIN, SHUFFLED], [False, True])],
)
def test_a_tables_meaning_is_in_its_kernels_whatever_its_name(tmp_path, name, kernels, shuffled):
    path = write(tmp_path / f"{name}.csv", f"M,N,K,{KERNEL_COLUMNS}", *({"kernelName": each} for each in kernels))
    expected = [f"8x32x64 fp8>bf16 scale=1x128/128x128{' smajor=mn preshuffled' * each}" for each in shuffled]
    assert [row.problem.preshuffled for row in read_whole_table(path).rows] == shuffled
    assert [str(shape.problem) for shape in read_shapes(path)] == expected


def test_the_blocks_of_a_batchs_scales(tmp_path):
    path = tmp_path / "batched_gemm_a8w8_blockscale_mxscale_tuned.csv"
    rows = [f"gfx950,2,1,1024,4096,{block},opus,8001,1\n" for block in ("32x32", "128x128", "")]
    path.write_text("".join(["gfx,b,m,n,k,w_scale_block,libtype,kernelId,splitK\n", *rows]))
    recipes = ["1x32/32x32/ue8m0", "1x128/128x128/ue8m0", "1x128/128x128/ue8m0"]
    assert [row.problem.scale for row in read_whole_table(path).rows] == recipes
    assert {shape.problem.scale for shape in read_shapes(path)} == {*recipes}


def test_a_layout_that_nothing_tells_is_asked_for(tmp_path):
    with pytest.raises(InputError, match="add a bpreshuffle column"):
        read_shapes(write(tmp_path / "mine.csv", f"M,N,K,{KERNEL_COLUMNS}", {"kernelName": EITHER}))
    changes = {"kernelName": EITHER, "bpreshuffle": "True"}
    (shape,) = read_shapes(write(tmp_path / "mine.csv", f"M,N,K,bpreshuffle,{KERNEL_COLUMNS}", changes))
    assert (shape.problem.preshuffled, shape.problem.s_major) == (True, "mn")


@pytest.mark.parametrize(
    ("titles", "cells", "words"),
    [
        ("bias,dtype,outdtype,scaleAB", "False,torch.float16,torch.float16,False", "fp16*int4 scale=none/1x128"),
        ("dtype,w_bit,group_size", "torch.bfloat16,4,64", "bf16*int4 scale=none/1x64"),
    ],
)
def test_an_awq_shape_list(tmp_path, titles, cells, words):
    (path := tmp_path / "untuned_awqgemm.csv").write_text(f"M,N,K,{titles}\n8,32,256,{cells}\n")
    assert [str(shape.problem) for shape in read_shapes(path)] == [f"awq 8x32x256 {words}"]


def test_rows_for_aiters_own_kernels_are_counted_and_warn_once(tmp_path, monkeypatch):
    here = {"gfx": identify(CPU).arch, "cu_num": str(identify(CPU).cu_num)}
    rows = [
        {"libtype": "asm"},
        {"M": "64", "libtype": "skinny"},
        {"M": "200", "libtype": "torch", "kernelName": "native"},
    ]
    path = write(tmp_path / "bf16_tuned_gemm.csv", GENERATIONS[-1], *({**here, **each} for each in rows))
    monkeypatch.setenv("AITER_CONFIG_GEMM_BF16", f"{path}:{path}")
    with pytest.warns(TableWarning, match="only aiter has.*aiter-gemm tune") as warned:
        for m in (8, 64, 200):
            checked_mm(*inputs_for(CPU, m, 32, 64))
    assert (len(warned), aiter_gemm.stats()["aiter_only_rows"]) == (1, 2)
    assert tgemm.explain(*inputs_for(CPU, 200, 32, 64)).row == (str(path), 4)


def test_a_missing_table_names_aiters_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("AITER_CONFIG_GEMM_BF16", str(tmp_path / "absent.csv"))
    with pytest.raises(ValueError, match=r"absent\.csv.*AITER_CONFIG_GEMM_BF16"):
        tgemm.mm(*inputs_for(CPU, 1, 32, 64))


def test_aiters_log_variable():
    program = "import torch, aiter_gemm as a; a.tgemm.mm(torch.ones(9, 64), torch.ones(32, 64))"
    assert "9x32x64 fp32: torch default (default)" in run_python("-c", program, AITER_LOG_TUNED_CONFIG="true").stderr

"""hipBLASLt's and rocBLAS's commands, YAML, results and override files. All are column-major."""

import pytest

from aiter_gemm.core.errors import InputError, TableWarning
from aiter_gemm.tables.read import read_shape_list, read_table
from aiter_gemm.tuner.shapes import from_files

ROC_HEADER = "transA,transB,M,N,batch_count,K,alpha,beta,lda,ldb,ldc,input_type,output_type,compute_type,solution_index"
ROC_ROW = "T,N,512,8,1,256,1,0,256,256,512,bf16_r,bf16_r,f32_r,-77"
LT_HEADER = (
    "transA,transB,grouped_gemm,batch_count,m,n,k,alpha,lda,stride_a,beta,ldb,stride_b,ldc,stride_c,ldd,stride_d,"
    "a_type,b_type,c_type,d_type,compute_type,scaleA,scaleB,activation_type,bias_vector,bias_type,us,solution_index"
)
LT_ROW = "T,N,0,1,512,8,256,1,256,0,0,256,0,512,0,512,0,bf16_r,bf16_r,bf16_r,bf16_r,f32_r,0,0,none,0,f32_r,7.5,11"
LT_OUTPUT = f"Is supported 2 / Total solutions: 2\n[0]:{LT_HEADER}\n    {LT_ROW}\n    --Solution index: 11\n"
LT = "./hipblaslt-bench -m 512 -n 8 -k 256 --transA T -r bf16_r"
ROC = "./rocblas-bench -f gemm -r h --transposeA T --transposeB N -m 512 -n 8 -k 256 --lda 256"
ROC_OUTPUT = "transA,transB,M,N,K,alpha,lda,beta,ldb,ldc,rocblas-Gflops,us\nT,N,512,8,256,1,256,0,256,512, 90.5, 9.1\n"
PAIRS = "function: matmul, M: 512, N: 8, K: 256, transA: T, transB: N, a_type: f16_r, b_type: f16_r, d_type: f32_r"
FILES = {
    "rocblas override": (f"{ROC_HEADER}\n{ROC_ROW}\n", "bf16", 1),
    "from a spreadsheet": (f"Tuned\n{ROC_HEADER}\n{ROC_ROW}\n".replace(",", ";"), "bf16", 1),
    "with no header": (ROC_ROW, "bf16", 1),
    "with a batched row": (f"{ROC_HEADER}\nT,N,512,8,3,256,1,1,256,256,512,9,9,9,f16_r,f32_r,f32_r,5",
                           "B=3 fp16>fp32 accumulate", 1),
    "hipblaslt override": (f"Git Version: 0a1b\n    {LT_HEADER}\n    {LT_ROW.replace('none,0', 'gelu,1')}\n",
                           "bf16 bias", 1),
    "numbers as floats": (f"{LT_HEADER}\n{LT_ROW.replace(',0,', ',0.0,')}", "bf16", 1),
    "backslashes": ("hipblaslt-bench -m 512 \\\n  -n 8 -k 256\n", "fp16 majors=k,mn", 1),
    "types on a later line": (LT.replace(" -", " \\\r\n\t-") + " | tee -r s", "bf16", 1),
    "a value on the next line": (LT.replace("-r ", "-r \\\n"), "bf16", 1),
    "lost backslashes": (LT.replace(" -r", "\n  -r"), "bf16", 1),
    "a bare scale flag": (f"{LT} --scaleA --scaleB --bias_vector;", "bf16 bias scale=tensor", 1),
    "hipblaslt with output": (f"{LT}\n{LT_OUTPUT}Winner:\n{LT_OUTPUT}" * 2, "bf16", 2),
    "output alone": (LT_OUTPUT * 2, "bf16", 1),
    "rocblas with output": (f"{ROC}\nDevice ID 0\n{ROC_OUTPUT}" * 3, "fp16", 3),
    "rocblas ignores a batch": (f"{ROC} --batch_count 4", "fp16", 1),
    "rocblas batched": (ROC.replace("gemm", "gemm_strided_batched_ex") + " --batch 4 --d_type s", "B=4 fp16>fp32", 1),
    "yaml": (f"- {{{PAIRS}, swizzleA: false, bias_vector: true, call_count: 70}}", "fp16>fp32 bias", 70),
    "wrapped yaml": ("- {" + ",\n  ".join(sorted(PAIRS.split(", "))) + "}\n", "fp16>fp32", 1),
    "block yaml": ("---\n" + ("- " + PAIRS.replace(", ", "  # why\n  ") + "\n") * 2, "fp16>fp32", 2),
    "rocblas yaml": ("- { rocblas_function: \"rocblas_sgemm\", transA: 'T', M: 512, N: 8, K: 256, call_count: 5 }",
                     "fp32", 5),
}  # fmt: skip


@pytest.mark.parametrize("suffix", [".csv", ".log", ".txt"])
@pytest.mark.parametrize("name", FILES)
def test_each_form(tmp_path, name, suffix):
    text, words, calls = FILES[name]
    (path := tmp_path / f"file{suffix}").write_text(text)
    assert [(str(shape.problem), *shape[1:4]) for shape in from_files([path])] == [(f"8x512x256 {words}", 0, 0, calls)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rocblas-bench -f gemv -r s -m 4 -n 4", "no operation 'gemv'"),
        ("rocblas-bench -f gemm_ex -m 4 -n 4 -k 4", "no a_type"),
        (f"{LT} --grouped_gemm", "a grouped product"),
        (f"{LT} --swizzleB", "a shuffled input"),
        (f"{LT} --scaleA 6", "no type or scaling '6'"),
        (f"{LT} \\", "cut short"),
        (LT.replace("512", "$N"), r"m is '\$n'"),
        (f"- {{{PAIRS}", "cut short"),
        (f"- {{{PAIRS.replace('N: 8', 'N: [8, 16]')}}}", r"n is '\[8'"),
        (f"{LT_HEADER}\n{LT_ROW[:30]}", "cells where the header has 29"),
        (ROC_OUTPUT.replace("512", "64"), "no a_type"),
        (ROC_ROW[:20], "with no header"),
    ],
)
def test_what_cannot_be_used_is_named(tmp_path, text, cause):
    (path := tmp_path / "bench.txt").write_text(f"{ROC}\n{text}")
    with pytest.warns(TableWarning, match=rf"bench\.txt:[23]: skipped: .*{cause}"):
        assert [str(shape.problem) for shape in from_files([path])] == ["8x512x256 fp16"]


def test_an_override_file_counts_no_calls_and_is_no_table(tmp_path):
    (path := tmp_path / "override.csv").write_text(FILES["rocblas override"][0])
    assert read_shape_list(path)[1] is False
    with pytest.raises(InputError, match="another tool's file"):
        read_table(path)


def test_yaml_in_a_folder(tmp_path):
    (tmp_path / "profile.yaml").write_text(FILES["yaml"][0])
    (tmp_path / "settings.yml").write_text("- name: server\n  port: 80\n")
    assert [shape.calls for shape in from_files([tmp_path])] == [70]

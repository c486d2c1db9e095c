"""Shapes from TunableOp's files, hipblaslt-bench lines and aiter's log."""

import os
import threading
import tracemalloc

import pytest

from aiter_gemm.core.errors import InputError, TableWarning
from aiter_gemm.core.problem import Problem
from aiter_gemm.tables import log_lines, logs
from aiter_gemm.tables.read import read_shapes, read_table
from aiter_gemm.tables.rows import Shape
from aiter_gemm.tuner.shapes import from_files
from support import run_python

BENCH = (
    "hipblaslt-bench --api_method c -m 128 -n 4 -k 64 --lda 64 --ldb 64 --ldc 128 --ldd 128  --stride_a 0 "
    "--alpha 1.000000 --beta 0.000000 --transA T --transB N --batch_count 1 --scaleA 0 --scaleB 0 --a_type bf16_r "
    "--b_type bf16_r --c_type bf16_r --d_type bf16_r --scale_type f32_r --bias_type f32_r   --compute_type f32_r "
    "--algo_method index --solution_index -7 --any_stride --activation_type none"
)
FP8_BENCH = BENCH.replace("a_type bf16_r", "a_type f8_fnuz_r").replace("b_type bf16_r", "b_type f8_fnuz_r")
MISS = "[aiter] shape is {}, not found tuned config in {}, will use default config!"
SIZES = "M:4, N:128, K:64"
HIT = f"[aiter] shape is {SIZES}, found padded_M: 16, N:128, K:64 is tuned on cu_num = 256 in /my data/mine.csv"
KEY = "tn_128_4_64_ld_64_64_128"
SCALED = f"ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN,{KEY}"
NVIDIA = SCALED + "_a_Float8_e4m3fn_b_Float8_e5m2_c_Half_as_{0}_bs_{0}_ast_{1}_bst_{2}_dscale_0_fast_1_bias_{3}"


@pytest.fixture
def read(tmp_path):
    def shapes_in(*lines):
        (tmp_path / "some.log").write_text("\n".join(lines))
        return read_shapes(tmp_path / "some.log")

    return shapes_in


@pytest.mark.parametrize(
    ("line", "words", "strides"),
    [
        ("GemmTunableOp_BFloat16_TN,tn_128_4_64_ld_128_64_128", "bf16", (0, 128)),
        ("GemmTunableOp_Half_TN,tn_128_4_64,Gemm_Hipblaslt_TN_12,inf", "fp16", (0, 0)),
        ("GemmAndBiasTunableOp_tf32_TN,tn_128_4_64_ld_64_72_128,Default,0.1,BLAS_PARAMS: {a, b}",
         "fp32 bias tf32", (72, 0)),
        ("GemmTunableOp_float_NN,nn_128_4_64_ld_128_64_128", "fp32 majors=k,mn", (0, 0)),
        ('"GemmTunableOp_Half_NT";"nt_128_4_64_ld_136_8_128";"Gemm_Rocblas_-9";"0,5"', "fp16 majors=mn,mn", (8, 136)),
        ("GemmStridedBatchedTunableOp_Half_TN,tn_128_4_64_B_9_ld_64_64_128", "B=9 fp16", (0, 0)),
        ("ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e4m3fnuz_Half_TN,tn_128_4_64_ld_64_64_128_rw_0_bias_Half",
         "e4m3fnuz>fp16 bias", (0, 0)),
        ("ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_float_TN,tn_128_4_64_ld_64_64_128_rw_1_bias_None",
         "e5m2*e4m3fn>fp32 scale=row", (0, 0)),
        ("\x1b[32mGemmTunableOp_Half_TN\x1b[0m,tn_128_4_64", "fp16", (0, 0)),
        (MISS.format(SIZES, "bf16_tuned_gemm.csv").replace(" ", "\u00a0"), "bf16", (0, 0)),
        (f"GemmAndBiasTunableOp_Half_TN,{KEY}_act_GELU,Default,0.1", "fp16 bias", (0, 0)),
        (f"GemmAndBiasTunableOp_Half_TN,{KEY}_act_RELU_bias_None", "fp16", (0, 0)),
        (f"GemmTunableOp_float_TN,{KEY}_compute_bf16x9_r", "fp32", (0, 0)),
        ("GemmTunableOp_Half_TN,tn_128_4_64_ld_96_*_*", "fp16", (0, 96)),
        (f"GemmTunableOp_Half_TN,{KEY},Default,1,BLAS_PARAMS: - {{ function: matmul, M: 128, N: 4, K: 64 }}",
         "fp16", (0, 0)),
        (f"{SCALED}_rw_0_bias_None_swz_1_1", "e4m3fn>bf16 scale=1x32/1x32/ue8m0", (0, 0)),
        (NVIDIA.format("Float", 0, 0, "Half"), "e5m2*e4m3fn>fp16 bias", (0, 0)),
        (NVIDIA.format("Float", 1, 1, "None"), "e5m2*e4m3fn>fp16 scale=row", (0, 0)),
        (NVIDIA.format("Float", 5, 4, "None"), "e5m2*e4m3fn>fp16 scale=1x128/128x128 smajor=mn", (0, 0)),
        (NVIDIA.format("Float8_e8m0fnu", 3, 3, "None"), "e5m2*e4m3fn>fp16 scale=1x32/1x32/ue8m0", (0, 0)),
        (f"{HIT} , kernel name is a8w8_blockscale_1x128x128_256!", "fp8>bf16 scale=1x128/128x128", (0, 0)),
        (f"{HIT}, kernel name is _ZN5aiter41I8gemm_bf16_perTokenI8_BpreShuffle_16x128E, splitK is 0!",
         "int8>bf16 scale=row preshuffled", (0, 0)),
        (f"{HIT}, libtype is hipblaslt, kernel name is Cijk", "bf16", (0, 0)),
        (f"shape {SIZES} q_dtype_w:torch.int8, found padded_M: 4, N:128, K:64 is tuned, in m.csv! libtype is ck!",
         "int8>bf16 scale=row", (0, 0)),
        (f"shape is B:2, {SIZES}, exact miss on gfx = gfx950; using padded_M: 16 config "
         "{'kernelName': 'opus_bmm_a8w8_mxscale_x'} from m.csv!", "B=2 fp8>bf16 scale=1x128/128x128/ue8m0", (0, 0)),
        (BENCH, "bf16", (0, 0)),
        ("[rank 3] " + BENCH.replace("--lda 64", "--bias_vector --lda 96"), "bf16 bias", (0, 96)),
        (BENCH.replace("transA T", "transA N").replace("beta 0.0", "beta 1.0"), "bf16 majors=k,mn accumulate", (0, 0)),
        (BENCH.replace("count 1", "count 3 --swizzleA").replace("d_type bf16", "d_type f32"),
         "B=3 bf16>fp32 preshuffled", (0, 0)),
        (FP8_BENCH.replace("--scaleA 0 --scaleB 0", "--scaleA s --scaleB s"), "e4m3fnuz>bf16", (0, 0)),
        (FP8_BENCH.replace("--scaleA 0 --scaleB 0", "--scaleA 2 --scaleB 2"), "e4m3fnuz>bf16 scale=row", (0, 0)),
        (MISS.format(f"{SIZES} dtype='torch.float16' otype='torch.float32' bias=True, scaleAB=False, bpreshuffle=True",
                     "/tmp/bf16_tuned_gemm.csv"),
         "fp16>fp32 bias preshuffled", (0, 0)),
        (MISS.format(SIZES, "/a8w8/bf16_tuned_gemm.csv"), "bf16", (0, 0)),
        (MISS.format(SIZES, "/tmp/a8w8_blockscale_tuned_gemm.csv"), "fp8>bf16 scale=1x128/128x128", (0, 0)),
        (MISS.format(f"{SIZES}, q_dtype_w:torch.float8_e4m3fn", "a8w8_bpreshuffle_tuned_gemm.csv"),
         "e4m3fn>bf16 scale=row preshuffled", (0, 0)),
        (MISS.format(f"B:2, {SIZES} dtype is bf16", "CKGEMM"), "B=2 bf16", (0, 0)),
        (MISS.format(f"B:2, {SIZES}", "CKGEMM"), "B=2 int8>bf16 scale=row", (0, 0)),
    ],
)  # fmt: skip
def test_one_entry(read, line, words, strides):
    (shape,) = read("Validator,PT_VERSION,2.9.0", line)
    assert (str(shape.problem), shape[1:3]) == (f"4x128x64 {words}", strides)


def test_a_servers_log_is_counted_and_its_broken_lines_are_named(read):
    with pytest.warns(TableWarning, match=r"log:4: skipped: .* no a_type\n.*log:5: .*'double'\n.*log:6: .*cut short"):
        shapes = read(
            "starting up", BENCH, BENCH + BENCH, BENCH[:90], "GemmTunableOp_double_TN,tn_1_2_3", MISS[:17] + "M:4, N:1"
        )
    assert shapes == [Shape(Problem(4, 128, 64), calls=3)]


@pytest.mark.parametrize("params", ["tn_128_4", "nn_128_4_64", "tn_128_4_64_ld_64", "tn_1_2_3_ld_3_3_1_rw_1_bias_Ha"])
def test_a_damaged_tunableop_row_is_named_and_the_rest_are_read(read, tmp_path, params):
    with pytest.warns(TableWarning, match=r"some\.log:2: skipped"):
        assert len(read("GemmTunableOp_Half_TN,tn_128_4_64", f"GemmTunableOp_Half_TN,{params}")) == 1
    with pytest.warns(TableWarning, match=r"some\.csv:2: skipped"):
        assert len(read_shapes((tmp_path / "some.log").rename(tmp_path / "some.csv"))) == 1


def test_a_folder_in_which_some_ranks_were_idle(tmp_path):
    files = {
        "bench_1.log": "\0" * 99 + BENCH, "bench_2.log": "", "bench_3.log": "started\n", "tunableop_untuned1.csv": "",
        "results1.csv": "Validator,PT_VERSION,2.9.0\n",
    }  # fmt: skip
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert from_files([tmp_path]) == [Shape(Problem(4, 128, 64))]
    with pytest.raises(InputError, match="no shapes found"):
        from_files([tmp_path / "bench_3.log"])


def test_aiters_lines_are_not_guessed_at(read):
    line = MISS.format(f"{SIZES} dtype='torch.bfloat16' otype='None' bias=True", "t.csv")
    with pytest.warns(TableWarning, match="neither the line nor the name /data/mine.csv gives a dtype"):
        shapes = read(line + " dtype=torch.float16 bias=False", MISS.format(SIZES, "/data/mine.csv"))
    assert shapes == [Shape(Problem(4, 128, 64, bias=True))]


def test_a_tables_family_is_learnt_from_its_hits(read):
    kernels = "a8w8_blockscale_cktile_16x64", "a8w8_blockscale_bpreshuffle_1x128x128"
    (shape,) = read(MISS.format(SIZES, "/my data/mine.csv"), *(f"{HIT} , kernel name is {each}!" for each in kernels))
    assert (str(shape.problem), shape.calls) == ("4x128x64 fp8>bf16 scale=1x128/128x128 smajor=mn preshuffled", 3)


def test_an_unknown_operation_of_tunableops_is_named(read):
    with pytest.warns(TableWarning, match="log:1: skipped: a key of TunableOp's with no operation"):
        assert read(f"SparseTunableOp_Half_TN,{KEY}", BENCH) == [Shape(Problem(4, 128, 64))]


def test_tunableop_rows_that_cannot_be_used_are_counted(tmp_path):
    keys = "tn_128_*_64_ld_64_64_128", KEY, "tn_256_*_64_ld_64_64_256", f"{KEY}_sparse_1"
    (path := tmp_path / "results.csv").write_text("".join(f"GemmTunableOp_BFloat16_TN,{key},Default\n" for key in keys))
    with pytest.warns(TableWarning, match=r"csv:1: skipped: a size is \*.*\(2 entries\)\n.*csv:4: .*'_sparse_1'"):
        assert read_shapes(path) == [Shape(Problem(4, 128, 64))]


@pytest.mark.parametrize("name", ["server.log", "server.txt", "server.csv"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_csv_header_does_not_hide_a_logs_entries(tmp_path, name, order):
    (tmp_path / name).write_text("\n".join([BENCH, "M,N,K,us\n1,2,3,4.5\n5,6,7,8.5"][::order]))
    with pytest.warns(TableWarning, match=r"a row of a table inside a log.*\(2 entries\)"):
        assert read_shapes(tmp_path / name) == [Shape(Problem(4, 128, 64))]


def test_a_shape_list_may_quote_commands(tmp_path):
    (path := tmp_path / "list.log").write_text(f"hipblaslt-bench - results\n# {BENCH}\nM,N,K,from\n1,2,3,{BENCH}\n")
    assert read_shapes(path) == [Shape(Problem(1, 2, 3))]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "gbk"])
def test_a_logs_encoding_makes_no_difference(tmp_path, encoding):
    (path := tmp_path / "out.txt").write_bytes(f"{BENCH}\r\n启动 50%\r{BENCH}\r\n".encode(encoding))
    assert read_shapes(path) == [Shape(Problem(4, 128, 64), calls=2)]


def test_a_log_may_be_longer_than_any_table(tmp_path):
    (path := tmp_path / "server.txt").write_text(f"{BENCH}\n" + "ok\n" * 1_100_000 + BENCH)
    assert read_shapes(path) == [Shape(Problem(4, 128, 64), calls=2)]


def test_memory_does_not_grow_with_a_piped_logs_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(log_lines, "_BLOCK", 4096)
    os.mkfifo(path := tmp_path / "pipe")
    data = (f"{BENCH}\n" + ("x" * 4000 + "\n") * 9).encode() * 1000
    threading.Thread(target=path.write_bytes, args=[data], daemon=True).start()
    tracemalloc.start()
    try:
        assert read_shapes(path) == [Shape(Problem(4, 128, 64), calls=1000)]
        assert tracemalloc.get_traced_memory()[1] < len(data) / 3
    finally:
        tracemalloc.stop()


def test_a_shape_list_may_come_through_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    threading.Thread(target=path.write_text, args=["M,N,K\n1,2,3\n"], daemon=True).start()
    assert read_shapes(path) == [Shape(Problem(1, 2, 3))]


def test_the_limits_are_on_distinct_shapes_and_on_one_line(read, monkeypatch):
    monkeypatch.setattr(logs, "MAX_SHAPES", 2)
    assert len(read(*(f"{BENCH} --iters {each}" for each in range(9)))) == 1
    with pytest.raises(InputError, match="log:3: more than 2 distinct shapes"):
        read(*(BENCH.replace("-n 4", f"-n {m}") for m in range(1, 9)))
    with pytest.raises(InputError, match="a line is longer than 16 MiB"):
        read("x" * (log_lines.MAX_LINE + 1))


def test_a_log_is_not_a_table(read, tmp_path):
    read(BENCH)
    with pytest.raises(InputError, match="a log or another tool's file; `aiter-gemm tune`"):
        read_table(tmp_path / "some.log")


@pytest.mark.gpu
def test_what_torch_itself_records(tmp_path):
    program = """
import torch
x, w = (torch.ones(rows, 128, dtype=torch.half, device="cuda")[:, :width] for rows, width in ((4, 64), (256, 64)))
torch.nn.functional.linear(x.contiguous(), w)
torch.nn.functional.linear(x, w.contiguous(), w[:, 0].contiguous())
"""
    settings = {"ENABLED": "1", "TUNING": "0", "RECORD_UNTUNED": "1"}
    done = run_python("-c", program, cwd=tmp_path, **{f"PYTORCH_TUNABLEOP_{name}": on for name, on in settings.items()})
    problem = Problem(4, 256, 64, "fp16", "fp16", "fp16")
    expected = [Shape(problem, ldb=128), Shape(problem._replace(bias=True), lda=128)]
    assert read_shapes(tmp_path / "tunableop_untuned0.csv") == expected, done.stderr

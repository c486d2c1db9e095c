"""`tune`, on the command lines of aiter's tuners."""

import pytest

from aiter_gemm import record, tgemm
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.tables import sources
from aiter_gemm.tables.read import read_whole_table
from aiter_gemm.tables.rows import Shape, Table
from aiter_gemm.tables.write import update_table
from aiter_gemm.tuner.benchmark import bench
from aiter_gemm.tuner.shapes import overridden
from aiter_gemm.tuner.tuning import tune
from support import CPU, inputs_for, row_for, write_rows

ON_CPU = ("--device", "cpu")


@pytest.fixture(autouse=True)
def shape_list(tmp_path):
    (tmp_path / "in.csv").write_text("M,N,K\n4,32,64\n")


def problems_in(path):
    return [str(row.problem) for row in read_whole_table(path).rows]


def test_a_whole_command_line(command, tmp_path):
    line = (
        "tune --untune_file in.csv --tuned_file=a.csv:b.csv -o2 all.csv --libtype asm,torch,hipblaslt --with-hipblaslt "
        "--indtype f16 --outdtype f32 --all_bias --preshuffle --mp 8 -k --shape_grouped --errRatio 0.05 --batch=100 "
        "--sort True --warmup 5 --iters 101 --nsets 1 512 --timeout 1800 -v --all"
    )
    status, _, err = command(*line.split(), *ON_CPU)
    assert status == 0, err
    assert problems_in(tmp_path / "a.csv") == [f"4x32x64 fp16>fp32{bias} preshuffled" for bias in ("", " bias")]
    assert ",ok," in (tmp_path / "all.csv").read_text() and "us for torch default" in err
    ignored = "--with-hipblaslt -k --shape_grouped --errRatio --batch --sort --warmup --iters --nsets --libtype"
    assert [each.split()[1].strip(",") for each in err.splitlines() if each.startswith("Ignoring")] == ignored.split()


@pytest.mark.parametrize(
    ("before", "dtype", "after"),
    [
        (Problem(1, 2, 3), "fp8", "fp8>bf16"), (Problem(1, 2, 3, outdtype="fp32"), "fp16", "fp16>fp32"),
        (Problem(1, 2, 3), "fp16", "fp16"), (Problem(1, 2, 3, "fp8", "fp8", scale="tensor"), "bf16", "bf16"),
    ],
)  # fmt: skip
def test_what_follows_the_input_type(before, dtype, after):
    (shape,) = overridden([Shape(before)], dtype, None, False, False)
    assert (str(shape.problem), shape.problem.scale) == (f"1x2x3 {after}", "tensor" if dtype == "fp8" else "none")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-i in.csv --libtype asm,flydsl", "leaves nothing to try"), ("-i in.csv --update_improved", "needs --compare"),
        ("-i in.csv --indtype f64", "--indtype is 'f64'"), ("--model_dir ./llama --tp 8", "no file or folder"),
        ("-i in.csv -o :", "--output is empty"),
    ],
)  # fmt: skip
def test_mistakes(command, arguments, message):
    status, _, err = command("tune", *arguments.split(), *ON_CPU)
    assert status == 2 and message in err


def test_the_defaults_are_the_recording_and_the_table_in_aiters_variable(command, tmp_path, monkeypatch):
    with record(sources.user_folder("recordings")):
        tgemm.mm(*inputs_for(CPU, 3, 32, 64))
    header = "gfx,cu_num,M,N,K,libtype,solidx,splitK,kernelName"
    (tmp_path / "mine.csv").write_text(f"{header}\ngfx942,304,3,32,64,asm,5,13,theirs\n")
    monkeypatch.setenv("AITER_CONFIG_GEMM_BF16", "mine.csv")
    monkeypatch.setenv("AITER_TUNE_GEMM", "1")
    original = (tmp_path / "mine.csv").read_bytes()
    status, _, err = command("tune", "-o2", "", *ON_CPU)
    assert (status, (tmp_path / "mine.csv").read_bytes()) == (0, original) and "stays as it is" in err
    assert [problems_in(each) for each in sources.files_in(sources.user_folder())] == [["3x32x64 bf16"]]
    assert command("table", "convert", "mine.csv")[0] == 0
    status, _, err = command("tune", *ON_CPU)
    assert status == 0 and "To serve from" not in err
    rows = read_whole_table(tmp_path / "mine.csv").rows
    assert [(row.solution.backend, row.extras) for row in rows] == [("asm", (("splitK", "13"),)), ("torch", ())]
    status, out, _ = command("table", "check", "mine.csv", *ON_CPU)
    assert status == 0 and "1 row names a kernel that only aiter has" in out


@pytest.mark.parametrize("arguments", ["--run_config t.csv", "--run_config -i in.csv -o t.csv"])
def test_run_config_only_benchmarks(command, tmp_path, monkeypatch, arguments):
    monkeypatch.setenv("AITER_GEMM_RECORD", "recorded")
    before = write_rows(tmp_path / "t.csv", row_for(Problem(4, 32, 64), Solution("torch", "swap_fp32"))).read_bytes()
    status, out, _ = command("tune", *arguments.split(), *ON_CPU)
    assert (status, "torch swap_fp32" in out, (tmp_path / "t.csv").read_bytes()) == (0, True, before)
    assert not (tmp_path / "recorded").exists()


@pytest.mark.parametrize(
    ("options", "saved"), [("", []), ("--update_improved", [4]), ("--update_improved --min_improvement_pct 1", [4, 99])]
)
def test_compare_saves_only_what_improves_and_only_if_asked(command, tmp_path, monkeypatch, options, saved):
    """Tuning and timing are replaced, so that which rows improve does not depend on this machine."""

    def tuned(shapes, places, backends, table, **options):
        update_table(table, Table("", [row_for(each.problem, Solution("torch", "fp32")) for each in shapes]))
        return True

    def timed(shape, place, measure=bench._measure):
        result = measure(shape, place)
        return result | {"ratio": {4: 1.5, 99: 1.02}[shape.problem.m] if result["kernel"] == "fp32" else 1}

    monkeypatch.setattr(tune, "tune", tuned)
    monkeypatch.setattr(bench, "_measure", timed)
    (tmp_path / "in.csv").write_text("M,N,K\n4,32,64\n99,32,64\n")
    write_rows(tmp_path / "t.csv", row_for(Problem(1000, 32, 64), Solution("torch")))
    status, out, err = command("tune", "-i", "in.csv", "-o", "t.csv", "--compare", *options.split(), *ON_CPU)
    assert status == 0 and "+50.0%" in out, err
    assert [row.problem.m for row in read_whole_table(tmp_path / "t.csv").rows] == [*saved, 1000]
    assert len(problems_in(tmp_path / "t.csv.candidate")) == 2

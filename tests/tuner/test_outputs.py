"""What the commands do to the file that they are told to write."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.tables.read import read_whole_table
from support import row_for, write_rows

AITERS = "gfx,cu_num,M,N,K,libtype,solidx,splitK,kernelName\ngfx942,304,3,32,64,asm,5,13,theirs\n"
MERGE, TUNE = "table merge ours.csv -o", "tune -i ours.csv --device cpu --libtype torch -o"
REPORT = "report --table ours.csv --device cpu -o"


@pytest.fixture(autouse=True)
def ours(tmp_path):
    return write_rows(tmp_path / "ours.csv", row_for(Problem(4, 32, 64), Solution("torch")))


def sizes_in(path):
    return sorted(row.problem.m for row in read_whole_table(path).rows)


@pytest.mark.parametrize("line", [MERGE, TUNE, TUNE.replace("-o", "--compare --update_improved -o")])
@pytest.mark.parametrize("content", [AITERS, AITERS.splitlines()[0]])
def test_aiters_table_is_not_written_to(command, tmp_path, line, content):
    (theirs := tmp_path / "theirs.csv").write_text(content)
    status, _, err = command(*line.split(), "theirs.csv")
    assert (status, theirs.read_text()) == (2, content) and "aiter-gemm table convert theirs.csv" in err
    assert sorted(os.listdir(tmp_path)) == ["ours.csv", "theirs.csv"]


def test_convert_keeps_the_original_and_any_older_backup(command, tmp_path):
    (theirs := tmp_path / "theirs.csv").write_text(AITERS)
    (tmp_path / "theirs.csv.bak").write_text("older")
    assert [command("table", "convert", theirs)[0] for _ in range(2)] == [0, 0]
    assert [each.read_text() for each in sorted(tmp_path.glob("*.bak*"))] == ["older", AITERS]
    assert (command(*MERGE.split(), theirs)[0], sizes_in(theirs)) == (0, [3, 4])
    assert read_whole_table(theirs).rows[0].extras == (("splitK", "13"),)


def test_text_in_another_encoding_merges_with_ascii_alone(command, tmp_path):
    for name, encoding in (("gbk.csv", "gbk"), ("utf8.csv", "utf-8")):
        (tmp_path / name).write_text("gfx,cu_num,M,N,K,libtype,layer\nsm90,132,8,32,64,torch,注意力\n", encoding)
    assert [command("table", "merge", "gbk.csv", "ours.csv", "-o", "all.csv")[0] for _ in range(2)] == [0, 0]
    before = (tmp_path / "all.csv").read_bytes()
    assert ",注意力\n" in before.decode("gbk")
    for line in ("gbk.csv utf8.csv", "utf8.csv -o all.csv", "gbk.csv -o utf8.csv"):
        status, out, err = command("table", "merge", *line.split())
        assert (status, out) == (2, "") and "utf8.csv; save it as UTF-8" in err
    assert (tmp_path / "all.csv").read_bytes() == before


@pytest.mark.parametrize(("line", "start"), [(MERGE, "format,"), (TUNE, "format,"), (REPORT, "<!DOCTYPE")])
def test_a_pipe_gets_the_file_once_and_stays_a_pipe(command, tmp_path, line, start):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as reader:
        received = reader.submit(pipe.read_text)
        held = os.open(pipe, os.O_WRONLY)  # So that the reader ends even if the command fails.
        try:
            status, _, err = command(*line.split(), pipe)
        finally:
            os.close(held)
    assert status == 0 and pipe.is_fifo() and "To serve from" not in err, err
    assert received.result().startswith(start) and received.result().count(start) == 1


@pytest.mark.parametrize("line", [MERGE, TUNE])
def test_redirected_stdout_gets_the_table_alone_after_what_it_held(command, tmp_path, line):
    stdout = os.dup(1)
    with (path := tmp_path / "out.csv").open("w") as file:
        print("# mine", file=file, flush=True)
        os.dup2(file.fileno(), 1)
        try:
            status, out, _ = command(*line.split(), "/dev/stdout")
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
    assert (status, out, sizes_in(path), read_whole_table(path).notes) == (0, "", [4], ["mine"])


@pytest.mark.parametrize("line", [MERGE, TUNE, REPORT, f"{TUNE} t.csv --profile", "bench -i ours.csv --json"])
def test_a_tilde_never_becomes_a_folder(command, tmp_path, monkeypatch, line):
    monkeypatch.setenv("HOME", "")
    status, _, err = command(*line.split(), "~/file")
    assert status == 2 and "no home folder" in err and not (tmp_path / "~").exists()


def test_a_tilde_that_the_shell_has_left_is_the_home_folder(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert command("table", "merge", "ours.csv", "--output=~/t.csv")[0] == 0
    assert sizes_in(tmp_path / "home/t.csv") == [4]

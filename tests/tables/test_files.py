"""A user's files keep their text, owner and access, and their folders are read as they are found."""

import errno
import logging
import os

import pytest

import aiter_gemm
from aiter_gemm.core.errors import InputError, TableWarning
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.core.warning import logger, warn_once
from aiter_gemm.dispatch import state
from aiter_gemm.tables import sources
from aiter_gemm.tables.read import read_shapes, read_whole_table
from aiter_gemm.tables.rows import Table
from aiter_gemm.tables.write import update_table
from support import row_for, write_rows

ROW = row_for(Problem(4, 32, 64), Solution("torch"))
NEW = Table("", [ROW])


def table_with(text):
    return f"# {text}\ngfx,cu_num,M,N,K,libtype,{text}\nsm90,132,8,32,64,torch,{text}\n"


@pytest.mark.parametrize(
    ("encoding", "text", "written_as"),
    [
        ("gbk", "注意力", "gbk"), ("shift_jis", "表示ポイント", "shift_jis"), ("cp1252", "Größe – 5 €", "cp1252"),  # noqa: RUF001
        ("cp1251", "внимание", "cp1251"), ("utf-8-sig", "注意力", "utf-8"), ("utf-16", "注意力", "utf-8"),
        ("utf-16-le", "注意力", "utf-8"), ("utf-16-be", "Größe", "utf-8"),
    ],
)  # fmt: skip
def test_a_rewrite_keeps_the_users_text(tmp_path, encoding, text, written_as):
    (path := tmp_path / "t.csv").write_text(table_with(text), encoding=encoding)
    for _ in range(2):
        update_table(path, NEW)
        assert path.read_text(encoding=written_as).count(text) == 3
    assert {row.problem.m for row in read_whole_table(path).rows} == {4, 8}


@pytest.mark.parametrize(
    ("content", "new"),
    [
        (table_with("注意力").encode("gbk"), Table("", [ROW], notes=["Größe"])),
        (table_with("注意聽").encode("gbk"), NEW),  # Its last bytes are those of a no-break space in UTF-8.
        (table_with("テンポ").replace(",", "|").encode("shift_jis"), NEW),  # Its last byte is a bar.
        (table_with("a").encode("utf-16") + b"\xe9", NEW),
    ],
)
def test_text_that_would_not_survive_is_refused_with_the_cure(tmp_path, content, new):
    (path := tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=r"t\.csv: .*save it as UTF-8"):
        update_table(path, new)
    assert path.read_bytes() == content


def test_windows_1252_has_its_own_spaces_and_apostrophes(tmp_path):
    (path := tmp_path / "t.csv").write_text("M\xa0;N;K;dtype\n8\xa0;4\u2019096;7\xa0168;\xa0fp16\n", encoding="cp1252")
    assert [str(shape.problem) for shape in read_shapes(path)] == ["8x4096x7168 fp16"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_root_leaves_a_users_table_and_its_lock_to_that_user(tmp_path):
    path = write_rows(tmp_path / "theirs/t.csv", ROW)
    for each in (path, path.parent):
        os.chown(each, 1234, 5678)
    update_table(path, NEW)
    assert [(each.stat().st_uid, each.stat().st_gid) for each in path.parent.iterdir()] == [(1234, 5678)] * 2


def test_the_lock_of_a_shared_folder_is_shared_and_then_left_alone(tmp_path):
    path, lock = tmp_path / "t.csv", tmp_path / ".t.csv.lock"
    tmp_path.chmod(0o775)
    umask = os.umask(0o077)
    try:
        update_table(path, NEW)
    finally:
        os.umask(umask)
    assert lock.stat().st_mode & 0o777 == 0o664
    lock.chmod(0o460)
    update_table(path, NEW)
    assert lock.stat().st_mode & 0o777 == 0o460


def test_a_rewritten_table_has_a_new_time(tmp_path):
    os.utime(path := write_rows(tmp_path / "t.csv", ROW), (1, 1))
    update_table(path, NEW)
    assert path.stat().st_mtime > 1


def test_what_else_lies_in_a_folder_is_passed_over(tmp_path):
    table = write_rows(tmp_path / "t.csv", ROW)
    (owner_file := tmp_path / "~$t.csv").write_bytes(b"\x05alice\0\0")
    (tmp_path / "old.csv").mkdir()
    os.mkfifo(tmp_path / "pipe.csv")
    assert sources.expand([tmp_path]) == sources.expand([table, owner_file]) == [table]


def test_a_folder_that_cannot_be_read_is_named(monkeypatch):
    folder = write_rows(sources.user_folder() / "t.csv", ROW).parent

    def listed(path, listdir=os.listdir):  # No mode keeps root out.
        if path == folder:
            raise PermissionError(errno.EACCES, "Permission denied")
        return listdir(path)

    monkeypatch.setattr(os, "listdir", listed)
    with pytest.raises(ValueError, match=r"tables: cannot read this folder \(Permission denied"):
        aiter_gemm.load_tables(folder)
    with pytest.warns(TableWarning, match="tables: cannot read this folder"):
        assert aiter_gemm.stats()["tables"]


def test_with_no_home_tables_serve_and_no_folder_appears(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XDG_DATA_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert aiter_gemm.stats()["tables"]
    with pytest.raises(ValueError, match="no home folder; set HOME"), aiter_gemm.record("~/shapes"):
        pass
    monkeypatch.setenv("AITER_TUNE_GEMM", "1")
    state.reset()
    with pytest.raises(ValueError, match="set HOME or XDG_DATA_HOME"), aiter_gemm.record("shapes"):
        pass
    assert not list(tmp_path.iterdir())


def test_warnings_and_the_log_are_plain_text(caplog):
    message = "\x1b[1;31mred\x1b[0m \x1b]0;title\x07 \udce9"
    with pytest.warns(TableWarning) as warned, caplog.at_level(logging.DEBUG, "aiter_gemm"):
        warn_once("topic", message)
        logger().debug("%s", message)
    plain = "red \ufffd]0;title\ufffd \ufffd"
    assert (str(warned[0].message), caplog.messages) == (f"aiter_gemm: {plain}", [plain])

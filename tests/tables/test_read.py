"""A file gives the same rows however it was saved, or an error that names the place and the cause."""

import csv
import io

import pytest

from aiter_gemm.core.device import Device
from aiter_gemm.core.errors import InputError
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.tables import cells, text
from aiter_gemm.tables.read import read_shapes, read_table, read_whole_table
from aiter_gemm.tables.rows import Evidence, Shape

GRID = [
    ["gfx", "cu_num", "M", "N", "K", "bias", "dtype", "libtype", "kernelName", "params", "us"],
    [
        "gfx942",
        "304",
        "16",
        "4096",
        "7168",
        "True",
        "torch.bfloat16",
        "triton",
        "split_k",
        "split=4 block_m=16",
        "12.5",
    ],
    ["gfx942", "304", "1", "256", "512", "False", "torch.float16", "torch", "", "", ""],
]
CARD = Device("gfx942", 304, "")
EXPECTED = [
    (
        CARD,
        Problem(16, 4096, 7168, bias=True),
        Solution.of("triton", "split_k", split=4, block_m=16),
        "",
        Evidence(12.5),
    ),
    (CARD, Problem(1, 256, 512, "fp16", "fp16", "fp16"), Solution("torch"), "", Evidence()),
]


def saved(grid=GRID, change=lambda cell: cell, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **dialect}).writerows([map(change, row) for row in grid])
    return buffer.getvalue()


PLAIN = saved()
INDEXED = [[index, *row] for index, row in zip(("", "0", "1"), GRID, strict=True)]
WAYS = {
    "plain": PLAIN,
    "bom": PLAIN.encode("utf-8-sig"),
    "utf-16 with tabs": saved(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "utf-16 without a mark": PLAIN.encode("utf-16-be"),
    "windows-1252": ("Größen für März\n" + PLAIN).encode("cp1252"),
    "old mac": saved(lineterminator="\r"),
    "converted twice": saved(lineterminator="\r\r\n"),
    "no last newline": PLAIN.rstrip(),
    "semicolons and decimal commas": "sep=;\n" + saved(delimiter=";").replace("12.5", "12,5").replace("4096", "4.096"),
    "copied with its code fence": f"```csv\n{PLAIN}```\n",
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "spaces": saved(change=lambda cell: f" {cell} "),
    "upper case": PLAIN.upper().replace("SPLIT_K", "split_k"),
    "header spelling": PLAIN.replace("cu_num", "CU Num").replace("kernelName", "kernel_name"),
    "column order": saved([row[::-1] for row in GRID]),
    "titles and blanks": 'Tuned GEMMs,,\n\n# "draft\n' + PLAIN.replace("\n", '\n,,,\n\n# it\'s "fine\n'),
    "floats for integers": PLAIN.replace("4096", "4096.0").replace("7168", "7.168E+03"),
    "thousands": PLAIN.replace("4096", '"4,096"').replace("7168", "7\u00a0168"),
    "short dtypes": PLAIN.replace("torch.bfloat16", "bf16").replace("torch.float16", "half"),
    "ones and zeros": PLAIN.replace("True", "1").replace("False", "0"),
    "trailing commas": PLAIN.replace("\n", ",,\n"),
    "pandas index and NaN": saved(INDEXED, lambda cell: cell or "NaN"),
    "joined files": saved(GRID[:2]) + "\ufeff" + saved(GRID[::2]),
    "rocm feature flags": PLAIN.replace("gfx942", "gfx942:sramecc+:xnack-"),
}  # fmt: skip


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "t.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize("way", WAYS)
def test_however_it_was_saved(file, way):
    path = file(WAYS[way])
    assert [row[:5] for row in read_whole_table(path).rows] == EXPECTED
    assert [shape.problem for shape in read_shapes(path)] == [row[1] for row in EXPECTED]


def test_rows_know_their_lines(file):
    assert [row.line for row in read_table(file(WAYS["titles and blanks"])).rows] == [8, 12]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",16,", ",0,", "column M is '0'; expected at least 1"),
        (",16,", ",-4,", "column M is '-4'; expected at least 1"),
        (",16,", ",,", "column M is ''; expected a value"),
        (",16,", ",1e400,", "column M is '1e400'; expected at most"),
        ("4096", "4096.5", "column N is '4096.5'; expected a whole number"),
        ("4096", "4.096", "column N is '4.096'; expected a whole number"),
        ("4096", "32.000", "column N is '32.000'; this could be 32 or 32000"),
        ("4096", "4,096", "12 cells where the header has 11"),
        (",12.5", "", "10 cells where the header has 11"),
        ("True", "maybe", "column bias is 'maybe'; expected True or False"),
        ("torch.bfloat16", "__import__('os').abort()", "column dtype is .*; expected one of bf16"),
        ("split=4", "split=2**2", "column params is .*; expected distinct words"),
        ("split=4", "split=4 split=2", "column params is .*; expected distinct words"),
        ("12.5", "fast", "column us is 'fast'; expected a number"),
        ("triton", "", "column libtype is ''; expected a value"),
    ],
)
def test_a_bad_cell_is_named_and_spoils_only_its_row(file, old, new, message):
    path = file(PLAIN.replace(old, new))
    assert [row[:5] for row in read_table(path).rows] == EXPECTED[1:]
    with pytest.raises(InputError, match=f"t.csv:2: {message}"):
        read_whole_table(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        ("1,2,3\n", "found no header"),
        ("title\nM,N,depth\n1,2,3\n", "t.csv:2: the header has no column K"),
        ("M,N,K,m\n1,2,3,4\n", "column M twice"),
        ('M,N,K\n1,"2,3\n4,5,6\n', "is a quote left open"),
        (b"PK\x03\x04....", "save it as CSV"),
        (b"\x7fELF\x02\x00\x00", "not a text file"),
        ("M,N,K,kernelId\n1,2,3,7\n", "aiter's quantized or batched tables"),
        ("M,N,K\n#REF!,2,3\n", "column M is '#REF!'"),
        ("format,M,N,K\n2,1,2,3\n", "column format is 2, but this release reads only 1"),
        ("M,N,K,ldb\n1,2,64,32\n", "column ldb is 32; expected at least 64"),
    ],
)
def test_a_bad_file(file, content, message):
    with pytest.raises(InputError, match=message):
        read_shapes(file(content))


def test_a_rows_least_m_is_at_most_its_own(file):
    lines = (f"sm90,132,{m},8,8,torch,{least}" for m, least in ((48, 33), (48, 48), (48, ""), (32, 33), (48, "x")))
    table = read_table(file("\n".join(["gfx,cu_num,M,N,K,libtype,Min M", *lines])))
    assert [row.min_m for row in table.rows] == [33, 48, 0]
    assert "t.csv:5: column min_M is 33; expected at most M, which is 32" in table.errors[0]
    assert "t.csv:6: column min_M is 'x'; expected a whole number" in table.errors[1]


def test_a_shape_list_is_not_a_table(file):
    with pytest.raises(InputError, match=r"not a tuning table.*aiter-gemm tune"):
        read_table(file("M,N,K\n1,2,3\n"))


def test_oversized_files_are_refused(file):
    with pytest.raises(InputError, match="more than 1,000,000 rows"):
        read_shapes(file("M,N,K\n" + "1,1,1\n" * 1_000_001))
    with (path := file("M,N,K\n")).open("ab") as sparse:
        sparse.truncate(text.MAX_BYTES + 1)
    with pytest.raises(InputError, match="larger than 256 MiB"):
        read_shapes(path)


def test_a_shape_lists_defaults(file):
    path = file("id,M,N,K,dtype,ldb,count\n#1,4,128,64,,128,7\n#2,4,128,64,fp8,64,\n#3,1,2,3,fp32,,0\n# off,9,9,9,,,\n")
    assert read_shapes(path) == [
        Shape(Problem(4, 128, 64), ldb=128, calls=7),
        Shape(Problem(4, 128, 64, "fp8", "fp8", "bf16", scale="tensor")),
        Shape(Problem(1, 2, 3, "fp32", "fp32", "fp32"), calls=0),
    ]


def test_fp8_in_a_table_is_the_rows_own_cards_format(file):
    path = file("gfx,cu_num,M,N,K,dtype,libtype\ngfx942,304,1,2,3,fp8,torch\ngfx950,256,1,2,3,fp8,torch\n")
    assert [row.problem.dtype for row in read_table(path).rows] == ["e4m3fnuz", "e4m3fn"]


@pytest.mark.parametrize(
    ("cell", "delimiter", "value"),
    [
        ("1,234.5", ",", 1234.5),
        ("1,234", ",", 1234),
        ("1.234,5", ";", 1234.5),
        ("1,234", ";", 1.234),
        ("#N/A", ",", None),
    ],
)
def test_measurements(cell, delimiter, value):
    assert cells.measurement(cell, delimiter) == value

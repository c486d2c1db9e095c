"""`aiter-gemm report`."""

import re
from html.parser import HTMLParser
from xml.etree.ElementTree import canonicalize

import pytest
import torch

from aiter_gemm.backends import BACKENDS
from aiter_gemm.core.device import Device
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.tables.rows import Evidence
from support import ROOT, row_for, run_python, write_rows

HOSTILE = "</title></svg>\"'><script>alert(1)</script><img src=x onerror=alert(2)>&amp;"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.rows, self.text, self._open = set(), set(), [], "", []
        self.feed(path.read_text(encoding="utf-8"))
        assert not self._open

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}
        self._open += [tag] * (tag != "meta")
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        self.text += f"{data}\n"
        if {"td", "th"} & set(self._open):
            self.rows[-1][-1] += data


def timed(m, us, torch_us, kernel="swap", n=32, **card):
    return row_for(Problem(m, n, 64), Solution("torch", kernel), **card)._replace(evidence=Evidence(us, torch_us))


@pytest.fixture
def report(command, tmp_path):
    def run(rows, calls=None, *options):
        write_rows(tmp_path / "t.csv", *rows)
        if calls:
            (tmp_path / "calls.csv").write_text("M,N,K,calls\n" + "".join(f"{m},32,64,{n}\n" for m, n in calls.items()))
            options += ("-i", "calls.csv")
        status, out, err = command("report", "--table", "t.csv", "--device", "cpu", *options)
        assert status == 0, err
        return out, Page(tmp_path / "report.html")

    return run


def test_the_saving_is_weighted_by_calls(report):
    out, page = report([timed(1, 10, 30), timed(64, 100, 100, "default")], {1: 1000, 64: 10, 4000: 7})
    assert "serve 1,010 of 1,017 calls" in out
    assert "take 11.00 ms where torch takes 31.00 ms: a saving of 20.00 ms, or 2.82x" in out
    assert ["32 x 64, bf16", "1,010", "31.00 ms", "11.00 ms", "20.00 ms", "2.82x", "0.0%"] in page.rows
    assert ["32 x 64", "torch3.00x", "torch1.00x"] in page.rows
    assert ["4000x32x64 bf16", "7"] in [row[:2] for row in page.rows]


def test_a_call_below_a_rows_least_m_has_no_row(report):
    out, page = report([timed(48, 10, 20)._replace(min_m=40), timed(64, 10, 20)], {39: 1, 40: 2})
    assert "serve 2 of 3 calls" in out and ["39x32x64 bf16", "1"] in [row[:2] for row in page.rows]


def test_coverage_follows_dispatch_past_stale_and_declined_rows(report):
    rows = [timed(1, 1, 50, "gone"), timed(4, 10, 20), timed(64, 5, 10, name="Another CPU"), timed(4, 1, 9, n=48)]
    rows.append(row_for(Problem(300, 32, 64), Solution("scaled_mm")))
    out, page = report(rows, {1: 1, 4: 2, 64: 3, 300: 4})
    counts = {row[0]: row[2] for row in page.rows if len(row) == 5}
    assert counts.items() >= {
        "A row at a nearby M": "1", "A row for this very shape": "2", "A row from another card": "3", "No row": "4",
    }.items()  # fmt: skip
    assert "serve 3 of 10 calls" in out and "Another card's rows serve 3 calls" in out
    assert "or 2.00x." in out and "48 x 64" not in page.text
    assert ["1x32x64 bf16", "stale: torch has no kernel 'gone'", "t.csv:2"] in page.rows
    assert any(row[0] == "300x32x64 bf16" and row[1].startswith("declined") for row in page.rows)


def test_the_headline_does_not_hide_the_time_that_has_no_row(report):
    out, _ = report([timed(1, 1, 2)], {1: 10, 10**6: 10})
    assert out.startswith("Coverage is under 0.1%") and "or 2.00x. Over all the calls, expect about 1.00x" in out


def test_tune_and_report_give_one_coverage(command, report, tmp_path):
    """The row's own time is far above its estimate, and M = 8 is beyond what `tune` plans for a row at 16."""
    rows = [timed(16, 9000, 9000)]
    out, page = report(rows, {8: 20, 16: 50, 10**5: 1})
    (covered,) = re.findall(r"Coverage is [\d.]+%", out)
    assert 5 < float(covered[12:-1]) < 50 and covered in page.text
    lines = {row[0]: float(row[4][:-1]) for row in page.rows if len(row) == 5 and row[0].startswith("A row")}
    assert sum(lines.values()) == pytest.approx(float(covered[12:-1]), abs=0.11)
    assert covered in command("tune", "-i", "calls.csv", "-o", "t.csv", "--device", "cpu", "--budget", "0.001")[1]


def test_another_cards_page_does_not_depend_on_the_triton_here(command, tmp_path, monkeypatch):
    pages = set()
    for missing, version in ((None, "3.6"), (None, "3.9"), ("Triton is not installed", "")):
        monkeypatch.setattr("aiter_gemm.backends.triton.backend.unavailable", lambda missing=missing: missing)
        monkeypatch.setattr(type(BACKENDS["triton"]), "version", lambda self, place, each=version: f"triton-{each}")
        assert command("report", "--card", "h200", "-i", ROOT / "configs/suites/blockscale.csv")[0] == 0
        pages.add((tmp_path / "report.html").read_text())
    (page,) = pages
    assert "Coverage is 100.0%" in page and "None was found" in page


def test_of_rows_for_several_versions_another_cards_page_takes_the_newest(report):
    rows = [timed(1, us, 8, name="Z9")._replace(libver=f"triton-3.{minor}") for us, minor in ((4, 6), (1, 10), (2, 9))]
    assert "1 row is 8.00x torch." in report(rows, None, "--card", "z9")[0]


def test_layers_are_named_beside_their_shapes_and_fit_the_legend(report, tmp_path):
    long = "W" * 40
    (tmp_path / "s.csv").write_text(f"Layer,M,N,K\nmlp.{long},1,32,64\n<b>up,1,32,64\nhead,1,99,64\n")
    _, page = report([timed(1, 1, 2)], None, "-i", "s.csv")
    starts = [row[:2] for row in page.rows]
    assert ["32 x 64, bf16", f"mlp.{long}, <b>up"] in starts and ["1x99x64 bf16", "head"] in starts
    assert f"32 x 64 ({long}, <b>up)" in page.text and "b" not in page.tags
    assert int(re.search(r'viewBox="0 0 (\d+)', (tmp_path / "report.html").read_text())[1]) > 690 + 12 * len(long)


def test_a_models_config_stands_in_for_a_recording(command, tmp_path):
    pytest.importorskip("transformers")
    status, out, _ = command("report", "--card", "h200", "--model", ROOT / "scripts/models/llama-3-8b.json")
    assert status == 0 and out.startswith("Coverage is")
    assert ["6144 x 4096, bf16", "self_attn.qkv_proj"] in [row[:2] for row in Page(tmp_path / "report.html").rows]


def test_the_roofs_are_measured_on_the_card_in_hand(command, tmp_path, place):
    row = row_for(Problem(1, 32, 64), Solution("torch"), place)._replace(evidence=Evidence(10, 10))
    status, _, err = command("report", "--table", write_rows(tmp_path / "t.csv", row), "--device", place.type)
    assert status == 0, err
    assert "torch's large product, timed for this page" in Page(tmp_path / "report.html").text


def test_a_busy_card_costs_only_the_measured_roofs(report, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError

    assert "timed for this page" in report([timed(1, 1, 2)])[1].text
    monkeypatch.setattr("aiter_gemm.tuner.machine.peak_flops", full)
    assert "the best rates among the card's rows. Their slope" in report([timed(1, 1, 2)])[1].text


def test_a_loss_is_shown_as_one(report):
    assert "a saving of -5.00 us, or 0.50x" in report([timed(1, 10, 5)], {1: 1})[0]


@pytest.mark.parametrize("us", [None, 0, -1, float("inf"), 1e-300, 1e300])
def test_rows_without_usable_times_promise_nothing(report, us):
    for rows in ([timed(1, us, 5)], [timed(1, 5, us)]):
        assert "no saving can be estimated" in report(rows, {1: 5})[0]


def test_names_from_files_stay_text(command, tmp_path):
    card = Device("sm90", 132, HOSTILE)
    rows = [timed(1, 1, 2), timed(2, 1, 2, HOSTILE), timed(4, 1, 2)._replace(solution=Solution(HOSTILE))]
    table = write_rows(tmp_path / '<img src=x onerror="alert(3)">.csv', *(row._replace(device=card) for row in rows))
    assert command("report", "--table", table, "-i", table, "--card", "script")[0] == 0
    page = Page(tmp_path / "report.html")
    assert page.text.count(HOSTILE) >= 3 and table.name in page.text
    assert not page.tags & {"script", "img", "link", "iframe"} and not page.attributes & {"src", "onerror"}


def test_a_stale_rows_cause_stays_text_and_a_long_list_is_cut(report):
    page = report([timed(m, 1, 2, f"<b>\x1b{m}") for m in range(1, 104)])[1]
    assert "b" not in page.tags and "\x1b" not in page.text
    assert sum("torch has no kernel '<b>" in row[1] for row in page.rows) == 100 and "There are 3 more." in page.text


def test_the_shipped_table_makes_one_page_that_needs_nothing_else(command, tmp_path):
    status, out, _ = command("report", "--card", "h200", "-o", "new/page.html")
    page, text = Page(tmp_path / "new/page.html"), (tmp_path / "new/page.html").read_text()
    assert status == 0 and re.match(r"\d+ rows are 1\.\d\dx torch", out)
    assert "Roofline of NVIDIA H200" in page.text and not page.attributes & {"src"}
    assert set(re.findall(r'href="(.)', text)) == {"#"} and "url(" not in text
    for x, y in re.findall(r'cx="(.*?)" cy="(.*?)"', text):
        assert 64 <= float(x) <= 690 and 40 <= float(y) <= 332


def test_it_replaces_only_its_own_kind_of_file(command, tmp_path):
    (tmp_path / "mine.html").write_text("<!DOCTYPE html>\n<p>mine")
    status, _, err = command("report", "--card", "h200", "-o", "mine.html")
    assert status == 2 and "holds something else" in err and (tmp_path / "mine.html").read_text().endswith("mine")
    assert [command("report", "--card", "h200")[0] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    ("options", "message"), [("--device cpu", "no table has a row for"), ("--card z9", "matches 0")]
)
def test_a_card_with_no_rows_is_told_which_have_some(command, tmp_path, options, message):
    status, _, err = command("report", *options.split())
    assert status == 2 and message in err and "NVIDIA H200" in err and not (tmp_path / "report.html").exists()


@pytest.mark.triton
def test_the_readmes_plot_is_of_the_shipped_table():
    drawn = run_python(ROOT / "scripts/readme_plot.py").stdout
    assert canonicalize(drawn, strip_text=True) == canonicalize(from_file=ROOT / "docs/speed-up.svg", strip_text=True)

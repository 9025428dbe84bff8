"""Each format, read back as its own readers would read it."""

import csv
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from PIL import Image
from rich.cells import cell_len

import rdk
from rdk.evaluate import columns
from rdk.evaluate.figures import figure_of, plots_of
from rdk.evaluate.formats.latex import escaped
from rdk.evaluate.intervals import Estimate
from rdk.evaluate.results import Missed, Row
from rdk.maps.reach import Lacking, Reach, Share
from rdk.store.recommendation import Recommendation
from rdk_cli.console import show_facts, show_table
from tests.support.commands import error_of, run

ODD = r"=a|b *c* <script>&$x_1%#{ \d [e](f) ``` --é"
HASH, COMMAND = "5e" * 32, f"rdk compare '{ODD}'"


@pytest.fixture
def comparison():
    """The head that is fastest is not the one that reads least, nor the one that drafts best."""

    def row(head, speed, retention, read, **more):
        figures = {"speedup": speed, "retention": retention, "expected_length": retention / 40}
        figures = {name: Estimate(x, x * 0.98, x * 1.02) for name, x in figures.items()}
        categories = {ODD: figures, "漢字\x1b\n": {"retention": Estimate(77, 77, 77, rough=True)}}
        return Row(head, None, 900, read, 10.0, figures, categories, **more)

    rows = [row("full", 1, 100, 900, note="300 of 900 tokens"), row("sketch", 0.8, 99, 90)]
    rows += [row("boosted", 1.3, 140, 300, missed=[Missed(5, "<b>", 2)]), row(ODD, 1.1, 150, 800)]
    share, commands = Share(50, 18.0, 19.0, 40.0), {"SGLang": [f"sglang serve '{ODD}'"]}
    return rdk.Comparison(
        rows,
        "agreement",
        {"target": ODD, "prompts": 20},
        "Recommended: boosted.",
        "boosted",
        warnings=["few prompts"],
        recommendation=Recommendation("boosted", 1.3, (1.27, 1.33), "H100", 1, commands),
        reach=Reach(
            300,
            900,
            share,
            {ODD: share, "prose": share},
            [Lacking(7, "<i>", 3), Lacking(8, "   ", 2)],
        ),
        bundle_hash=HASH,
        command=COMMAND,
    )


@pytest.fixture
def written(comparison, tmp_path):
    def write(suffix):
        rdk.write_report(comparison, file := tmp_path / f"report{suffix}")
        return file

    return write


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.pieces = [], [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.pieces.append(data.strip())


@pytest.mark.parametrize("suffix", [".html", ".md"])
def test_a_page_says_it_all_and_keeps_text_as_text(written, comparison, suffix):
    source = written(suffix).read_text()
    page = Page(MarkdownIt().enable("table").render(source) if suffix == ".md" else source)
    assert not {"script", "b", "i", "em"} & set(page.tags) and "\x1b" not in source
    assert all(link[0] == "#" for link in page.links)
    assert page.pieces.count(ODD) >= 5  # a head, a category, a column, reach's, and the target
    serve = comparison.recommendation.commands["SGLang"][0]
    assert {HASH, COMMAND, rdk.__version__, comparison.advice, serve} <= set(page.pieces)
    text = " ".join(page.pieces)
    assert "300 of the target's 900 tokens" in text and "'<i>'×3" in text and "few prompts" in text
    assert ("' \xa0\xa0'×2" if suffix == ".md" else "'   '×2") in text
    assert "1.30 [1.27, 1.33]" in text and "77.0" in text and "77.0 [" not in text
    defined = text[text.rindex("Terms") : text.rindex("Settings")]
    for term in columns.main_table(comparison)[0] + comparison.reach.table()[0][2:] + ["boosted"]:
        assert term in defined


def test_the_first_plot_has_the_recommended_setting_at_its_top(comparison):
    axes = figure_of(plots_of(comparison)[:1], comparison).axes[0]
    speeds = [bars.lines[0].get_xdata()[0] for bars in axes.containers]
    assert speeds == [0.8, 1, 1.1, 1.3] and "speed" in axes.get_xlabel()
    assert axes.get_yticklabels()[-1].get_text() == "boosted\n(recommended)"


def test_csv_has_whole_numbers_and_no_formulas(written):
    with written(".CSV").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["label"] for row in rows[:4]] == ["full", "sketch", "boosted", f"'{ODD}"]
    assert [row["category"] for row in rows[3:6]] == ["", f"'{ODD}", "漢字\\x1b\n"]
    assert float(rows[2]["speedup_low"]) == 1.3 * 0.98 and rows[2]["recommended"] == "True"
    origins = {(row["version"], row["bundle_hash"], row["command"]) for row in rows}
    assert origins == {(rdk.__version__, HASH, COMMAND)}


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONE])
def test_no_cell_begins_a_formula_however_the_file_is_split(
    written, comparison, delimiter, quoting
):
    befores = ["", "x;", "x\t", "x,", "x\n", "x\r", "x\r\n", "x; ", 'x;"', 'x"\t" ', ";;", " \t"]
    for row in comparison.results:
        names = [f"{before}{sign}A1" for before in befores for sign in "=+-@＝"]
        row.categories = dict.fromkeys(names, row.figures)
    comparison.command = "rdk compare 'a;=A1'"
    with written(".csv").open(newline="") as file:
        cells = [x for row in csv.reader(file, delimiter=delimiter, quoting=quoting) for x in row]
    assert sum("A1" in cell for cell in cells) >= len(names)
    assert not [cell for cell in cells if re.match(r'[\s"]*[-=+@＝]', cell)]


def test_tex_is_tables_with_every_character_escaped(written):
    comments, body = written(".tex").read_text().split("\n\n", 1)
    assert all(fact in comments for fact in (rdk.__version__, HASH, COMMAND))
    assert r"\textbf{boosted} & 1.30 [1.27, 1.33] &" in body and "<" not in body
    assert escaped(r"a_1 & 5% \x{--é漢") == (
        r"a\_1 \& 5\% \textbackslash{}x\{-{}-\'{e}\rdkchar{6F22}{漢}"
    )
    assert r"' \ \ '$\times$2" in body
    assert body.count(escaped(ODD)) == 5


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no TeX here")
def test_tex_compiles_with_no_package(written, tmp_path):
    written(".tex")
    paper = r"\documentclass{article}\begin{document}\input{report}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    words = ["pdflatex", "-interaction=batchmode", "-halt-on-error", "paper"]
    assert subprocess.run(words, cwd=tmp_path, capture_output=True).returncode == 0


@pytest.mark.filterwarnings("ignore:matplotlib's fonts lack")
def test_figures_are_what_their_names_say_and_carry_their_origin(written):
    svg = " ".join(ElementTree.parse(written(".svg")).getroot().itertext())
    with Image.open(file := written(".png"), formats=["PNG"]) as png:
        png.verify()  # each chunk's checksum
    with Image.open(file) as png:
        notes = png.text["Description"]
    for text in (svg, notes):
        assert all(fact in text for fact in (rdk.__version__, HASH, COMMAND))
    assert "(recommended)" in svg and "漢字" in svg
    pdf = written(".pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and len(re.findall(rb"/Type /Page\b", pdf)) == 3
    assert HASH.encode("utf-16-be") in pdf


def test_a_measured_comparison_with_a_failed_row_and_no_intervals(comparison, written):
    once = Estimate(0.7, float("nan"), float("nan"), rough=True)
    plain = Row("plain", None, 900, figures={"speedup": once}, output_throughput=35, identical=20)
    failed = Row("pruned", "var", 300, error="no memory")
    comparison.results[1:] = [replace(row, categories={}) for row in (plain, failed)]
    comparison.settings["repeats"] = 1
    text = written(".md").read_text()
    assert "| plain | 0.70 |" in text and "| 20/20 |" in text and "| failed |" in text
    assert "Speed is measured" in text and "nan" not in text
    assert "measured speed" in written(".html").read_text()
    comparison.results, comparison.warnings = [failed], ["it failed"]
    with pytest.raises(rdk.RdkError, match="nothing to plot; it failed"):
        written(".svg")


def test_a_report_is_checked_before_the_work(bundles, written, tmp_path):
    folder = bundles("eagle").path
    refusal = run("compare", folder, "--report", tmp_path / "table.docx", code=1).stderr
    assert refusal.startswith("error: cannot write") and ".tex, .svg, .pdf or .png" in refusal
    with pytest.raises(rdk.RdkError, match="name ends in"):
        written(".txt")
    with pytest.warns(rdk.RdkWarning, match="no suffix"):
        assert written("").read_text().startswith("<!doctype html>")
    (own := tmp_path / "own.html").write_text("mine\n")
    for words in (["compare", folder, "--report"], ["bench", "--ablate", folder, "--report"]):
        assert "--force" in error_of(*words, own)
        for allowed in ([written(".md")], [own, "--force"]):
            assert "batch must be" in error_of(*words, *allowed, "--batch", 0)  # the next check


@pytest.mark.filterwarnings("ignore::rdk.RdkWarning")
@pytest.mark.parametrize("suffix", [".html", ".md", ".tex", ".csv", ".svg", ".pdf", ".png"])
def test_a_report_is_replaced_only_while_it_is_as_written(written, comparison, tmp_path, suffix):
    for row in comparison.results:
        row.categories = {}  # fewer plots
    first = (file := written(suffix)).read_bytes()
    assert list(tmp_path.iterdir()) == [file]
    file = file.rename(tmp_path / f"moved{suffix}")
    comparison.bundle_hash = "7a" * 32
    rdk.write_report(comparison, file)
    assert file.read_bytes() != first
    middle = len(first) // 2
    for theirs in (b"mine", first + b"\n", first[:middle] + b"edit" + first[middle + 4 :]):
        file.write_bytes(theirs)
        with pytest.raises(rdk.RdkError, match="force=True"):
            rdk.write_report(comparison, file)
        assert file.read_bytes() == theirs
    rdk.write_report(comparison, file, force=True)
    assert file.read_bytes() != theirs


@pytest.mark.filterwarnings("ignore::rdk.RdkWarning")
def test_what_goes_into_a_paper_names_no_folder(written, comparison, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret").mkdir()
    target, prompts = "/secret/my secret/llama", ["/secret/a secret/p.jsonl", "secret/q.jsonl"]
    source = ", ".join([*prompts, "acme/chats:train"])
    flags = shlex.join(["--speculative-config", '{"model": "/secret/a secret/eagle"}'])
    comparison.settings |= dict(target=target, source=source, flags=flags, tree="3/1/4")
    comparison.advice = f"The head's best, from 20 prompts ({source}), in tokens/s."
    comparison.warnings = ["it's failed: /secret/secret/map.pt isn't there"]
    comparison.command = shlex.join(["rdk", "compare", "/secret/b", *prompts, "--x=~/secret/y"])
    for row, place in zip(comparison.results[1:], ("one", "two"), strict=False):
        row.map = f"/secret/{place}/map.pt"
    tex = written(".tex").read_text()
    assert "Draft heads for llama" in tex and "3/1/4" in tex and "two/map.pt" in tex
    assert "(p.jsonl, q.jsonl, acme/chats:train), in tokens/s" in tex
    assert "rdk compare b 'p.jsonl' q.jsonl '--x=y'" in tex
    for suffix in (".tex", ".svg", ".pdf", ".png"):
        content = written(suffix).read_bytes()
        assert b"secret" not in content and "secret".encode("utf-16-be") not in content
    assert comparison.settings["target"] == target


def test_one_run_writes_several_reports_that_say_how_to_run_it_again(bundles, tmp_path):
    bundle, table, text = bundles("eagle"), tmp_path / "table.csv", tmp_path / "text.md"
    words = ["compare", bundle.path, "--limit", 2, "--head", "sketch", "--max-new-tokens", 4]
    text.write_text("mine")
    run(*(words := [*words, "--report", table, "--report", text]), "--force")
    row = next(csv.DictReader(table.read_text().splitlines()))
    assert shlex.split(row["command"]) == ["rdk", *map(str, words)]
    assert row["bundle_hash"] == bundle.digest and bundle.digest in text.read_text()


def test_facts_wrap_under_themselves_and_keep_a_hash_whole(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "24")
    show_facts({"files": "a-map.pt, b-map.pt, c-map.pt", "hash": HASH}, 7)
    lines = ["files  a-map.pt,", "       b-map.pt,", "       c-map.pt", f"hash   {HASH}"]
    assert capsys.readouterr().out.splitlines() == lines


@pytest.mark.parametrize("width", [40, 80, 120])
def test_a_table_fits_the_terminal_and_loses_nothing(comparison, capsys, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    header, rows = columns.main_table(comparison)
    show_table(header, rows)
    show_table(["head", "漢" * 70], [["x" * 150, "字" * 99]], left=(0, 1))
    shown = capsys.readouterr().out
    assert width - 10 < max(map(cell_len, shown.splitlines())) <= width
    assert all(cell in shown for row in rows for cell in row[1:])
    assert (shown.count("漢"), shown.count("字")) == (70, 99) and "…" not in shown

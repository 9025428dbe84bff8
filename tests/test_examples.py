"""The programs in examples/, on tiny models, and the links between the docs."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.support.commands import run

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.fixture
def example(monkeypatch, capsys):
    def call(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return call


def test_fit_a_head(example, tiny, tmp_path):
    (tmp_path / "text").write_text(" ".join(tiny.texts[:20]))
    printed = example("fit_a_head.py", tiny.target, tmp_path / "text")
    blind, seeing = map(float, re.findall(r"([\d.]+)% of the top tokens", printed))
    assert min(blind, seeing) > 90


def test_build_and_compare(example, bundles, tiny, tmp_path):
    draft = bundles("small").about.models.draft
    printed = example("build_and_compare.py", tiny.target, draft, tmp_path / "out")
    full, pruned, boosted = map(float, re.findall(r"([\d.]+) tokens a cycle", printed))
    assert pruned > 1 and boosted > 0.95 * full > 2


def test_narrow_head(bundles):
    flags = ["--head", ROOT / "examples/narrow_head.py", "--size", "25%", "--limit", 4, "--json"]
    _, row = json.loads(run("compare", bundles("eagle").path, *flags).stdout)["results"]
    assert row["cost"] == pytest.approx(0.125, abs=0.001) and 0 < row["retention"] < 100


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]

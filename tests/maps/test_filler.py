"""A map that is mostly filler says so, wherever it is made or scored."""

import json
import shutil

import pytest
import torch

import rdk
from rdk.evaluate import speed
from rdk.evaluate.filler import filler_of
from rdk.maps.filler import filler_in
from rdk.store.bundle import MAPS, STATISTICS
from tests.support.commands import run

pytestmark = pytest.mark.filterwarnings("ignore:only .* distinct tokens|too small a sample")


@pytest.fixture(scope="module")
def built(bundles, tmp_path_factory):
    """From 100 distinct tokens, with maps of 2,000. With what `rdk build` printed."""
    folder, models = tmp_path_factory.mktemp("filler"), bundles("eagle").about.models
    texts = [[3000 + n * step % 100 for n in range(100)] for step in (1, 3, 7, 9, 11, 13, 17, 19)]
    (folder / "ids.json").write_text(json.dumps(texts))
    words = ["--draft", models.draft, "--data", folder / "ids.json", "--size", 2000]
    printed = run("build", models.target, *words, "--out", folder / "out")
    return rdk.open_bundle(folder / "out"), printed


def test_build_names_it(built):
    bundle, printed = built
    assert "so the frequency map of 2,000 is filled" in printed.stderr
    assert "map of 2,000, by frequency, 95% filler" in printed.stdout
    assert printed.stdout.count("% filler") == 1  # the target's probabilities rank every id
    notes = rdk.check(bundle.path / MAPS["freq"], bundle.about.models.target).warnings
    assert any(note.startswith("95% of the map is just the lowest ids") for note in notes)


def test_counts_alone_give_no_map_to_recommend(built, tiny, tmp_path):
    data, out = built[0].path.parent / "ids.json", tmp_path / "counted"
    printed = run("count", tiny.target, "--data", data, "--size", 2000, "--out", out).stdout
    assert "The map is 95% filler. Count more text" in printed and "Serve with" not in printed
    with pytest.warns(rdk.RdkWarning, match="90% of it is filler"):
        rdk.write_map(out, tmp_path / "map.pt", size=1000, by="blend")
    with pytest.warns(rdk.RdkWarning, match="95% of it is filler"):
        rdk.merge([out, built[0]], tmp_path / "merged")


def test_compare_names_it_and_never_recommends_it(built, monkeypatch):
    bundle = built[0]

    def rounds(steps, *_):
        return [[1e9] * 9] + [[1.0] * 9] * (len(steps) - 1)

    def compare(**options):
        return rdk.compare(bundle, heads=["pruned"], limit=2, max_new_tokens=8, **options)

    monkeypatch.setattr(speed, "rounds", rounds)
    found = compare(by=["freq"], maps=[bundle.path / MAPS["freq"]])
    assert [row.title.endswith("(95% filler)") for row in found.results] == [False, True, True]
    assert all(row.figures["speedup"].low > 1 for row in found.results[1:])
    assert (found.recommended, found.recommendation.promising) == (None, None)
    assert compare(by=["freq", "var"]).recommended == "pruned, var 2,000"


def test_a_bundle_without_its_statistics_still_tells(built, tmp_path):
    folder = shutil.copytree(built[0].path, tmp_path / "shared")
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["files"][STATISTICS]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert filler_of(rdk.open_bundle(folder), "freq", 2000) == pytest.approx(95, abs=0.2)


def test_published_maps_have_hardly_any(outside_data):
    files = sorted((outside_data / "llama-3.1-8b").glob("indices*"))
    shares = [filler_in(torch.as_tensor(torch.load(file)).tolist()) for file in files]
    assert len(shares) == 2 and max(shares) < 0.5

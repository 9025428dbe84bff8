"""RDK replaces a file only if it is still as RDK wrote it. Reports and repos are tested apart."""

import json
import os
import shutil
from pathlib import Path

import pytest

import rdk
from rdk.store.bundle import COUNTED, MAPS, SKETCH, verify
from tests.support.commands import error_of, run

OLD = Path(__file__).parents[1] / "fixtures" / "format-1"
BUNDLE = OLD / "bundle"

pytestmark = pytest.mark.filterwarnings("ignore::rdk.RdkWarning")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def assert_refused(*words):
    before = contents()
    assert "--force" in error_of(*words) and contents() == before


def writing(command, turn):
    """Each turn gives other content."""
    Path(ids := f"ids-{turn}.json").write_text(json.dumps([0, 2, 5 + turn]))
    return {
        "map": ["map", BUNDLE, "--size", 270 + turn],
        "probs": ["probs", BUNDLE, "--by", "freq", "--smoothing", 1 + turn],
        "convert": ["convert", ids, "--vocab-size", 300],
    }[command]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(("map", name) for name in ("a.txt", "a.csv", "a.json", "a.toml", "a.pt", "d2t.npy")),
        *(("convert", name) for name in ("model.safetensors", "a.bin", "a.txt", "d2t.npy", "a")),
        *(("probs", name) for name in ("optimizer.pt", "a.py")),
    ],
)
def test_a_file_for_an_engine(command, name):
    Path("out").mkdir()
    (file := Path("out", name)).write_text("mine")
    assert_refused(*writing(command, 0), "--out", file)
    run(*writing(command, 0), "--out", file, "--force")
    first = file.read_bytes()
    Path("out").rename("moved")  # the proof needs nothing outside the folder
    for turn in (0, 1):
        run(*writing(command, turn), "--out", file := Path("moved", name))
    assert file.read_bytes() != first
    for one in Path("moved").iterdir():  # sidecars, and the second file of a pair
        one.write_bytes((kept := one.read_bytes()) + b"\n")
        assert_refused(*writing(command, 2), "--out", file)
        one.write_bytes(kept)


def test_python_has_the_same_rule():
    for write in (
        lambda **more: rdk.write_map(BUNDLE, "mine.pt", size=270, **more),
        lambda **more: rdk.write_probs(BUNDLE, "mine.pt", **more),
        lambda **more: rdk.convert(BUNDLE, "mine.pt", **more),
    ):
        Path("mine.pt").write_text("mine")
        with pytest.raises(rdk.RdkError, match="force=True"):
            write()
        write(force=True)
        assert Path("mine.pt").read_bytes().startswith(b"PK")


def test_a_link_is_judged_by_what_it_leads_to():
    Path("weights").write_text("mine")
    Path("link.pt").symlink_to("weights")
    assert_refused(*writing("map", 0), "--out", "link.pt")


def test_nothing_is_lost_with_an_empty_file_or_the_same_content():
    Path("a.pt").touch()
    run(*writing("map", 0), "--out", "a.pt")
    os.remove("a.pt.rdk.json")
    assert_refused(*writing("map", 1), "--out", "a.pt")
    for turn in (0, 1):
        run(*writing("map", turn), "--out", "a.pt")


def test_files_from_before_seals_are_known_by_their_digests(tiny):
    shutil.copytree(OLD, "old")
    assert len(rdk.write_map(BUNDLE, "old/map.pt", size=290)) == 290
    assert rdk.count(tiny.target, "old/bundle", data=tiny.data).about.seal


def test_not_even_force_replaces_the_input_or_a_part_of_a_bundle():
    shutil.copytree(OLD, "old")
    for out in ("old/map.pt", f"old/bundle/{MAPS['freq']}"):
        assert "it is part of" in error_of("convert", "old/map.pt", "--out", out, "--force")


@pytest.mark.parametrize("name", ["manifest.json", MAPS["freq"], SKETCH])
def test_a_bundle_with_a_file_that_was_changed(bundles, tiny, name):
    """A count would replace the first two, and delete the sketch."""
    whole = bundles("eagle").path
    shutil.copytree(whole, "out")
    with Path("out", name).open("ab") as file:
        file.write(b"\n")
    count = ["count", tiny.target, "--data", tiny.data, "--out", "out"]
    assert_refused(*count)
    assert_refused("merge", whole, whole, "--out", "out")
    assert_refused("build", tiny.target, "--out", "out")
    for build in (rdk.build, rdk.build_from_record):
        with pytest.raises(rdk.RdkError, match="force=True"):
            build(tiny.target, "out")
    run(*count, "--force")
    assert set(os.listdir("out")) == COUNTED


@pytest.mark.parametrize("command", ["build", "merge"])
def test_force_writes_into_any_folder_and_replaces_only_namesakes(tiny, command):
    Path("out").mkdir()
    for name in ("manifest.json", MAPS["freq"], "notes.txt"):
        Path("out", name).write_text("mine")
    words = {
        "build": ["build", tiny.target, "--data", tiny.data, "--tokens", 2000, "--device", "cpu"],
        "merge": ["merge", BUNDLE, BUNDLE],
    }[command]
    assert_refused(*words, "--out", "out")
    run(*words, "--out", "out", "--force")
    verify(rdk.open_bundle("out"))
    assert Path("out/notes.txt").read_text() == "mine"


def test_a_file_that_appears_during_the_work_is_kept(tiny):
    Path("out").mkdir()
    file = Path("out", MAPS["freq"])
    with pytest.raises(rdk.RdkError, match="--force"):
        rdk.count(tiny.target, "out", data=tiny.data, progress=lambda *_: file.write_text("mine"))
    assert contents() == {file: b"mine"}

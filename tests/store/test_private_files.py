"""What tells of users' requests is its owner's alone, from the first byte."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch

import rdk
from rdk.commands import build_from_engine
from rdk.files import make_private_folder, save_bytes
from rdk.store.bundle import MAPS
from rdk.store.cache import RECOMMENDATIONS, TRACES, cache_root
from rdk.store.recommendation import Recommendation, remember
from rdk.tensor_files import save_pt, save_tensors
from tests.support.commands import error_of, run
from tests.support.tiny import make_lm

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORD = FIXTURES / "format-2" / "record"  # of an EAGLE-3 head, which lacks the answers' tokens

pytestmark = pytest.mark.filterwarnings("ignore::rdk.RdkWarning")


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.fixture
def modes_written(monkeypatch):
    """With no umask: the mode that each file has as its bytes go to the disk."""
    modes, sync, usual = [], os.fsync, os.umask(0)
    monkeypatch.setattr(os, "fsync", lambda file: (modes.append(mode(file)), sync(file)))
    yield modes
    os.umask(usual)


@pytest.mark.parametrize(
    ("save", "content"), [(save_bytes, b"x"), (save_pt, [1]), (save_tensors, {"x": torch.ones(1)})]
)
def test_a_private_file_is_never_open_to_others(modes_written, tmp_path, save, content):
    save(content, new := tmp_path / "folder" / "new", private=True)
    (old := tmp_path / "old").touch(0o666)
    save(content, old, private=True)
    save(content, old)  # it keeps its mode
    assert [*modes_written, mode(new), mode(old), mode(new.parent)] == [0o600] * 5 + [0o700]
    save(content, usual := tmp_path / "usual")
    save(content, usual)
    assert mode(usual) == 0o666


def test_a_folder_in_use_keeps_its_mode(modes_written, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "used" / "theirs").mkdir(parents=True)
    for name, expected in {"a/new": 0o700, "empty": 0o700, "used": 0o777}.items():
        make_private_folder(tmp_path / name)
        assert mode(tmp_path / name) == expected


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_lm(tmp_path_factory.mktemp("model"), vocab_size=300)


def test_all_that_comes_from_a_record_is_private(
    model, tiny, hub, modes_written, tmp_path_factory, monkeypatch
):
    monkeypatch.chdir(tmp_path_factory.mktemp("work"))
    for name in ("counted", "reused", "shared"):
        rdk.count(model, name, data=tiny.data, size=270)
    Path("shared/notes.txt").write_text("mine")
    Path("old.pt").touch()
    before, folders = set(Path().rglob("*")), []
    modes_written.clear()

    def watch(*_):
        folders.extend(mode(x) for x in Path().rglob("*.rdk-work"))

    for name in ("new", "reused", "shared"):
        rdk.build_from_record(RECORD, name, model=model, size=270, progress=watch)
    rdk.merge(["counted", "new"], "merged")
    rdk.write_map("merged", "old.pt", size=280)
    rdk.write_probs("new", "probs.pt")
    rdk.write_map("probs.pt", "top.json", size=9)
    rdk.convert("old.pt", "pair", format="speculators")
    rdk.convert("pair", "ids.txt")
    rdk.convert(f"new/{MAPS['freq']}", "d2t.safetensors")
    assert {*modes_written} == {0o600} and {*folders} == {0o700}
    left_open = {str(x) for x in Path().rglob("*") if mode(x) & 0o77}
    counted = {str(x) for x in before if x.parts[0] == "counted"}
    assert left_open == {*counted, "shared", "shared/notes.txt"}


@pytest.mark.parametrize("own_prompts", [False, True])
def test_a_build_in_an_engine_is_private_if_the_prompts_are_the_users(
    model, hub, modes_written, tmp_path, monkeypatch, own_prompts
):
    def run_job(launcher, flags, batches, on_batch):
        record = flags[flags.index("--speculative-rdk-record") + 1]
        assert mode(record) == 0o700
        shutil.copytree(RECORD, record, dirs_exist_ok=True)

    monkeypatch.setattr(build_from_engine, "run_job", run_job)
    (data := tmp_path / "prompts.txt").write_text("Hello\n")
    bundle = rdk.build_in_engine(model, tmp_path / "out", data=[data] * own_prompts, size=270)
    assert bundle.about.traffic == own_prompts != bool(bundle.about.reach.commonest)
    files = {mode(file) for file in bundle.path.iterdir()}
    assert (mode(bundle), files) == ((0o700, {0o600}) if own_prompts else (0o777, {0o666}))


def test_the_cache_is_private(bundles, modes_written, tmp_path, monkeypatch):
    built = bundles("eagle")
    monkeypatch.setenv("RDK_CACHE", str(tmp_path))
    rdk.compare(built, limit=1, heads=["full"], max_new_tokens=1)
    remember(Recommendation("full", 1, (1, 1), "CPU", 1, {}), built)
    for kind in (TRACES, RECOMMENDATIONS):
        (file,) = (cache_root() / kind).iterdir()
        assert (mode(file.parent), mode(file)) == (0o700, 0o600)


def test_no_token_of_the_traffic_is_stored_shown_or_pushed(model, hub, tmp_path):
    folder = tmp_path / "bundle"
    shown = run("build", model, "--from-record", RECORD, "--size", 270, "--out", folder).stdout
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["reach"]["whole"]["outside"] == 100 and not manifest["reach"]["commonest"]
    assert "100.0% of the tokens are out of its reach" in shown and "Most often" not in shown

    del manifest["traffic"], manifest["seal"]  # as release 0.1.0 wrote it
    manifest["reach"]["commonest"] = [{"id": 5, "text": "Zanzibar", "count": 2}]
    old = shutil.copytree(folder, tmp_path / "old")
    (old / "manifest.json").write_text(json.dumps(manifest))
    assert "Zanzibar" not in run("show", old).stdout + run("show", old, "--json").stdout
    merged = rdk.merge([old, old], tmp_path / "merged").path
    hub.requests.clear()
    for bundle in (folder, old, merged):
        assert "--allow-traffic" in error_of("push", bundle, "me/a", "--force", "--statistics")
    assert not hub.requests
    run("push", old, "me/a", "--allow-traffic", "--statistics")
    assert not any(b"Zanzibar" in content for content in hub.repos["me/a"].files.values())
    assert "--allow-traffic" in error_of("push", "me/a", "me/b")


@pytest.mark.parametrize(
    ("settings", "sources", "traffic"),
    [
        ({"tokens": 20000}, ["text.json"], False),
        ({"tokens": None}, ["text.json"], False),
        ({"engine": "sglang"}, [], False),
        ({"engine": "vllm"}, ["record"], True),
        ({}, ["one", "two"], True),
    ],
    ids=["build", "count", "built-in prompts in an engine", "record", "merge"],
)
def test_a_manifest_that_does_not_say_whether_it_is_of_traffic(
    tmp_path, settings, sources, traffic
):
    manifest = json.loads((FIXTURES / "format-1" / "bundle" / "manifest.json").read_text())
    manifest["settings"], manifest["data"]["sources"] = {"size": 270} | settings, sources
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert rdk.open_bundle(tmp_path).about.traffic == traffic

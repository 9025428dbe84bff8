"""Pushing a bundle and naming it by its repo, through the hub's real client and a mock hub."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants

import rdk
from rdk.store.bundle import MAPS, RESTORED, SKETCH, STATISTICS
from tests.support import mock_hub
from tests.support.commands import error_of, run

REPO = "acme/heads"
NAMES = ["--model", "acme/target", "--draft", "acme/draft"]

pytestmark = pytest.mark.filterwarnings("ignore:the repo says")


@pytest.fixture(autouse=True)
def elsewhere(hub, tmp_path, monkeypatch):
    """Every test here has the mock in the hub's place."""
    monkeypatch.chdir(tmp_path)


def test_a_push_is_private_and_tells_nothing_of_the_text_or_the_machine(hub, bundles, tiny):
    built = bundles("eagle3")
    folder = shutil.copytree(built.path, Path("bundle"))
    (folder / "prompts.jsonl").write_text("a user's own file")
    result = run("push", folder, REPO, *NAMES)
    repo = hub.repos[REPO]
    assert repo.private and "private" in result.stdout and "warning" not in result.stderr
    assert {SKETCH, RESTORED} < set(repo.files)
    shared = {*built.about.files, "manifest.json", "README.md", ".gitattributes"} - {STATISTICS}
    assert set(repo.files) == shared
    assert str(tiny.data) in built.about.data.sources
    assert not any(str(tiny.root).encode() in content for content in repo.files.values())

    card = ModelCard(repo.files["README.md"].decode())
    assert card.data.base_model == ["acme/draft", "acme/target"] and built.digest in card.text
    assert f"| {built.about.results.heads['sketch'].retention:.1f} |" in card.text
    for line in result.stdout.splitlines()[-2:]:
        assert line.strip() in card.text and REPO in line and "acme/draft" in line
    assert run("show", REPO).stdout.splitlines()[-2:] == result.stdout.splitlines()[-2:]
    assert rdk.open_bundle(REPO).digest == built.digest != bundles("eagle").digest


@pytest.mark.parametrize("more", [[], ["--statistics"], ["--model", "../models/target"]])
def test_no_local_path_is_uploaded(hub, bundles, tiny, more):
    result = run("push", bundles("eagle").path, REPO, *more)
    assert "--draft gives its name on the hub" in result.stderr
    assert f"--model-path {tiny.target} " in result.stdout  # the printed line runs here
    for content in hub.repos[REPO].files.values():
        assert str(tiny.root).encode() not in content and b"../models" not in content
    card = hub.repos[REPO].files["README.md"].decode()
    assert "--model-path MODEL" in card and "base_model" not in card
    assert error_of("generate", REPO, "Hi").endswith("say where that model is with --model")


def test_a_push_replaces_only_what_is_as_rdk_wrote_it(hub, bundles):
    first, second = bundles("eagle3").path, bundles("eagle").path
    hub.repos[REPO] = repo = mock_hub.Repo(True, [{"README.md": b"# Ours"}])
    assert "--force" in error_of("push", first, REPO) and len(repo.commits) == 1
    # The second push would replace the first three, delete the fourth and add the last.
    for name in ("README.md", "manifest.json", SKETCH, RESTORED, STATISTICS):
        rdk.push(first, REPO, force=True)
        repo.commits.append(repo.files | {name: repo.files.get(name, b"") + b"\n"})
        before = repo.sha()
        line = error_of("push", second, REPO, "--statistics")
        assert f"{name} in {REPO}" in line and "--force" in line and repo.sha() == before
    run("push", first, REPO)
    assert repo.files[STATISTICS] == b"\n"  # no bundle listed it, so it is not RDK's to delete
    run("push", second, REPO, "--statistics", "--force")
    hub.requests.clear()
    run("push", first, REPO, *NAMES)
    assert not any(path.endswith(SKETCH) for _, path in hub.requests)  # the hub knows its digest


def test_a_repo_from_before_seals_is_replaced_unless_its_card_was_edited(hub, bundles):
    rdk.push(built := bundles("eagle"), REPO)
    files = hub.repos[REPO].files
    manifest = json.loads(files["manifest.json"]) | {"models": built.manifest["models"]}
    del manifest["seal"], manifest["traffic"]
    card = files["README.md"].rpartition(b"\n<!--")[0]
    old = files | {"manifest.json": json.dumps(manifest).encode(), "README.md": card}
    hub.repos[REPO].commits.append(old | {"README.md": card + b"Thanks!"})
    assert "--force" in error_of("push", bundles("eagle3").path, REPO)
    hub.repos[REPO].commits.append(old)
    run("push", bundles("eagle3").path, REPO)


def test_commands_take_a_repo_and_say_when_they_need_its_statistics(hub, bundles, tiny):
    rdk.push(built := bundles("eagle"), REPO)
    assert rdk.convert(REPO, "map.json") == torch.load(built.path / MAPS["blend"])
    for words in (["map", REPO, "--size", 900], ["probs", REPO], ["merge", REPO, built.path]):
        line = error_of(*words, "--out", "out.pt")
        assert f"needs the statistics, and {REPO} was pushed without" in line
    assert "needs the statistics" in error_of("push", REPO, "acme/copy", "--statistics")

    run("push", built.path, REPO, "--statistics")
    ids = rdk.write_map(REPO, "theirs.pt", size=900)
    assert ids == rdk.write_map(built, "ours.pt", size=900)
    assert rdk.merge([REPO, built], "merged").about.models == built.about.models
    assert "no errors (bundle" in run("check", REPO, "--model", tiny.target).stdout


def test_a_repo_without_statistics_drafts_as_its_folder_does(hub, bundles):
    rdk.push(built := bundles("eagle"), REPO)
    models = built.about.models
    quick = ["--max-new-tokens", 8, "--json", "--model", models.target, "--draft", models.draft]

    def results(name):
        compared = json.loads(run("compare", name, "--limit", 2, *quick).stdout)
        generated = json.loads(run("generate", name, "Hi", *quick).stdout)
        figures = {row["head"]: row["overlap"] for row in compared["results"]}
        return figures, compared["bundle_hash"], generated["mean_accept_length"]

    (ours, *rest), (theirs, *same) = results(built.path), results(REPO)
    assert ours.keys() - theirs.keys() == {"affinity"}
    assert theirs.items() < ours.items() and rest == same


def test_a_second_push_replaces_the_first_which_a_revision_still_names(hub, bundles):
    rdk.push(old := bundles("eagle3"), REPO, statistics=True)
    first = hub.repos[REPO].sha()
    assert rdk.open_bundle(REPO).has_statistics
    with pytest.warns(rdk.RdkWarning, match="history still holds"):
        rdk.push(new := bundles("eagle"), REPO)
    assert not {RESTORED, STATISTICS} & set(hub.repos[REPO].files)
    assert rdk.open_bundle(REPO).digest == new.digest
    assert rdk.open_bundle(f"{REPO}@{first}").digest == old.digest
    assert "no such revision" in error_of("show", f"{REPO}@v2")


def test_a_push_changes_no_repo_that_is_not_what_was_asked_for(hub, bundles, monkeypatch):
    folder = bundles("eagle").path
    run("push", folder, "acme/open", "--public")
    hub.repos["acme/closed"] = mock_hub.Repo(True)
    hub.repos["acme/model"] = mock_hub.Repo(True, [{"README.md": b"", "config.json": b"{}"}])
    before = {name: repo.sha() for name, repo in hub.repos.items()}
    assert "acme/open is public" in error_of("push", folder, "acme/open", "--statistics")
    assert "acme/closed is private" in error_of("push", folder, "acme/closed", "--public")
    assert "is not a bundle" in error_of("push", folder, "acme/model")
    assert "OWNER/NAME" in error_of("push", folder, "heads")
    damaged = shutil.copytree(folder, Path("damaged"))
    (damaged / SKETCH).write_bytes(b"")
    assert "truncated or damaged" in error_of("push", damaged, REPO)
    assert "lacks manifest.json" in error_of("show", "acme/model")
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in error_of("push", folder, REPO)
    assert "hf auth login" in error_of("show", "acme/closed")
    assert json.loads(run("show", "acme/open", "--json").stdout)["format"] == 2
    assert {name: repo.sha() for name, repo in hub.repos.items()} == before


def test_the_cache_serves_offline_and_a_changed_file_is_refused(hub, bundles, monkeypatch):
    rdk.push(bundles("eagle"), REPO)
    hub.repos[REPO].files[SKETCH] += b" "
    assert run("show", REPO, code=1).stderr.endswith("was changed after it was built\n")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert rdk.convert(REPO, "map.json") and not hub.requests
    assert "not exist in the cache" in error_of("show", "acme/other")


def test_a_slip_in_a_path_never_reaches_the_hub(hub, bundles, tmp_path):
    rdk.push(bundles("eagle"), REPO)
    hub.requests.clear()
    more = {"map": ["--size", 9, "--out", "x.pt"], "convert": ["--out", "x.pt"], "show": []}
    more |= {"merge": [f"./{REPO}", "--out", "x"], "check": ["--model", tmp_path]}
    for command, words in more.items():
        assert error_of(command, f"./{REPO}", *words).endswith(f"{REPO} does not exist")
    (tmp_path / "acme").mkdir()
    assert error_of("show", REPO).endswith(f"{REPO} does not exist")
    with pytest.raises(rdk.RdkError, match="does not exist"):
        rdk.convert("some/folder/map.pt", "map.json")
    assert not hub.requests and rdk.open_bundle(f"{REPO}@main").about.sketch


def test_a_repo_cannot_grant_trust_in_remote_code(hub, bundles):
    rdk.push(bundles("eagle"), REPO)
    manifest = json.loads(hub.repos[REPO].files["manifest.json"])
    manifest["serving"]["trust_remote_code"] = True
    hub.repos[REPO].files["manifest.json"] = json.dumps(manifest).encode()
    for engine in ("sglang", "vllm"):
        with pytest.raises(rdk.RdkError, match="give --trust-remote-code"):
            rdk.ablate(REPO, engine=engine)
        with pytest.raises(rdk.RdkError, match="no-such-row"):  # the next check
            rdk.ablate(REPO, ["--trust-remote-code"], engine=engine, rows=["no-such-row"])


def test_no_test_can_write_to_a_hub_that_is_not_a_running_mock(hub, bundles, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(pytest.fail.Exception, match=hub.url):
        patch.setattr(mock_hub, "_running", set())
        rdk.push(bundles("eagle"), REPO)
    assert not hub.requests

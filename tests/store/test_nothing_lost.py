"""A rebuild harms nothing that is not RDK's, and damage is never used in silence."""

import json
import os
import shutil
import subprocess

import pytest

import rdk
from rdk.store import bundle as store
from rdk.store.bundle import MAPS, PROBS, SKETCH, STATISTICS, verify
from tests.support.commands import RDK, run
from tests.support.damage import zero_half
from tests.support.decoding import decoder_for

pytestmark = pytest.mark.filterwarnings("ignore::rdk.RdkWarning")


@pytest.fixture
def folder(bundles, tmp_path):
    return shutil.copytree(bundles("eagle").path, tmp_path / "bundle")


@pytest.fixture
def count(tiny):
    return ["count", tiny.target, "--data", tiny.data, "--out"]


@pytest.fixture
def with_mounts(tmp_path):
    """Run a shell script, in which `rdk` is the command, with mounts that only it sees."""
    apart = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"]).returncode:
        pytest.skip("cannot make a mount namespace")

    def call(script, *words):
        shell = ["sh", "-ec", script, "sh", *RDK, *map(str, words)]
        return subprocess.run([*apart, *shell], cwd=tmp_path, capture_output=True, text=True)

    return call


def test_a_rebuild_keeps_the_folder_and_all_that_is_not_rdks(folder, count, monkeypatch):
    (folder / "mine").mkdir()
    (folder / "mine" / "notes.txt").write_text("mine")
    for path, mode in ((folder / "mine", 0o500), (folder / STATISTICS, 0o600), (folder, 0o700)):
        path.chmod(mode)
    before = folder.stat()
    monkeypatch.chdir(folder / "mine")
    assert "has a sketch head, and the bundle that replaces it" in run(*count, "..").stderr
    assert os.path.samestat(before, folder.stat()) and folder.stat().st_mode == before.st_mode
    assert (folder / STATISTICS).stat().st_mode & 0o777 == 0o600
    assert set(os.listdir(folder)) == {*store.COUNTED, "mine"} and os.listdir() == ["notes.txt"]


def test_a_file_of_the_users_with_one_of_our_names(tiny, count, tmp_path):
    run(*count, tmp_path)
    (tmp_path / PROBS).write_text("mine")
    run(*count, tmp_path)
    assert "no part of the bundle" in run("build", *count[1:], tmp_path, code=1).stderr
    assert (tmp_path / PROBS).read_text() == "mine"


def test_a_volume_inside_the_bundle_and_a_volume_as_the_bundle(
    folder, count, with_mounts, tmp_path
):
    (tmp_path / "volume").mkdir()
    (tmp_path / "volume" / "precious").write_text("mine")
    script = (
        'mkdir out bundle/data; mount --bind bundle out; mount --bind volume out/data; "$@" out'
    )
    result = with_mounts(script, *count)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "volume" / "precious").read_text() == "mine"
    verify(rebuilt := rdk.open_bundle(folder))
    assert rebuilt.about.sketch is None


def test_a_read_only_out_or_report_is_found_before_any_model_loads(folder, tiny, with_mounts):
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace(str(tiny.target), "/nowhere"))
    read_only = 'mount --bind bundle bundle; mount -o remount,bind,ro bundle; "$@"'
    for words in (
        ["build", "no/where", "--out", folder],
        ["compare", folder, "--report", folder / "a.html"],
    ):
        assert "is read-only" in with_mounts(read_only, *words).stderr


@pytest.mark.parametrize("moved", range(4))
def test_a_rebuild_that_is_killed_as_its_files_move_is_finished_on_opening(
    folder, tiny, monkeypatch, moved
):
    replace, room = store.replace_file, iter(range(moved))

    def dying(*paths):
        if next(room, None) is None:
            raise KeyboardInterrupt
        replace(*paths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store, "replace_file", dying)
        rdk.count(tiny.target, folder, data=tiny.data)
    verify(rdk.open_bundle(folder))
    assert set(os.listdir(folder)) == store.COUNTED


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (SKETCH, "generate {bundle} Hi"),
        (SKETCH, "merge {bundle} {whole} --out {out}"),
        (STATISTICS, "merge {bundle} {whole} --out {out}"),
        (STATISTICS, "map {bundle} --size 300 --out {out}"),
        (STATISTICS, "compare {bundle}"),
        (MAPS["blend"], "generate {bundle} Hi --head pruned"),
        (MAPS["blend"], "convert {bundle} --out {out}"),
        (MAPS["freq"], "convert {file} --out {out}"),
        (PROBS, "map {file} --size 300 --out {out}"),
        (PROBS, "compare {bundle} --probs {file}"),
        *((name, "show {bundle}") for name in sorted(store.FILES - {"manifest.json"})),
        (store.RESTORED, "generate {bundle} Hi --head restored"),
    ],
)
def test_damage_that_keeps_a_files_length(bundles, tmp_path, name, words):
    whole = bundles("eagle3" if name == store.RESTORED else "eagle").path
    folder = shutil.copytree(whole, tmp_path / "bundle")
    zero_half(folder / name)
    places = dict(bundle=folder, file=folder / name, whole=whole, out=tmp_path / "out")
    result = run(*words.format(**places).split(), code=1)
    assert f"{name} is" in result.stderr and "damaged" in result.stderr
    assert "sglang serve" not in result.stdout and not (tmp_path / "out").exists()


def test_serving_needs_no_statistics(folder, bundles):
    (folder / STATISTICS).unlink()
    weight = decoder_for(bundles("eagle").path).drafter.output.weight
    assert rdk.load_head(folder, weight).topk(8 * weight[70], 1)[1] == 70


def test_any_bad_field_of_a_manifest_is_one_line(folder):
    good = json.loads((folder / "manifest.json").read_text())

    def damaged(value):
        if isinstance(value, dict):
            for key in value:
                yield from (value | {key: worse} for worse in damaged(value[key]))
        yield [[]]

    cases = [*damaged(good), good | {"files": {"../x": ""}}, good | {"settings": {"size": 0}}]
    assert len(cases) > 60
    for manifest in cases:
        (folder / "manifest.json").write_text(json.dumps(manifest))
        (line,) = run("show", folder, code=1).stderr.splitlines()
        assert "manifest.json is damaged" in line

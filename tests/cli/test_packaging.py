"""RDK as users install it, run from outside the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import rdk

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_builds_a_bundle(bundles, tiny, tmp_path, way):
    def call(*words, **options):
        result = subprocess.run(
            list(map(str, words)), cwd=tmp_path, capture_output=True, text=True, **options
        )
        assert result.returncode == 0, result.stderr[-4000:]
        return result.stdout

    source = tmp_path / "source"
    for name in ("rdk", "cli"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    pip, alone = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index", "--no-build-isolation"]
    if way == "wheel":
        call(*pip, "wheel", *alone, source)
        (what,) = tmp_path.glob("rdk_draft-*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (["init"], ["add", "."], ["commit", "-m", "all"]):
            call(*git, *words)
        what = f"git+{source.as_uri()}"
    call(*pip, "install", *alone, "--target", "site", what)

    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    found = call(
        sys.executable, "-c", "import rdk, rdk_cli; print(rdk.__file__, rdk_cli.__file__)", env=env
    )
    assert found.count(str(tmp_path / "site")) == 2
    draft = bundles("eagle").manifest["models"]["draft"]
    call(
        "site/bin/rdk",
        "build",
        tiny.target,
        "--draft",
        draft,
        "--tokens",
        500,
        "--out",
        "out",
        env=env,
    )
    assert rdk.open_bundle(tmp_path / "out").manifest["sketch"]
    assert all(
        (tmp_path / "site/rdk/evaluation" / name).exists()
        for name in ("report.html", "prompts.jsonl")
    )


def test_our_ranges_admit_sglangs_pins():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ours = {r.name: r.specifier for r in map(Requirement, project["dependencies"])}
    pins = {
        r.name: clause.version
        for r in map(Requirement, requires("sglang"))
        for clause in r.specifier
        if clause.operator == "==" and r.name in ours
    }
    assert {"torch", "transformers"} <= pins.keys()
    assert all(version in ours[name] for name, version in pins.items())

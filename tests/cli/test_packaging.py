"""RDK as users install it, run from outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rdk
from tests.support import requirements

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
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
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
    draft = bundles("eagle").about.models.draft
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
    for name in ("evaluate/formats/page.html", "corpus/prompts/unseen.jsonl", "__init__.pyi"):
        assert (tmp_path / "site/rdk" / name).exists()


def test_no_later_engine_would_have_to_give_way():
    ranges = requirements.ours()
    assert "0.5.23" in ranges["sglang"] and "0.35.0" in ranges["vllm"]
    assert {clause.operator for own in ranges.values() for clause in own} == {">="}

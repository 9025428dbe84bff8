"""Every command that reads data takes the options for it, and says what it found."""

import json

import pytest

from tests.support.commands import run
from tests.support.smol import jsonl


@pytest.fixture
def commands(tiny, bundles, tmp_path):
    bundle = bundles("eagle").path
    return {
        "count": ["count", tiny.target, "--out", tmp_path / "out", "--data"],
        "build": ["build", tiny.target, "--out", tmp_path / "out", "--data"],
        "check": ["check", bundle, "--model", tiny.target, "--json", "--data"],
        "compare": [
            "compare",
            bundle,
            "--head",
            "full",
            "--max-new-tokens",
            4,
            "--json",
            "--prompts",
        ],
    }


@pytest.mark.parametrize("name", ["count", "build", "check", "compare"])
def test_one_line_names_the_layout(commands, tiny, tmp_path, name):
    file = jsonl(tmp_path, *({"prompt": "Why?", "response": text} for text in tiny.texts[:4]))
    result = run(*commands[name], file)
    use = "the first prompt of each record" if name == "compare" else "the answers"
    assert result.stderr.splitlines().count(f"{file}: prompt and answer; using {use}") == 1
    assert "--json" not in commands[name] or json.loads(result.stdout)

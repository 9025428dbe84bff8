import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported

import rdk
from rdk.corpus.writing import builtin_prompts
from tests.support import tiny as tiny_models


@pytest.fixture(scope="session")
def outside_data():
    if not (folder := os.environ.get("RDK_TEST_DATA")):
        pytest.skip("RDK_TEST_DATA does not name the folder of published files")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny target, a drafter of each kind, and text to calibrate on."""
    root = tmp_path_factory.mktemp("tiny")
    texts = [document.content[0]["content"] for document in builtin_prompts()]
    (root / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return SimpleNamespace(
        target=tiny_models.make_lm(root / "target"),
        small=tiny_models.make_lm(root / "small", noise=2.4),
        eagle=tiny_models.make_eagle(root / "eagle"),
        texts=texts,
        data=root / "text.jsonl",
    )


@pytest.fixture(scope="session")
def eagle_bundle(tiny):
    out = tiny.target.parent / "eagle-bundle"
    return rdk.build(tiny.target, out, draft=tiny.eagle, data=tiny.data, device="cpu")


@pytest.fixture(scope="session")
def small_bundle(tiny):
    out = tiny.target.parent / "small-bundle"
    return rdk.build(tiny.target, out, draft=tiny.small, data=tiny.data, device="cpu")

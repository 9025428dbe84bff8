import functools
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

# As `rdk` sets them when its output is no terminal. Tests call the commands beneath that.
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
os.environ.pop("COLUMNS", None)  # tables would wrap to the terminal that started the tests
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported

import rdk
from rdk.corpus.builtin import builtin_prompts
from rdk.models.source import ModelSource
from tests.support import dflash, mock_hub
from tests.support import tiny as models


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["RDK_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def no_writes_to_a_real_hub():
    with mock_hub.guarded():
        yield


@pytest.fixture
def hub(tmp_path):
    """A hub on loopback, which takes the real one's place here and in new processes."""
    with mock_hub.serving(tmp_path / "hub") as hub:
        yield hub


@pytest.fixture(scope="session")
def outside_data():
    if not (folder := os.environ.get("RDK_TEST_DATA")):
        pytest.skip("RDK_TEST_DATA does not name the folder of published files")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny Llama, its tokenizer, and text to calibrate on."""
    root = tmp_path_factory.mktemp("tiny")
    texts = [document.content[0]["content"] for document in builtin_prompts()]
    (root / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    target = models.make_lm(root / "target")
    tokenizer = ModelSource(str(target)).tokenizer
    return SimpleNamespace(
        root=root, target=target, tokenizer=tokenizer, texts=texts, data=root / "text.jsonl"
    )


@pytest.fixture(scope="session")
def bundles(tiny):
    """`bundles(kind)`: a bundle for a tiny pair with that kind of drafter, built on first use."""

    def make_pair(kind, root):
        if kind == "small":
            return tiny.target, models.make_lm(root / "draft", noise=2.4)
        if kind == "eagle":
            return tiny.target, models.make_eagle(root / "draft")
        if kind == "sharp":  # about as sure as its target, so that sampled drafts are accepted
            return tiny.target, models.make_eagle(root / "draft", gain=5.5)
        if kind == "eagle3":
            target = models.make_lm(root / "target", num_hidden_layers=7)
            return target, models.make_eagle3(root / "draft", target)
        if kind == "looping":  # a weak EAGLE-3, wider than its target, which repeats itself
            target = models.make_lm(root / "target", num_hidden_layers=7, loop=models.LOOP)
            return target, models.make_eagle3(root / "draft", target, dim=192, noise=0.06)
        if kind == "dflash":
            return dflash.make_dflash_target(root / "target"), dflash.make_dflash(root / "draft")
        if kind == "dflash-looping":  # in speculators' layout, with rows for only some tokens
            target = dflash.make_dflash_target(root / "target", loop=models.LOOP)
            return target, dflash.make_speculators_dflash(root / "draft", target)
        target = models.make_lm(root / "target", family=kind)
        as_published = {
            "qwen2": dict(final_logit_softcapping=8.0),
            "qwen3": dict(
                fc_name="eagle_fc", architectures=["Qwen3ForCausalLM"], tie_word_embeddings=True
            ),
        }
        return target, models.make_eagle(root / "draft", family=kind, **as_published[kind])

    @functools.cache
    def build(kind, leaning=False):
        root = tiny.root / f"{kind}{'-leaning' * leaning}"
        target, draft = make_pair(kind, root)
        target = models.lean_on_context(target, root / "leaning") if leaning else target
        # A block follows no token but its first, so only the target's own text is drafted well.
        own = kind == "looping" or kind.startswith("dflash")
        data = models.write_loops(target, root / "loops.jsonl") if own else tiny.data
        return rdk.build(target, root / "bundle", draft=draft, data=data, device="cpu")

    return build

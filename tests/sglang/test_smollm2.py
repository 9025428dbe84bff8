"""Real weights: SmolLM2-135M drafts for SmolLM2-360M, from `rdk build` onwards."""

import json

import pytest

import rdk
from rdk.corpus.documents import Document
from rdk.corpus.encoder import Encoder
from rdk.models.source import ModelSource
from rdk.store.bundle import MAPS, PROBS
from tests.support.decoding import head_for, plain_greedy
from tests.support.engine import CHAIN, run_engine, speculating
from tests.support.smol import folder_of

pytestmark = [pytest.mark.sglang, pytest.mark.xdist_group("smollm2")]

QUESTIONS = [
    "What do mitochondria and chloroplasts do?",
    "Write a Python function that transposes a matrix.",
    "Who was Nebuchadnezzar?",
]
TOKENS = 32


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smol")
    target, draft = (
        folder_of(f"HuggingFaceTB/SmolLM2-{size}-Instruct") for size in ("360M", "135M")
    )
    bundle = rdk.build(target, folder / "bundle", draft=draft, tokens=1500, size=4096, device="cpu")
    encoder = Encoder(ModelSource(target).tokenizer, 49_152)
    prompts = [encoder.prompt(Document(question, "", "")) for question in QUESTIONS]
    (folder / "prompts.json").write_text(json.dumps(QUESTIONS))
    return bundle, prompts, plain_greedy(bundle, prompts, [TOKENS] * 3), folder / "prompts.json"


@pytest.mark.parametrize(
    ("head", "tree"), [("boosted", CHAIN), ("sketch", "3/4/8"), ("pruned", CHAIN), ("prior", CHAIN)]
)
def test_output_is_plain_decodings_and_accept_length_is_our_decoders(smol, head, tree):
    bundle, prompts, expected, source = smol
    token_map = dict(speculative_token_map=bundle.path / MAPS["blend"])
    flags = {
        "boosted": dict(speculative_rdk_head=bundle.path),
        "sketch": dict(speculative_rdk_head=bundle.path, speculative_rdk_method="sketch"),
        "pruned": token_map | dict(speculative_rdk_method="pruned"),
        "prior": token_map | dict(speculative_weaker_drafter_probs=bundle.path / PROBS),
    }[head]
    run = run_engine(prompts, new_tokens=TOKENS, **speculating(bundle, tree), **flags)
    assert run["tokens"] == expected
    assert f"RDK drafts with the {head} head" in run.log

    full, ours = rdk.compare(
        bundle,
        prompts=source,
        heads=[head],
        decode=True,
        tree=tree,
        max_new_tokens=TOKENS,
        device="cpu",
    ).results
    length = ours.figures["accept_length"].value
    print(f"accept length {run.accept_length:.3f} in SGLang, {length:.3f} in ours")
    assert run.accept_length == pytest.approx(length, rel=0.02)
    if head in ("boosted", "sketch"):
        hot = set(head_for(bundle, head).hot.tolist())
        assert sum(token not in hot for answer in expected for token in answer[1:]) > sum(
            run["cycles"]
        )
    else:
        assert run.accept_length < 0.95 * full.figures["accept_length"].value

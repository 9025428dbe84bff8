"""Each head and drafter in real SGLang: the same output, and the same cycles as our decoder."""

import re
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from rdk import Sampling
from rdk.heads.registry import HEADS, head_class
from rdk.store.bundle import MAPS, PROBS
from tests.support import spy_head
from tests.support.decoding import NEW_TOKENS, PROMPTS, decoded, head_for, plain_greedy
from tests.support.engine import CHAIN, TREE, run_engine, speculating
from tests.support.sampling import exact_distribution, fit_p_value

pytestmark = pytest.mark.sglang

COVERING = [
    ("eagle", "sketch", TREE),
    ("eagle3", "sketch", TREE),
    ("small", "sketch", CHAIN),
    ("qwen2", "sketch", TREE),
    ("small", "pruned", "3/4/8"),
    ("eagle", "mean-row", CHAIN),
    ("qwen3", "affinity", CHAIN),
    ("eagle", "affinity-linear", CHAIN),
]
THE_REST = [
    pytest.param(kind, head, tree, marks=pytest.mark.matrix)
    for kind in ("eagle", "small", "eagle3")
    for head in HEADS
    for tree in ([CHAIN, TREE] if head == "sketch" else [CHAIN])
    if (kind, head, tree) not in COVERING
    and (kind == "eagle3" or head != "restored")
    and not (kind == "eagle3" and head_class(head).uses_map)
]


def assert_drafts_like_ours(run, bundle, head, tree):
    assert run["tokens"] == plain_greedy(bundle)
    # Nearly equal: improbable nodes of a tree tie, and float rounding decides between them.
    assert sum(run["cycles"]) == pytest.approx(sum(decoded(bundle, head, tree)[1]), rel=0.02)
    assert run.accept_length > 1.1


@pytest.mark.parametrize(("kind", "head", "tree"), COVERING + THE_REST)
def test_head(bundles, kind, head, tree):
    bundle = bundles(kind)
    flags = dict(speculative_rdk_head=bundle.path, speculative_rdk_method=head)
    run = run_engine(PROMPTS, new_tokens=NEW_TOKENS, **speculating(bundle, tree), **flags)
    assert_drafts_like_ours(run, bundle, head, tree)
    assert f"RDK drafts with the {head} head" in run.log
    if head == "sketch":
        hot = set(head_for(bundle, head).hot.tolist())
        cold = sum(token not in hot for answer in run["tokens"] for token in answer[1:])
        assert cold > sum(run["cycles"])  # the target adds one a cycle: drafts brought the rest


def test_without_our_flags_stock_sglang_takes_a_built_map(bundles):
    bundle = bundles("eagle")
    flags = dict(speculative_token_map=bundle.path / MAPS["blend"])
    run = run_engine(PROMPTS, new_tokens=NEW_TOKENS, **speculating(bundle, TREE), **flags)
    assert_drafts_like_ours(run, bundle, "pruned", TREE)
    assert "RDK" not in run.log


def test_a_map_with_probabilities_is_the_prior_head(bundles):
    bundle = bundles("eagle")
    flags = dict(
        speculative_token_map=bundle.path / MAPS["blend"],
        speculative_weaker_drafter_probs=bundle.path / PROBS,
    )
    run = run_engine(PROMPTS, new_tokens=NEW_TOKENS, **speculating(bundle, TREE), **flags)
    assert_drafts_like_ours(run, bundle, "prior", TREE)
    assert "RDK drafts with the prior head" in run.log


def test_qwen3_draft_loads_as_published_with_none_of_our_flags(bundles):
    bundle = bundles("qwen3")
    config = Path(bundle.about.models.draft) / "config.json"
    before = config.read_bytes()
    run = run_engine(PROMPTS, new_tokens=NEW_TOKENS, **speculating(bundle, TREE))
    assert_drafts_like_ours(run, bundle, "full", TREE)
    assert config.read_bytes() == before


@pytest.mark.parametrize("kind", ["eagle", "qwen2", "qwen3", "eagle3", "small"])
def test_our_forward_pass_equals_sglangs(bundles, kind, tmp_path, monkeypatch):
    bundle, prompt = bundles(kind), PROMPTS[4:5]
    monkeypatch.setenv("RDK_SPY_FILE", str(tmp_path / "theirs.pt"))
    run = run_engine(
        prompt, new_tokens=8, **speculating(bundle, CHAIN), speculative_rdk_method=spy_head.__file__
    )
    monkeypatch.setenv("RDK_SPY_FILE", str(tmp_path / "ours.pt"))
    assert run["tokens"] == decoded(bundle, spy_head.__file__, CHAIN, prompt, [8])[0]
    ours, theirs = (torch.load(tmp_path / name) for name in ("ours.pt", "theirs.pt"))
    assert [len(hidden) for hidden, _ in theirs] == [1, 1, 1]  # depths 1 to 3
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=2e-3)


@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("eagle", "sketch"),
        ("eagle", "pruned"),
        pytest.param("eagle3", "sketch", marks=pytest.mark.matrix),
        pytest.param("qwen3", "sketch", marks=pytest.mark.matrix),
    ],
)
def test_two_ranks(bundles, kind, head):
    bundle = bundles(kind)
    flags = dict(speculative_rdk_head=bundle.path, speculative_rdk_method=head, tp_size=2)
    run = run_engine(PROMPTS, new_tokens=NEW_TOKENS, **speculating(bundle, CHAIN), **flags)
    assert_drafts_like_ours(run, bundle, head, CHAIN)
    assert run.log.count(f"RDK drafts with the {head} head") == 2
    if (kind, head) == ("eagle", "sketch"):
        assert run.log.count("RDK scans 2048 of the head's 4096 rows") == 2


@pytest.mark.skipif(version("sglang") == "0.5.23", reason="it samples drafts on a GPU alone")
def test_rejection_sampling(bundles):
    """Through SGLang's own Triton verifier, interpreted. Its CPU engine would be greedy."""
    bundle, temperature = bundles("sharp"), 1.75
    run = run_engine(
        PROMPTS[:1] * 600,
        new_tokens=3,
        sampling=dict(temperature=temperature, ignore_eos=True),
        sampled_on_cpu=True,
        **speculating(bundle, "2/1/3"),
        speculative_rdk_head=bundle.path,
        speculative_use_rejection_sampling=True,
        max_running_requests=32,
    )
    answers = [tuple(tokens) for tokens in run["tokens"]]
    right, wrong = (
        exact_distribution(bundle, PROMPTS[0], 3, Sampling(t)) for t in (temperature, 1.6)
    )
    assert fit_p_value(answers, right) > 0.001 > fit_p_value(answers, wrong)
    assert run.accept_length > 1.3


def test_a_serving_process_imports_nothing_that_only_builds_and_reports_need(bundles, tmp_path):
    (tmp_path / "head.py").write_text(
        "import sys\nfrom rdk.heads.sketch import sketch_head\n"
        "class Head(sketch_head.SketchHead):\n"
        "    def argmax(self, *args):\n"
        "        heavy = {'datasets', 'pyarrow', 'matplotlib'} & set(sys.modules)\n"
        "        print('HEAVY', heavy, flush=True)\n"
        "        return super().argmax(*args)\n"
    )
    flags = dict(
        speculative_rdk_method=tmp_path / "head.py", speculative_rdk_record=tmp_path / "record"
    )
    bundle = bundles("eagle")
    run = run_engine(
        PROMPTS[:1], **speculating(bundle, CHAIN), speculative_rdk_head=bundle.path, **flags
    )
    assert set(re.findall("HEAVY .*", run.log)) == {"HEAVY set()"}


def test_a_head_for_other_weights_stops_the_start(bundles):
    other = speculating(bundles("eagle"), CHAIN) | dict(
        model_path=bundles("eagle3").about.models.target
    )
    run = run_engine(PROMPTS, **other, speculative_rdk_head=bundles("eagle").path)
    assert run.answers is None
    assert "was fitted to other weights" in run.log

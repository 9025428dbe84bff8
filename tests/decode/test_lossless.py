"""No head, drafter or tree changes what the target outputs."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

import rdk
from rdk.decode.kv_cache import KVCache
from rdk.decode.propose import TreeProposer
from rdk.decode.verify import Replay
from rdk.heads.registry import HEADS
from rdk.sampling import Sampling
from rdk.store.bundle import MAPS
from tests.support import tiny as models
from tests.support.decoding import PROMPTS, decoded, decoder_for, head_for, plain_greedy
from tests.support.sampling import exact_distribution, fit_p_value

USUAL = [name for name, entry in HEADS.items() if entry.usual]


@pytest.mark.parametrize(
    ("kind", "head", "tree"),
    [
        *(("eagle", head, tree) for head in USUAL for tree in ("3/1/4", "5/8/64")),
        *(
            (kind, "sketch", tree)
            for kind in ("small", "qwen2", "qwen3", "eagle3")
            for tree in ("1/1/2", "6/10/60", "4/10/64")
        ),
    ],
)
def test_greedy_output_equals_generate(bundles, kind, head, tree):
    bundle, asked = bundles(kind, leaning=True), (PROMPTS[:2], [40, 21])
    answers, cycles = decoded(bundle, head, tree, *asked)
    assert answers == plain_greedy(bundle, *asked)
    assert sum(cycles) < (50 if head in ("full", "sketch") else 59)  # 59 would be no draft accepted


@pytest.mark.parametrize("kind", ["eagle", "eagle3", "small"])
@pytest.mark.parametrize("fault", ["mask", "positions", "cache"])
def test_those_cases_notice_a_wrong_mask_position_or_cache(bundles, monkeypatch, kind, fault):
    speculate, commit = KVCache.speculate, KVCache.commit
    wrong = {
        "mask": lambda kv, depths, sees: speculate(
            kv, depths, torch.ones_like(sees).tril(sees.shape[1] - len(sees))
        ),
        "positions": lambda kv, depths, sees: speculate(kv, torch.arange(len(depths)), sees),
        "cache": lambda kv, chosen: commit(kv, list(range(len(chosen)))),
    }
    faulty = type(
        "Faulty", (KVCache,), {"commit" if fault == "cache" else "speculate": wrong[fault]}
    )
    monkeypatch.setattr("rdk.decode.verify.KVCache", faulty)
    bundle, asked = bundles(kind, leaning=True), (PROMPTS[:2], [40, 21])
    assert decoded(bundle, "sketch", "6/10/60", *asked)[0] != plain_greedy(bundle, *asked)


@pytest.mark.filterwarnings("ignore::rdk.RdkWarning")
def test_a_target_that_leans_on_its_context(tiny, tmp_path):
    """With no wiring at all, and over a long answer."""
    torch.manual_seed(0)
    models.AutoModelForCausalLM.from_config(
        models.make_config(initializer_range=0.15)
    ).save_pretrained(tmp_path / "model")
    tiny.tokenizer.save_pretrained(tmp_path / "model")
    bundle = rdk.count(tmp_path / "model", tmp_path / "out", data=tiny.data)
    answers, cycles = decoded(bundle, "full", "3/8/40", PROMPTS[4:5], [120])
    assert answers == plain_greedy(bundle, PROMPTS[4:5], [120])
    assert 120 / 3.9 < cycles[0] < 120 / 1.5  # it drafts for itself, but without the first token


@torch.no_grad()
@pytest.mark.parametrize("kind", ["eagle", "eagle3", "small"])
def test_a_replayed_target_gives_the_live_ones_steps(bundles, kind):
    bundle, prompt = bundles(kind), torch.tensor(PROMPTS[0])
    decoder = decoder_for(bundle.path, "4/3/10")
    head = head_for(bundle, "sketch")
    answer = plain_greedy(bundle)[0]
    features = decoder.target.states([torch.tensor(PROMPTS[0] + answer[:-1])])[0].features
    live, replayed = (
        list(decoder.decode(head, prompt, len(answer), 0, v))
        for v in (None, Replay(answer, features))
    )
    assert [step.tokens for step in live] == [step.tokens for step in replayed]


@torch.no_grad()
@pytest.mark.parametrize("kind", ["eagle", "qwen3", "eagle3"])
def test_calibration_sees_the_states_that_drafting_visits(bundles, kind, monkeypatch):
    bundle, ids = bundles(kind), torch.tensor(PROMPTS[4])
    decoder, head, visited = decoder_for(bundle.path, "5/1/6"), head_for(bundle, "full"), []
    following = iter([*ids[-4:].tolist(), 0])

    def forced(hidden, k):
        visited.append(hidden[0])
        return torch.ones(1, 1), torch.tensor([[next(following)]])

    monkeypatch.setattr(head, "topk", forced)
    features = decoder.target.states([ids])[0].features
    TreeProposer(decoder.drafter, head, decoder.shape, Sampling(), None).propose(
        ids[:-4], features[:-5]
    )
    (unrolled,) = decoder.drafter.states([ids], [features])
    torch.testing.assert_close(
        torch.stack(visited), unrolled[range(5), range(-5, 0)], atol=1e-4, rtol=1e-4
    )


def test_generation_stops_at_an_accepted_stop_token_and_marks_cold_drafts(bundles, tiny, tmp_path):
    whole = rdk.generate(bundles("sharp"), "Hi", max_new_tokens=30, device="cpu")
    hot = set(torch.load(bundles("sharp").path / MAPS["blend"], weights_only=True))
    own = {sum(whole.accept_lengths[:n]) for n in range(len(whole.accept_lengths))}
    assert (
        whole.out_of_vocabulary[:20]
        == [i for i, t in enumerate(whole.token_ids) if t not in hot and i not in own][:20]
    )

    stop = next(place for place in whole.out_of_vocabulary if place > 6 and place + 1 not in own)
    target = shutil.copytree(tiny.target, tmp_path / "target")
    (target / "generation_config.json").write_text(
        json.dumps({"eos_token_id": whole.token_ids[stop]})
    )
    folder = shutil.copytree(bundles("sharp").path, tmp_path / "bundle")
    (folder / "manifest.json").write_text(
        (folder / "manifest.json").read_text().replace(str(tiny.target), str(target))
    )
    pieces = []
    stopped = rdk.generate(
        folder, "Hi", device="cpu", on_text=lambda text, cold: pieces.append(text)
    )
    assert stopped.token_ids == whole.token_ids[: stop + 1]
    assert "".join(pieces) == stopped.text and stopped.mean_accept_length == stop / len(
        stopped.accept_lengths
    )


@pytest.fixture(scope="module")
def unsure(tiny, tmp_path_factory):
    """A pair over 300 tokens that spreads its mass, so that drafts are accepted and rejected."""
    root = tmp_path_factory.mktemp("unsure")
    settings = dict(vocab_size=300, sharpness=0.045)
    target = models.make_lm(root / "target", **settings)
    draft = models.make_lm(root / "draft", noise=0.6, **settings)
    return rdk.build(
        target, root / "bundle", draft=draft, data=tiny.data, tokens=40_000, size=260, device="cpu"
    )


def sampled_p_value(bundle, head, tree, sampling):
    decoder, head, prompt = (
        decoder_for(bundle.path, tree, sampling),
        head_for(bundle, head),
        [0, 7, 9],
    )
    runs = [list(decoder.decode(head, torch.tensor(prompt), 3, seed)) for seed in range(400)]
    assert sum(step.accepted for run in runs for step in run) > 50
    answers = [tuple(token for step in run for token in step.tokens) for run in runs]
    return fit_p_value(answers, exact_distribution(bundle, prompt, 3, sampling))


@pytest.mark.parametrize(
    ("head", "tree", "sampling"),
    [
        *((head, "2/1/3", Sampling(0.8, top_p=0.95)) for head in USUAL),
        ("sketch", "2/1/3", Sampling(1.5, top_k=4)),
        ("sketch", "2/3/8", Sampling(0.8, top_p=0.95)),
    ],
    ids=str,
)
def test_sampled_output_follows_the_target(unsure, head, tree, sampling):
    assert sampled_p_value(unsure, head, tree, sampling) > 0.001


def test_that_test_fails_when_the_verifier_gets_a_wrong_draft_distribution(unsure, monkeypatch):
    draft = TreeProposer.propose

    def mislabelled(self, *args):
        true = draft(self, *args)
        return replace(true, sampled_from=(true.sampled_from.log() / 2).softmax(-1))

    monkeypatch.setattr(TreeProposer, "propose", mislabelled)
    assert sampled_p_value(unsure, "sketch", "2/1/3", Sampling(0.8, top_p=0.95)) < 1e-6

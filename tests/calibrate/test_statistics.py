"""A bundle's statistics against a direct float64 computation."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import rdk
from rdk.calibrate import given_text
from rdk.stats.covariance import token_covariances
from rdk.stats.moments import Moments
from rdk.stats.reservoir import Reservoir
from rdk.store.bundle import PROBS, VARIANCE
from rdk.store.contents import statistics_of
from tests.support.counting import by_loop, counts_in


def direct(folder, sequences):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    with torch.no_grad():
        outputs = [model(torch.tensor([ids]), output_hidden_states=True) for ids in sequences]
    return [out.logits[0].softmax(-1) for out in outputs], [
        out.hidden_states[-1][0] for out in outputs
    ]


def close(ours, theirs):
    torch.testing.assert_close(
        ours.double(), theirs, rtol=2e-4, atol=1e-7 * float(theirs.abs().max()) + 1e-12
    )


@pytest.mark.parametrize("batch_tokens", [1, 200, 100_000])
def test_whatever_the_batch_size_and_padding(tiny, bundles, tmp_path, monkeypatch, batch_tokens):
    texts, draft = tiny.texts[::8], bundles("small").about.models.draft
    (tmp_path / "data.json").write_text(json.dumps(texts))
    monkeypatch.setattr(given_text, "batch_tokens", lambda device: batch_tokens)
    bundle = rdk.build(
        tiny.target, tmp_path / "out", draft=draft, data=tmp_path / "data.json", device="cpu"
    )

    sequences, statistics = [tiny.tokenizer.encode(text) for text in texts], statistics_of(bundle)
    probs = torch.cat(direct(tiny.target, sequences)[0])
    states = torch.cat(direct(draft, sequences)[1])
    assert counts_in(bundle) == by_loop(tiny.tokenizer, texts)
    close(torch.load(bundle.path / PROBS, weights_only=True), probs.mean(0))
    close(torch.load(bundle.path / VARIANCE, weights_only=True), probs.var(0, correction=0))
    torch.testing.assert_close(
        statistics.drafter.variance, states.T.cov(correction=0), atol=1e-6, rtol=0
    )


def test_an_answer_is_scored_where_it_is_predicted_and_as_often_as_its_weight(tiny, tmp_path):
    answers = {"a": " Paris, on the Seine.", "b": " Four, as two and two make four."}
    for name, answer in answers.items():
        (tmp_path / f"{name}.json").write_text(
            json.dumps([{"prompt": "Well?", "completion": answer[1:]}])
        )
    corpus = rdk.Corpus([tmp_path / "a.json", tmp_path / "b.json"], weights=[3, 1])
    target = statistics_of(
        rdk.build(tiny.target, tmp_path / "out", data=corpus, device="cpu")
    ).target

    prompt = tiny.tokenizer.encode("<s>user: Well?</s>\nassistant:")
    sequences = [prompt + tiny.tokenizer.encode(answers[name]) for name in "aaab"]
    probs = torch.cat([p[len(prompt) - 1 :] for p in direct(tiny.target, sequences)[0]])
    assert target.count == len(probs)
    close(target.variance, probs.var(0, correction=0))


def test_a_long_document_is_windowed_and_none_of_it_is_lost(tiny, tmp_path):
    (tmp_path / "long.txt").write_text(text := " ".join(tiny.texts[:120]))
    bundle = rdk.build(tiny.target, tmp_path / "out", data=tmp_path / "long.txt", device="cpu")
    assert counts_in(bundle) == by_loop(tiny.tokenizer, [text])
    assert statistics_of(bundle).target.count == len(tiny.tokenizer.encode(text)) > 2048


def test_moments_merge_far_from_zero():
    rows = 1e8 + torch.randn(
        100, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    merged = sum((Moments.joint(part) for part in rows.split([1, 0, 60, 39])), Moments.empty())
    torch.testing.assert_close(merged.variance, (rows - 1e8).T.cov(correction=0), atol=1e-7, rtol=0)


def test_a_sample_keeps_the_lowest_keys_in_any_order_of_merging():
    keys = torch.rand(50, generator=torch.Generator().manual_seed(0))
    parts = [Reservoir(8).adding(key=keys[rows], row=rows) for rows in torch.arange(50).split(7)]
    for order in (parts, parts[::-1]):
        assert torch.equal(sum(order, Reservoir(8))["row"], keys.argsort()[:8])


def test_sparse_covariances_are_each_rows_largest():
    dense = torch.randn(200, 50, generator=torch.Generator().manual_seed(0)).softmax(-1).double()
    found = token_covariances(torch.arange(50).expand(200, 50), dense, 51)
    expected = dense.T.cov(correction=0).topk(32)
    assert torch.equal(found.columns[:-1].view(50, 32), expected.indices)
    torch.testing.assert_close(found.values[:-1].view(50, 32), expected.values)
    assert (found.rows[-1], found.columns[-1]) == (50, 50)  # never seen: its own only neighbour

"""The boosted head: what a build keeps, what the head computes, and where it can be named."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

import rdk
from rdk.heads.boosted.bridge import Regression
from rdk.heads.boosted.numbers import Numbers
from rdk.heads.sketch.restored_layer import RestoredLayer
from rdk.kernels.context import Context
from rdk.output_layer import OutputLayer
from tests.support.commands import run
from tests.support.decoding import copying_prompts, decoded, decoder_for, head_for, plain_greedy
from tests.support.sampling import exact_distribution, fit_p_value
from tests.support.tiny import DIM, VOCAB


@pytest.fixture(scope="module")
def looping(bundles):
    return bundles("looping")


def weights(bundle):
    output = decoder_for(bundle.path).drafter.output
    return output.weight, output.target.weight


def test_the_bridge_recovers_rows_that_are_a_linear_image_of_the_targets():
    torch.manual_seed(0)
    theirs, ids = torch.randn(500, 16), torch.randperm(500)[:200]
    whole = theirs @ torch.randn(16, 24) + torch.randn(24)
    own, target = OutputLayer(whole[ids], 500, ids), OutputLayer.of(theirs)
    layer = RestoredLayer.joining(own, target, Regression(own, target).bridge(), 3.0)
    assert layer.tokens[:200].tolist() == ids.tolist() and sorted(layer.tokens) == [*range(500)]
    torch.testing.assert_close(torch.cat([*layer.chunks()]), whole[layer.tokens], atol=0.06, rtol=0)
    state = torch.randn(1, 24) / 5
    expected = state @ whole[layer.tokens].T + 3.0 * (torch.arange(500) >= 200)
    torch.testing.assert_close(layer.logits(state), expected, atol=0.06, rtol=0)


@pytest.mark.parametrize(
    ("kind", "kept"), [("looping", "restored+context"), ("eagle3", "restored"), ("eagle", "")]
)
def test_a_build_keeps_only_the_additions_that_pay(bundles, kind, kept):
    boost = bundles(kind).about.boost
    assert boost.kept == kept
    assert boost.variants[kept].retention > (105 if kept else 95)
    shown = run("show", bundles(kind).path).stdout
    assert ("no addition clearly paid" in shown) == (not kept)
    assert "Serve with the boosted head" in shown


def test_with_no_additions_it_is_the_sketch(bundles):
    hidden, text = torch.randn(5, DIM), torch.tensor([5, 6, 5])
    boosted, sketch = (head_for(bundles("eagle"), name) for name in ("boosted", "sketch"))
    assert boosted.numbers == Numbers()
    assert torch.equal(boosted.given(text).probs(hidden), sketch.given(text).probs(hidden))


@pytest.mark.parametrize("tree", ["3/1/4", "4/3/10"])
def test_each_addition_saves_cycles_and_none_changes_the_output(looping, tree):
    prompts, lengths = copying_prompts(looping)
    names = ("full", "restored", "context", "boosted")
    runs = {name: decoded(looping, name, tree, prompts, lengths) for name in names}
    assert [tokens for tokens, _ in runs.values()] == [plain_greedy(looping, prompts, lengths)] * 4
    full, restored, context, boosted = (sum(runs[name][1]) for name in names)
    assert boosted <= min(restored, context) and max(restored, context) < 0.95 * full
    # With the answer in the prompt, every draft is right: the deeper ones need the branch.
    steps = int(tree[0])
    assert runs["boosted"][1][0] == -(-(lengths[0] - 1) // (steps + 1))


def test_scored_logits_are_exact_and_no_matrix_of_all_rows_is_held(looping):
    head, hidden = head_for(looping, "restored"), torch.randn(7, 192)
    logits, ids = head.score(hidden)
    exact = torch.zeros(7, VOCAB).index_copy_(1, head.output.tokens, head.output.logits(hidden))
    torch.testing.assert_close(logits / head.numbers.scale, exact.gather(1, ids), atol=1e-3, rtol=0)
    assert head.output.foreign[ids].any()
    own, theirs = weights(looping)
    assert [x.data_ptr() for x in head.step.operands.weights] == [own.data_ptr(), theirs.data_ptr()]


def test_load_head_takes_the_targets_weight_and_a_context(looping):
    own, theirs = weights(looping)
    head = rdk.load_head(looping, own, "boosted", target_weight=theirs)
    texts = torch.tensor([[-1, -1, 7, 8, 99, 7, 8], [5, 6, 7, 42, 5, 6, 7]])
    hidden = torch.zeros(2, 3, 192)
    probs, ids = head.given(texts).topk(hidden, 5)
    assert ids[..., 0].tolist() == [[99] * 3, [42] * 3]
    whole = head.given(texts).probs(hidden)
    torch.testing.assert_close(whole.sum(-1), torch.ones(2, 3))
    torch.testing.assert_close(whole.gather(2, ids), probs)
    assert head.given(texts[1]).topk(hidden[0, 0], 1)[1] == 42
    assert head.probs(hidden).max() < 0.01  # `given` changed nothing in the head itself

    sampled = rdk.load_head(looping, own, "boosted", target_weight=theirs, sampled=True)
    variant = looping.about.boost.variants["restored+context"]
    assert head.numbers == variant.greedy != variant.sampled == sampled.numbers


def test_what_it_cannot_use_is_refused(looping, bundles):
    own, theirs = weights(looping)
    with pytest.raises(rdk.RdkError, match="need the weights of the target's head"):
        rdk.load_head(looping, own, "boosted")
    with pytest.raises(rdk.RdkError, match=r"restored rows in .* fitted to other weights"):
        rdk.load_head(looping, own, "boosted", target_weight=theirs.roll(1, 0))
    with pytest.raises(rdk.RdkError, match="only a head that lacks tokens"):
        head_for(bundles("eagle"), "restored")
    with pytest.raises(rdk.RdkError, match="a context is"):
        rdk.load_head(looping, own, "context").given(torch.rand(4))


@pytest.mark.parametrize("damage", [{"scale": 0}, {"weights": [1.0]}, {"offset": 1e9}], ids=str)
def test_impossible_numbers_are_refused(looping, tmp_path, damage):
    manifest = shutil.copytree(looping.path, tmp_path / "bundle") / "manifest.json"
    content = json.loads(manifest.read_text())
    content["boost"]["variants"]["context"]["greedy"] |= damage
    manifest.write_text(json.dumps(content))
    with pytest.raises(rdk.RdkError, match="is damaged"):
        rdk.open_bundle(manifest.parent)


def test_compare_and_generate_use_it_unasked(looping):
    def lengths(*heads):
        rows = rdk.compare(looping, limit=4, heads=heads, decode=True, tree="3/1/4", device="cpu")
        return {row.head: row.figures for row in rows.results}

    usual, alone = lengths(), lengths("restored", "context")
    assert list(usual) == ["full", "sketch", "boosted"]
    for figure in ("agreement", "accept_length"):
        full, boosted = (usual[name][figure].value for name in ("full", "boosted"))
        assert all(full < alone[name][figure].value < boosted for name in ("restored", "context"))
    assert rdk.generate(looping, "Hi", max_new_tokens=8, device="cpu").head == "boosted"


def test_a_merged_bundle_keeps_it(looping, tmp_path):
    copy = shutil.copytree(looping.path, tmp_path / "copy")
    merged = rdk.merge([looping, copy], tmp_path / "merged", device="cpu")
    prompts, lengths = copying_prompts(looping)
    ours, theirs = (decoded(b, "boosted", "3/1/4", prompts, lengths) for b in (merged, looping))
    assert ours == theirs


def test_sampled_output_follows_the_target_where_the_context_counts(looping):
    sampling, prompt = rdk.Sampling(1.75), copying_prompts(looping)[0][0]
    decoder, head = decoder_for(looping.path, "2/1/3", sampling), head_for(looping, "boosted", True)
    runs = [list(decoder.decode(head, torch.tensor(prompt), 3, seed)) for seed in range(400)]
    assert sum(step.accepted for run in runs for step in run) > 50
    answers = [tuple(token for step in run for token in step.tokens) for run in runs]
    right, wrong = (
        exact_distribution(looping, prompt, 3, replace(sampling, temperature=t))
        for t in (1.75, 1.5)
    )
    assert fit_p_value(answers, right) > 0.001 > fit_p_value(answers, wrong)


def test_a_blocks_steps_each_follow_the_best_tokens_before_them(looping):
    torch.manual_seed(0)
    head = head_for(looping, "boosted")
    hidden = torch.randn(2, 4, head.dim) / 20
    texts = torch.tensor([[5, 6, 7, 8, 9, 10, 5, 6], [20, 21, 22, 23, 24, 25, 20, 21]])
    together = head.given(replace(Context.of(texts), is_block=True)).probs(hidden)
    for step in range(4):
        alone = head.given(texts).probs(hidden[:, step])
        torch.testing.assert_close(together[:, step], alone)
        texts = torch.cat([texts, alone.argmax(1, keepdim=True)], 1)
    assert texts[:, 8:].tolist() == [[7, 8, 9, 10], [22, 23, 24, 25]]

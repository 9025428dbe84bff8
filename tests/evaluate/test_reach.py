"""What an EAGLE-3 drafter's vocabulary costs."""

import json
from collections import Counter

import pytest
import torch

import rdk
from rdk.store.contents import sketch_of, statistics_of
from tests.support.commands import run
from tests.support.decoding import plain_greedy

PROMPTS = {"a": [0, 500, 600], "b": [0, 700, 800, 900]}


@pytest.fixture(scope="module")
def own(bundles):
    return set(sketch_of(bundles("looping")).token_ids.tolist())


def test_compare_counts_the_answers_tokens_outside(bundles, own, tmp_path):
    bundle, file = bundles("looping"), tmp_path / "prompts.json"
    file.write_text(json.dumps([{"input_ids": ids, "category": c} for c, ids in PROMPTS.items()]))
    answers = plain_greedy(bundle, list(PROMPTS.values()), [40] * 2)
    outside = [[token for token in answer if token not in own] for answer in answers]
    words = ["compare", bundle.path, "--prompts", file, "--max-new-tokens", 40, "--device", "cpu"]
    printed = json.loads(run(*words, "--json").stdout)
    reach, full, boosted = printed["reach"], printed["results"][0], printed["results"][-1]
    assert (reach["rows"], reach["vocabulary"], full["label"]) == (len(own), 4096, "full")
    assert [share["outside"] for share in reach["categories"].values()] == pytest.approx(
        [100 * len(tokens) / 40 for tokens in outside]
    )
    counts = Counter(outside[0] + outside[1])
    assert reach["commonest"] and all(counts[x["id"]] == x["count"] for x in reach["commonest"])
    assert reach["commonest"][0]["count"] == max(counts.values())
    whole = reach["whole"]
    assert whole["probability"] == pytest.approx(full["target_cold_mass"])
    # What it drafts rightly beyond all that the full head could must be tokens outside.
    least = boosted["agreement"] - (100 - whole["outside"])
    assert 0 < whole["won_back"] <= 100 and whole["won_back"] * whole["outside"] / 100 >= least

    shown = run(*words).stdout
    assert full["note"] == f"{len(own):,} of 4,096 tokens"
    assert f"{whole['outside']:.1f}% of the tokens are out of its reach" in shown
    assert (
        rdk.compare(bundles("eagle"), prompts=file, heads=["full"], max_new_tokens=1).reach is None
    )


def test_show_counts_the_calibration_texts(bundles, own, tmp_path):
    bundle = bundles("looping")
    counts, reach = statistics_of(bundle).counts, bundle.about.reach
    outside = 100 - 100 * float(counts[list(own)].sum() / counts.sum())
    assert reach.whole.outside == pytest.approx(outside) and reach.whole.won_back > 0
    assert sum(share.tokens for share in reach.categories.values()) <= counts.sum()
    assert not own & {token.id for token in reach.commonest}
    shown = run("show", bundle.path).stdout
    assert reach.summary("the calibration text") in shown and reach.examples() in shown

    run("merge", bundle.path, bundle.path, "--out", tmp_path / "merged", "--device", "cpu")
    assert (
        f"can draft {len(own):,} of the target's 4,096" in run("show", tmp_path / "merged").stdout
    )


def test_a_bundle_of_counts_takes_any_drafter(bundles, tiny, own, tmp_path):
    models = bundles("looping").about.models
    counted = rdk.count(models.target, tmp_path / "counted", data=tiny.data)
    answer = rdk.generate(counted, "Hi", draft=models.draft, max_new_tokens=4)
    assert (answer.head, answer.vocabulary_size) == ("full", len(own))
    compared = rdk.compare(counted, draft=models.draft, limit=1, max_new_tokens=4)
    assert compared.reach.rows == len(own) and "`rdk build --draft`" in compared.warnings[0]


@pytest.mark.parametrize("kind", ["looping", "eagle"])
def test_generate_counts_against_what_the_user_would_have_had(bundles, own, kind):
    bundle = bundles(kind)
    hot = own if kind == "looping" else torch.load(bundle.file("indices_to_keep_recommended.pt"))
    answer = rdk.generate(bundle, "Hi", max_new_tokens=40, device="cpu")
    outside = [place for place, token in enumerate(answer.token_ids) if token not in hot]
    targets = {0, *torch.tensor(answer.accept_lengths).cumsum(0).tolist()}  # its own tokens
    assert answer.out_of_vocabulary and set(outside) - set(answer.out_of_vocabulary) <= targets
    assert set(answer.out_of_vocabulary) <= set(outside)
    assert (answer.vocabulary_size, answer.tokens_outside) == (len(hot), len(outside))

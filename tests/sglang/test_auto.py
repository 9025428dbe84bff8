"""`--speculative-rdk-head auto`, and bundles that refit themselves, in real SGLang."""

import shlex

import pytest

from tests.support.auto import (
    TRAFFIC,
    assert_right_under_load,
    auto_line,
    await_refits,
    copying_length,
    metrics,
    status,
)
from tests.support.decoding import NEW_TOKENS, PROMPTS, copying_prompts, decoded, plain_greedy
from tests.support.engine import CHAIN, as_flags, run_engine, speculating
from tests.support.server import serving

pytestmark = pytest.mark.sglang

HEADS = ("full", "boosted")


@pytest.mark.parametrize(("tree", "ranks"), [("3/2/6", 1), (CHAIN, 2)])
def test_it_learns_under_load_and_output_never_changes(bundles, tmp_path, tree, ranks):
    bundle = bundles("looping")
    flags = dict(tp_size=ranks, enable_metrics=True, speculative_rdk_record=tmp_path / "record")
    with serving(auto_line(bundle, tree), tmp_path, **flags) as server:
        assert "the engine's own drafts pass through the boosted head" in server.log
        assert server.log.index("RDK sets aside") < server.log.index("KV Cache is allocated")
        assert server.log.count("looks 8192 tokens back") == ranks
        prompts = copying_prompts(bundle)[0][::2]
        own, built = (80 / sum(decoded(bundle, x, tree, prompts, [21] * 4)[1]) for x in HEADS)
        assert copying_length(server, bundle) > 1.2 * own  # from the first request on
        assert_right_under_load(server, bundle, TRAFFIC, 40, times=8)
        await_refits(server, 2)
        assert copying_length(server, bundle) >= 0.9 * built

        said, series = status(server), metrics(server)
        assert (said["head"], said["bundle"], said["refits"]["failed"]) == ("boosted", "auto", 0)
        assert series[f'rdk_head_info{{bundle="auto",head="boosted",rank="{said["rank"]}"}}'] == 1
        assert series['rdk_refits_total{outcome="taken"}'] >= 1
        assert series['rdk_audit_agreement{head="boosted"}'] > 0.5
        outside = series["rdk_accepted_outside_vocabulary_total"]
        assert (
            0.03 < outside / series["rdk_accepted_drafts_total"] < 0.25
        )  # copied from the context
        server.post("/flush_cache")

    if ranks == 2:
        arguments = speculating(bundle, tree) | flags | dict(speculative_rdk_head="auto")
        again = run_engine(prompts, new_tokens=21, **arguments)
        assert again.log.index("RDK refitted its head") < again.log.index("RDK's probe")
        assert again.accept_length >= 0.9 * built


@pytest.mark.parametrize("kind", ["small", pytest.param("eagle", marks=pytest.mark.matrix)])
def test_a_bundle_can_refit_itself(bundles, kind, tmp_path):
    bundle = bundles(kind)
    flags = dict(speculative_rdk_head=bundle.path, speculative_rdk_refit=True, dtype="float32")
    line = shlex.join(["sglang", "serve", *as_flags(speculating(bundle, CHAIN) | flags)])
    samplings = [dict(temperature=0, max_new_tokens=length) for length in NEW_TOKENS]
    with serving(line, tmp_path) as server:
        server.post("/generate", input_ids=PROMPTS * 8, sampling_params=samplings * 8)
        await_refits(server, 1)
        answers = server.post("/generate", input_ids=PROMPTS, sampling_params=samplings).json()
        assert "the old sketch finds" in server.log and "could not refit" not in server.log
    assert [answer["output_ids"] for answer in answers] == plain_greedy(bundle)
    cycles = sum(answer["meta_info"].get("spec_verify_ct", 0) for answer in answers)
    alone = decoded(bundle, "boosted", CHAIN)[1]
    assert 0 < cycles <= 1.1 * sum(alone)

"""The boosted head in real SGLang. Our decoder takes one request at a time, so equal cycles for
each request show that the engine gave it its whole context and nobody else's."""

from importlib.metadata import version

import pytest

import rdk
from tests.support.decoding import copying_prompts, decoded, plain_greedy
from tests.support.engine import CHAIN, run_engine, speculating
from tests.support.sampling import exact_distribution, fit_p_value

pytestmark = [pytest.mark.sglang, pytest.mark.xdist_group("looping")]


def served(bundle, tree, prompts, lengths, **flags):
    flags |= speculating(bundle, tree) | dict(speculative_rdk_head=bundle.path)
    run = run_engine(prompts, new_tokens=lengths, **flags)
    assert run["tokens"] == plain_greedy(bundle, prompts, lengths)
    assert "RDK drafts with the boosted head" in run.log
    return run


@pytest.mark.parametrize(
    ("tree", "flags", "logged"),
    [
        # Twice over in two slots: each is reused, and the second round's prefixes are cached.
        (CHAIN, dict(max_running_requests=2), r"#cached-token: 7"),
        ("4/3/10", dict(chunked_prefill_size=16), "#new-token: 16"),
        (CHAIN, dict(tp_size=2), "RDK scans 1536 of the head's 3072 rows"),
    ],
    ids=["cached-prefixes", "chunked-tree", "two-ranks"],
)
def test_each_request_drafts_as_it_would_alone(bundles, tree, flags, logged):
    bundle = bundles("looping")
    prompts, lengths = copying_prompts(bundle)
    alone = decoded(bundle, "boosted", tree, prompts, lengths)[1]
    assert sum(alone[1:6:2]) > 1.3 * sum(alone[0:6:2])  # so a leak, or a loss, would show
    run = served(bundle, tree, prompts * 2, lengths * 2, **flags)
    assert logged in run.log
    assert run["cycles"] == pytest.approx(alone * 2, abs=flags.get("tp_size", 1) - 1)


@pytest.mark.parametrize("mixed", [False, True], ids=["retracted", "mixed-chunks"])
def test_a_request_that_is_prefilled_again_keeps_its_context(bundles, monkeypatch, mixed):
    """A prefill gives a token with no cycle, so cycles differ. With the answer in its prompt, a
    request has every draft accepted all the same."""
    bundle = bundles("looping")
    prompts = copying_prompts(bundle)[0][::2] * 2
    monkeypatch.setenv("SGLANG_TEST_RETRACT", str(int(not mixed)))
    flags = dict(enable_mixed_chunk=True, chunked_prefill_size=16) if mixed else {}
    lengths = [21, 13, 17, 21, 9, 21, 17, 13]
    run = served(bundle, CHAIN, prompts, lengths, **flags)
    assert mixed or "etract" in run.log.partition("RDK drafts with")[2]
    assert all(4 * cycles <= n + 2 for cycles, n in zip(run["cycles"], lengths, strict=True))
    assert not mixed or 4 * sum(run["cycles"]) < sum(lengths) - len(lengths)


@pytest.mark.skipif(version("sglang") == "0.5.23", reason="it samples drafts on a GPU alone")
@pytest.mark.parametrize("auto", [False, True], ids=["bundle", "across-swaps"])
def test_rejection_sampling(bundles, auto):
    bundle = bundles("looping")
    prompt = copying_prompts(bundle)[0][0]
    run = run_engine(
        [prompt] * 600,
        new_tokens=3,
        sampling=dict(temperature=1.75, ignore_eos=True),
        sampled_on_cpu=True,
        **speculating(bundle, "2/1/3"),
        speculative_rdk_head="auto" if auto else bundle.path,
        speculative_use_rejection_sampling=True,
        max_running_requests=32,
    )
    answers = [tuple(tokens) for tokens in run["tokens"]]
    right, wrong = (exact_distribution(bundle, prompt, 3, rdk.Sampling(t)) for t in (1.75, 1.6))
    assert fit_p_value(answers, right) > 0.001 > fit_p_value(answers, wrong)
    assert run.accept_length > (1.1 if auto else 1.2)  # `auto` begins with no bonus
    assert auto == ("RDK refitted its head" in run.log)


def test_a_record_teaches_it(bundles, tmp_path):
    bundle, prompts = bundles("looping"), [[0, token] for token in range(300, 4000, 60)]
    flags = speculating(bundle, CHAIN) | dict(speculative_rdk_record=tmp_path / "record")
    assert run_engine(prompts, new_tokens=56, **flags)["tokens"]
    fitted = rdk.build_from_record(tmp_path / "record", tmp_path / "fitted", device="cpu")
    assert fitted.about.boost.kept == "restored+context"
    copying = copying_prompts(bundle)
    ours, built = (sum(decoded(b, "boosted", CHAIN, *copying)[1]) for b in (fitted, bundle))
    assert ours == pytest.approx(built, rel=0.06)

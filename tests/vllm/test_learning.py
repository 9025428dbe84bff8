"""What RDK learns from a busy engine: its lessons, its record and its refits."""

import pytest
import torch

from rdk.store.record import read_record
from tests.support.decoding import copying_prompts, plain_greedy
from tests.support.vllm import run_engine, speculating

pytestmark = pytest.mark.xdist_group("looping")


def test_lessons_and_contexts_hold_through_chunks_preemptions_and_an_abort(bundles, tmp_path):
    bundle = bundles("looping")
    prompts, lengths = copying_prompts(bundle)[0][:5], [40, 44, 40, 40, 16]
    tight = dict(block_size=32, num_gpu_blocks_override=5, max_model_len=96)
    run = run_engine(
        prompts,
        lengths,
        task="turmoil",
        rdk={"record": tmp_path},
        max_num_batched_tokens=24,
        enforce_eager=True,  # the test watches each step
        enable_prefix_caching=False,
        **tight | speculating(bundle.about.models),
    )
    plain, answers = plain_greedy(bundle, prompts, [n + 8 for n in lengths]), run["tokens"]
    assert run["resumed"] and any(any(rows) and not all(rows) for rows in run["chunks"])
    assert 0 < len(answers[0]) < lengths[0]
    assert [answers[i] for i in range(1, 5)] == [plain[i][: lengths[i]] for i in range(1, 5)]

    wanted = {}  # for each state, the token that the target writes there
    for index, text, depth, state in run["drafts"]:
        whole = prompts[index] + plain[index]
        assert text == whole[: len(text)] and len(text) > len(prompts[index])
        wanted.setdefault(tuple(state.tolist()), set()).update(whole[len(text) + depth :][:1])
    hidden, ids = (torch.cat([own[name] for own in run["lessons"]]) for name in ("hidden", "ids"))
    assert len(ids) == len(run["drafts"])
    for state, token in zip(hidden[ids >= 0].tolist(), ids[ids >= 0].tolist(), strict=True):
        assert token in wanted[tuple(state)]
    assert (ids >= 0).sum() > 0.6 * sum(map(len, answers.values()))

    counts = read_record(tmp_path).calibration.whole.counts
    written = torch.tensor([token for answer in answers.values() for token in answer])
    extra = counts - written.bincount(minlength=len(counts))
    assert extra.min() == 0 and extra.sum() <= 4  # what was under way at the abort


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.matrix)])
def test_auto_learns_the_context_while_it_serves(bundles, ranks):
    bundle = bundles("looping")
    prompts, lengths = copying_prompts(bundle)
    asked, traffic = (prompts[::2], lengths[::2]), (prompts, [64] * 8)
    run = run_engine(
        *asked,
        task="learn",
        traffic=traffic,
        rdk={"head": "auto"},
        max_num_seqs=8,
        tensor_parallel_size=ranks,
        **speculating(bundle.about.models),
    )
    assert run["tokens"] == run["before"]["tokens"] == plain_greedy(bundle, *asked)
    assert run["under load"]["tokens"] == plain_greedy(bundle, *traffic)
    assert all(status["refits"]["taken"] for status in run["status"])
    assert sum(run["cycles"]) <= sum(run["before"]["cycles"]) < sum(asked[1]) / 1.5

    plain = dict(model=bundle.about.models.target, per_request_spec_decode_metrics="none")
    alone = run_engine(*asked, task="seeded", **plain)["seeded"]
    tokens, logprobs = zip(*alone, strict=True)
    assert len(set(map(tuple, tokens))) > 2
    for seeded in (run["before"]["seeded"], run["seeded"]):  # as with no drafter at all
        assert [own for own, _ in seeded] == list(tokens)
        assert [own for _, own in seeded] == pytest.approx(logprobs, abs=0.05)

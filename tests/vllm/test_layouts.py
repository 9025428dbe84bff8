"""RDK's own forward pass gives the states that vLLM's does, in each layout of a drafter."""

from itertools import groupby, pairwise

import pytest
import torch

from rdk.store.manifest import Models
from tests.support import dflash, tiny
from tests.support.decoding import PROMPTS
from tests.support.layouts import LAYER_IDS, as_speculators, gains, pair_of, variant
from tests.support.tiny import DIM
from tests.support.vllm import ON_GPU, run_engine, speculating, wider

SLIDING = dict(
    layer_types=["sliding_attention", "full_attention"],
    sliding_window=6,
    use_sliding_window=True,
    max_window_layers=0,
)


@torch.no_grad()
def check(target, draft, record):
    pair = pair_of(target, draft)
    steps = pair.drafter.shape.steps if pair.block else 3
    arguments = speculating(Models(str(target), str(draft), pair.kind), steps)
    run = run_engine(PROMPTS[4:5], [30], task="turmoil", rdk={"record": record}, **arguments)
    deepest, slack = 0, 0.05 if ON_GPU else 1e-3
    by_text = groupby(run["drafts"], key=lambda draft: draft[1])
    cycles = [(text, torch.stack([draft[3] for draft in drafts])) for text, drafts in by_text]
    for (before, theirs), (text, _) in pairwise(cycles):
        ids, count = torch.tensor(text + [0] * steps), len(text) - len(before)
        (ours,) = pair.drafter.states([ids], [pair.target.states([ids])[0].features])
        # Past a rejected token, only a block has the states that the text leads to.
        reached = steps if pair.block else min(count, steps)
        ours = ours.diagonal(len(text) - count - 1).T[:reached]
        error = float((theirs[:reached].float() - ours).norm() / ours.norm())
        assert error < slack
        deepest = max(deepest, reached)
    assert deepest > 1


@pytest.mark.parametrize(
    ("speculators", "config"),
    [
        (False, {}),
        wider(False, SLIDING),
        wider(False, {"sample_from_anchor": True}),
        wider(True, {}),
        wider(True, {"sliding_window_non_causal": False}),
    ],
    ids=str,
)
def test_dflash(tmp_path, speculators, config):
    target, draft = dflash.make_dflash_target(tmp_path / "target"), tmp_path / "draft"
    if speculators:
        dflash.make_speculators_dflash(draft, target, **config)
    else:
        dflash.make_dflash(draft, **config)
    check(target, draft, tmp_path / "record")


@pytest.mark.parametrize(
    ("norms", "config"),
    [
        ({f"fc_norm.{i}": DIM for i in range(3)}, {"fc_norm": True, LAYER_IDS: [1, 3, 7]}),
        wider({"input_norm": 3 * DIM}, {"norm_before_fc": True, "norm_output": True}),
    ],
    ids=["each tap normed", "all taps normed"],
)
def test_eagle3_as_speculators_saves_it(tmp_path, norms, config):
    target = tiny.make_lm(tmp_path / "target", num_hidden_layers=7)
    plain = tiny.make_eagle3(tmp_path / "plain", target)
    tensors = {f"{name}.weight": gains(size) for name, size in norms.items()}
    tensors["midlayer.hidden_norm.weight"] = gains() / 2
    draft = as_speculators(plain, tmp_path / "draft", target, tensors, **config)
    check(target, draft, tmp_path / "record")


@pytest.mark.matrix
def test_eagle3_with_no_inner_layers(tmp_path):
    target = tiny.make_lm(tmp_path / "target", num_hidden_layers=7)
    plain = tiny.make_eagle3(tmp_path / "plain", target)
    tensors = {"fc.weight": None, "midlayer.self_attn.o_proj.weight": 2 * torch.eye(DIM, 2 * DIM)}
    draft = variant(
        plain, tmp_path / "draft", tensors, eagle_config={"use_aux_hidden_state": False}
    )
    check(target, draft, tmp_path / "record")

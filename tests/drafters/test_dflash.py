"""DFlash in `rdk build`, `compare` and `generate`."""

import re
from dataclasses import replace

import pytest
import torch

import rdk
from rdk.decode.block import BlockProposer
from rdk.decode.decoder import Decoder
from rdk.drafters.dflash import DFlashDrafter
from rdk.drafters.pair import recognise
from rdk.heads.full import FullHead
from rdk.models.checkpoint import Checkpoint
from rdk.sampling import Sampling
from tests.support import dflash
from tests.support import tiny as models
from tests.support.decoding import (
    PROMPTS,
    copying_prompts,
    decoded,
    decoder_for,
    head_for,
    plain_greedy,
)
from tests.support.layouts import pair_of
from tests.support.sampling import exact_distribution, fit_p_value

ASKED = PROMPTS[:2], [40, 21]


@pytest.fixture(scope="module")
def target(bundles):
    return bundles("dflash").about.models.target


def decoder_of(target, draft):
    pair = pair_of(target, draft)
    return Decoder(pair, pair.drafter, pair.drafter.shape, Sampling())


@torch.no_grad()
def accept_length(decoder):
    head = FullHead(decoder.drafter.output)
    runs = [list(decoder.decode(head, torch.tensor(ids), 41)) for ids in PROMPTS[:3]]
    return 120 / sum(len(run) - 1 for run in runs)


@pytest.mark.parametrize(
    ("kind", "head", "tree"),
    [
        *(("dflash", name, None) for name in ("full", "pruned", "sketch")),
        ("dflash", "sketch", "1/1/2"),
        ("dflash", "sketch", "9/1/10"),
        ("dflash-looping", "sketch", None),
        ("dflash-looping", "boosted", None),
    ],
)
def test_greedy_output_equals_generate(bundles, kind, head, tree):
    answers, cycles = decoded(bundles(kind), head, tree, *ASKED)
    assert answers == plain_greedy(bundles(kind), *ASKED)
    assert sum(cycles) < (40 if head in ("full", "sketch", "boosted") else 59)


@pytest.mark.parametrize("fault", ["mask", "tap", "position", "context"])
def test_the_tiny_drafter_notices_each_fault(target, tmp_path, monkeypatch, fault):
    assert accept_length(decoder_of(target, dflash.make_dflash(tmp_path))) > 3.7
    changes = {
        "mask": {"is_causal": True},
        "tap": {"dflash_config": {"mask_token_id": dflash.MASK, "target_layer_ids": [0, 1]}},
    }
    blocks, remember = DFlashDrafter.blocks, DFlashDrafter.remember
    if fault == "position":
        monkeypatch.setattr(DFlashDrafter, "blocks", lambda d, a, at, kv: blocks(d, a, at + 1, kv))
    if fault == "context":
        monkeypatch.setattr(DFlashDrafter, "remember", lambda d, x, kv: remember(d, x.flip(0), kv))
    draft = dflash.make_dflash(tmp_path, **changes.get(fault, {}))
    assert accept_length(decoder_of(target, draft)) < 3.2


SLIDING = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=6)


@torch.no_grad()
@pytest.mark.parametrize("changes", [{}, SLIDING, {"sample_from_anchor": True}], ids=str)
def test_calibration_sees_the_states_that_drafting_visits(target, tmp_path, monkeypatch, changes):
    decoder, visited = decoder_of(target, dflash.make_dflash(tmp_path, **changes)), []
    head, steps = FullHead(decoder.drafter.output), decoder.shape.steps
    assert steps == dflash.BLOCK - ("sample_from_anchor" not in changes)
    best = head.topk
    monkeypatch.setattr(head, "topk", lambda hidden, k: visited.append(hidden) or best(hidden, k))
    cycles = list(decoder.decode(head, torch.tensor(PROMPTS[4]), 60))
    ids = torch.tensor(PROMPTS[4] + [token for cycle in cycles for token in cycle.tokens])
    (states,) = decoder.drafter.states([ids], [decoder.target.states([ids])[0].features])
    anchor = len(PROMPTS[4]) - 1
    for cycle, hidden in zip(cycles[:-5], visited, strict=False):
        anchor += len(cycle.tokens)
        torch.testing.assert_close(hidden, states.diagonal(anchor).T, atol=1e-4, rtol=1e-4)
    assert anchor > 50 and states[2, :3].isnan().all() and states[2, 3:].isfinite().all()


@torch.no_grad()
def test_a_window_hides_the_text_before_it(target, tmp_path):
    def moved(**changes):
        drafter = pair_of(target, dflash.make_dflash(tmp_path, **changes)).drafter
        ids, features = torch.arange(20), torch.randn(20, 2 * models.DIM)
        other = torch.cat([-features[:14], features[14:]])  # 13 is 6 before the last block
        return not torch.allclose(*(x[0, -1] for x in drafter.states([ids] * 2, [features, other])))

    every = {"layer_types": ["sliding_attention"] * 2}
    assert moved(**every, sliding_window=7) and not moved(**every, sliding_window=6)
    assert moved(**SLIDING)


def test_a_trained_mask_and_the_authors_remote_code(target, tmp_path):
    draft = dflash.make_dflash(tmp_path, auto_map={"AutoModel": "dflash.DFlashDraftModel"})
    usual = (decoder := decoder_of(target, draft)).target.model.get_input_embeddings().weight
    torch.save({"embedding": usual[dflash.MASK].clone()}, file := draft / "mask_embedding.pt")
    assert accept_length(decoder_of(target, draft)) == accept_length(decoder)
    torch.save({"embedding": -usual[dflash.MASK]}, file)
    assert accept_length(decoder_of(target, draft)) < 2
    torch.save({"embedding": usual[:4].clone(), "per_position": True}, file)
    with pytest.raises(rdk.RdkError, match="does not hold one embedding"):
        pair_of(target, draft)


def test_the_boosted_head_follows_a_block_to_tokens_that_the_drafter_lacks(bundles, monkeypatch):
    bundle = bundles("dflash-looping")
    asked = [part[:6:2] for part in copying_prompts(bundle)]
    sketch, boosted = (
        sum(decoded(bundle, name, None, *asked)[1]) for name in ("sketch", "boosted")
    )
    monkeypatch.setattr("rdk.decode.block.replace", lambda context, is_block: context)
    assert boosted < 0.8 * sketch and boosted < sum(decoded(bundle, "boosted", None, *asked)[1])


def test_compare_and_generate_take_the_block_from_the_config(bundles):
    bundle = bundles("dflash")
    assert bundle.about.models.algorithm == "DFLASH"
    answer = rdk.generate(bundle, "Hi", max_new_tokens=40, device="cpu")
    assert answer.tree == dflash.SHAPE and answer.max_accept_length == dflash.BLOCK
    asked = dict(heads=["sketch"], limit=2, max_new_tokens=24, decode=True, device="cpu")
    for row in rdk.compare(bundle, **asked).results:
        assert row.figures["accept_length"].value > 3 and row.figures["agreement"].value > 80
    shorter = rdk.compare(bundle, tree="2/1/3", **asked).results[0]
    assert max(shorter.histogram) <= 3
    with pytest.raises(rdk.RdkError, match="DFLASH drafts a chain"):
        rdk.generate(bundle, "Hi", tree="5/8/64", device="cpu")


@torch.no_grad()
@pytest.mark.parametrize("honest", [True, False])
def test_sampled_output_follows_the_target(bundles, monkeypatch, honest):
    """And the test fails when the verifier is told a wrong draft distribution."""
    bundle, sampling, prompt = bundles("dflash"), Sampling(2.0), [0, 7, 9]
    propose = BlockProposer.propose

    def mislabelled(self, *args):
        draft = propose(self, *args)
        return replace(draft, sampled_from=draft.sampled_from / 4)

    if not honest:
        monkeypatch.setattr(BlockProposer, "propose", mislabelled)
    decoder, head = decoder_for(bundle.path, None, sampling), head_for(bundle, "sketch", True)
    runs = [
        list(decoder.decode(head, torch.tensor(prompt), 3, seed))
        for seed in range(150 if honest else 60)
    ]
    assert sum(step.accepted for run in runs for step in run) > len(runs) / 3
    answers = [tuple(token for step in run for token in step.tokens) for run in runs]
    p_value = fit_p_value(answers, exact_distribution(bundle, prompt, 3, sampling))
    assert p_value > 0.001 if honest else p_value < 1e-6


@pytest.mark.parametrize(
    ("cause", "tensor", "changes"),
    [
        ("is a DFlash2DraftModel", None, {"architectures": ["DFlash2DraftModel"]}),
        ("is a dflash2", None, {"speculators_model_type": "dflash2"}),
        ("has layers.0.mlp_conv.base_kernel", "layers.0.mlp_conv.base_kernel", {}),
        ("sets use_gemma_norm", None, {"use_gemma_norm": True}),
        ("sets partial_rotary_factor", None, {"rope_parameters": {"partial_rotary_factor": 0.5}}),
    ],
)
def test_a_variant_is_left_to_an_engine(target, tmp_path, cause, tensor, changes):
    draft = dflash.make_dflash(tmp_path / "draft", **changes)
    models.edit_tensors(draft, lambda x: x | ({tensor: torch.ones(2)} if tensor else {}))
    with pytest.raises(rdk.RdkError, match=f"{re.escape(cause)}.*--engine"):
        rdk.build(target, tmp_path / "out", draft=draft, device="cpu")
    assert recognise(Checkpoint(str(draft)))[0] == "DFLASH"  # as `--engine` needs


@pytest.mark.parametrize(
    ("cause", "changes"),
    [
        ("block_size", {"block_size": "8"}),
        ("dflash_config.target_layer_ids", {"dflash_config": {"target_layer_ids": "0,2"}}),
        ("mask_token_id", {"dflash_config": {}}),
        ("holds 2 layers", {"num_hidden_layers": 1}),
        ("linear_attention", {"layer_types": ["linear_attention"] * 2}),
        ("no sliding_window", {"layer_types": ["sliding_attention"] * 2}),
        ("hidden_size is 64", {"hidden_size": 64}),
    ],
)
def test_a_wrong_config_gets_its_cause(target, tmp_path, cause, changes):
    with pytest.raises(rdk.RdkError, match=cause):
        pair_of(target, dflash.make_dflash(tmp_path, **changes))

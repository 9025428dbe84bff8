"""Published layouts of drafters and targets: each gives a bundle, or its true cause."""

import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import rdk
from tests.support import tiny as models
from tests.support.decoding import PROMPTS, decoded
from tests.support.layouts import (
    LAYER_IDS,
    as_speculators,
    auto_class,
    draft_states,
    gains,
    make_unusual_target,
    pair_of,
    variant,
)
from tests.support.tiny import DIM, VOCAB

pytestmark = pytest.mark.filterwarnings("ignore:only .* distinct tokens|the data holds more")
TEXT = PROMPTS[4]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return models.make_lm(tmp_path_factory.mktemp("target"), num_hidden_layers=7)


@pytest.fixture(scope="module")
def draft(target, tmp_path_factory):
    return models.make_eagle3(tmp_path_factory.mktemp("draft"), target)


@pytest.fixture(scope="module")
def stored(draft):
    return load_file(draft / "model.safetensors")


@pytest.fixture(scope="module")
def usual(target, draft):
    return draft_states(pair_of(target, draft), TEXT)


def build(target, draft, tiny, folder):
    return rdk.build(target, folder / "out", draft=draft, data=tiny.data, tokens=600, device="cpu")


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


MROPE = {"mrope_section": [16, 24, 24], "mrope_interleaved": True}


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "phi3"},
        {"model_type": "qwen3"},
        {"model_type": "known_to_no_one"},
        {"model_type": "llama4_text", "intermediate_size": 8, "intermediate_size_mlp": 256},
        {"rope_parameters": None, "rope_scaling": {"type": "mrope"} | MROPE},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | MROPE},
    ],
    ids=str,
)
def test_a_config_copied_from_any_target_names_llama_layers(target, draft, usual, tmp_path, config):
    pair = pair_of(target, variant(draft, tmp_path / "draft", **config))
    assert_close(draft_states(pair, TEXT), usual)


@torch.no_grad()
@pytest.mark.parametrize(
    ("config", "taps", "ignores"),
    [
        ({LAYER_IDS: [1, 3, 5]}, [1, 3, 5], "SGLang"),
        ({"eagle_config": {LAYER_IDS: [1, 3, 6]}}, [2, 4, 7], "vLLM"),
    ],
)
def test_the_layers_that_a_config_names_are_read(target, draft, tmp_path, config, taps, ignores):
    with pytest.warns(rdk.RdkWarning, match=f"{ignores} ignores") as caught:
        pair = pair_of(target, draft := variant(draft, tmp_path / "draft", **config))
    ids = torch.tensor(TEXT)
    features = pair.target.states([ids])[0].features
    plain = AutoModelForCausalLM.from_pretrained(target).model
    plain.norm = torch.nn.Identity()  # or the last of its states would be normed
    inner = plain(ids[None], output_hidden_states=True).hidden_states
    assert_close(features, torch.cat([inner[tap][0] for tap in taps], -1))

    cure = str(caught.pop(rdk.RdkWarning).message).split(": put ")[1].split(" into")[0]
    models.edit_config(draft, **json.loads(f"{{{cure}}}"))
    with warnings.catch_warnings(action="error", category=rdk.RdkWarning):
        assert pair_of(target, draft).target.taps == taps


def test_speculators_layout(target, draft, usual, tiny, tmp_path):
    plain = as_speculators(draft, tmp_path / "plain", target, norm_before_residual=False)
    assert_close(draft_states(pair_of(target, plain), TEXT), usual)
    normed = as_speculators(draft, tmp_path / "normed", target, **{LAYER_IDS: [1, 3, 7]})
    bundle = build(target, normed, tiny, tmp_path)
    assert (
        bundle.about.models.algorithm == "EAGLE3" and bundle.about.results.heads["full"].agreement
    )


@pytest.mark.filterwarnings("ignore:.*SGLang ignores")
def test_a_normed_residual_forgets_the_scale_of_fc(target, draft, stored, tmp_path):
    def states(name, gain, **config):
        folder = variant(
            draft, tmp_path / name, {"fc.weight": gain * stored["fc.weight"]}, **config
        )
        return draft_states(pair_of(target, folder), TEXT)

    assert_close(*(states(f"{gain}", gain, norm_before_residual=True) for gain in (1, 3)))
    assert (states("one", 1) - states("three", 3)).abs().max() > 0.5


@torch.no_grad()
@pytest.mark.parametrize(
    "names",
    [
        ["input_norm"],
        ["fc_norm.0", "fc_norm.1", "fc_norm.2"],
        ["aux_norm_low", "aux_norm_mid", "aux_norm_high"],
    ],
    ids=str,
)
def test_norms_before_fc(target, draft, tmp_path, names):
    norms = {f"{name}.weight": gains(3 * DIM // len(names)) for name in names}
    pair, ids = pair_of(target, variant(draft, tmp_path / "draft", norms)), torch.tensor(TEXT)
    parts = pair.target.states([ids])[0].features.chunk(len(names), -1)
    normed = [torch.rms_norm(x, w.shape, w) for x, w in zip(parts, norms.values(), strict=True)]
    (plain,) = pair_of(target, draft).drafter.states([ids], [torch.cat(normed, -1)])
    assert_close(draft_states(pair, TEXT), plain[:, 6:])


@torch.no_grad()
def test_with_no_inner_layers_it_reads_the_last_state(target, draft, tiny, tmp_path):
    config = {"eagle_config": {"use_aux_hidden_state": False}}
    bare = variant(draft, tmp_path / "bare", {"fc.weight": None}, **config)
    pair, ids = pair_of(target, bare), torch.tensor(TEXT)
    first = variant(draft, tmp_path / "first", {"fc.weight": torch.eye(DIM, 3 * DIM)})
    last = pair.target.states([ids])[0].hidden
    (plain,) = pair_of(target, first).drafter.states([ids], [last.repeat(1, 3)])
    assert_close(draft_states(pair, TEXT), plain[:, 6:])
    assert build(target, bare, tiny, tmp_path).about.sketch


def test_a_drafter_narrower_than_its_target(draft, tiny, tmp_path):
    wide = models.make_lm(tmp_path / "wide", num_hidden_layers=7, hidden_size=192)
    own = {"fc.weight": 0.04 * torch.randn(DIM, 3 * 192)}
    with pytest.raises(rdk.RdkError, match=r"lacks embed_tokens.* 128 wide, and the target 192"):
        pair_of(wide, variant(draft, tmp_path / "bare", own, target_hidden_size=192))
    own["embed_tokens.weight"] = torch.randn(VOCAB, DIM)
    narrow = variant(draft, tmp_path / "narrow", own, target_hidden_size=192)
    assert build(wide, narrow, tiny, tmp_path).about.sketch


@pytest.mark.parametrize("mask", [True, False])
def test_absolute_ids_in_d2t_are_refused_and_can_be_mended(target, draft, stored, tmp_path, mask):
    ids = (stored["d2t"] + torch.arange(len(stored["d2t"])))[:1024]
    own = {"lm_head.weight": stored["lm_head.weight"][:1024], "d2t": ids}
    own["t2d"] = torch.isin(torch.arange(VOCAB), ids) if mask else None
    wrong = variant(draft, tmp_path / "wrong", own)
    with pytest.raises(rdk.RdkError, match="absolute ids where offsets belong"):
        rdk.build(target, tmp_path / "out", draft=wrong, device="cpu")
    rdk.convert(wrong, file := tmp_path / "d2t.safetensors", values="ids", vocab_size=VOCAB)
    mended = variant(wrong, tmp_path / "mended", load_file(file))
    assert torch.equal(pair_of(target, mended).drafter.output.token_ids, ids)


@pytest.mark.parametrize("padding", [0, 128])
def test_a_head_with_every_token_needs_no_d2t(target, draft, tmp_path, padding):
    head = load_file(target / "model.safetensors")["lm_head.weight"]
    own = {"lm_head.weight": torch.cat([head, head[:padding]]), "d2t": None, "t2d": None}
    whole = variant(draft, tmp_path / "whole", own, draft_vocab_size=VOCAB + padding)
    assert rdk.check(whole, target).size == VOCAB
    output = pair_of(target, whole).drafter.output
    assert output.token_ids is None and torch.equal(output.weight, head)


@pytest.mark.parametrize(
    ("cause", "tensors", "config"),
    [
        ("several layers.*--engine", {"layers.1.mlp.up_proj.weight": torch.ones(2, 2)}, {}),
        ("has midlayer_gate.*--engine", {"midlayer_gate": torch.ones(2)}, {}),
        ("a square fc.*--engine", {}, {LAYER_IDS: [3]}),
        (r"after \[2, 3, 8\] layers, and that model has 7", {}, {LAYER_IDS: [2, 3, 8]}),
        ("has a bias", {"lm_head.bias": torch.ones(3072)}, {}),
        ("lacks norm.weight", {"norm.weight": None}, {}),
        ("cannot load the layers", {}, {"num_key_value_heads": "two"}),
        ("KV cache.*--engine", {}, {"architectures": ["Gemma4AssistantForCausalLM"]}),
    ],
)
def test_what_cannot_load_gets_its_cause(target, draft, tmp_path, cause, tensors, config):
    with pytest.raises(rdk.RdkError, match=cause):
        pair_of(target, variant(draft, tmp_path / "draft", tensors, **config))


def test_a_target_that_only_an_engine_knows(target, draft, tmp_path):
    new = variant(target, tmp_path / "new", model_type="brand_new")
    for drafter in (None, draft):
        with pytest.raises(rdk.RdkError, match=r"transformers has no class.*--engine"):
            pair_of(new, drafter)


def test_only_the_shards_of_the_index_are_read(target, draft, stored, usual, tmp_path):
    shutil.copy(draft / "config.json", tmp_path)
    shards = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(stored)}
    for name in set(shards.values()):
        save_file({key: stored[key] for key in stored if shards[key] == name}, tmp_path / name)
    save_file({"fc.weight": torch.ones(1)}, tmp_path / "spare.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_close(draft_states(pair_of(target, tmp_path), TEXT), usual)


@pytest.mark.parametrize("family", ["llama4_text", "llama4", "qwen3_vl", "mistral3"])
def test_targets_with_experts_or_eyes(draft, tiny, tmp_path, family):
    target = make_unusual_target(tmp_path / "target", family)
    bundle, asked = build(target, draft, tiny, tmp_path), ([TEXT], [12])
    model = auto_class(family).from_pretrained(target)
    plain = model.generate(torch.tensor([TEXT]), do_sample=False, max_new_tokens=12)
    assert decoded(bundle, "sketch", "3/2/6", *asked)[0] == plain[:, len(TEXT) :].tolist()

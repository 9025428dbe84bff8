"""A quantised checkpoint acts as its twin: a plain one with the values that the library unpacks."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, Mxfp4Config

import rdk
from rdk.drafters.pair import load_pair
from rdk.models.placement import LoadOptions
from rdk.models.source import ModelSource
from rdk.quantised import Quantised
from rdk.store.fingerprint import Fingerprint
from tests.support import dflash
from tests.support import tiny as models
from tests.support.decoding import PROMPTS, decoded
from tests.support.layouts import draft_states, make_unusual_target, pair_of, variant
from tests.support.quantising import FORMATS, HEAD, LAYERS, quantised

pytestmark = pytest.mark.filterwarnings("ignore:only .* distinct tokens|the data holds more")
ALL, TEXT = f"{HEAD}|{LAYERS}", PROMPTS[4]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return dflash.make_dflash_target(tmp_path_factory.mktemp("target"))


def with_twin(source, folder, name, which=ALL):
    return quantised(source, folder / "packed", name, which, twin=folder / "twin"), folder / "twin"


def assert_near(ours, theirs):
    """The library rounds NVFP4's values to bfloat16. Any format's own error is larger."""
    assert (ours - theirs).float().norm() < (0.01 if ours.is_cpu else 0.04) * theirs.float().norm()


@torch.no_grad()
def logits(lm):
    return lm.logits(lm.states([torch.tensor(TEXT)])[0].hidden)


@pytest.mark.parametrize("name", FORMATS)
def test_a_target_and_a_drafter_with_its_own_head(target, tmp_path, name):
    draft = dflash.make_speculators_dflash(tmp_path / "draft", target)
    targets, drafts = (
        with_twin(target, tmp_path / "t", name),
        with_twin(draft, tmp_path / "d", name),
    )
    ours, twin = (pair_of(*pair, DEVICE) for pair in zip(targets, drafts, strict=True))
    assert_near(logits(ours.target), logits(twin.target))
    assert_near(draft_states(ours, TEXT), draft_states(twin, TEXT))
    own, plain = ours.drafter.output, twin.drafter.output
    for layer, its_twin in [(own, plain), (own.target, plain.target)]:
        assert isinstance(layer.weight, Quantised)
        Fingerprint.of(its_twin).check(layer, "the twin")
    wide = [x for x in ours.target.model.parameters() if x.shape == (models.VOCAB, models.DIM)]
    assert sum(x.is_floating_point() for x in wide) == 1  # the embedding
    assert max(ours.target.bytes_per_weight, ours.drafter.bytes_per_weight) < 1.1


@pytest.mark.parametrize("which", [HEAD, LAYERS])
def test_an_fp8_eagle3_has_its_scales_applied(tmp_path, which):
    target = models.make_lm(tmp_path / "target", num_hidden_layers=7)
    drafts = with_twin(
        models.make_eagle3(tmp_path / "draft", target), tmp_path, "fp8 by row", which
    )
    ours, twin = (pair_of(target, draft) for draft in drafts)
    assert_near(*(p.drafter.output.logits(draft_states(p, TEXT)[0]) for p in (ours, twin)))


def test_packed_eagle_layers_under_the_targets_name_are_recognised(tiny, tmp_path):
    draft = models.make_eagle(tmp_path / "draft", architectures=["LlamaForCausalLM"])
    ours, twin = (pair_of(tiny.target, x) for x in with_twin(draft, tmp_path, "int4"))
    assert ours.kind == "EAGLE"
    assert_near(draft_states(ours, TEXT), draft_states(twin, TEXT))


def test_build_compare_and_generate_on_a_shared_nvfp4_head(target, tmp_path):
    packed, twin = with_twin(target, tmp_path, "modelopt nvfp4")
    data = models.write_loops(target, tmp_path / "text.jsonl")
    draft = dflash.make_dflash(tmp_path / "draft")
    bundle = rdk.build(packed, tmp_path / "out", draft=draft, data=data, tokens=1500)
    rows = bundle.about.results.heads
    assert rows["full"].bytes == models.VOCAB * models.DIM * 9 // 16  # 4.5 bits a weight
    assert rows["sketch"].retention > 95

    (answer,), (cycles,) = decoded(bundle, "boosted", None, [TEXT], [30])
    plain = AutoModelForCausalLM.from_pretrained(twin)
    assert plain.generate(torch.tensor([TEXT]), max_new_tokens=30)[0].tolist() == TEXT + answer
    assert cycles < 12 and rdk.generate(bundle, "Hi", max_new_tokens=30).mean_accept_length > 2.5
    compared = rdk.compare(bundle, heads=["pruned", "boosted"], limit=2, max_new_tokens=16)
    assert compared.results[0].figures["agreement"].value > 80


def test_modelopts_older_file_and_its_scales_for_the_kv_cache(target, tmp_path):
    packed, twin = with_twin(target, tmp_path, "modelopt fp8")
    scales = {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(1.0)}
    old = variant(packed, tmp_path / "old", scales, quantization_config=None)
    with pytest.raises(rdk.RdkError, match="weight_scale, but no quantization_config"):
        pair_of(old)
    (old / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert_near(logits(pair_of(old).target), logits(pair_of(twin).target))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_moe", "qwen3_vl", "tied"])
def test_targets_whose_tensors_transformers_renames_joins_or_ties(tmp_path, family):
    if family == "qwen3_5":
        source = models.make_qwen35(tmp_path / "source")
    elif family == "qwen3_vl":
        source = make_unusual_target(tmp_path / "source", family)
    elif family == "qwen3_moe":
        experts = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
        source = models.make_lm(
            tmp_path / "source", family=family, initializer_range=0.1, **experts
        )
    else:
        source = models.edit_config(models.make_lm(tmp_path / "source"), tie_word_embeddings=True)
    packed, twin = with_twin(source, tmp_path, "nvfp4")
    if family == "tied":  # then an engine ignores the stored head
        twin = variant(twin, tmp_path / "headless", {"lm_head.weight": None})
    ours = pair_of(packed).target
    assert_near(logits(ours), logits(pair_of(twin).target))
    assert isinstance(ours.output_layer().weight, Quantised) == (family != "tied")


def test_layers_in_another_format_are_left_to_transformers(tmp_path):
    """gpt-oss keeps its experts in MXFP4, and its head plain."""
    experts = dict(num_local_experts=2, num_experts_per_tok=1, num_hidden_layers=1)
    source, codes = models.make_lm(tmp_path / "source", family="gpt_oss", **experts), {}
    for name, rows, groups in [("gate_up_proj", 512, 4), ("down_proj", 128, 8)]:
        layer = f"model.layers.0.mlp.experts.{name}"
        codes[layer] = None
        codes[f"{layer}_blocks"] = torch.randint(256, (2, rows, groups, 16), dtype=torch.uint8)
        codes[f"{layer}_scales"] = torch.full((2, rows, groups), 121, dtype=torch.uint8)
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    packed = variant(source, tmp_path / "packed", codes, quantization_config=config)
    ours = pair_of(packed).target
    theirs = AutoModelForCausalLM.from_pretrained(
        packed, quantization_config=Mxfp4Config(dequantize=True)
    ).float()
    assert_near(logits(ours), theirs(torch.tensor([TEXT])).logits[0])


def test_a_device_map_keeps_the_head_packed(target, tmp_path):
    packed, twin = with_twin(target, tmp_path, "int4")
    spread = load_pair(ModelSource(packed), None, LoadOptions.choose("auto")).target
    assert isinstance(spread.output_layer().weight, Quantised)
    assert_near(logits(spread), logits(pair_of(twin, None, DEVICE).target))


def test_another_head_is_another_model_to_the_caches(target, tmp_path):
    packed = [quantised(target, tmp_path / name, name) for name in ("int8", "fp8 by row")]
    assert pair_of(packed[0]).digest() != pair_of(packed[1]).digest()


CODES = torch.zeros(16, 128, dtype=torch.int32)
MX = {"weight_packed": CODES.byte(), "weight_scale": torch.ones(16, 8, dtype=torch.uint8)}
ROTATED = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("cause", "parts", "config"),
    [
        ("awq", {"qweight": CODES, "scales": torch.ones(1, 128)}, {"quant_method": "awq"}),
        ("MXFP4", MX, {"quant_method": "modelopt"}),
        (
            "brand_new",
            {"weight": CODES.char(), "weight_scale": torch.ones(1)},
            {"quant_method": "brand_new"},
        ),
        (
            "rotates the input",
            {},
            {"quant_method": "compressed-tensors", "transform_config": ROTATED},
        ),
    ],
)
@pytest.mark.parametrize("layer", ["lm_head", "model.layers.0.mlp.up_proj"])
def test_an_unknown_format_is_refused_by_name(target, tmp_path, cause, parts, config, layer):
    tensors = {f"{layer}.weight": None} | {f"{layer}.{part}": x for part, x in parts.items()}
    with pytest.raises(rdk.RdkError, match=cause):
        pair_of(variant(target, tmp_path / "target", tensors, quantization_config=config))
    draft = dflash.make_dflash(tmp_path / "plain")
    tensors = {key.removeprefix("model."): x for key, x in tensors.items()}
    with pytest.raises(rdk.RdkError, match=cause):
        pair_of(target, variant(draft, tmp_path / "draft", tensors, quantization_config=config))

"""Tiny models in the less usual published layouts, and loading a pair without a build."""

import json
import shutil

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from rdk.drafters.pair import load_pair
from rdk.models.placement import LoadOptions
from rdk.models.source import ModelSource
from tests.support.tiny import DIM, edit_config, edit_tensors, make_config, make_tokenizer

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def pair_of(target, draft=None, device="cpu"):
    return load_pair(ModelSource(target), draft and str(draft), LoadOptions.choose(device))


@torch.no_grad()
def draft_states(pair, ids):
    """[depths, T, d], at the positions that every depth reaches."""
    ids = torch.tensor(ids)
    return pair.drafter.states([ids], [pair.target.states([ids])[0].features])[0][:, 6:]


def variant(draft, folder, tensors=None, **config):
    """A copy with other settings, and with these tensors added, replaced or, if None, dropped."""

    def change(old):
        return {key: x.clone() for key, x in (old | (tensors or {})).items() if x is not None}

    return edit_config(edit_tensors(shutil.copytree(draft, folder), change), **config)


def as_speculators(draft, folder, target, tensors=None, **config):
    layers = json.loads((draft / "config.json").read_text())
    own = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"architectures": ["LlamaForCausalLM"], "name_or_path": str(target)},
        },
        "draft_vocab_size": layers.pop("draft_vocab_size"),
        "transformer_layer_config": layers | {"architectures": None},
    }
    edit_tensors(
        variant(draft, folder, tensors),
        lambda old: {key.replace("midlayer.", "layers.0."): x for key, x in old.items()},
    )
    (folder / "config.json").write_text(json.dumps(own | config))
    return folder


def gains(size=DIM):
    return torch.empty(size).uniform_(0.5, 1.5)


def auto_class(family):
    return AutoModelForCausalLM if family.endswith("_text") else AutoModelForImageTextToText


def make_unusual_target(folder, family):
    """With random weights: Llama 4, or a model whose language model lies beside one for images."""
    experts = dict(intermediate_size_mlp=64, num_local_experts=2, pad_token_id=None)
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[16, 24, 24])
    eyes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    text_family, text, vision = {
        "llama4_text": ("llama4_text", experts, None),
        "llama4": (
            "llama4_text",
            experts,
            eyes | dict(projector_output_dim=32, projector_input_dim=32, vision_output_dim=32),
        ),
        "mistral3": ("mistral", {}, eyes | dict(model_type="pixtral", head_dim=16)),
        "qwen3_vl": (
            "qwen3_vl_text",
            dict(rope_parameters=rope),
            dict(hidden_size=32, intermediate_size=32, depth=1, num_heads=2, out_hidden_size=DIM),
        ),
    }[family]
    config = make_config(text_family, num_hidden_layers=7, initializer_range=0.1, **text)
    if vision:
        parts = dict(text_config=config.to_dict(), vision_config=vision)
        config = AutoConfig.for_model(family, **parts, tie_word_embeddings=False)
    torch.manual_seed(0)
    auto_class(family).from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder

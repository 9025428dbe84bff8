"""Tiny models whose drafters only an engine can run. As in `tiny`, their drafts get accepted."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.dflash import make_dflash
from tests.support.tiny import DIM, VOCAB, edit_config, edit_tensors, make_config, make_lm

_GEMMA = dict(
    layer_types=["sliding_attention", "full_attention"],
    sliding_window=32,
    head_dim=64,
    global_head_dim=128,
    hidden_size_per_layer_input=0,
    vocab_size_per_layer_input=0,
)


def make_gemma4(folder, **changes):
    make_lm(folder, family="gemma4_text", **_GEMMA | changes)
    return edit_tensors(folder, _quieter)


def make_gemma4_assistant(folder, target, *, dim=192, noise=0.1, **changes):
    """Of another width than its target, and with its embedding for a head, as published."""
    torch.manual_seed(4)
    text = make_config("gemma4_text", **_GEMMA, hidden_size=dim, tie_word_embeddings=True)
    config = AutoConfig.for_model(
        "gemma4_assistant", text_config=text, backbone_hidden_size=DIM, **changes
    )
    model, widen = AutoModelForCausalLM.from_config(config), torch.eye(dim, DIM)
    model.lm_head.weight.data = load_file(target / "model.safetensors")["lm_head.weight"] @ widen.T
    # The target's embedding is scaled up on its way in, and then comes first.
    wiring = widen @ torch.eye(DIM, 2 * DIM) + noise * torch.randn(dim, 2 * DIM)
    wiring[:, :DIM] /= DIM**0.5
    model.pre_projection.weight.data, model.post_projection.weight.data = wiring, widen.T.clone()
    model.save_pretrained(folder)
    return folder


def _quieter(tensors):
    """Gemma norms what each layer adds, and scales its embedding up."""
    return {key: 0.2 * x if ".post_" in key else x for key, x in tensors.items()}


def make_mimo_v2(folder, *, layers=3, noise=0.15, **changes):
    """MiMo-V2's layout, with dense layers. Under Qwen2's model type, transformers runs it too."""
    tensors = load_file(make_lm(folder, family="qwen2", **changes) / "model.safetensors")
    own = {
        key.removeprefix("model.layers.0.").replace("post_attention", "pre_mlp"): value
        for key, value in tensors.items()
        if ".layers.0." in key
    }
    own |= {f"{name}.weight": torch.ones(DIM) for name in ("enorm", "hnorm", "final_layernorm")}
    for layer in range(layers):
        own["eh_proj.weight"] = torch.eye(DIM, 2 * DIM) + noise * torch.randn(DIM, 2 * DIM)
        tensors |= {f"model.mtp.layers.{layer}.{key}": x.clone() for key, x in own.items()}
    save_file(tensors, folder / "model.safetensors")
    return edit_config(
        folder,
        architectures=["MiMoV2FlashForCausalLM"],
        attention_bias=True,
        layernorm_epsilon=1e-6,
        hybrid_layer_pattern=[0, 1],
        moe_layer_freq=[0, 0],
        n_routed_experts=1,
        sliding_window_size=256,
        v_head_dim=64,
        **{f"swa_{name}": 64 for name in ("head_dim", "v_head_dim")},
        **{f"swa_num_{name}_heads": 2 for name in ("attention", "key_value")},
    )


def make_step35(folder, *, layers=3, noise=0.15, head_noise=0.0):
    """Step-3.5's layout, with dense layers. Each MTP layer has a head, and feeds the next layer."""
    depth = 45  # SGLang takes the published model's for granted
    make_lm(folder, family="qwen3", num_hidden_layers=depth, initializer_range=0.005)
    plain = load_file(folder / "model.safetensors")
    tensors = {key: value - 1 if "norm" in key else value for key, value in plain.items()}
    first = "model.layers.0."
    own = {key.removeprefix(first): value for key, value in tensors.items() if first in key}
    own |= {f"{name}.weight": torch.zeros(DIM) for name in ("enorm", "hnorm", "shared_head.norm")}
    for layer in range(depth, depth + layers):
        own["eh_proj.weight"] = torch.eye(DIM, 2 * DIM) + noise * torch.randn(DIM, 2 * DIM) / 2
        own["shared_head.output.weight"] = plain["lm_head.weight"] + head_noise * torch.randn(DIM)
        tensors |= {f"model.layers.{layer}.{key}": value.clone() for key, value in own.items()}
    save_file(tensors, folder / "model.safetensors")
    each = depth + layers
    return edit_config(
        folder,
        architectures=["Step3p5ForCausalLM"],
        model_type="step3p5",
        pad_token_id=1,
        num_nextn_predict_layers=layers,
        num_attention_groups=1,
        attention_other_setting=dict(num_attention_heads=2, num_attention_groups=1),
        layer_types=["full_attention"] + ["sliding_attention"] * (each - 1),
        sliding_window=256,
        rope_theta=[10_000.0] * each,
        partial_rotary_factors=[1.0] * each,
        swiglu_limits_shared=None,
        use_head_wise_attn_gate=False,
        moe_layers_enum=str(each),
    )


def make_dflash2(folder, *, rank=16, top_k=8, **changes):
    """DFlash's backbone, with convolutions that do little, and a selector that can overrule
    the head's first choice: its drafts then depend on the logits, and not on their order alone."""
    config = json.loads((make_dflash(folder, **changes) / "config.json").read_text())
    more = dict(selector_rank=rank, selector_top_k=top_k, conv_kernel_size=2, conv_group_size=16)
    more |= dict(output_multiplier=0.5, final_logit_softcapping=30.0)
    tensors = {
        "candidate_selector.predecessor_codebook": 0.4 * torch.randn(VOCAB, rank),
        "candidate_selector.successor_codebook": 0.4 * torch.randn(VOCAB, rank),
        "candidate_selector.hidden_projection.weight": 0.05 * torch.randn(rank, DIM),
    }
    for layer in range(config["num_hidden_layers"]):
        for conv in (f"layers.{layer}.{name}_conv" for name in ("attention", "mlp")):
            tensors[f"{conv}.base_kernel"] = torch.eye(2)[:1, :, None].repeat(2, 1, DIM)
            tensors[f"{conv}.kernel_projection.weight"] = 1e-4 * torch.randn(4 * DIM // 16, DIM)
    edit_tensors(folder, lambda backbone: backbone | tensors)
    return edit_config(
        folder, architectures=["DFlash2DraftModel"], dflash_config=config["dflash_config"] | more
    )

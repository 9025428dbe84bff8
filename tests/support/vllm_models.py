"""Tiny checkpoints that only vLLM's tests need."""

import torch

from tests.support.tiny import DIM, edit_config, edit_tensors, make_lm


def make_deepseek(folder, noise=0.15):
    """DeepSeek's layout, with dense layers. Its MTP layer has a head of its own behind a norm,
    whose signs the layer undoes: states from before that norm would draft nothing right."""
    attention = dict(q_lora_rank=None, kv_lora_rank=32, num_key_value_heads=2, head_dim=64)
    attention |= dict(qk_nope_head_dim=64, qk_rope_head_dim=64, v_head_dim=64)
    make_lm(folder, family="deepseek_v3", first_k_dense_replace=3, **attention)
    signs = torch.randn(DIM).sign()
    mix = torch.eye(DIM, 2 * DIM) + noise * torch.randn(DIM, 2 * DIM)

    def with_layer(tensors):
        own = {
            key.removeprefix("model.layers.0."): value
            for key, value in tensors.items()
            if ".layers.0." in key
        }
        own |= {
            "embed_tokens.weight": tensors["model.embed_tokens.weight"],
            "enorm.weight": torch.ones(DIM),
            "hnorm.weight": torch.ones(DIM),
            "eh_proj.weight": signs[:, None] * mix,
            "shared_head.norm.weight": signs,
            "shared_head.head.weight": tensors["lm_head.weight"],
        }
        return tensors | {f"model.layers.2.{key}": value.clone() for key, value in own.items()}

    return edit_config(edit_tensors(folder, with_layer), num_nextn_predict_layers=1)

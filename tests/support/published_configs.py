"""Configs with the public sizes of published models, and only the fields that bear on sizes."""

import json


def _sizes(architecture, model_type, vocab, dim, mlp, layers, heads, shared, **more):
    return dict(
        architectures=[architecture],
        model_type=model_type,
        vocab_size=vocab,
        hidden_size=dim,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=shared,
        **more,
    )


_LLAMA = _sizes("LlamaForCausalLM", "llama", 128_256, 4096, 14_336, 32, 32, 8)
_QWEN3 = _sizes("Qwen3ForCausalLM", "qwen3", 151_936, 4096, 12_288, 36, 32, 8, head_dim=128)
_DELTA = dict(
    head_dim=256,
    full_attention_interval=4,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_num_key_heads=16,
)
CONFIGS = {
    "llama-8b": _LLAMA,
    "llama-1b": _sizes(
        "LlamaForCausalLM", "llama", 128_256, 2048, 8192, 16, 32, 8, tie_word_embeddings=True
    ),
    "llama-70b": _sizes("LlamaForCausalLM", "llama", 128_256, 8192, 28_672, 80, 64, 8),
    "eagle": _LLAMA | dict(architectures=["LlamaForCausalLMEagle"], num_hidden_layers=1),
    "eagle3": _LLAMA | dict(num_hidden_layers=1, draft_vocab_size=32_000),
    "qwen3-8b": _QWEN3,
    "dflash": _QWEN3
    | dict(architectures=["DFlashDraftModel"], num_hidden_layers=5, block_size=16)
    | dict(dflash_config=dict(mask_token_id=151_669, target_layer_ids=[1, 9, 17, 25, 33])),
    "qwen3-30b-a3b": _sizes("Qwen3MoeForCausalLM", "qwen3_moe", 151_936, 2048, 6144, 48, 32, 4)
    | dict(head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768),
    "qwen3-next": _sizes("Qwen3NextForCausalLM", "qwen3_next", 151_936, 2048, 5120, 48, 16, 2)
    | dict(_DELTA, linear_num_value_heads=32, num_experts=512, num_experts_per_tok=10)
    | dict(moe_intermediate_size=512, shared_expert_intermediate_size=512),
    "qwen3.5-27b": dict(
        architectures=["Qwen3_5ForConditionalGeneration"],
        model_type="qwen3_5",
        text_config=_sizes("", "qwen3_5_text", 248_320, 5120, 17_408, 64, 24, 4)
        | dict(_DELTA, linear_num_value_heads=48, mtp_num_hidden_layers=1),
    ),
    "deepseek-v3": _sizes(
        "DeepseekV3ForCausalLM", "deepseek_v3", 129_280, 7168, 18_432, 61, 128, 128
    )
    | dict(q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64)
    | dict(v_head_dim=128, first_k_dense_replace=3, n_routed_experts=256, n_shared_experts=1)
    | dict(num_experts_per_tok=8, moe_intermediate_size=2048, num_nextn_predict_layers=1)
    | dict(quantization_config=dict(quant_method="fp8", weight_block_size=[128, 128])),
    "gpt-oss-120b": _sizes("GptOssForCausalLM", "gpt_oss", 201_088, 2880, 2880, 36, 64, 8)
    | dict(head_dim=64, num_local_experts=128, num_experts_per_tok=4)
    | dict(quantization_config=dict(quant_method="mxfp4", modules_to_not_convert=["lm_head"])),
}


def written(root, name, **changes):
    """A folder that holds that config.json and nothing else."""
    (folder := root / name).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    return folder

"""An EAGLE draft for Qwen3: SGLang's Qwen2 one, with Qwen3's attention."""

from collections.abc import Iterable
from typing import Any

from sglang.srt.models.qwen2 import Qwen2ForCausalLM
from sglang.srt.models.qwen2_eagle import Qwen2ForCausalLMEagle
from sglang.srt.models.qwen3 import Qwen3Attention
from torch import Tensor


class Qwen3ForCausalLMEagle(Qwen2ForCausalLMEagle):  # type: ignore[misc]
    """`fc` on [embedding, state], one layer without its input norm, and no last norm."""

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        for index, layer in enumerate(self.model.layers):
            layer.self_attn = Qwen3Attention(
                hidden_size=config.hidden_size,
                num_heads=config.num_attention_heads,
                num_kv_heads=config.num_key_value_heads,
                layer_id=index,
                rope_theta=config.rope_parameters["rope_theta"],
                rope_scaling=config.rope_parameters,
                head_dim=config.head_dim,
                max_position_embeddings=config.max_position_embeddings,
                quant_config=quant_config,
                rms_norm_eps=config.rms_norm_eps,
                attention_bias=config.attention_bias,
                prefix=f"{prefix}.model.layers.{index}.self_attn".lstrip("."),
            )

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        Qwen2ForCausalLM.load_weights(self, [(f"model.{name}", weight) for name, weight in weights])

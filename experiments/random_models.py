"""Checkpoints of published shapes with random weights: good for timing, and for nothing else."""

import json
from pathlib import Path
from typing import Any

import torch
import typer
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from experiments.common import SMOL_135M
from rdk.drafters.eagle import EagleNetwork

_COMMON = dict(
    num_attention_heads=32, num_key_value_heads=8, head_dim=128, max_position_embeddings=8192
)
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": dict(
        model_type="llama",
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        **_COMMON,
    ),
    "qwen3-4b": dict(
        model_type="qwen3",
        vocab_size=151_936,
        hidden_size=2560,
        intermediate_size=9728,
        num_hidden_layers=36,
        tie_word_embeddings=True,
        **_COMMON,
    ),
}


def main(
    shape: str, target: Path, draft: Path, tokenizer: str = SMOL_135M, weights: bool = True
) -> None:
    """Without --weights, the target is for SGLang's `--load-format dummy`."""
    torch.manual_seed(0)
    words = AutoTokenizer.from_pretrained(tokenizer)
    config = AutoConfig.for_model(
        **SHAPES[shape], eos_token_id=words.eos_token_id, dtype=torch.float16
    )
    config.architectures = [f"{config.model_type.capitalize()}ForCausalLM"]
    config.save_pretrained(target)
    words.save_pretrained(target)
    spec = json.loads((target / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    vocab |= {f"unused{index}": index for index in range(len(vocab), config.vocab_size)}
    (target / "tokenizer.json").write_text(json.dumps(spec))

    layer = config.to_diff_dict() | {"num_hidden_layers": 1, "layer_types": None}
    if shape.startswith("llama"):
        layer["architectures"] = ["LlamaForCausalLMEagle"]
    with torch.device("cuda"):
        if weights:
            AutoModelForCausalLM.from_config(config).save_pretrained(target)
        tensors = EagleNetwork(layer).half().state_dict()
    draft.mkdir(parents=True, exist_ok=True)
    save_file(
        {key.removeprefix("body."): x for key, x in tensors.items()}, draft / "model.safetensors"
    )
    (draft / "config.json").write_text(json.dumps(layer))


if __name__ == "__main__":
    typer.run(main)

"""SmolLM2-135M and its drafters at the shape of Llama-3.1-8B, computing just what they did before.

An engine then shows a real pair's acceptance at a large model's cost. The added dimensions of the
residual stream stay zero, the added attention heads and neurons write nothing to it, and the added
tokens have the mean row, so that none is ever the likeliest. Such a head is easy to sketch: take
agreement from real weights, and never from these.
"""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import typer
from safetensors.torch import load_file, save_file
from torch import Tensor

CONTEXT = 33_000  # tokens. Past 8,192 its answers mean nothing, but their time does
_FILES = 8  # for the weights, which are written side by side


class Shape(NamedTuple):
    """By the config's names. The heads are half as wide as Llama's, so there are twice as many."""

    hidden_size: int = 4096
    intermediate_size: int = 14_336
    num_attention_heads: int = 64
    num_key_value_heads: int = 16
    vocab_size: int = 128_256
    draft_vocab_size: int = 32_000


class Widening:
    def __init__(self, config: dict[str, Any], shape: Shape) -> None:
        self._old, self._new, self._dim = config, shape, config["hidden_size"]
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._head = self._dim // config["num_attention_heads"]
        # A query head keeps its key and value heads, though their group has grown.
        old, new = (
            own["num_attention_heads"] // own["num_key_value_heads"]
            for own in (config, shape._asdict())
        )
        heads = torch.arange(config["num_attention_heads"])
        firsts = (heads // old * new + heads % old) * self._head
        self._queries = (firsts[:, None] + torch.arange(self._head)).flatten()

    def config(self) -> dict[str, Any]:
        sizes = self._new._asdict()
        if "draft_vocab_size" not in self._old:
            del sizes["draft_vocab_size"]
        epsilon = self._old["rms_norm_eps"] * self._dim / self._new.hidden_size
        others = dict(head_dim=self._head, rms_norm_eps=epsilon, max_position_embeddings=CONTEXT)
        return self._old | sizes | others | {"tie_word_embeddings": False}

    def tensor(self, name: str, real: Tensor) -> Tensor:
        new, vocabulary = self._new, self._old["vocab_size"]
        if name == "d2t":  # the added rows are for the first added tokens
            return F.pad(real, (0, new.draft_vocab_size - len(real)), value=vocabulary - len(real))
        if name == "t2d":
            added = new.draft_vocab_size - int(real.sum())
            return torch.cat([real, torch.arange(new.vocab_size - vocabulary) < added])
        if real.ndim == 1:  # a norm's mean square is now over more dimensions
            gain = 1 if name.endswith("bias") else (self._dim / new.hidden_size) ** 0.5
            return F.pad(real.float() * gain, (0, new.hidden_size - self._dim)).to(real.dtype)
        return self._matrix(name.split(".")[-2], real).to("cpu", real.dtype)

    def _matrix(self, part: str, real: Tensor) -> Tensor:
        new, streams = self._new, real.shape[1] // self._dim
        if part == "lm_head":
            size = new.vocab_size if len(real) == self._old["vocab_size"] else new.draft_vocab_size
            real = torch.cat([real, real.float().mean(0).to(real).expand(size - len(real), -1)])
        queries, rows = new.num_attention_heads * self._head, torch.arange(len(real))
        # Some layers read several residual vectors, laid end to end.
        columns = torch.arange(streams)[:, None] * new.hidden_size + torch.arange(self._dim)
        width, columns = streams * new.hidden_size, columns.flatten()
        height, noise = {
            "embed_tokens": (new.vocab_size, 0),
            "lm_head": (len(real), 1e-3),
            "q_proj": (queries, 0.02),
            **dict.fromkeys(["k_proj", "v_proj"], (new.num_key_value_heads * self._head, 0.02)),
            **dict.fromkeys(["gate_proj", "up_proj"], (new.intermediate_size, 0.02)),
            **dict.fromkeys(["o_proj", "down_proj", "fc"], (new.hidden_size, 0)),
        }[part]
        if part == "q_proj":
            rows = self._queries
        elif part == "o_proj":
            width, columns = queries, self._queries
        elif part == "down_proj":
            width, columns = new.intermediate_size, torch.arange(real.shape[1])
        wide = noise * torch.randn(height, width, device=self._device)
        wide[rows[:, None], columns] = real.to(wide)
        return wide


def widen(source: Path, out: Path, shape: Shape) -> None:
    config = json.loads((source / "config.json").read_text())
    tensors, widening = load_file(source / "model.safetensors"), Widening(config, shape)
    if config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors", "config.json"))
    (out / "config.json").write_text(json.dumps(widening.config()))

    def write(part: int) -> None:
        own = {name: widening.tensor(name, tensors[name]) for name in [*tensors][part::files]}
        name = "model.safetensors" if files == 1 else f"model-{part}.safetensors"
        save_file(own, out / name, {"format": "pt"})

    files = _FILES if config["num_hidden_layers"] > 1 else 1
    with ThreadPoolExecutor(files) as pool:
        list(pool.map(write, range(files)))


def main(out: Path, models: list[Path], small: bool = False) -> None:
    """Each model's folder gets one of its name in OUT. --small is for a trial on a CPU."""
    for source in models:
        shape = Shape(1024, 2560, 16, 4, 50_176, 12_544) if small else Shape()
        widen(source, out / source.name, shape)


if __name__ == "__main__":
    typer.run(main)

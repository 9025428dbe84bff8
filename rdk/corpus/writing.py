"""Calibration with no data: the target answers the built-in, model-written prompts."""

import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from rdk.corpus.documents import Document
from rdk.corpus.encoding import Encoder
from rdk.corpus.passage import Passage, batch_tokens, batches, is_held_out
from rdk.corpus.sources import read_documents
from rdk.models.causal import CausalLM
from rdk.models.generation import generate, sampler

# Greedy answers repeat themselves, and would be the same on every round through the prompts.
TEMPERATURE = 0.9
_SHORTEST, _LONGEST = 48, 512  # the range of the limit on an answer's length


@dataclass(frozen=True)
class _Prompt:
    ids: Tensor
    category: str
    held_out: bool


def builtin_prompts() -> list[Document]:
    """In an order in which any first few take the categories in turn."""
    files = sorted((Path(__file__).parent / "prompts").glob("*.jsonl"))
    documents = list(chain.from_iterable(read_documents(str(file)) for file in files))
    random.Random(0).shuffle(documents)
    groups: dict[str, list[Document]] = {}
    for document in documents:
        groups.setdefault(document.category, []).append(document)
    spread = [(i / len(group), doc) for group in groups.values() for i, doc in enumerate(group)]
    return [document for _, document in sorted(spread, key=lambda pair: pair[0])]


def write_passages(
    target: CausalLM,
    encoder: Encoder,
    stop_ids: Collection[int],
    tokens: int,
    *,
    seed: int = 0,
    on_tokens: Callable[[int], None] = lambda tokens: None,
) -> Iterator[list[Passage]]:
    """About `tokens` tokens of answers. Many short answers cover more than a few long ones."""
    documents = builtin_prompts()
    length = min(max(tokens // len(documents), _SHORTEST), _LONGEST, target.context // 2)
    prompts = [
        _Prompt(torch.tensor(encoder.prompt(doc)[length - target.context :]), doc.category, is_held_out(i))
        for i, doc in enumerate(documents)
    ]
    choose = sampler(TEMPERATURE, torch.Generator().manual_seed(seed))
    left, asked = tokens, 0
    # Answers that stop early leave a shortfall. A small one is not worth a round of its own.
    while left > tokens // 5:
        count = min(max(left // length, 2), len(prompts))
        chosen = [prompts[(asked + i) % len(prompts)] for i in range(count)]
        asked += count
        chosen.sort(key=lambda prompt: len(prompt.ids))
        for batch in batches(chosen, lambda p: len(p.ids) + length, _cache_tokens(target)):
            answers = generate(
                target,
                [prompt.ids for prompt in batch],
                max_new_tokens=length,
                stop_ids=stop_ids,
                choose=choose,
                on_step=on_tokens,
            )
            passages = [
                Passage(torch.cat([p.ids, a.tokens[:-1]]), a.hidden, a.tokens, p.category, p.held_out)
                for p, a in zip(batch, answers, strict=True)
            ]
            left -= sum(len(passage.tokens) for passage in passages)
            yield from batches(passages, lambda p: len(p.ids), batch_tokens(target.device))


def _cache_tokens(target: CausalLM) -> int:
    """How many positions of KV cache fit: in 1.5 GiB, or in a quarter of a GPU's free memory."""
    config = target.config
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    width *= getattr(config, "num_key_value_heads", None) or heads
    per_token = 2 * config.num_hidden_layers * width * target.model.dtype.itemsize
    on_gpu = target.device.type == "cuda"
    room = torch.cuda.mem_get_info(target.device)[0] // 4 if on_gpu else 3 << 29
    return int(room // per_token)

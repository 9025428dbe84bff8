"""Calibration with no data: the target answers the built-in, model-written prompts."""

import random
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from rdk.corpus.documents import Document
from rdk.corpus.encoding import Encoder
from rdk.corpus.files import FileReader
from rdk.corpus.passage import Passage, Window, batches, is_held_out
from rdk.logits import Sampling
from rdk.models.causal import CausalLM
from rdk.models.generation import cache_tokens, generate

# Greedy answers repeat themselves, and would be the same on every round through the prompts.
SAMPLING = Sampling(temperature=0.9)
PROMPTS = Path(__file__).parent / "prompts"
_SHORTEST, _LONGEST = 48, 512  # the range of the limit on an answer's length


@dataclass(frozen=True)
class Assignment:
    """Prompts to answer together."""

    prompts: list[Window]  # with no tokens yet
    length: int


def builtin_prompts() -> list[Document]:
    files = [PROMPTS / "english.jsonl", PROMPTS / "languages.jsonl"]
    return interleaved(document for file in files for document in FileReader().read(file))


def interleaved(documents: Iterable[Document]) -> list[Document]:
    """In a seeded order in which any first few are a stratified sample of the categories."""
    shuffled = list(documents)
    random.Random(0).shuffle(shuffled)
    groups: dict[str, list[Document]] = {}
    for document in shuffled:
        groups.setdefault(document.category, []).append(document)
    spread = [(i / len(group), doc) for group in groups.values() for i, doc in enumerate(group)]
    return [document for _, document in sorted(spread, key=lambda pair: pair[0])]


def share_out(tokens: int, prompts: int, context: int) -> tuple[int, int]:
    """How many answers, of what length. Many short ones cover more than a few long ones."""
    length = min(max(tokens // prompts, _SHORTEST), _LONGEST, context // 2)
    return max(tokens // length, 2), length


def assignments(target: CausalLM, encoder: Encoder, tokens: int) -> list[Assignment]:
    """Work for up to about `tokens` tokens: answers may stop early."""
    documents = builtin_prompts()
    count, length = share_out(tokens, len(documents), target.context)
    prompts = [
        Window(
            torch.tensor(encoder.prompt(doc)[length - target.context :]),
            torch.empty(0),
            is_held_out(i),
        )
        for i, doc in enumerate(documents[:count])
    ]
    chosen = sorted((prompts[i % len(prompts)] for i in range(count)), key=lambda p: len(p.ids))
    groups = batches(chosen, lambda prompt: len(prompt.ids) + length, cache_tokens(target))
    return [Assignment(group, length) for group in groups]


def write_passages(
    target: CausalLM,
    assignment: Assignment,
    stop_ids: Collection[int],
    seed: int,
    on_step: Callable[[int], None] = lambda tokens: None,
) -> list[Passage]:
    generator = torch.Generator().manual_seed(seed)
    answers = generate(
        target,
        [prompt.ids for prompt in assignment.prompts],
        max_new_tokens=assignment.length,
        stop_ids=stop_ids,
        choose=lambda logits: SAMPLING.draw(logits, generator),
        on_step=on_step,
    )
    return [
        (Window(torch.cat([prompt.ids, tokens[:-1]]), tokens, prompt.held_out), states)
        for prompt, (tokens, states) in zip(assignment.prompts, answers, strict=True)
    ]

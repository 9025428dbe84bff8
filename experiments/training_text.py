"""Chats that a small target writes for its own drafter to learn from: no dataset is needed.

It first makes up questions and documents. Some chats then hand it one of those documents to work
on, as real traffic does, so that their answers copy from the prompt.
"""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from rdk.batching import batches
from rdk.corpus.documents import Document
from rdk.models.answers import cache_tokens, generate
from rdk.models.causal import CausalLM
from rdk.sampling import draw

LENGTH = 384  # of a chat
_QUESTIONS = [
    "What is {}?",
    "Explain how {} relates to {}.",
    "Write a short story about {} and {}.",
    "Write a Python function that deals with {}.",
    "Give me advice on {}.",
    "Make up a word problem about {}, and solve it step by step.",
    "Write an email about {}.",
    "Compare {} with {}.",
]
_OPENINGS = [
    "The {} of {}",
    "{} (born",
    "In 1987, {} and {}",
    "BREAKING: {}",
    "def {}_{}(",
    "Dr. {}",
]
_TASKS = [
    "Summarize: {}",
    "{}\n\nWhat are the main facts in this text?",
    "Rewrite this more formally:\n{}",
    "Correct the grammar: {}",
    "Translate to English: {}",
    "{}\n\nList every name and number above.",
    "Explain this, quoting it where needed:\n{}",
    "Repeat the following, and then comment on it.\n{}",
    "Passage: {}\nQuestion: who or what is this about?",
]


def write_chats(target: CausalLM, count: int, with_documents: float) -> Tensor:
    """[count, LENGTH] ids."""
    encoder, tokenizer = target.source.encoder, target.source.tokenizer
    spelt = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    words = [word[1:] for word in spelt if word[:1] == " " and word[1:].isalpha() and len(word) > 4]

    def filled(frames: Sequence[str]) -> str:
        return random.choice(frames).format(*random.choices(words, k=2))

    def continued(prompts: list[list[int]], length: int, stops: list[int]) -> list[list[int]]:
        generator, texts = torch.Generator().manual_seed(random.getrandbits(32)), []

        def choose(logits: Tensor) -> Tensor:
            likely, ids = logits.topk(40)
            return ids.gather(1, draw((likely.float() / 0.8).softmax(-1), generator)[:, None])[:, 0]

        for batch in batches(sorted(prompts, key=len), lambda _: length, cache_tokens(target)):
            answers = generate(
                target,
                [torch.tensor(ids) for ids in batch],
                max_new_tokens=max(length - len(batch[0]), 1),
                stop_ids=stops,
                choose=choose,
            )
            texts += [ids + new.tolist() for ids, (new, _) in zip(batch, answers, strict=True)]
        return texts

    openings = encoder.encode([filled(_OPENINGS) for _ in range(int(count * with_documents))])
    documents = continued(openings, LENGTH // 3, [tokenizer.eos_token_id])
    asked = [
        random.choice(_TASKS).format(
            tokenizer.decode(ids[: random.randint(32, 128)], skip_special_tokens=True)
        )
        for ids in documents
    ]
    asked += [filled(_QUESTIONS) for _ in range(count - len(asked))]
    # With no stop token, the target goes on to write the user's next turn, and answers that too.
    chats = continued([encoder.prompt(Document(text, "", "")) for text in asked], LENGTH, [])
    return torch.tensor([chat[:LENGTH] for chat in chats], device=target.device)

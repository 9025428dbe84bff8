"""The prompts to compare on."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rdk.corpus.builtin import interleaved, unseen_prompts
from rdk.corpus.documents import Document, with_options
from rdk.corpus.encoder import Encoder
from rdk.corpus.replay import Asked, replay
from rdk.corpus.sources import Reader
from rdk.errors import RdkError, RdkWarning
from rdk.stats.shingles import occurs_in


@dataclass(frozen=True)
class Prompt:
    ids: Tensor
    category: str
    seen: bool  # whether it was part of the calibration text
    conversation: int = 0


def choose_requests(reader: Reader, limit: int | None) -> list[Asked]:
    """All the reader's, or the built-in ones; with a limit, a stratified sample."""
    if limit is not None and limit < 1:
        raise RdkError(f"the limit must be at least 1 prompt, not {limit}")
    given = [document for stream in reader.streams() for document in stream.documents]
    options = reader.corpus.chat_template_kwargs
    requests = replay(given or with_options(unseen_prompts(), options))
    return interleaved(requests, lambda asked: asked.document.category)[:limit]


def encode_prompts(
    requests: Sequence[Asked], reader: Reader, encoder: Encoder, room: int, calibration: Tensor
) -> list[Prompt]:
    """`room` is the most tokens that a prompt may have, and `calibration` a bundle's shingles."""
    if room < 1:
        raise RdkError("that many new tokens leave no room for a prompt in the models' context")
    prompts, cut = [], 0
    for asked in requests:
        try:
            ids = encoder.request(document := asked.document)
        except RdkError as error:
            reader.faults.report(error)
            continue
        cut += len(ids) > room
        seen = occurs_in(torch.tensor(_own_words(document, encoder)), calibration)
        prompts.append(
            Prompt(torch.tensor(ids[-room:]), document.category, seen, asked.conversation)
        )
    reader.report()
    if not prompts:
        raise RdkError("there is no prompt to compare on")
    if cut:
        message = f"{cut} prompts were cut to their last {room:,} tokens, to fit the context"
        warnings.warn(message, RdkWarning, stacklevel=2)
    return prompts


def _own_words(document: Document, encoder: Encoder) -> Sequence[int]:
    """Without the chat template, which every prompt shares with the calibration text."""
    content = document.content
    if isinstance(content, list):
        content = next(turn["content"] for turn in reversed(content) if turn["role"] == "user")
    return encoder.encode([content])[0] if isinstance(content, str) else content

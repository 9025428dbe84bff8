"""`rdk generate`: one answer from a bundle's models, with how well it was drafted."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain

import torch

from rdk.corpus.documents import Document
from rdk.decode.decoder import Decoder, Step
from rdk.decode.moved import with_models
from rdk.drafters.kinds import TreeShape, kind_named
from rdk.evaluate.own_head import check_head
from rdk.files import StrPath
from rdk.heads.registry import head_class
from rdk.maps.checks import load_map
from rdk.models.placement import LoadOptions
from rdk.progress import Progress, Tally, silent
from rdk.sampling import Sampling
from rdk.store.bundle import MAPS, Bundle, open_bundle
from rdk.store.materials import Shelf, make_head


@dataclass(frozen=True)
class Generation:
    """An accept length counts a cycle's accepted drafts and the target's own token."""

    text: str
    token_ids: list[int]  # new tokens only, the stop token included
    head: str
    tree: str
    tokens_per_second: float
    accept_lengths: list[int]  # of each cycle; the first token comes before any
    min_accept_length: int
    mean_accept_length: float
    max_accept_length: int
    out_of_vocabulary: list[int]  # places in `token_ids` of accepted drafts outside `vocabulary`
    vocabulary: str = ""  # "drafter", its own rows; or if it has all, "map", the bundle's best
    vocabulary_size: int = 0
    tokens_outside: int = 0  # of `token_ids`, whether they were drafted or not


@torch.no_grad()
def generate(
    bundle: StrPath,
    prompt: str,
    *,
    model: StrPath | None = None,
    draft: StrPath | None = None,
    head: str | None = None,
    tree: TreeShape | str | None = None,
    sampling: Sampling | None = None,
    max_new_tokens: int = 128,
    seed: int = 0,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    chat_template_kwargs: Mapping[str, object] | None = None,
    on_text: Callable[[str, bool], None] = lambda text, out_of_vocabulary: None,
    progress: Progress = silent,
) -> Generation:
    """Answer `prompt`, under the chat template, with the bundle's best head or the named one.

    `on_text` gets the text as it comes, and whether it is an accepted out-of-vocabulary draft.
    `model` and `draft` are the bundle's models, if they are elsewhere on this machine.
    """
    opened = with_models(open_bundle(bundle), model, draft)
    options = LoadOptions.choose(device, dtype)
    kind = head_class(name := head or _usual_head(opened))
    decoder = Decoder.load(opened, tree, sampling, options, trust_remote_code)
    sampled = not decoder.sampling.greedy
    drafts_with = make_head(kind, decoder.drafter.output, Shelf(opened), sampled=sampled)
    check_head(drafts_with)
    source, (vocabulary, known) = decoder.target.source, _vocabulary(opened, decoder)
    ids = source.encoder.prompt(
        Document(prompt, "the prompt", "", options=chat_template_kwargs or {})
    )

    steps: list[Step] = []
    tokens: list[int] = []
    cold: list[int] = []
    shown, shown_tokens, started = "", 0, time.perf_counter()
    decoding = decoder.decode(drafts_with, torch.tensor(ids), max_new_tokens, seed)
    tally = Tally(progress, "Reading the prompt", len(ids))
    with tally, decoder.target.reporting(len(ids), tally.add):
        first = next(decoding)
    for step in chain([first], decoding):
        steps.append(step)
        for place, token in enumerate(step.tokens):
            if place < step.accepted and token not in known:
                cold.append(len(tokens))
            tokens.append(token)
            text = source.tokenizer.decode(tokens, skip_special_tokens=True)
            if not text.endswith("\ufffd"):  # else the token is only part of a character
                on_text(text[len(shown) :], bool(cold) and cold[-1] >= shown_tokens)
                shown, shown_tokens = text, len(tokens)
    seconds = time.perf_counter() - started
    on_text(text[len(shown) :], False)

    lengths = [len(step.tokens) for step in steps[1:]]
    return Generation(
        text=text,
        token_ids=tokens,
        head=name,
        tree=str(decoder.shape),
        tokens_per_second=len(tokens) / seconds,
        accept_lengths=lengths,
        min_accept_length=min(lengths, default=1),
        mean_accept_length=sum(lengths) / len(lengths) if lengths else 1.0,
        max_accept_length=max(lengths, default=1),
        out_of_vocabulary=cold,
        vocabulary=vocabulary,
        vocabulary_size=len(known),
        tokens_outside=sum(token not in known for token in tokens),
    )


def _usual_head(bundle: Bundle) -> str:
    if (about := bundle.about).sketch:
        return about.best_head
    return "full" if kind_named(about.models.algorithm).own_rows else "pruned"


def _vocabulary(bundle: Bundle, decoder: Decoder) -> tuple[str, set[int]]:
    """What could be drafted without RDK's heads."""
    output = decoder.drafter.output
    if output.token_ids is not None:
        return "drafter", set(output.token_ids.tolist())
    return "map", set(load_map(bundle.file(MAPS["blend"]), output.vocab_size).tolist())

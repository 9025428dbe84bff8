"""`rdk generate`: one answer from a bundle's models, with how well it was drafted."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rdk.bundle import Bundle, open_bundle, origin_of
from rdk.corpus.documents import Document
from rdk.corpus.encoding import Encoder
from rdk.decoding.decoder import Decoder, Step
from rdk.decoding.tree import TreeShape
from rdk.errors import RdkError, RdkWarning
from rdk.files import StrPath
from rdk.heads.loading import head_class, make_head
from rdk.logits import Sampling
from rdk.models.drafter import SmallDrafter
from rdk.models.identity import differ, marks_of
from rdk.models.loading import Loading
from rdk.models.pair import Pair, load_pair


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
    out_of_vocabulary: list[int]  # places in `token_ids` of accepted drafts outside the hot set


@torch.no_grad()
def generate(
    bundle: StrPath,
    prompt: str,
    *,
    head: str | None = None,
    tree: TreeShape | str | None = None,
    sampling: Sampling | None = None,
    max_new_tokens: int = 128,
    seed: int = 0,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    on_text: Callable[[str, bool], None] = lambda text, out_of_vocabulary: None,
) -> Generation:
    """Answer `prompt`, under the chat template, with the sketch or the named head.

    `on_text` gets the text as it comes, and whether it is an accepted out-of-vocabulary draft.
    """
    opened = open_bundle(bundle)
    name = head or ("sketch" if opened.manifest["sketch"] else "pruned")
    kind = head_class(name)
    pair, decoder = load_decoder(
        opened, tree, sampling, Loading.choose(device, dtype, trust_remote_code)
    )
    drafts_with = make_head(kind, decoder.drafter.output, opened)
    hot = None if drafts_with.hot is None else set(drafts_with.hot.tolist())
    ids = Encoder(pair.tokenizer, pair.vocabulary.size).prompt(Document(prompt, "the prompt", ""))

    steps: list[Step] = []
    tokens: list[int] = []
    cold: list[int] = []
    shown, shown_tokens, started = "", 0, time.perf_counter()
    for step in decoder.decode(drafts_with, torch.tensor(ids), max_new_tokens, seed):
        steps.append(step)
        for place, token in enumerate(step.tokens):
            if hot is not None and place < step.accepted and token not in hot:
                cold.append(len(tokens))
            tokens.append(token)
            text = pair.tokenizer.decode(tokens, skip_special_tokens=True)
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
    )


def load_decoder(
    bundle: Bundle, tree: TreeShape | str | None, sampling: Sampling | None, options: Loading
) -> tuple[Pair, Decoder]:
    """The models that the bundle names, checked against it."""
    models = bundle.about.models
    shape = TreeShape.parse(tree or bundle.about.serving.tree, models.algorithm or "STANDALONE")
    if models.algorithm == "NEXTN":
        raise RdkError(
            f"only SGLang can run the drafter of {bundle.path}: use `rdk bench --ablate`"
        )
    if models.draft is None:
        message = f"{bundle.path} was built with no --draft, so the target drafts for itself"
        warnings.warn(message, RdkWarning, stacklevel=3)
    pair = load_pair(models.target, models.draft, options)
    origin_of(bundle).check(bundle.path, f"{models.target} as it is now", pair.vocabulary)
    if models.draft and differ(bundle.about.draft_marks, marks_of(models.draft)):
        message = f"{models.draft} has changed since {bundle.path} was built: run `rdk build` again"
        warnings.warn(message, RdkWarning, stacklevel=3)
    drafter = pair.drafter or SmallDrafter(pair.target)
    if models.algorithm not in (None, drafter.algorithm):
        raise RdkError(f"{bundle.path} is for {models.algorithm} drafting, not {drafter.algorithm}")
    return pair, Decoder(
        pair.target, drafter, shape, sampling or Sampling(), pair.vocabulary.stop_ids
    )

"""The target's answers and both models' states, computed once and cached by content."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from rdk import __version__
from rdk.batching import batches
from rdk.decode.decoder import Decoder
from rdk.drafters.drafter import DEPTHS
from rdk.errors import RdkError, RdkWarning
from rdk.evaluate.prompts import Prompt
from rdk.models.answers import batch_tokens, cache_tokens, generate
from rdk.stats.statistics import nest, part
from rdk.store import cache
from rdk.tensor_files import load_tensors, save_tensors

_DEEPEST = 16  # a deeper step is taken to have this one's state


@dataclass(frozen=True)
class Trace:
    """Of one prompt with an answer of N tokens."""

    answer: Tensor  # [N]
    target: Tensor  # [N, d]: the target's state before each token
    drafter: Tensor  # [depths, N, d']: the drafter's there, at each depth of a draft
    features: Tensor  # [prompt + N - 1, f]: what the drafter reads of the target, if anything


def cache_folder() -> Path:
    return cache.cache_root() / cache.TRACES


@dataclass(frozen=True)
class Tracer:
    decoder: Decoder
    max_new_tokens: int
    seed: int
    _in_use: set[Path] = field(default_factory=set)

    @contextmanager
    def caching(self) -> Iterator[None]:
        """A run reads its traces several times, so they count against the limit only at its end."""
        most = cache.limit()
        try:
            yield
        finally:
            with suppress(OSError):  # it could not be written either, and that was said
                cache.trim(cache.TRACES, most)

    def work(self, prompts: Iterable[Tensor]) -> int:
        """The tokens that `traces` tells of: both models read each prompt."""
        return sum(2 * len(ids) + self.max_new_tokens for ids in prompts)

    @cached_property
    def _models(self) -> str:
        return self.decoder.pair.digest()

    @property
    def _depths(self) -> int:
        """The usual shapes share a trace."""
        return min(max(self.decoder.shape.steps, DEPTHS), _DEEPEST)

    def traces(
        self, prompts: Sequence[Prompt], on_tokens: Callable[[int], None] = lambda tokens: None
    ) -> Iterator[tuple[int, Trace]]:
        """Each prompt's index and trace. One batch is in memory at a time."""
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
        room = cache_tokens(self.decoder.target)
        for batch in batches(order, lambda i: len(prompts[i].ids) + self.max_new_tokens, room):
            tensors = self._cached([prompts[index].ids for index in batch], on_tokens)
            tensors = {name: x.to(self.decoder.target.device) for name, x in tensors.items()}
            yield from ((i, Trace(**part(str(row), tensors))) for row, i in enumerate(batch))

    def _cached(self, prompts: list[Tensor], on_tokens: Callable[[int], None]) -> dict[str, Tensor]:
        decoder = self.decoder
        drafter = type(decoder.drafter).__name__
        key = (__version__, self._models, drafter, decoder.sampling, sorted(decoder.stop_ids))
        content = (
            key,
            self._depths,
            self.max_new_tokens,
            self.seed,
            [ids.tolist() for ids in prompts],
        )
        digest = hashlib.sha256(repr(content).encode())
        file = cache_folder() / f"{digest.hexdigest()}.safetensors"
        self._in_use.add(file)
        with suppress(RdkError, OSError):  # missing or damaged: make it again
            tensors = load_tensors(file)
            with suppress(OSError):
                os.utime(file)
            on_tokens(self.work(prompts))
            return tensors
        tensors = self._run(prompts, on_tokens)
        try:
            save_tensors(tensors, cache.private_folder(cache.TRACES) / file.name, private=True)
            cache.trim(cache.TRACES, cache.limit(), self._in_use)
        except OSError as error:
            warnings.warn(f"cannot cache the trace: {error}", RdkWarning, stacklevel=2)
        return tensors

    def _run(self, prompts: list[Tensor], on_tokens: Callable[[int], None]) -> dict[str, Tensor]:
        decoder = self.decoder
        # From the prompts alone: batches must not share their random numbers.
        seed = self.seed + sum(int(ids.sum()) for ids in prompts)
        generator = torch.Generator().manual_seed(seed)
        answers = generate(
            decoder.target,
            prompts,
            max_new_tokens=self.max_new_tokens,
            stop_ids=decoder.stop_ids,
            choose=lambda logits: decoder.sampling.draw(logits, generator),
            on_step=on_tokens,
        )
        texts = [torch.cat([prompts[row], new[:-1]]) for row, (new, _) in enumerate(answers)]
        reads_features = decoder.drafter.lm is None
        tensors: dict[str, Tensor] = {}
        budget = batch_tokens(decoder.target.device)
        for rows in batches(range(len(texts)), lambda row: len(texts[row]), budget):
            read = [answers[row][1].features for row in rows]
            since = min(len(prompts[row]) for row in rows) - 1
            drafts = decoder.drafter.states([texts[row] for row in rows], read, self._depths, since)
            for row, own in zip(rows, drafts, strict=True):
                answer, states = answers[row]
                scored = slice(-len(answer), None)
                features = states.features if reads_features else states.features[:, :0]
                trace = Trace(answer, states.hidden[scored], own[:, scored].nan_to_num(), features)
                tensors |= nest(str(row), {name: x.clone() for name, x in vars(trace).items()})
                on_tokens(len(prompts[row]))
        return tensors

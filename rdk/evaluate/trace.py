"""The target's answers and both models' states, computed once and cached by content."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from rdk import __version__
from rdk.batching import batches
from rdk.decode.decoder import Decoder
from rdk.errors import RdkError, RdkWarning
from rdk.evaluate.prompts import Prompt
from rdk.models.answers import batch_tokens, cache_tokens, generate
from rdk.stats.statistics import nest, part
from rdk.tensor_files import load_tensors, save_tensors


@dataclass(frozen=True)
class Trace:
    """Of one prompt with an answer of N tokens."""

    answer: Tensor  # [N]
    target: Tensor  # [N, d]: the target's state before each token
    drafter: Tensor  # [N, d']: the drafter's there, one step deep
    features: Tensor  # [prompt + N - 1, f]: what the drafter reads of the target, if anything


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rdk"
    return Path(os.environ.get("RDK_CACHE") or usual) / "traces"


@dataclass(frozen=True)
class Tracer:
    decoder: Decoder
    max_new_tokens: int
    seed: int

    @cached_property
    def _models(self) -> str:
        return self.decoder.pair.digest()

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
        content = (key, self.max_new_tokens, self.seed, [ids.tolist() for ids in prompts])
        digest = hashlib.sha256(repr(content).encode())
        file = cache_folder() / f"{digest.hexdigest()}.safetensors"
        with suppress(RdkError):  # missing or damaged: make it again
            tensors = load_tensors(file)
            on_tokens(len(prompts) * self.max_new_tokens)
            return tensors
        tensors = self._run(prompts, on_tokens)
        try:
            save_tensors(tensors, file)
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
            drafts = decoder.drafter.states([texts[row] for row in rows], read, 1)
            for row, own in zip(rows, drafts, strict=True):
                answer, states = answers[row]
                scored = slice(-len(answer), None)
                features = states.features if reads_features else states.features[:, :0]
                trace = Trace(answer, states.hidden[scored], own[0, scored].nan_to_num(), features)
                tensors |= nest(str(row), {name: x.clone() for name, x in vars(trace).items()})
        return tensors
